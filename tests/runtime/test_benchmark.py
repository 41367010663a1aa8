"""The logic of the benchmark and of the check of a card. Nothing here depends on a timing."""

import importlib
import json
import os
import subprocess
import sys

import psutil
import pytest

from tests.support import ROOT

FOLDER = ROOT / "experiments/benchmark"
TOY = """
import os, sys, time
folder, name, *turns = sys.argv[1:]
open(f"{folder}/{name}.pid", "w").write(str(os.getpid()))
for turn in turns:
    if turn == "fail":
        sys.exit("out of memory")
    print("a line that is not for the clock")
    print(f"epoch of {turn} steps", flush=True)
time.sleep(600)
"""
MACHINE = {"platform": "cpu", "hardware": "2 cores", "jax": "1", "torch": "2", "commit": None}


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return importlib.import_module


@pytest.fixture
def jobs(load, tmp_path):
    """Makes a job for each name, which reports these numbers of steps and then hangs."""
    command = [sys.executable, "-c", TOY, str(tmp_path)]
    return lambda **turns: {
        name: load("turns").Job([*command, name, *t.split()], {}) for name, t in turns.items()
    }


def test_a_turn_is_timed_from_outside_and_a_failure_is_a_result(load, jobs, tmp_path, monkeypatch):
    turns, ticks = load("turns"), iter(range(100))
    # A turn takes 1 s.
    monkeypatch.setattr(turns, "time", type("Clock", (), {"monotonic": lambda: next(ticks)}))
    results = turns.measure(jobs(a="1 10 2 4", b="1 fail"), 3)
    assert (results["a"]["turns_ms"], results["a"]["step_ms"]) == ([100, 500, 250], 250)
    assert results["a"]["peak_mb"] > 1
    assert results["b"] == {"failed": "out of memory"}
    assert not psutil.pid_exists(int((tmp_path / "a.pid").read_text()))


def test_a_job_that_hangs_ends_at_the_deadline(load, jobs):
    assert load("turns").measure(jobs(a=""), 3, deadline=0) == {"a": {"failed": "the time was up"}}


def test_a_table_shows_only_what_was_measured(load):
    tables, ours = load("tables"), {"step_ms": 100, "peak_mb": 700}
    both = {"steps": 9, "sr_jax": ours, "python": {"step_ms": 125}}
    models = {
        "DR-1": {"training": {**both, "torch": {"failed": "out of memory"}}},
        "SR-1": {"training": {**both, "torch": {"step_ms": 150, "peak_mb": 600}}},
    }
    results = {"machine": MACHINE, "models": models}
    assert tables.short_table(results).splitlines()[:4:2] == [
        "| speed over PyTorch | SR-1 |",
        "| training | 1.50 |",
    ]
    assert (
        tables.full_table(results).splitlines()[2]
        == "| SR-1 | training | 100.0 | 150.0 | 1.50 | 1.20 | 700 | 600 |"
    )
    assert [tables.is_complete(results, name, "training") for name in ("SR-1", "DR-1", "EM-1")] == [
        True,
        False,
        False,
    ]
    assert not tables.is_complete(results, "SR-1", "attack")
    alone = {
        "machine": {**MACHINE, "platform": "gpu", "torch": None},
        "models": {"SR-1": {"training": both}},
    }
    assert "PyTorch," not in tables.full_table(alone)


def test_the_pages_have_the_stored_results(load):
    for page, text in load("tables").pages().items():
        assert page.read_text(encoding="utf-8") == text, "run experiments/benchmark/tables.py"


def test_a_part_that_fails_does_not_stop_the_rest(load, tmp_path, monkeypatch):
    gpu_check, results = load("gpu_check"), {"machine": MACHINE, "checks": {}}
    (tmp_path / "gpu_parts.py").write_text(
        "import os, sys\nos._exit(9) if sys.argv[2] == 'dies' else print('{}')"
    )
    monkeypatch.setattr(gpu_check.run, "HERE", tmp_path)
    gpu_check.check(
        results, ["dies", "works"], gpu_check.time.monotonic() + 600, tmp_path / "out.json"
    )
    stored = json.loads((tmp_path / "out.json").read_text())["checks"]
    assert (stored["dies"]["failed"], list(stored["works"])) == ("exit code 9: ", ["seconds"])


def test_packed_dependencies_need_no_environment(load, tmp_path, monkeypatch):
    packed = load("packed")
    monkeypatch.setattr(packed, "FOLDER", tmp_path / "packed")
    assert not {"jax", "numpy", "tensorflow-datasets"} & set(packed.pack())
    environment = {**os.environ, "PYTHONPATH": str(packed.FOLDER)}
    code = "import absl, cloudpickle, humanize, lazy_loader, platformdirs, tabulate, tqdm"
    assert subprocess.run([sys.executable, "-S", "-c", code], env=environment).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("part", ["kernels self float32", "train avgpool"])
def test_the_check_of_a_card_runs_on_a_cpu(part, tmp_path):
    out = tmp_path / "out.json"
    command = [
        sys.executable,
        FOLDER / "gpu_check.py",
        f"--only={part}",
        "--torch-python=false",
        f"--out={out}",
    ]
    finished = subprocess.run(
        command, capture_output=True, text=True, env={**os.environ, "JAX_PLATFORMS": "cpu"}
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert f"{part}: passed" in finished.stdout
