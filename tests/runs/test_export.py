import shutil

import numpy as np
import pytest

import sr_jax
from sr_jax.runs import Run, checkpoints
from sr_jax.runs.same_config import require_same_config
from tests.support import cli_json, flags, last_state, refusal


def test_an_export_is_the_same_model_without_what_is_private(run, tmp_path):
    original = Run(run)
    private = sr_jax.config.with_values(
        original.config(), {"data.cache": tmp_path, "data.mirror": "http://private"}
    )
    original.create(private, original.data_info(), original.environment())
    cli_json("attack", run, "--eps=0.1", "--limit=64", "--save-images")
    copy = Run(cli_json("export", run, tmp_path / "copy")["workdir"])

    assert sr_jax.load(copy.path).fingerprint() == sr_jax.load(run).fingerprint()
    assert (set(last_state(copy.path)), copy.metrics()) == (
        {"params", "batch_stats"},
        original.metrics(),
    )
    stored = b"".join(
        file.read_bytes() for file in (tmp_path / "copy").rglob("*") if file.is_file()
    )
    assert not any(secret in stored for secret in (bytes(tmp_path), b"http://private", b"\x89PNG"))
    ((name, result),) = copy.results("attack").items()
    assert result == {**original.result(name), "has_images": False}
    assert max(array.ndim for array in copy.arrays(name).values()) == 1
    np.testing.assert_array_equal(
        copy.arrays(name)["succeeded"], original.arrays(name)["succeeded"]
    )
    assert cli_json("report", copy.path)["runs"] == 1


def test_an_export_without_weights_and_its_completion(run, tmp_path):
    cli_json("export", run, tmp_path / "copy", "--no-weights")
    assert not (tmp_path / "copy/checkpoints").exists()
    assert "no weights" in refusal("eval", tmp_path / "copy")
    cli_json("export", run, tmp_path / "copy")
    assert sr_jax.load(tmp_path / "copy").fingerprint() == Run(run).weights()


def test_an_export_that_was_cut_short_goes_on(run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "save", lambda *arguments: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            cli_json("export", run, tmp_path / "copy")
    cli_json("export", run, tmp_path / "copy")
    assert sr_jax.load(tmp_path / "copy").fingerprint() == Run(run).weights()


def test_an_export_overwrites_no_other_run(run, tmp_path):
    other = Run(shutil.copytree(run, tmp_path / "study/other"))
    other.set_status("unfinished")
    assert "another run" in refusal("export", run, other.path)
    assert "folder of runs" in refusal("export", run, tmp_path / "study")
    assert "count twice" in refusal("export", run, run / "inside")
    assert "has finished" in refusal("export", other.path, tmp_path / "copy")
    assert other.status() == {"state": "unfinished"}
    shutil.copytree(run, tmp_path / "study/done")
    assert cli_json("export", tmp_path / "study", tmp_path / "copy", "--no-weights")[
        "left_out"
    ] == ["other"]


def test_a_run_without_its_checkpoint_is_not_passed_off_as_whole(run, tmp_path):
    for name in ("whole", "lost"):
        shutil.copytree(run, tmp_path / "study" / name)
    shutil.rmtree(tmp_path / "study/lost/checkpoints")
    assert "is missing" in refusal("export", tmp_path / "study/lost", tmp_path / "copy")
    assert not (tmp_path / "copy").exists()
    result = cli_json("export", tmp_path / "study", tmp_path / "copy [2]")
    assert (result["runs"], result["without_weights"]) == (2, ["lost"])
    assert sr_jax.load(tmp_path / "copy [2]/whole").fingerprint() == Run(run).weights()


def test_an_export_has_only_the_last_part_of_any_path(run, tmp_path):
    original = Run(run)
    (tmp_path / "labels.csv").touch()
    paths = {"data.path": "photos", "data.labels": "labels.csv", "train.init_from": "earlier"}
    changes = {"data.name": "custom", **{field: tmp_path / name for field, name in paths.items()}}
    original.create(
        sr_jax.config.with_values(original.config(), changes),
        original.data_info(),
        original.environment(),
    )
    original.write_result("other", {"settings": {"data": [str(tmp_path / "night.npz")]}})
    copy = Run(cli_json("export", run, tmp_path / "copy", "--no-weights")["workdir"])
    assert {field: copy.config()[field] for field in paths} == paths
    assert not [
        file for file in (tmp_path / "copy").rglob("*.json") if str(tmp_path) in file.read_text()
    ]
    require_same_config(copy, original.config())


@pytest.mark.parametrize(
    "name", ["data.json", "status.json", "environment.json", "config.json", "metrics.jsonl"]
)
def test_the_users_own_files_are_never_overwritten(name, trained_runs, tmp_path):
    (tmp_path / name).write_text('{"state": "finished", "mine": true}')
    assert name in refusal("export", trained_runs(), tmp_path)
    assert name in refusal("--config=digits_sr", f"--workdir={tmp_path}", *flags())
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [
        (name, '{"state": "finished", "mine": true}')
    ]
