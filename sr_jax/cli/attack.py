"""The commands `attack` and `audit`."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace

from sr_jax.cli.command import Command, Json, Output, count, index, sizes
from sr_jax.cli.evaluate import describe_images
from sr_jax.errors import UserError
from sr_jax.runtime.phrases import RELEASED_CLAMP, percent, targeting


def _image_flags(parser: ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--limit", type=count, help="use the first N images")
    which.add_argument(
        "--sample", type=count, help="use N images in the classes' proportions, the same every time"
    )
    parser.add_argument("--split", default="test", help="the split to attack (default: test)")
    parser.add_argument(
        "--save-images", action="store_true", help="store the adversarial images too"
    )


def _standardised(text: str) -> list[float]:
    if "/255" in text:
        raise ArgumentTypeError(
            f"attack counts ε in standard deviations of the data, so {text} would not be pixel "
            "levels. Give an ε such as 0.1. For pixel levels, use the audit: sr-jax audit RUN "
            f"--eps={text}."
        )
    return list(sizes(text))


def _attack_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--attack", choices=("fgsm", "bim"), default="fgsm")
    parser.add_argument(
        "--eps",
        type=_standardised,
        default=[0.1, 0.2, 0.3],
        help="in standard deviations (default: 0.1,0.2,0.3)",
    )
    parser.add_argument(
        "--targeted", action="store_true", help="make the model give the label (y + 1) mod classes"
    )
    parser.add_argument("--protocol", choices=("corrected", "released"), default="corrected")
    _image_flags(parser)


def attack(arguments: Namespace) -> Output:
    from sr_jax import loading
    from sr_jax.evaluation import paper_attacks, paper_protocols
    from sr_jax.evaluation.chosen_images import Selection

    selection = Selection(arguments.split, arguments.limit, arguments.sample)
    spec = paper_protocols.PaperAttack(
        arguments.attack, arguments.protocol, arguments.targeted, selection
    )
    opened = loading.open_run(arguments.run, arguments.changes)
    result = paper_attacks.attack(opened, spec, arguments.eps, arguments.save_images)
    return result, _describe_attack(result)


def _describe_attack(result: Json) -> str:
    first = result["results"][0]
    lines = [
        f"{first['attack'].upper()}, {targeting(first['targeted'])}, {first['protocol']} "
        f"protocol: {first['attacked']:,} of {first['examples']:,} images are classified "
        "correctly, and attacked"
    ]
    for r in result["results"]:
        pixels = " to ".join(dict.fromkeys(f"{f(r['eps_pixel_levels']):.1f}" for f in (min, max)))
        lines.append(f"  ε = {r['eps']:g} ({pixels} pixel levels of 255): {_successes(r)}")
    if "at_zero" in result:
        lines += [f"  ε = 0, the clamp alone: {_successes(result['at_zero'])}", RELEASED_CLAMP]
    return _text(
        lines,
        result,
        first,
        result["folder"] and f"Results and pictures are in {result['folder']}.",
    )


def _audit_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--eps", type=sizes, help="in pixel units (default: 8/255 in linf, 0.5 in l2)"
    )
    parser.add_argument("--norm", default="linf", help="linf (the default) or l2")
    parser.add_argument(
        "--attacks",
        type=lambda text: text.split(","),
        help=(
            "default: fgsm,pgd,vote,apgd_ce,apgd_t,square. Also fab, and "
            "autoattack for that standard suite"
        ),
    )
    parser.add_argument(
        "--minimum",
        action="store_true",
        help="find each image's least perturbation, and so the accuracy at every ε",
    )
    parser.add_argument(
        "--transfer-from", metavar="RUN", help="also attack with the gradients of this run"
    )
    parser.add_argument(
        "--all-images",
        action="store_true",
        help="run each attack on all images, not only those that the others left",
    )
    parser.add_argument("--restarts", type=count, help="the number of PGD's starts (default: 1)")
    parser.add_argument(
        "--queries", type=count, help="the number of Square's queries (default: 5000)"
    )
    parser.add_argument("--seed", type=index, help="the seed of the random starts (default: 0)")
    _image_flags(parser)


def audit(arguments: Namespace) -> Output:
    from sr_jax import loading
    from sr_jax.attacks.norms import NORMS
    from sr_jax.attacks.table import Settings
    from sr_jax.evaluation import audit_run, minimum
    from sr_jax.evaluation.chosen_images import Selection

    fields = ("attacks", "all_images", "restarts", "queries", "seed", "transfer_from")
    values = {name: getattr(arguments, name) for name in fields}
    given = {
        name: value for name, value in values.items() if value is not None and value is not False
    }
    settings = Settings(
        norm=arguments.norm, **{k: v for k, v in given.items() if k != "transfer_from"}
    )
    if arguments.minimum:
        idle = dict.fromkeys(fields, "--minimum is a search of its own, and uses no random numbers")
    else:
        idle = settings.without_effect("transfer_from" in given)
    for name in given:
        if name in idle:
            raise UserError(f"--{name.replace('_', '-')} would have no effect: {idle[name]}.")
    if arguments.transfer_from == "":
        raise UserError("--transfer-from needs a run's folder.")
    opened = loading.open_run(arguments.run, arguments.changes)
    selection = Selection(arguments.split, arguments.limit, arguments.sample)
    if arguments.minimum:
        result = minimum.measure(
            opened, settings.norm, selection, arguments.eps or (), arguments.save_images
        )
        return result, _describe_minimum(result)
    radii = arguments.eps or [NORMS[settings.norm].usual_eps]
    result = audit_run.audit(
        opened, radii, settings, selection, arguments.transfer_from, arguments.save_images
    )
    return result, _describe_audit(result)


def _describe_audit(result: Json) -> str:
    lines = []
    for r in result["results"]:
        low, high = r["interval"]
        lines.append(
            f"ε = {_distance(r['eps'], r)}: robust accuracy {r['robust_accuracy']:.1%} "
            f"(95% interval {low:.1%} to {high:.1%}) on {r['examples']:,} images"
        )
        lines.append(f"  {'clean':15}{r['clean_accuracy']:7.1%}")
        for name, accuracy in r["attacks"].items():
            alone = f"   alone {r['alone'][name]:.1%}" if "alone" in r else ""
            source = f"   from {r['transfer_from']}" if name == "transfer" else ""
            lines.append(f"  after {name:9}{accuracy:7.1%}{alone}{source}")
        if "autoattack_accuracy" in r:
            lines.append(f"  AutoAttack's standard suite leaves {r['autoattack_accuracy']:.1%}")
        lines += _rounding(r)
    return _text(
        lines, result, result["results"][0], result["plot"] and f"The plot is {result['plot']}."
    )


def _describe_minimum(result: Json) -> str:
    median, low, high, of_correct = (
        _distance(x, result)
        for x in (result["median"], *result["interval"], result["median_of_correct"])
    )
    interval = f"{low} or more" if result["interval"][1] is None else f"{low} to {high}"
    lines = [
        f"Least perturbations of {result['examples']:,} images: median {median}, 95% interval "
        f"{interval}",
        f"  of the {result['clean_accuracy']:.1%} that are classified correctly: median "
        f"{of_correct}",
        *(
            f"  accuracy at ε = {_distance(r['eps'], result)}: {r['accuracy']:.1%}"
            for r in result["accuracy_at"]
        ),
        *_rounding(result),
    ]
    return _text(
        lines,
        result,
        result,
        result["plot"] and f"The plot of accuracy against ε is {result['plot']}.",
    )


def _distance(value: float | None, result: Json) -> str:
    from sr_jax.attacks.norms import NORMS

    return "not found" if value is None else NORMS[result.get("norm", "linf")].describe(value)


def _rounding(result: Json) -> list[str]:
    if not result.get("adversarial") or result["adversarial_after_rounding"] is None:
        return []
    counts = f"{result['adversarial_after_rounding']:,} of the {result['adversarial']:,}"
    return [f"  {counts} adversarial images still fool the model after rounding to 8 bits"]


def _successes(result: Json) -> str:
    return f"{result['succeeded']:,} succeeded, {percent(result['success_rate']) or 'no rate'}"


def _text(lines: list[str], result: Json, first: Json, where: str | None) -> str:
    label = [f"With {first['label']}:"] if first.get("label") else []
    warnings = [f"warning: {warning}" for warning in result["warnings"]]
    return "\n".join(
        [*label, *lines, *describe_images(first), *warnings, *([where] if where else [])]
    )


COMMANDS = (
    Command("attack", "the paper's FGSM and BIM evaluation", "run", _attack_flags, attack),
    Command(
        "audit",
        "robust accuracy under every attack, with warnings of masked gradients",
        "run",
        _audit_flags,
        audit,
    ),
)
