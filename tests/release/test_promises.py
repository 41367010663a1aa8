"""What earlier releases stored still opens and goes on.

`pin.py` wrote the folders beside this file.
"""

import csv
import json
import sys
import tarfile
from pathlib import Path

import jax
import numpy as np
import pytest

import sr_jax
from sr_jax import config, data
from sr_jax.runs import Run, SweepFolder
from tests.release import pin
from tests.support import assert_close, cli, cli_json, last_state

RELEASES = sorted(file.parent.name for file in Path(__file__).parent.glob("*/stored.tar.xz"))


@pytest.fixture(params=RELEASES)
def release(request):
    return Path(__file__).parent / request.param


@pytest.fixture
def stored(release, tmp_path, monkeypatch):
    """Makes a copy of the release's stored work the working directory."""
    with tarfile.open(release / "stored.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["c24e6d2", "1c7989a"])
def later(request, tmp_path, monkeypatch):
    """The same, for the work that the first release could not do."""
    with tarfile.open(Path(__file__).parent / request.param / "later.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "own_stored", raising=False)


def written_arrays(folder):
    return {file.name: file.stat().st_mtime_ns for file in Path(folder).glob("results/attack*.npz")}


@pytest.mark.usefixtures("stored")
@pytest.mark.parametrize("folder", ["finished", "exported"])
def test_a_finished_run_gives_its_score(folder):
    before = Run(folder).status()["result"]
    now = cli_json("eval", folder)
    assert (now["accuracy"], now["weights"]) == (before["accuracy"], before["weights"])
    assert now["loss"] == pytest.approx(before["loss"], rel=1e-4)
    assert sr_jax.train(Run(folder).config(), folder)["best_epoch"] == before["best_epoch"]


@pytest.mark.slow
@pytest.mark.usefixtures("stored")
def test_stored_attacks_and_audits_are_reported_and_come_out_the_same(release):
    before = Run("finished").results("a")
    assert len(before) >= len(pin.EVALUATIONS)
    cli_json("report", "finished")
    for kind, key, column in (
        ("attack", "success_rate", "success"),
        ("audit", "robust_accuracy", "robust"),
    ):
        rows = csv.DictReader(
            Path(f"finished/report/{kind}s.csv").read_text(encoding="utf-8-sig").splitlines()
        )
        expected = sorted(
            100 * result[key] for name, result in before.items() if name.startswith(kind)
        )
        assert sorted(float(row[f"{column}_percent"]) for row in rows) == pytest.approx(expected)

    arrays = written_arrays("finished")
    finished = [cli(*words) for words in pin.EVALUATIONS]
    assert [command.code for command in finished] == [0] * len(finished)
    after = Run("finished").results("a")
    assert after.keys() == before.keys()
    for name, result in before.items():
        key = "success_rate" if name.startswith("attack") else "robust_accuracy"
        assert after[name][key] == result[key]
    # The first release stored too little for its attacks to be reused.
    if release.name != "85ec4b2":
        assert arrays
        assert written_arrays("finished") == arrays
    # An audit names each attack that it runs.
    assert not any(" at 16/255" in command.err for command in finished)


def assert_ends_as(workdir, unbroken):
    assert_close(
        *(
            np.concatenate([np.ravel(x) for x in jax.tree.leaves(last_state(w)["params"])])
            for w in (workdir, unbroken)
        ),
        1e-5,
    )
    for key in ("train_loss", "validation_loss", "learning_rate"):
        assert_close(
            *(np.array([row[key] for row in Run(w).metrics()]) for w in (workdir, unbroken)), 1e-5
        )
    assert (
        Run(workdir).status()["result"]["accuracy"] == Run(unbroken).status()["result"]["accuracy"]
    )


def resume(name, changes):
    flags = [f"--config.{field}={value}" for field, value in {**pin.TINY, **changes}.items()]
    finished = cli("--config=digits_sr", f"--workdir=unfinished/{name}", *flags)
    assert finished.code == 0, finished.err
    assert "after epoch 1" in finished.err
    assert "has changed" not in finished.err


@pytest.mark.slow
@pytest.mark.usefixtures("stored")
@pytest.mark.parametrize("name", pin.UNFINISHED)
def test_an_unfinished_run_ends_where_it_would_have(name):
    resume(name, pin.UNFINISHED[name])
    assert_ends_as(f"unfinished/{name}", f"unbroken/{name}")


@pytest.mark.slow
@pytest.mark.usefixtures("later")
@pytest.mark.parametrize("name", ["own_parts", "modern", "fine_tuned"])
def test_so_does_one_with_later_features(name):
    resume(name, pin.LATER_UNFINISHED[name])
    assert_ends_as(f"unfinished/{name}", f"unbroken/{name}")


@pytest.mark.slow
@pytest.mark.parametrize("later", ["c24e6d2"], indirect=True)
def test_a_run_with_copies_in_its_test_set_keeps_its_splits_and_is_scored_without_them(later):
    resume("copies", pin.LATER_UNFINISHED["copies"])
    resumed, unbroken = Run("unfinished/copies"), Run("unbroken/copies")
    assert resumed.data_info().fingerprints == unbroken.data_info().fingerprints
    assert_close(*(last_state(run.path)["params"] for run in (resumed, unbroken)), 1e-4)
    result = resumed.status()["result"]
    assert result["seen"] > 0
    assert result["examples"] + result["seen"] == unbroken.status()["result"]["examples"]


@pytest.mark.slow
@pytest.mark.parametrize("later", ["1c7989a"], indirect=True)
def test_a_run_that_kept_copies_together_keeps_its_splits(later):
    resume("copies", pin.LATER_UNFINISHED["copies"])
    assert_ends_as("unfinished/copies", "unbroken/copies")


@pytest.mark.slow
@pytest.mark.usefixtures("later")
def test_later_results_are_reused():
    (attack,) = Path("unbroken/own_parts/results").glob("*.npz")
    written, audits = attack.stat().st_mtime_ns, Run("source").results("audit")
    for words in pin.LATER_EVALUATIONS[:2]:
        cli_json(*words)
    assert [file.stat().st_mtime_ns for file in attack.parent.glob("*.npz")] == [written]
    assert Run("source").results("audit") == {
        name: {**result, "seen": 0} for name, result in audits.items()
    }
    assert cli_json("report", ".")["runs"] == 9


@pytest.mark.slow
@pytest.mark.usefixtures("stored")
def test_a_half_done_sweep_goes_on():
    runs = SweepFolder("sweep").named_runs()
    done = {
        name: run.metrics() for name, run in runs.items() if run.status()["state"] == "finished"
    }
    assert (len(done), len(runs)) == (2, 3)
    cli_json("sweep", "sweep.py", "--workdir=sweep")
    runs, expected = SweepFolder("sweep").named_runs(), SweepFolder("whole_sweep").named_runs()
    assert runs.keys() == expected.keys()
    # With their seconds.
    assert all(runs[name].metrics() == history for name, history in done.items())
    for name, run in runs.items():
        assert_ends_as(run.path, expected[name].path)
        assert run.results("a").keys() == expected[name].results("a").keys()


@pytest.mark.usefixtures("stored")
def test_prepared_data_is_read_as_it_is(capsys):
    files = {
        file: file.stat().st_mtime_ns for file in Path("prepared").rglob("*") if file.is_file()
    }
    data_set = data.load(
        config.load("cifar10_sr", {"data.path": "data/cifar10", "data.cache": "prepared"})
    )
    assert data_set.info.fingerprints == json.loads(Path("prepared.json").read_text())
    assert "Preparing" not in capsys.readouterr().err
    assert files
    assert all(file.stat().st_mtime_ns == written for file, written in files.items())
