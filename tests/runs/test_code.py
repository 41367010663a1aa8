"""A run knows what its user's code computed, and never runs code from its own folder."""

import importlib
import json

import pytest

import sr_jax
from sr_jax import UserError, loading
from sr_jax.building import code_digest
from sr_jax.building.defaults import resolve
from sr_jax.data import DataInfo
from sr_jax.runs import Run, code_record
from tests.support import finish, start, tiny_config
from tests.training.support import Stopped, stop

INFO = DataInfo((8, 8, 1), tuple("abc"))
BACKBONE = """
import flax.linen as nn
import own_settings

UNUSED = 1

def activate(x):
    return nn.leaky_relu(x, own_settings.SLOPE)

class Backbone(nn.Module):
    @nn.compact
    def __call__(self, images, train):
        return activate(nn.Conv(4, (4, 4), strides=4)(images))
"""
LOSS = """
import optax

def loss(log_scores, labels):
    return 1.0 * optax.softmax_cross_entropy_with_integer_labels(log_scores, labels)
"""
OWN_BACKBONE = {"model.backbone": "own_net:Backbone", "model.head": "avgpool", "train.epochs": 1}


def digest():
    return code_digest.of_network(resolve(tiny_config(OWN_BACKBONE)), INFO)


@pytest.fixture
def backbone(write_module):
    write_module("own_settings.py", "SLOPE = 0.1")
    write_module("own_net.py", BACKBONE)


@pytest.mark.usefixtures("backbone")
@pytest.mark.parametrize(
    ("file", "text", "is_an_edit"),
    [
        ("own_net.py", BACKBONE.replace("activate", "bend") + "# A comment.", False),
        ("own_net.py", BACKBONE.replace("UNUSED = 1", "UNUSED = 2"), False),
        ("own_net.py", BACKBONE.replace("nn.leaky_relu", "nn.elu"), True),
        ("own_settings.py", "SLOPE = 0.2", True),
    ],
    ids=["names", "unused", "helper", "constant"],
)
def test_an_edit_is_a_change_in_what_is_computed(file, text, is_an_edit, write_module):
    before = digest()
    write_module(file, text)
    assert bool(code_record.edited_fields(before, digest())) == is_an_edit


@pytest.mark.usefixtures("backbone")
def test_another_version_of_jax_is_no_edit(write_module, monkeypatch):
    before = digest()
    monkeypatch.setattr(code_digest, "_LIBRARIES", "next")
    assert digest() != before
    assert code_record.edited_fields(before, digest()) == []


@pytest.mark.slow
@pytest.mark.usefixtures("backbone")
def test_a_value_that_a_script_changes_between_two_runs_takes_effect(tmp_path):
    settings = importlib.import_module("own_settings")
    losses = []
    for index, slope in enumerate((0.0, -1.0, 0.0)):
        settings.SLOPE = slope
        losses.append(sr_jax.train(tiny_config(OWN_BACKBONE), tmp_path / str(index))["loss"])
    assert losses[0] == losses[2] != losses[1]


@pytest.mark.slow
def test_a_run_goes_on_only_with_the_code_that_it_began_with(tmp_path, write_module):
    config = tiny_config({"train.loss": "own_loss:loss", "model.head": "avgpool"})
    write_module("own_loss.py", LOSS)
    with pytest.raises(Stopped):
        sr_jax.train(config, tmp_path / "run", on_epoch=stop)
    write_module("own_loss.py", LOSS.replace("1.0", "2.0"))
    with pytest.raises(UserError, match=r"the code of train\.loss=own_loss:loss changed"):
        sr_jax.train(config, tmp_path / "run")
    assert len(Run(tmp_path / "run").metrics()) == 1
    write_module("own_loss.py", LOSS)
    sr_jax.train(config, tmp_path / "run")
    assert len(Run(tmp_path / "run").metrics()) == 2


def rewrite_config(run, **sections):
    values = json.loads((run / "config.json").read_text())
    for section, changes in sections.items():
        values[section].update(changes)
    (run / "config.json").write_text(json.dumps(values))


@pytest.mark.parametrize("field", ["head", "backbone"])
@pytest.mark.parametrize("part", ["own_inside:Part", "own_outside:Part", "run.own_inside:Part"])
def test_code_in_a_runs_folder_is_never_imported(field, part, run, write_module, monkeypatch):
    (run / "own_inside.py").write_text("raise SystemExit('it ran')")
    write_module("own_outside.py", "import own_inside")
    for folder in (run, run.parent):
        monkeypatch.syspath_prepend(folder)
    rewrite_config(run, model={field: part})
    with pytest.raises(UserError, match=r"own_inside\.py.*never executed"):
        loading.load(run)


def test_opening_a_run_imports_no_loss_optimiser_or_schedule(run, write_module):
    write_module("own_training.py", "raise SystemExit('it ran')")
    rewrite_config(run, train=dict.fromkeys(("loss", "optimizer", "schedule"), "own_training:f"))
    assert loading.open_run(run).provenance("test")["weights"] == Run(run).weights()


@pytest.mark.slow
def test_working_inside_a_run_imports_none_of_its_files(run):
    # One that is installed, and one that libraries look for.
    for name in ("sklearn", "tensorflow", "own_inside"):
        (run / f"{name}.py").write_text("open('it ran', 'w')")
    assert "accuracy" in finish(start("eval", ".", cwd=run)).out
    rewrite_config(run, model={"head": "own_inside:Part"})
    assert "never executed" in finish(start("eval", ".", cwd=run), code=2).err
    assert not (run / "it ran").exists()
