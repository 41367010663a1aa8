"""The pretrained ResNets against timm's own. The weights come from Hugging Face."""

import importlib.util
import json
import socket
import sys
from unittest import mock

import jax
import numpy as np
import pytest
import safetensors.numpy
from sklearn.datasets import load_sample_image

from sr_jax.building import timm_files
from sr_jax.models import Classifier, imagenet
from tests.support import assert_close

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def _loopback_only(monkeypatch):
    """As for the other tests, but Hugging Face and its file servers may be reached too."""
    look_up = socket.getaddrinfo

    def guarded(host, *args, **kwargs):
        if host not in (None, "127.0.0.1", "localhost") and not f".{host}".endswith(
            (".huggingface.co", ".hf.co")
        ):
            pytest.fail(f"a test tried to reach {host}")
        return look_up(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)


@pytest.fixture(scope="module")
def timm():
    """timm imports torchvision, which its ResNets do not use.

    If that is not installed, a mock takes its place.
    """
    names = ["", ".datasets", ".ops", ".ops.misc", ".transforms", ".transforms.functional"]
    missing = (
        [] if importlib.util.find_spec("torchvision") else [f"torchvision{name}" for name in names]
    )
    with pytest.MonkeyPatch.context() as patch:
        for name in missing:
            patch.setitem(
                sys.modules,
                name,
                mock.MagicMock(FrozenBatchNorm2d=type("Unused", (), {}), __spec__=None),
            )
        return importlib.import_module("timm")


def assert_same_features(name, theirs, mean, std, *sizes):
    described = timm_files.describe(name, {})
    weights = timm_files.read(name, described)
    network = Classifier(
        2, weights.mean, weights.std, backbone=name, backbone_args=described, precision="highest"
    )
    for height, width in sizes:
        images = load_sample_image("flower.jpg")[
            None, 100 : 100 + height, 200 : 200 + width
        ] / np.float32(255)
        with torch.no_grad():
            standardised = torch.tensor((images - mean) / std, dtype=torch.float32).permute(
                0, 3, 1, 2
            )
            expected = theirs.eval().forward_features(standardised).permute(0, 2, 3, 1).numpy()
        found = jax.jit(lambda *inputs: network.apply(*inputs, method="features"))(
            weights.variables, images
        )
        assert_close(found, expected, 1e-4)


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "resnet50.a1_in1k"])
def test_features_equal_timms(timm, name):
    theirs = timm.create_model(name, pretrained=True)
    # The second size has odd sides, and ends in maps that the CPU convolves by Winograd's method.
    sizes = (224, 224), (127, 121)
    assert_same_features(
        f"timm:{name}", theirs, theirs.pretrained_cfg["mean"], theirs.pretrained_cfg["std"], *sizes
    )


def test_a_folder_that_timm_saved(timm, tmp_path):
    torch.manual_seed(0)
    sizes = {"layers": (1, 2, 1, 1), "channels": (16, 32, 32, 64)}
    theirs = timm.create_model("resnext50_32x4d", zero_init_last=False, **sizes)
    timm.models.save_for_hf(theirs, tmp_path, model_args=sizes, safe_serialization=True)
    preprocessing = json.loads((tmp_path / "config.json").read_text())["pretrained_cfg"]
    assert "fc.weight" in safetensors.numpy.load_file(tmp_path / "model.safetensors")
    assert_same_features(
        f"timm:{tmp_path}", theirs, preprocessing["mean"], preprocessing["std"], (64, 64)
    )


@pytest.mark.parametrize("name", imagenet.ARCHITECTURES)
def test_each_name_has_timms_sizes(timm, name):
    with mock.patch("timm.models.resnet._create_resnet", lambda *_, **arguments: arguments):
        theirs = getattr(timm.models.resnet, name)()
    is_bottleneck = theirs.pop("block").__name__ == "Bottleneck"
    assert {"bottleneck": False, **imagenet.ARCHITECTURES[name]} == {
        "bottleneck": is_bottleneck,
        **theirs,
    }
