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

RESULTS, PAGE = (
    Path(__file__).with_name("census.json"),
    Path(__file__).parents[2] / "docs/kernels.md",
)
BATCH = 64
IMPLEMENTATIONS, DTYPES = ("fast", "pallas"), ("float32", "bfloat16")
_STEP_COLUMNS = {"moved_mb": "MB moved", "launches": "launches", "temporary_mb": "temporary MB"}
_KERNEL_COLUMNS = {"registers": "registers", "shared_kb": "shared KB", "read_mb": "MB read"}
Row = dict[str, Any]


def measure(card: str, model: str, implementation: str, dtype: str, heaviest: int = 0) -> Row:
    """The counts for one train step, including augmentation and the optimiser.

    `model` is in PAPER, or a config.
    """
    changes = {
        "train.batch_size": BATCH,
        "model.implementation": implementation,
        "model.dtype": dtype,
    }
    if model in PAPER:
        changes["model.head"], changes["model.depth"] = PAPER[model].head, PAPER[model].depth
    resolved = resolve(config.load("cifar10_sr" if model in PAPER else model, changes))
    device, steps = census_cards.device(card), platforms.ACCELERATOR.steps_per_dispatch
    info = open_source(resolved).info
    channels, images = info.shape[2], steps * BATCH
    info = dataclasses.replace(
        info, mean=(0.5,) * channels, std=(0.25,) * channels, examples={"train": images}
    )
    with platforms.tracing_for("gpu"):
        task = task_of(resolved, network_of(resolved, info), info)
        *inputs, _ = task.input_shapes(BATCH)
    data = Examples(
        np.zeros((images, *(info.stored_shape or info.shape)), np.uint8), np.zeros(images, np.int32)
    )
    inputs += jax.eval_shape(lambda: (data, np.zeros((steps, BATCH), np.int32)))
    dispatch = on_one_device(
        functools.partial(task.steps_on_device, steps), device, donate_argnums=(0, 1)
    )
    jaxpr, compiled, report = census_cards.compile_for(card, dispatch, *inputs)
    launches, moved, waits = census_cards.count(compiled.as_text())
    for name, size in moved.most_common(heaviest):
        print(
            f"{size / steps / 1e6:8.1f} MB {launches[name] / steps:5.1f} × {name}", file=sys.stderr
        )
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


def _table(labels: list[str], columns: dict[str, str], rows: list[Row]) -> str:
    """Rows that have the same labels share a line, with columns for each card."""
    lines: dict[tuple[str, ...], Row] = {}
    for row in rows:
        line = lines.setdefault(
            tuple(row[label] for label in labels), {label: row[label] for label in labels}
        )
        line |= {f"{row['card'].upper()} {title}": row[key] for key, title in columns.items()}
    return tabulate(lines.values(), "keys", "pipe", intfmt=",")


def render(results: dict[str, Any]) -> str:
    """The results as Markdown."""
    steps = results["steps"]
    kernels = [row | kernel for row in steps for kernel in row["kernels"]]
    parts = [
        f"One train step at batch {BATCH}, compiled by JAX {results['jax']} for: "
        f"{results['device']}.",
        _table(["model", "implementation", "dtype"], _STEP_COLUMNS, steps),
        "In all these steps together, the host waits for the device "
        f"{sum(x['host_waits'] for x in steps)} times, and the kernels spill "
        f"{sum(x['spilled_bytes'] for x in kernels)} bytes of registers.",
    ]
    if conv_caps := [
        x for x in kernels if x["dtype"] == "float32" and x["kernel"].endswith("_288")
    ]:
        parts += ["One call of each kernel of the ConvCaps layer, in float32:"]
        parts += [_table(["model", "kernel", "calls"], _KERNEL_COLUMNS, conv_caps)]
    return "\n\n".join(parts)


def store(row: Row) -> None:
    """Adds `row` to census.json and the docs. Rows from another version of JAX are dropped."""

    def place(x: Row) -> tuple[Any, ...]:
        return (
            list(PAPER).index(x["model"]),
            x["implementation"],
            DTYPES.index(x["dtype"]),
            list(CARDS).index(x["card"]),
        )

    stored = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    rows = {
        place(x): x
        for x in [*(stored["steps"] if stored.get("jax") == jax.__version__ else []), row]
    }
    results = _results([rows[key] for key in sorted(rows)])
    RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    tables = f"<!-- results -->\n{render(results)}\n<!-- end -->"
    PAGE.write_text(
        re.sub(
            "<!-- results -->.*<!-- end -->", lambda _: tables, PAGE.read_text(), flags=re.DOTALL
        )
    )


def _results(steps: list[Row]) -> dict[str, Any]:
    return {
        "device": ", ".join(dict.fromkeys(CARDS[x["card"]] for x in steps)),
        "jax": jax.__version__,
        "steps": steps,
    }


def main() -> None:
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
    flags, steps = parser.parse_args(), []
    if flags.store and not set(flags.only or ()) <= set(PAPER):
        parser.error("--store takes only the default models")
    for card, model in itertools.product(flags.card or ["h100"], flags.only or PAPER):
        implementations = flags.implementation or (
            ["fast"] if model == "AvgPool" else IMPLEMENTATIONS
        )
        for form in itertools.product(implementations, flags.dtype or DTYPES):
            # Each row gets a new process, because ptxas reports on a kernel only when a process
            # first compiles it.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                steps.append(fresh.submit(measure, card, model, *form, flags.heaviest).result())
            print(
                *(value for key, value in steps[-1].items() if key != "kernels"),
                file=sys.stderr,
                flush=True,
            )
            if flags.store:
                store(steps[-1])
    print(json.dumps(_results(steps), indent=1) if flags.json else render(_results(steps)))


if __name__ == "__main__":
    main()
