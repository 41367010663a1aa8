"""The verbs' results as text for a terminal."""

from sr_jax import console
from sr_jax.types import Json
from sr_jax.wording import RELEASED_CLAMP, SELECTED_ON_TEST, aim, levels, percent


def accuracies(result: Json) -> str:
    lines = [
        f"{name}: accuracy {r['accuracy']:.2%} on {r['examples']:,} images, cross-entropy {r['loss']:.4f}"
        for name, r in result["splits"].items()
    ]
    return "\n".join(lines + ([SELECTED_ON_TEST] if result["selected_on"] != "validation" else []))


def predictions(result: Json) -> str:
    return "\n".join(f"{p['file']}\t{p['label']}\t{p['probability']:.4f}" for p in result["predictions"])


def plan(result: Json) -> str:
    lines = [
        f"images          {'×'.join(map(str, result['image_shape']))}, {result['classes']} classes",
        f"parameters      {result['parameters']:,}",
        f"an image        {result['multiply_adds_per_image'] / 1e6:,.1f} million multiply-adds",
        f"training        {result['train_steps']:,} steps, {result['train_flops']:.2g} FLOP",
        f"a train step    {console.size(result['train_memory_bytes'])} on each of {result['device_count']} device(s), "
        f"of {console.size(result['device_memory_bytes'])} free" + ("" if result["fits"] else ": it does not fit"),
        f"training set    {console.size(result['data_bytes'])}",
    ]
    return "\n".join(lines)


def attack(result: Json) -> str:
    first = result["results"][0]
    lines = [
        f"{first['attack'].upper()}, {aim(first['targeted'])}, {first['protocol']} protocol: "
        f"{first['attacked']:,} of {first['examples']:,} images are classified correctly, and attacked"
    ]
    for r in result["results"]:
        pixels = " to ".join(dict.fromkeys(f"{f(r['eps_pixel_levels']):.1f}" for f in (min, max)))
        lines.append(f"  ε = {r['eps']:g} ({pixels} pixel levels of 255): {_successes(r)}")
    if "at_zero" in result:
        lines += [f"  ε = 0, the clamp alone: {_successes(result['at_zero'])}", RELEASED_CLAMP]
    return "\n".join([*lines, *_warnings(result), f"Results and pictures are in {result['folder']}."])


def audit(result: Json) -> str:
    lines = []
    for r in result["results"]:
        low, high = r["interval"]
        lines.append(
            f"ε = {levels(r['eps'])}: robust accuracy {r['robust_accuracy']:.1%} "
            f"(95% interval {low:.1%} to {high:.1%}) on {r['examples']:,} images"
        )
        lines.append(f"  {'clean':15}{r['clean_accuracy']:7.1%}")
        for name, accuracy in r["attacks"].items():
            alone = f"   alone {r['alone'][name]:.1%}" if "alone" in r else ""
            lines.append(f"  after {name:9}{accuracy:7.1%}{alone}")
    return "\n".join([*lines, *_warnings(result), f"The plot is {result['plot']}."])


def dry_run(result: Json) -> str:
    width = max((len(run["name"]) for run in result["runs"]), default=0)
    lines = [
        f"{run['name']:{width}}  {run['state']:10} {run['parameters']:>10,} parameters  "
        f"{run['train_flops']:8.2g} FLOP  {run['evaluations']} evaluation(s)"
        for run in result["runs"]
    ]
    return "\n".join([*lines, f"{len(lines)} runs, {result['train_flops']:.2g} FLOP of training in all."])


def sweep(result: Json) -> str:
    lines = [
        f"{run['name']}: "
        + (f"{run['accuracy']:.2%}" if run["state"] == "finished" else f"{run['state']}: {run['message']}")
        for run in result["runs"]
    ]
    finished = sum(run["state"] == "finished" for run in result["runs"])
    return "\n".join([*lines, f"{finished} of {len(lines)} runs finished. Next: sr-jax report {result['workdir']}"])


def _successes(result: Json) -> str:
    return f"{result['succeeded']:,} succeeded, {percent(result['success_rate']) or 'no rate'}"


def _warnings(result: Json) -> list[str]:
    return [f"warning: {warning}" for warning in result["warnings"]]
