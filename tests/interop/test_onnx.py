"""`make test-onnx` runs these with the `onnx` extra."""

import dataclasses
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import numpy as np
import PIL
import pytest
from PIL import ExifTags, Image

import sr_jax
from sr_jax import interop
from sr_jax.config.fields import HEADS
from tests.interop.models import images_for, random_model
from tests.support import ROOT, assert_close, cli_json, tiny_config

jax2onnx = pytest.importorskip("jax2onnx")
onnxruntime = pytest.importorskip("onnxruntime")

TINY_RESNET = {"layers": (1, 1), "channels": (4, 8), "cardinality": 2, "base_width": 32}
BACKBONES = {
    "resnet20": {},
    "convnet": {},
    "one_conv": {"backbone_args": {"standardise": True}},
    "efficient": {},
    "timm:resnet18.a1_in1k": {"backbone_args": TINY_RESNET},
    "timm:resnext50_32x4d.a1_in1k": {"backbone_args": TINY_RESNET},
}


def assert_converts(model):
    session = onnxruntime.InferenceSession(interop.to_onnx(model))
    images = images_for(model, 7)
    expected = np.asarray(model(images))
    # A mix-up of images would be seen.
    assert np.ptp(expected, axis=0).max() > 1e-4 * np.abs(expected).max()
    for batch in (1, 7):
        (actual,) = session.run(["log_probabilities"], {"images": images[:batch]})
        assert_close(actual, expected[:batch], 1e-5)


@pytest.mark.parametrize("head", HEADS)
def test_every_head_at_batches_1_and_7(head, capfd):
    assert_converts(random_model(head, depth=2, backbone="one_conv", channels=8))
    assert "onnxruntime" not in capfd.readouterr().err  # It warns of shapes that do not agree.


@pytest.mark.parametrize("head", ["self", "dynamic", "em", "variational"])
def test_the_layers_of_the_published_networks(head):
    layers = [
        {"capsules": 4, "depthwise": True, "bias": True, "norm": "capsule"},
        {"kernel": 3, "stride": 2, "padding": 0, "norm": "layer"},
        {"shared": True},
    ]
    assert_converts(random_model(head, (14, 18, 3), backbone="one_conv", channels=4, layers=layers))


@pytest.mark.parametrize("backbone", BACKBONES)
def test_every_kind_of_backbone_at_batches_1_and_7(backbone):
    assert_converts(
        random_model("conv", (24, 29, 3), backbone=backbone, channels=4, **BACKBONES[backbone])
    )


def test_the_file_says_how_to_prepare_an_image_and_names_no_path():
    settings = {"stored_shape": (10, 14, 3), "pixel_max": 4095, "resize": "pad"}
    content = interop.to_onnx(dataclasses.replace(random_model("avgpool"), **settings))
    stored = onnxruntime.InferenceSession(content).get_modelmeta().custom_metadata_map
    metadata = {name: json.loads(value) for name, value in stored.items()}
    assert "bilinear" in metadata.pop("preparation")
    assert metadata == {
        "classes": ["a", "b", "c"],
        "image_shape": [8, 12, 3],
        "mode": "RGB",
        "resize": "pad",
        "resize_to": [10, 14],
        "pixel_max": 4095,
        "sr_jax": sr_jax.__version__,
    }
    assert str(ROOT).encode() not in content


class CountingHead(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(self.classes)(x.reshape(len(x), -1))


def test_a_part_that_cannot_be_converted_is_refused():
    with pytest.raises(sr_jax.UserError, match="--to=stablehlo"):
        interop.to_onnx(random_model(f"{__name__}:CountingHead"))


def test_a_wrong_translation_is_refused(monkeypatch):
    translate = jax2onnx.to_onnx

    def mistranslate(function, *args, **kwargs):
        return translate(lambda images: 2 * function(images), *args, **kwargs)

    monkeypatch.setattr(jax2onnx, "to_onnx", mistranslate)
    with pytest.raises(sr_jax.UserError, match="differ from JAX's"):
        interop.to_onnx(random_model("avgpool"))


def picture(random, mode, size):
    """Smooth, so that it keeps its contrast when it is made small."""
    coarse = Image.fromarray(random.integers(256, size=(4, 4, 4), dtype=np.uint8))
    return coarse.resize(size, Image.Resampling.BICUBIC).convert(mode)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Pictures of several modes, formats and aspect ratios. One lies on its side."""
    folder, random = tmp_path_factory.mktemp("files"), np.random.default_rng(1)
    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    picture(random, "RGB", (50, 21)).save(folder / "turned.jpg", exif=turned)
    picture(random, "RGB", (61, 20)).save(folder / "wide.jpg")
    picture(random, "RGBA", (17, 40)).save(folder / "transparent.png")
    picture(random, "L", (5, 7)).save(folder / "small.png")
    picture(random, "P", (30, 30)).save(folder / "palette.gif")
    return sorted(folder.iterdir())


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    """Runs the manual's lines in a Python that can import only ONNX Runtime, NumPy and Pillow."""
    folder = tmp_path_factory.mktemp("serving")
    for module in (onnxruntime, np, PIL):
        package = Path(module.__file__).parent
        (folder / package.name).symlink_to(package)
    (lines,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs/serving.md").read_text(), re.DOTALL)
    (folder / "classify.py").write_text(lines)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*words):
        command = [sys.executable, "-S", folder / "classify.py", *words]
        printed = subprocess.check_output(command, env=environment, text=True)
        return [json.loads(line) for line in printed.splitlines()]

    return run


def assert_serves_as_predict_does(run, files, serve, tmp_path):
    cli_json("convert", run, tmp_path / "model.onnx", "--to=onnx")
    predicted = cli_json("predict", run, *files, "--top=10")["predictions"]
    expected = [{each["label"]: each["probability"] for each in row["top"]} for row in predicted]
    # The pictures matter, so one that was prepared wrongly would be seen.
    assert max(np.ptp([row[name] for row in expected]) for name in expected[0]) > 0.02
    served = serve(tmp_path / "model.onnx", *files)
    assert served == [pytest.approx(row, abs=1e-4) for row in expected]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "changes"),
    [
        ("RGB", {"data.resize": "stretch"}),
        ("RGB", {"data.resize": "crop"}),
        ("RGB", {"data.resize": "pad"}),
        ("L", {"data.resize": "pad", "data.canvas": 15}),
    ],
)
def test_the_manuals_lines_give_predicts_probabilities(mode, changes, files, serve, tmp_path):
    random = np.random.default_rng(0)
    for index in range(40):
        folder = tmp_path / "data" / "ab"[index % 2]
        folder.mkdir(parents=True, exist_ok=True)
        picture(random, mode, (20, 16)).save(folder / f"{index}.png")
    usual = {"data.path": tmp_path / "data", "data.image_size": (8, 12), "model.head": "conv"}
    sr_jax.train(tiny_config(usual | changes, "custom_sr"), tmp_path / "run")
    assert_serves_as_predict_does(tmp_path / "run", files, serve, tmp_path)


@pytest.mark.slow
def test_the_manuals_lines_serve_a_pretrained_model(files, serve, tmp_path):
    assert_serves_as_predict_does("cifar10_sr1", files, serve, tmp_path)
