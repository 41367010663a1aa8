"""A stored result is of what it claims to be."""

import dataclasses
import errno
import json
import shutil

import jax
import numpy as np
import pytest

from sr_jax import config, loading
from sr_jax.building import code_digest
from sr_jax.runs import Run, checkpoints, result_files
from sr_jax.runtime import storage
from tests.support import cli, cli_json, refusal

ROUTING = """
import own_settings
from sr_jax.routing import SelfRouting

class Mine(SelfRouting):
    def log_activation(self, children):
        return super().log_activation(children._replace(pose=children.pose * own_settings.GAIN))
"""


def store(opened, figure, **rests_on):
    files = opened.result_files("probe", "test", **rests_on)
    files.write_arrays({"rows": np.array([figure])})
    files.write({"figure": figure})
    return files


def stored(opened, **rests_on):
    files = opened.result_files("probe", "test", **rests_on)
    result, arrays = files.read("figure", with_arrays=True), files.read_arrays()
    assert (result and result["figure"]) == (arrays and arrays["rows"][0])
    return result and result["figure"]


def on_other_data(opened):
    info = dataclasses.replace(opened.dataset.info, fingerprints={"test": "0123456789abcdef"})
    elsewhere = config.with_values(opened.config, {"data.path": "/home/me/night.npz"})
    return opened._replace(dataset=opened.dataset._replace(info=info), config=elsewhere)


def test_results_on_other_data_or_arithmetic_lie_beside_the_runs_own(run):
    own = loading.open_run(run)
    variants = {
        "": own,
        "other data: night.npz": on_other_data(own),
        "bfloat16": loading.open_run(run, {"model.dtype": "bfloat16"}),
        "precision highest": loading.open_run(run, {"model.precision": "highest"}),
    }
    for figure, opened in enumerate(variants.values(), 1):
        assert stored(opened) is None
        store(opened, figure)
    assert [stored(opened) for opened in variants.values()] == [1, 2, 3, 4]
    results = own.run.results("probe")
    assert {r.get("label", ""): r["figure"] for r in results.values()} == dict(
        zip(variants, (1, 2, 3, 4), strict=True)
    )
    assert results["probe"]["figure"] == 1


def test_other_weights_or_inputs_are_not_given_the_result(run):
    opened = loading.open_run(run)
    store(opened, 1, source=("a", 1))
    assert (stored(opened, source=("a", 1)), stored(opened, source=("b", 1))) == (1, None)
    later = dataclasses.replace(
        opened.model, variables=jax.tree.map(lambda x: x + 1, opened.model.variables)
    )
    assert stored(opened._replace(model=later), source=("a", 1)) is None


def test_a_result_on_other_data_under_the_plain_name_is_never_lost(run):
    own = loading.open_run(run)
    other = on_other_data(own)
    own.run.write_result("probe", {**other.provenance("test"), "figure": 2})
    assert stored(own) is None
    different = result_files.differences(own.run, own.run.result("probe"))
    assert result_files.label(different) == "other data: 012345"
    store(own, 1)
    assert stored(own) == 1
    assert other.result_files("probe", "test").read("figure")["figure"] == 2


@pytest.fixture
def with_own_routing(run, write_module):
    """The run, as if it had been trained with a routing of the user's that computes the same."""
    write_module("own_routing.py", ROUTING)
    write_module("own_settings.py", "GAIN = 1")
    values = json.loads((run / "config.json").read_text())
    values["model"]["head"] = "own_routing:Mine"
    (run / "config.json").write_text(json.dumps(values))
    return Run(run)


def test_a_result_is_not_reused_after_the_users_code_changes(
    with_own_routing, write_module, capsys
):
    run = with_own_routing
    run.create(
        run.config(),
        run.data_info(),
        {**run.environment(), "code": code_digest.of_network(run.config(), run.data_info())},
    )
    store(loading.open_run(run.path), 1)
    write_module("own_settings.py", "GAIN = 0.5")
    edited = loading.open_run(run.path)
    assert "own_routing:Mine has changed since" in capsys.readouterr().err
    assert stored(edited) is None
    assert store(edited, 2).label.startswith("edited code")
    write_module("own_settings.py", "GAIN = 1  # As it was.")
    assert stored(loading.open_run(run.path)) == 1


def test_after_an_upgrade_of_jax_a_result_holds_while_the_test_loss_does(
    with_own_routing, write_module, monkeypatch
):
    run = with_own_routing
    code = code_digest.of_network(run.config(), run.data_info())
    run.create(run.config(), run.data_info(), {**run.environment(), "code": code})
    store(loading.open_run(run.path), 1)
    monkeypatch.setattr(code_digest, "_LIBRARIES", "next")
    assert stored(loading.open_run(run.path)) == 1
    write_module("own_settings.py", "GAIN = 0.5")
    assert stored(loading.open_run(run.path)) is None


def test_full_precision_on_an_accelerator_keeps_the_results_of_a_cpu(run, monkeypatch):
    opened, halved = loading.open_run(run), loading.open_run(run, {"model.dtype": "bfloat16"})
    assert opened.with_full_precision().model is opened.model
    store(opened, 1)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert opened.with_full_precision().model.network.precision == "highest"
    assert halved.with_full_precision().model.network.precision == "default"
    assert stored(opened.with_full_precision()) == 1


def test_a_read_only_run_gives_its_result(run, monkeypatch):
    def refuse(path, content):
        if str(path).startswith(str(run)):
            with storage.writing(path):
                raise OSError(errno.EROFS, "Read-only file system")
        write(path, content)

    write = storage.write
    monkeypatch.setattr(storage, "write", refuse)
    finished = cli("eval", run)
    assert finished.code == 0
    assert f"{Run(run).status()['result']['accuracy']:.2%}" in finished.out
    assert "could not store" in finished.err
    assert "Read-only file system" in finished.err


@pytest.mark.parametrize(
    "change",
    [
        "data.path=other.npz",
        "data.labels=a.csv",
        "data.mirror=m",
        "data.cache=c",
        "data.placement=host",
        "log.profile=true",
        "log.tensorboard=false",
        "train.deterministic=true",
    ],
)
def test_a_field_without_effect_is_refused(change, trained_runs):
    assert "would have no effect" in refusal("eval", trained_runs(), f"--config.{change}")


def test_a_command_that_reads_no_data_takes_no_data_field(tmp_path):
    assert "does not read the run's data" in refusal(
        "convert", "cifar10_sr1", tmp_path / "file", "--to=safetensors", "--config.data.path=here"
    )


def test_the_weights_are_those_that_the_run_recorded(run, tmp_path):
    folder, result = Run(run), Run(run).status()["result"]
    best = checkpoints.restore(folder.checkpoints, result["best_epoch"])
    checkpoints.save(folder.checkpoints, 5, jax.tree.map(np.zeros_like, best))
    (run / "metrics.jsonl").write_text("")
    assert cli_json("eval", run)["accuracy"] == result["accuracy"]
    assert (
        loading.load(cli_json("export", run, tmp_path / "copy")["workdir"]).fingerprint()
        == result["weights"]
    )
    shutil.rmtree(run / f"checkpoints/{result['best_epoch']}")
    assert f"checkpoints/{result['best_epoch']} is missing" in refusal("eval", run)
    (run / "checkpoints/5").rename(run / f"checkpoints/{result['best_epoch']}")
    for words in (["eval", run], ["export", run, tmp_path / "other"]):
        assert "are not those that" in refusal(*words)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [("config.json", '"iterations": 3', '"iterations": 2'), ("data.json", "  0.", "  1.")],
)
def test_a_changed_digit_in_the_models_description_is_named(name, old, new, run, capsys):
    loading.load(run)
    assert "warning" not in capsys.readouterr().err
    (run / name).write_text((run / name).read_text().replace(old, new, 1))
    loading.load(run)
    assert f"{run / name} was edited or is damaged" in capsys.readouterr().err
