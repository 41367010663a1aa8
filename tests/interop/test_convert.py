import dataclasses
import json
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
from flax.traverse_util import unflatten_dict

import sr_jax
from sr_jax import interop, routing
from sr_jax.config.fields import HEADS
from sr_jax.kernels import platforms
from sr_jax.models import Classifier
from tests.interop.models import images_for, random_model
from tests.support import ROOT, assert_close, cli_json, refusal


def symbolic_images(model):
    return jax.ShapeDtypeStruct((*jax.export.symbolic_shape("b"), *model.image_shape), jnp.float32)


def assert_gives_the_scores(exported, model):
    images = images_for(model, 7)
    expected = np.asarray(model(images))
    # A mix-up of images would be seen.
    assert np.ptp(expected, axis=0).max() > 1e-4 * np.abs(expected).max()
    for batch in (1, 7):
        assert_close(exported.call(images[:batch]), expected[:batch], 1e-5)


def test_safetensors_rebuild_the_model(tmp_path):
    result = cli_json(
        "convert", "cifar10_sr1", tmp_path / "new/sr1.safetensors", "--to=safetensors"
    )
    with safetensors.safe_open(result["file"], "numpy") as file:
        names, metadata = file.keys(), file.metadata()
        variables = unflatten_dict({name: file.get_tensor(name) for name in names}, sep="/")
    model = sr_jax.load("cifar10_sr1")
    assert_close(variables, model.variables, 0)
    assert json.loads(metadata["classes"]) == list(model.classes) == result["classes"]
    fields = json.loads(metadata["network"])
    network = Classifier(
        **{name: tuple(x) if isinstance(x, list) else x for name, x in fields.items()}
    )
    assert (network.head, network.mean, network.std) == (
        "self",
        model.network.mean,
        model.network.std,
    )


@pytest.mark.slow
def test_the_stablehlo_file_gives_the_scores_at_batches_1_and_7(tmp_path):
    cli_json("convert", "cifar10_sr1", tmp_path / "sr1", "--to=stablehlo")
    content = (tmp_path / "sr1").read_bytes()
    exported = jax.export.deserialize(bytearray(content))
    assert_gives_the_scores(exported, sr_jax.load("cifar10_sr1"))
    assert exported.platforms == ("cpu", "cuda", "rocm", "tpu")
    assert str(ROOT).encode() not in content
    assert "while" not in exported.mlir_module()  # The batch is taken whole.


@pytest.mark.slow
@pytest.mark.parametrize("head", ["self", "dynamic", "em"])
def test_several_blocks_of_a_symbolic_batch(head, monkeypatch, capsys):
    monkeypatch.setattr(
        platforms, "CPU", dataclasses.replace(platforms.CPU, block_bytes=9000, most_votes=2000)
    )
    model = random_model(head, (16, 24, 3), depth=2, first_stride=1, init_scheme="quick")
    assert_gives_the_scores(jax.export.deserialize(bytearray(interop.to_stablehlo(model))), model)
    assert "one image at a time" not in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("head", HEADS)
def test_jax_exports_every_head_with_a_symbolic_batch(head):
    model = random_model(head, depth=2)
    assert (
        str(jax.export.export(jax.jit(model))(symbolic_images(model)).out_avals[0].shape)
        == "(b, 3)"
    )


class Counting(routing.Routing):
    @nn.compact
    def __call__(self, children):
        pose = children.pose.reshape(len(children.pose), -1)
        return sr_jax.Capsules(pose[:, None], nn.sigmoid(nn.Dense(self.parents)(pose)))


def test_a_part_that_counts_its_batch_is_converted_too(capsys):
    model = random_model(f"{__name__}:Counting")
    assert_gives_the_scores(
        jax.export.deserialize(bytearray(interop.to_stablehlo(model, ["cpu"]))), model
    )
    assert "one image at a time" in capsys.readouterr().err


def test_safetensors_name_the_users_own_parts(tmp_path):
    own = {
        "backbone": "tests.own_parts:Backbone",
        "head": "tests.own_parts:Tempered",
        "head_args": {"temperature": 2},
    }
    (tmp_path / "own").write_bytes(interop.to_safetensors(random_model(**own)))
    with safetensors.safe_open(tmp_path / "own", "numpy") as file:
        assert own.items() <= json.loads(file.metadata()["network"]).items()


def test_onnx_without_its_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax2onnx", None)
    with pytest.raises(sr_jax.UserError, match=r"pip install '\.\[onnx\]'"):
        interop.to_onnx(random_model("avgpool"))


def test_no_file_is_replaced_unasked(tmp_path):
    file = tmp_path / "mine"
    file.write_text("mine")
    assert "--overwrite" in refusal("convert", "cifar10_avgpool", file, "--to=safetensors")
    assert "is a folder" in refusal(
        "convert", "cifar10_avgpool", tmp_path, "--to=safetensors", "--overwrite"
    )
    assert "tpu" in refusal(
        "convert", "cifar10_avgpool", file, "--to=stablehlo", "--overwrite", "--platforms=gpu"
    )
    assert "stablehlo" in refusal(
        "convert", "cifar10_avgpool", file, "--to=safetensors", "--platforms=cpu"
    )
    assert "Cannot write" in refusal(
        "convert", "cifar10_avgpool", file / "inside", "--to=safetensors"
    )
    assert refusal("convert", tmp_path / "nothing", file, "--to=safetensors", "--overwrite")
    assert (file.read_text(), list(tmp_path.iterdir())) == ("mine", [file])
    result = cli_json("convert", "cifar10_avgpool", file, "--to=safetensors", "--overwrite")
    assert result["bytes"] == file.stat().st_size > 1e6
