"""The tables of docs/zoo.md, from the results of the sweeps `zoo` and `routings`."""

import statistics
from pathlib import Path

from markdown_table import percent_interval, table
from sr_jax import config, routing
from sr_jax.intervals import wilson
from sr_jax.runs import Run, SweepFolder

PUBLISHED = {
    "mnist_capsnet": ("Sabour, Frosst and Hinton, 2017", "0.25"),
    "smallnorb_matrix": ("Hinton, Sabour and Frosst, 2018", "1.8"),
    "smallnorb_smallnet": ("Hahn, Pyeon and Kim, 2019", "none"),
    "smallnorb_variational": ("Ribeiro, Leontidis and Kollias, 2020", "1.55†"),
    "cifar10_inverted": ("Tsai et al., 2020", "14.83†"),
    "smallnorb_efficient": ("Mazzia, Salvetti and Chiaberge, 2021", "2.54†"),
}
"""Each config's paper, and the test error that it gives, in percent."""


def networks_table(folder: Path) -> str:
    """Each published network beside our run of it."""
    runs = _by_head(folder)
    rows = []
    for name, (paper, error) in PUBLISHED.items():
        run = runs[config.load(name).model.head]
        result = run.status()["result"]
        train = run.config().train
        minutes = sum(epoch["train_seconds"] for epoch in run.metrics()) / 60
        rows.append(
            [
                f"[`{name}`](../configs/{name}.py)",
                paper,
                f"{result['parameters']:,}",
                error,
                _percent(1 - result["accuracy"], result["examples"]),
                f"{result['examples']:,}",
                f"{train.epochs} × {run.data_info().examples['train']:,}",
                f"{minutes:.0f}",
            ]
        )
    columns = [
        "config",
        "paper",
        "parameters",
        "its error, %",
        "our error, %",
        "test images",
        "epochs × images",
        "minutes",
    ]
    return table(columns, rows)


def routings_table(folder: Path) -> str:
    """Each routing's accuracy, cost and audit."""
    runs = _by_head(folder)
    rows = []
    for head in routing.BUILT_IN:
        run = runs[head]
        result = run.status()["result"]
        (audit,) = run.results("audit").values()
        seconds = statistics.median(epoch["train_seconds"] for epoch in run.metrics())
        rows.append(
            [
                f"`{head}`",
                f"{result['parameters']:,}",
                f"{seconds:.1f}",
                _percent(result["accuracy"], result["examples"]),
                _percent(audit["robust_accuracy"], audit["examples"]),
                "yes" if audit["warnings"] else "no",
            ]
        )
    columns = [
        "`model.head`",
        "parameters",
        "seconds an epoch",
        "accuracy, %",
        "under the audit, %",
        "signs of masked gradients",
    ]
    return table(columns, rows)


def _by_head(folder: Path) -> dict[str, Run]:
    return {run.config().model.head: run for run in SweepFolder(folder).named_runs().values()}


def _percent(share: float, examples: int) -> str:
    """The share in percent, and its Wilson interval."""
    low, high = wilson(share, examples)
    return percent_interval(share, low, high, decimals=2)
