"""The benchmark's results as Markdown.

As a script, it writes the stored results into docs/speed.md and the README.

The stored results are `cpu.json` in this folder, from run.py, and `gpu.json`, from gpu_check.py, if
there is one.
"""

import json
import re
from pathlib import Path
from typing import Any

from cases import CASES, PAPER, TASKS

HERE = Path(__file__).resolve().parent
STORED = (HERE / "cpu.json", HERE / "gpu.json")

Results = dict[str, Any]


def sides(machine: Results) -> list[str]:
    """What is timed on a machine.

    `python` is sr_jax in a process that nothing has set up, which matters on a CPU.
    """
    names = ["sr_jax"]
    if machine["platform"] == "cpu":
        names.append("python")
    if machine["torch"]:
        names.append("torch")
    return names


def is_complete(results: Results, name: str, task: str) -> bool:
    """Whether every side that can run on the machine has timed this."""
    timings = _timings(results, name, task)
    return all("step_ms" in timings.get(side, {}) for side in sides(results["machine"]))


def _timings(results: Results, name: str, task: str) -> Results:
    """What each side measured for a model and a task. It is empty if that has not been run."""
    return results["models"].get(name, {}).get(task, {})


def _figure(timings: Results, side: str, key: str) -> str:
    """One cell of a table. It is empty if that side has failed, or is not there."""
    value = timings.get(side, {}).get(key)
    if value is None:
        return ""
    return f"{value:,.1f}" if key == "step_ms" else f"{value:,.0f}"


def _ratio(timings: Results, side: str) -> str:
    """The side's speed over PyTorch's. It is empty unless both were timed."""
    side_ms = timings.get(side, {}).get("step_ms")
    torch_ms = timings.get("torch", {}).get("step_ms")
    return f"{torch_ms / side_ms:.2f}" if side_ms and torch_ms else ""


def full_table(results: Results) -> str:
    """A row for each model and task, and the machine."""
    has_memory = results["machine"]["platform"] == "cpu"  # Elsewhere the host's memory says little.
    header = [
        "model",
        "task",
        "sr_jax, ms",
        "PyTorch, ms",
        "speed over PyTorch",
        "the same from Python",
        "sr_jax, peak MB",
        "PyTorch, peak MB",
    ]
    rows = []
    for name in CASES:
        for task in TASKS:
            timings = _timings(results, name, task)
            if not timings:
                continue
            times = [_figure(timings, side, "step_ms") for side in ("sr_jax", "torch")]
            ratios = [_ratio(timings, side) for side in ("sr_jax", "python")]
            memory = ["", ""]
            if has_memory:
                memory = [_figure(timings, side, "peak_mb") for side in ("sr_jax", "torch")]
            rows.append([name, task, *times, *ratios, *memory])
    return _table(header, rows, results["machine"], labels=2)


def short_table(results: Results) -> str:
    """The ratios for the paper's models, and the machine."""
    names = [name for name in PAPER if name in results["models"]]
    rows = []
    for task in TASKS:
        ratios = [_ratio(_timings(results, name, task), "sr_jax") for name in names]
        if any(ratios):
            rows.append([task, *ratios])
    return _table(["speed over PyTorch", *names], rows, results["machine"], labels=1)


def _table(header: list[str], rows: list[list[str]], machine: Results, labels: int) -> str:
    """A table whose first `labels` columns are text. A column with no figure is left out."""
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    lines = list(zip(*columns, strict=True))
    alignments = ("---",) * labels + ("---:",) * (len(columns) - labels)
    lines.insert(1, alignments)
    table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return f"{table}\n\n{_caption(machine)}"


def _caption(machine: Results) -> str:
    parts = [machine["hardware"], f"JAX {machine['jax']}"]
    if machine["torch"]:
        parts.append(f"PyTorch {machine['torch']} with `torch.compile`")
    else:
        parts.append("no PyTorch")
    if machine["commit"]:
        parts.append(f"commit {machine['commit']}")
    return "; ".join(parts) + "."


def pages() -> dict[Path, str]:
    """What each page should hold.

    The stored results go between `<!-- speed -->` and `<!-- end -->`.
    """
    stored = [json.loads(file.read_text()) for file in STORED if file.exists()]
    filled = {}
    for name, table in (("docs/speed.md", full_table), ("README.md", short_table)):
        page = HERE.parents[1] / name
        old_text = page.read_text(encoding="utf-8")
        before, after = re.split(r"<!-- speed -->.*?<!-- end -->", old_text, flags=re.DOTALL)
        tables = "".join(f"\n{table(results)}\n\n" for results in stored)
        filled[page] = f"{before}<!-- speed -->\n{tables}<!-- end -->{after}"
    return filled


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, encoding="utf-8")
