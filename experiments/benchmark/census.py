"""Compiles the train step for a GPU that need not be here, and counts what it would do.

These are not timings.

With --store, each result replaces the matching row of census.json, and the tables in
docs/kernels.md are rewritten.
"""

import argparse
import dataclasses
import functools
import itertools
import json
import multiprocessing
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tabulate import tabulate

import census_cards
import census_kernels
from cases import PAPER
from census_cards import CARDS
from sr_jax import config
from sr_jax.building.defaults import resolve
from sr_jax.building.network import network_of
from sr_jax.building.training_task import task_of
from sr_jax.data import Examples, open_source
from sr_jax.kernels import platforms
from sr_jax.runtime.devices import on_one_device

RESULTS = Path(__file__).with_name("census.json")
PAGE = Path(__file__).parents[2] / "docs/kernels.md"
BATCH = 64
IMPLEMENTATIONS = ("fast", "pallas")
DTYPES = ("float32", "bfloat16")
_STEP_COLUMNS = {"moved_mb": "MB moved", "launches": "launches", "temporary_mb": "temporary MB"}
_KERNEL_COLUMNS = {"registers": "registers", "shared_kb": "shared KB", "read_mb": "MB read"}
Row = dict[str, Any]


def measure(card: str, model: str, implementation: str, dtype: str, heaviest: int = 0) -> Row:
    """The counts for one train step, including augmentation and the optimiser.

    `model` is in PAPER, or a config.
    """
    resolved = _config(model, implementation, dtype)
    device = census_cards.device(card)
    steps = platforms.ACCELERATOR.steps_per_dispatch
    dispatch, inputs = _train_steps(resolved, steps, device)
    jaxpr, compiled, report = census_cards.compile_for(card, dispatch, *inputs)
    launches, moved, waits = census_cards.count(compiled.as_text())
    for name, size in moved.most_common(heaviest):
        megabytes = size / steps / 1e6
        print(f"{megabytes:8.1f} MB {launches[name] / steps:5.1f} × {name}", file=sys.stderr)
    return {
        "card": card,
        "model": model,
        "implementation": implementation,
        "dtype": dtype,
        "launches": round(launches.total() / steps),
        "moved_mb": round(moved.total() / steps / 1e6),
        "temporary_mb": round(compiled.memory_analysis().temp_size_in_bytes / 1e6),
        "host_waits": waits,
        "kernels": census_kernels.describe(jaxpr, report, device),
    }


def _config(model: str, implementation: str, dtype: str) -> config.Config:
    changes = {
        "train.batch_size": BATCH,
        "model.implementation": implementation,
        "model.dtype": dtype,
    }
    if model not in PAPER:
        return resolve(config.load(model, changes))
    changes |= {"model.head": PAPER[model].head, "model.depth": PAPER[model].depth}
    return resolve(config.load("cifar10_sr", changes))


def _train_steps(resolved: config.Config, steps: int, device: Any) -> tuple[Any, list[Any]]:
    """The jitted function that does `steps` train steps, and the shapes of its arguments."""
    info = open_source(resolved).info
    channels = info.shape[2]
    images = steps * BATCH
    info = dataclasses.replace(
        info, mean=(0.5,) * channels, std=(0.25,) * channels, examples={"train": images}
    )
    with platforms.tracing_for("gpu"):
        task = task_of(resolved, network_of(resolved, info), info)
        *inputs, _ = task.input_shapes(BATCH)
    image_shape = info.stored_shape or info.shape
    data = Examples(np.zeros((images, *image_shape), np.uint8), np.zeros(images, np.int32))
    inputs += jax.eval_shape(lambda: (data, np.zeros((steps, BATCH), np.int32)))
    run_steps = functools.partial(task.steps_on_device, steps)
    return on_one_device(run_steps, device, donate_argnums=(0, 1)), inputs


def _table(labels: list[str], columns: dict[str, str], rows: list[Row]) -> str:
    """Rows that have the same labels share a line, with columns for each card."""
    lines: dict[tuple[str, ...], Row] = {}
    for row in rows:
        named = {label: row[label] for label in labels}
        line = lines.setdefault(tuple(named.values()), named)
        line |= {f"{row['card'].upper()} {title}": row[key] for key, title in columns.items()}
    return tabulate(lines.values(), "keys", "pipe", intfmt=",")


def render(results: dict[str, Any]) -> str:
    """The results as Markdown."""
    steps = results["steps"]
    kernels = [row | kernel for row in steps for kernel in row["kernels"]]
    waits = sum(row["host_waits"] for row in steps)
    spilled = sum(kernel["spilled_bytes"] for kernel in kernels)
    parts = [
        f"One train step at batch {BATCH}, compiled by JAX {results['jax']} for: "
        f"{results['device']}.",
        _table(["model", "implementation", "dtype"], _STEP_COLUMNS, steps),
        f"In all these steps together, the host waits for the device {waits} times, and the "
        f"kernels spill {spilled} bytes of registers.",
    ]
    in_float32 = [kernel for kernel in kernels if kernel["dtype"] == "float32"]
    # A ConvCaps layer has 288 children: 32 capsules at each place of a 3×3 window.
    conv_caps = [kernel for kernel in in_float32 if kernel["kernel"].endswith("_288")]
    if conv_caps:
        parts.append("One call of each kernel of the ConvCaps layer, in float32:")
        parts.append(_table(["model", "kernel", "calls"], _KERNEL_COLUMNS, conv_caps))
    return "\n\n".join(parts)


def store(row: Row) -> None:
    """Adds `row` to census.json and the docs. Rows from another version of JAX are dropped."""
    stored = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    old_rows = stored["steps"] if stored.get("jax") == jax.__version__ else []
    rows = {_place(old_row): old_row for old_row in old_rows}
    rows[_place(row)] = row
    results = _results([rows[place] for place in sorted(rows)])
    RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    tables = f"<!-- results -->\n{render(results)}\n<!-- end -->"
    old_tables = re.compile("<!-- results -->.*<!-- end -->", re.DOTALL)
    PAGE.write_text(old_tables.sub(lambda _: tables, PAGE.read_text()))


def _place(row: Row) -> tuple[int, str, int, int]:
    """What tells a row from the others, and sorts it among them."""
    return (
        list(PAPER).index(row["model"]),
        row["implementation"],
        DTYPES.index(row["dtype"]),
        list(CARDS).index(row["card"]),
    )


def _results(steps: list[Row]) -> dict[str, Any]:
    cards = dict.fromkeys(CARDS[row["card"]] for row in steps)
    return {"device": ", ".join(cards), "jax": jax.__version__, "steps": steps}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="The first four options may be repeated."
    )
    parser.add_argument("--card", action="append", choices=CARDS, help="default: h100")
    parser.add_argument(
        "--only", action="append", help=f"a config, or one of the default ones: {', '.join(PAPER)}"
    )
    parser.add_argument("--implementation", action="append", choices=(*IMPLEMENTATIONS, "plain"))
    parser.add_argument("--dtype", action="append", choices=DTYPES)
    parser.add_argument(
        "--heaviest",
        type=int,
        default=0,
        metavar="N",
        help="list the N operations that move the most",
    )
    parser.add_argument(
        "--json", action="store_true", help="print JSON, which has more about each kernel"
    )
    parser.add_argument(
        "--store", action="store_true", help="update census.json and docs/kernels.md"
    )
    flags = parser.parse_args()
    if flags.store and not set(flags.only or ()) <= set(PAPER):
        parser.error("--store takes only the default models")
    return flags


def main() -> None:
    flags = _arguments()
    steps = []
    for card, model in itertools.product(flags.card or ["h100"], flags.only or PAPER):
        usual_implementations = ["fast"] if model == "AvgPool" else IMPLEMENTATIONS
        implementations = flags.implementation or usual_implementations
        for form in itertools.product(implementations, flags.dtype or DTYPES):
            # Each row gets a new process, because ptxas reports on a kernel only when a process
            # first compiles it.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                row = fresh.submit(measure, card, model, *form, flags.heaviest).result()
            steps.append(row)
            summary = [value for key, value in row.items() if key != "kernels"]
            print(*summary, file=sys.stderr, flush=True)
            if flags.store:
                store(row)
    results = _results(steps)
    print(json.dumps(results, indent=1) if flags.json else render(results))


if __name__ == "__main__":
    main()
