import json

import fsspec
import pytest
from etils import epath

import sr_jax
from sr_jax.learning import Trainer
from sr_jax.runs import Run, SweepFolder
from sr_jax.runtime import buckets, locks
from tests.report.folders import finished
from tests.support import cli, cli_json, finish, refusal, start, tiny_config
from tests.sweep.test_sweep import write_sweep


def begun(path, seconds, **changes):
    """A run of 10 epochs that has done one for each of `seconds`."""
    run = finished(path, changes={"train.epochs": 10, **changes})
    run.set_status("unfinished")
    run.write_metrics(
        [{"epoch": n, "validation_accuracy": 0.5, "seconds": s} for n, s in enumerate(seconds, 1)]
    )
    return run


def test_a_training_run_is_running_and_goes_on_undisturbed(tmp_path):
    states = []
    result = sr_jax.train(
        tiny_config(), tmp_path, on_epoch=lambda _: states.append(cli_json("status", tmp_path))
    )
    assert [state["runs"][0]["state"] for state in states] == ["running", "running"]
    (run,) = cli_json("status", tmp_path)["runs"]
    assert (run["state"], run["epoch"], run["accuracy"]) == ("finished", 2, result["accuracy"])
    assert run["latest"] == Run(tmp_path).metrics()[-1]


def test_every_state_and_the_time_left(tmp_path):
    finished(tmp_path / "done")
    live, _ = begun(tmp_path / "live", [99, 2, 2]), begun(tmp_path / "killed", [99, 4])
    begun(tmp_path / "nan", [5]).set_status("diverged", message="The loss is not finite.")
    Run(tmp_path / "broken").set_status("failed", message="No such data.")
    (begun(tmp_path / "damaged", []).path / "metrics.jsonl").write_text("{")
    models = {"live": "a", "twin": "a", "new": "b"}
    SweepFolder(tmp_path).write_plan(
        [{"name": name, "epochs": 10, "model": m} for name, m in models.items()]
    )
    with live.lock():
        result, text = cli_json("status", tmp_path), cli("status", tmp_path).out
    assert {
        run["name"]: (run["state"], run["seconds_left"], run["is_guessed"])
        for run in result["runs"]
    } == {
        "done": ("finished", None, False),
        "live": ("running", 14, False),
        "killed": ("stopped", 32, False),
        "nan": ("diverged", None, False),
        "broken": ("failed", None, False),
        "damaged": ("unreadable", None, False),
        "twin": ("not started", 20, False),
        "new": ("not started", pytest.approx(110 / 3), True),
    }
    assert result["seconds_left"] == pytest.approx(66 + 110 / 3)
    assert all(
        part in text for part in ("3/10", "broken: No such data.", "2 not started", "About 0:01:43")
    )
    assert "no runs" in refusal("status", tmp_path / "nothing")


def test_a_sweep_shows_the_runs_that_wait_also_in_other_shards(tmp_path, monkeypatch):
    seen = []

    def look(*_):
        seen.append(cli_json("status", tmp_path / "out"))
        raise KeyboardInterrupt

    monkeypatch.setattr(Trainer, "epoch", look)
    assert cli(*write_sweep(tmp_path, "seeds=3"), "--shard=1/3").code == 130
    assert [run["state"] for run in seen[0]["runs"]] == ["not started", "running", "not started"]
    assert seen[0]["seconds_left"] is None


def test_a_killed_process_is_not_live(tmp_path):
    script = """
import time
from etils import epath
from sr_jax.runtime import locks
with locks.exclusive(epath.Path(".")):
    print("locked", flush=True)
    time.sleep(600)
"""
    process = start(python=("-c", script), cwd=tmp_path)
    try:
        assert process.stdout.readline() == "locked\n"
        assert locks.is_held(epath.Path(tmp_path))
    finally:
        process.kill()
        process.communicate()
    assert not locks.is_held(epath.Path(tmp_path))


def test_in_a_bucket_the_lease_shows_a_live_run(monkeypatch):
    memory, folder = fsspec.filesystem("memory"), epath.Path("gs://bucket/status")
    monkeypatch.setattr(fsspec, "filesystem", lambda *_, **__: memory)
    monkeypatch.setattr(buckets, "LEASE_SETTLE_SECONDS", 0)
    assert not locks.is_held(folder)
    with buckets.Lease(folder / ".lock"):
        assert locks.is_held(folder)
        monkeypatch.setattr(buckets, "LEASE_SECONDS", 0)
        assert not locks.is_held(folder)


def test_status_writes_nothing_and_needs_neither_an_accelerator_nor_the_users_code(
    tmp_path, monkeypatch
):
    begun(tmp_path / "run", [1], **{"model.head": "payload:Routing"})
    (tmp_path / "payload.py").write_text("raise SystemExit(3)")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    before = {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*")}
    script = """
import jax, sr_jax.main
sr_jax.main.run(["status", "run", "--json"], owns_process=True)
jax.config.update("jax_num_cpu_devices", 3)  # JAX refuses this once it has started.
"""
    printed = finish(start(python=("-c", script), cwd=tmp_path)).out
    assert json.loads(printed)["runs"][0]["state"] == "stopped"
    assert {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*")} == before
