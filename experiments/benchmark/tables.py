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
    return [
        "sr_jax",
        *["python"] * (machine["platform"] == "cpu"),
        *["torch"] * bool(machine["torch"]),
    ]


def is_complete(results: Results, name: str, task: str) -> bool:
    """Whether every side that can run on the machine has timed this."""
    found = results["models"].get(name, {}).get(task, {})
    return all("step_ms" in found.get(side, {}) for side in sides(results["machine"]))


def _figure(found: Results, side: str, key: str) -> str:
    """It is empty if that side has failed, or is not there."""
    value = found.get(side, {}).get(key)
    return "" if value is None else f"{value:,.{1 if key == 'step_ms' else 0}f}"


def _ratio(found: Results, side: str) -> str:
    ours, theirs = (found.get(name, {}).get("step_ms") for name in (side, "torch"))
    return f"{theirs / ours:.2f}" if ours and theirs else ""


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
    ]
    rows = []
    for name in CASES:
        for task in TASKS:
            if found := results["models"].get(name, {}).get(task):
                times = [_figure(found, side, "step_ms") for side in ("sr_jax", "torch")]
                memory = [
                    _figure(found, side, "peak_mb") if has_memory else ""
                    for side in ("sr_jax", "torch")
                ]
                rows.append(
                    [name, task, *times, _ratio(found, "sr_jax"), _ratio(found, "python"), *memory]
                )
    return _table([*header, "sr_jax, peak MB", "PyTorch, peak MB"], rows, 2, results["machine"])


def short_table(results: Results) -> str:
    """The ratios for the paper's models, and the machine."""
    names = [name for name in PAPER if name in results["models"]]
    rows = [
        [task, *(_ratio(results["models"][name].get(task, {}), "sr_jax") for name in names)]
        for task in TASKS
    ]
    return _table(
        ["speed over PyTorch", *names], [row for row in rows if any(row[1:])], 1, results["machine"]
    )


def _table(header: list[str], rows: list[list[str]], labels: int, machine: Results) -> str:
    """The first columns are `labels`. A column with no figure is left out."""
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    lines = list(zip(*columns, strict=True))
    lines.insert(1, ("---",) * labels + ("---:",) * (len(columns) - labels))
    baseline = (
        f"PyTorch {machine['torch']} with `torch.compile`" if machine["torch"] else "no PyTorch"
    )
    commit = f"; commit {machine['commit']}" if machine["commit"] else ""
    caption = f"{machine['hardware']}; JAX {machine['jax']}; {baseline}{commit}."
    return "\n".join([*(f"| {' | '.join(line)} |" for line in lines), "", caption])


def pages() -> dict[Path, str]:
    """What each page should hold, with the stored results between `<!-- speed -->` and `<!-- end
    -->`.
    """
    stored = [json.loads(file.read_text()) for file in STORED if file.exists()]
    filled = {}
    for name, table in (("docs/speed.md", full_table), ("README.md", short_table)):
        page, text = (
            HERE.parents[1] / name,
            "".join(f"\n{table(results)}\n\n" for results in stored),
        )
        before, after = re.split(
            r"<!-- speed -->.*?<!-- end -->", page.read_text(encoding="utf-8"), flags=re.DOTALL
        )
        filled[page] = f"{before}<!-- speed -->\n{text}<!-- end -->{after}"
    return filled


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, encoding="utf-8")
