"""What the benchmark measures, and its results as Markdown."""

from collections.abc import Callable, Iterable
from typing import Any

from timing import BIM_IMAGES, BIM_STEPS

MODELS = {
    "AvgPool": ("avgpool", 1),
    "SR-1": ("self", 1),
    "DR-1": ("dynamic", 1),
    "EM-1": ("em", 1),
    "SR-2": ("self", 2),
    "DR-2": ("dynamic", 2),
    "EM-2": ("em", 2),
}
VARIANTS = {
    "SR-2, batch 16": ("SR-2", {"train.batch_size": 16}),
    "SR-2, batch 256": ("SR-2", {"train.batch_size": 256}),
    "SR-2, 8 capsules": ("SR-2", {"model.capsules": 8}),
    "SR-2, 16 capsules": ("SR-2", {"model.capsules": 16}),
    "SR-3": ("SR-2", {"model.depth": 3}),
    "SR-4": ("SR-2", {"model.depth": 4}),
    "SR-1, bfloat16": ("SR-1", {"model.dtype": "bfloat16"}),
    "SR-2, bfloat16": ("SR-2", {"model.dtype": "bfloat16"}),
    "SR-2, Pallas": ("SR-2", {"model.implementation": "pallas"}),
}
FORMS = {"fast": "sr_jax", "plain": "sr_jax, plain", "eager": "PyTorch, eager", "compiled": "PyTorch, compiled"}
FIGURES = {
    "train_ms": "train step, ms",
    "infer_ms": "inference, ms",
    "bim_ms": f"BIM on {BIM_IMAGES} images, ms",
    "peak_mb": "peak memory, MB",
    "compile_s": "compiling the step, s",
}


def _table(*rows: Iterable[str]) -> str:
    head, *body = (list(row) for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---", *["---:"] * (len(head) - 1)], *body))


def render(results: dict[str, Any]) -> str:
    """A cell that was not measured, or whose measurement failed, is empty."""
    machine, baseline = results["machine"], results["baseline"]

    def row(label: str, value: Callable[[str], float], style: str = ",.0f", names: Iterable[str] = MODELS) -> list[str]:
        def cell(name: str) -> str:
            try:
                return format(value(name), style)
            except KeyError:
                return ""

        return [label, *map(cell, names)]

    def ours(name: str, figure: str) -> float:
        return results[f"{name} fast"][figure]

    parts = [
        f"{machine['hardware']}; a large matrix product reaches {machine['peak_flops'] / 1e9:,.0f} GFLOP/s. "
        f"JAX {machine['jax']} on Python {machine['python']}; "
        + (
            f"PyTorch {baseline['torch']} on the {baseline['device']}."
            if "torch" in baseline
            else "no PyTorch baseline."
        )
    ]
    for figure, title in FIGURES.items():
        rows = [row(label, lambda n, f=form, k=figure: results[f"{n} {f}"][k]) for form, label in FORMS.items()]
        if figure.endswith("_ms"):
            ratio = "**our speed over compiled PyTorch's**"
            rows.append(row(ratio, lambda n, k=figure: results[f"{n} compiled"][k] / ours(n, k), ".2f"))
        if figure == "train_ms":
            share = "our share of the matrix-product peak"
            rows.append(
                row(share, lambda n: 1e3 * ours(n, "step_flops") / ours(n, "train_ms") / machine["peak_flops"], ".0%")
            )
        if figure == "bim_ms":
            cost = f"our BIM over {BIM_STEPS} bare gradients"
            rows.append(row(cost, lambda n: ours(n, "bim_ms") / BIM_STEPS / ours(n, "gradient_ms"), ".2f"))
        parts.append(_table([title, *MODELS], *rows))
    if "self" in (layers := results.get("layer memory", {})):
        rows = [row(FORMS[form], lambda head, f=form: layers[head][f], names=layers) for form in ("fast", "plain")]
        parts.append(_table(["one ConvCaps routing, temporary MB", "SR", "DR", "EM"], *rows))
    if variants := [name for name in VARIANTS if name in results]:
        rows = [row(name, results[name].__getitem__, names=("train_ms", "peak_mb")) for name in variants]
        parts.append(_table(["sr_jax", FIGURES["train_ms"], FIGURES["peak_mb"]], *rows))
    if "failed" not in (growth := results.get("data growth", {"failed": ""})):
        rows = [
            row(f"{int(count):,} images", growth[count].__getitem__, ".1f", ("seconds", "peak_mb")) for count in growth
        ]
        parts.append(_table(["reading class folders, 32×32", "s", "MB allocated"], *rows))
    return "\n\n".join(parts)
