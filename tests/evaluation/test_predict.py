"""`sr-jax predict`, on folders as users have them."""

import dataclasses
import json

import numpy as np
import pytest
from PIL import Image, ImageOps

import sr_jax
from sr_jax import config, loading
from sr_jax.evaluation import predictions
from tests.evaluation.test_metrics import read
from tests.support import cli, cli_json

SMALLEST = {
    "model.backbone": "one_conv",
    "model.channels": 4,
    "model.head": "avgpool",
    "train.epochs": 1,
}


@pytest.fixture(scope="module")
def digits(trained_runs):
    """A run that `predict` only reads, and 20 of its test images, uint8 [20, 8, 8]."""
    run = trained_runs()
    return run, loading.open_run(run).split("test").images[:20, ..., 0]


def save(folder, images):
    folder.mkdir(parents=True)
    for index, image in enumerate(images):
        Image.fromarray(image).save(folder / f"{index:03}.png")
    return folder


def probabilities(run, images):
    return np.exp(sr_jax.load(run)(images[..., None] / np.float32(255)))


def test_a_broken_file_is_named_and_the_rest_are_written(digits, tmp_path):
    run, images = digits
    folder, out = save(tmp_path / "in", images), tmp_path / "p.csv"
    cut, empty = folder / "003.png", folder / "011.png"
    cut.write_bytes(cut.read_bytes()[:60])
    empty.write_bytes(b"")

    finished = cli("predict", run, folder, f"--predictions={out}")
    errors = [line for line in finished.err.splitlines() if line.startswith("error: ")]
    assert (finished.code, len(errors)) == (2, 2)
    assert cut.name in errors[0]
    assert empty.name in errors[1]
    header, *rows = read(out)
    kept = np.delete(np.arange(20), [3, 11])
    assert header == ["file", "prediction", *(f"probability_{k}" for k in range(10))]
    assert [row[0] for row in rows] == [str(folder / f"{index:03}.png") for index in kept]
    expected = probabilities(run, images)[kept]
    assert [int(row[1]) for row in rows] == expected.argmax(axis=1).tolist()
    np.testing.assert_allclose(np.float64([row[2:] for row in rows]), expected, atol=1e-5)

    # The file is one of predictions, so it is replaced.
    assert cli("predict", run, empty, f"--predictions={out}").code == 2
    assert read(out) == [header]


@pytest.mark.parametrize("bits", [12, 14])
def test_fewer_than_16_bits_are_refused_until_white_is_given(bits, digits, tmp_path):
    run, images = digits
    step = 2 ** (bits - 8)
    folder = save(tmp_path / "in", step * images.astype(np.uint16))
    finished = cli("predict", run, folder)
    assert (finished.code, finished.out) == (2, "")
    assert "data.pixel_max" in finished.err
    white = f"--config.data.pixel_max={step * 255}"
    found = cli_json("predict", run, folder, white)["predictions"]
    expected = probabilities(run, images).max(axis=1)
    assert [each["probability"] for each in found] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("order", [("bright", "dark"), ("dark", "bright")])
def test_a_dark_16_bit_file_is_believed_beside_a_bright_one_in_any_batch(
    order, digits, tmp_path, monkeypatch
):
    run, images = digits
    pixels = {"bright": images[:1], "dark": images[:1] // 8}
    folders = [save(tmp_path / name, 257 * pixels[name].astype(np.uint16)) for name in order]
    model = dataclasses.replace(sr_jax.load(run), batch_size=1)
    monkeypatch.setattr(predictions, "_BYTES_AT_ONCE", 1)

    found = predictions.predict(model, folders)
    assert found["refused"] == []
    expected = probabilities(run, np.concatenate([pixels[name] for name in order])).max(axis=1)
    assert [each["probability"] for each in found["predictions"]] == pytest.approx(
        expected, abs=1e-5
    )
    assert len(predictions.predict(model, [tmp_path / "dark"])["refused"]) == 1


def test_a_stack_of_pages_is_refused_as_in_training(digits, tmp_path):
    run, images = digits
    first, second = map(Image.fromarray, images[:2])
    first.save(tmp_path / "stack.tif", save_all=True, append_images=[second])
    finished = cli("predict", run, tmp_path / "stack.tif")
    assert (finished.code, finished.out) == (2, "")
    assert "stack.tif" in finished.err


def test_a_files_name_cannot_forge_a_row(digits, tmp_path):
    run, images = digits
    file = tmp_path / "a.png\t7\t1.0000\nb.png"
    Image.fromarray(images[0]).save(file)
    (line,) = cli("predict", run, file).out.splitlines()
    assert len(line.split("\t")) == 3
    finished = cli("predict", run, file, f"--predictions={tmp_path / 'p.csv'}", "--json")
    assert json.loads(finished.out)["predictions"][0]["file"] == str(file)
    assert len(read(tmp_path / "p.csv")) == 2


def test_only_a_few_batches_of_pictures_are_held_at_once(digits, tmp_path, monkeypatch):
    run, images = digits
    folder = save(tmp_path / "in", images)
    model = dataclasses.replace(sr_jax.load(run), batch_size=20)
    read_unchecked, in_batches = predictions.read_unchecked, predictions.in_batches
    changes = []  # In the number of pictures that are decoded and not yet classified.

    def decode(files, info):
        changes.append(len(files))
        return read_unchecked(files, info)

    def classify(function, model, arrays, *arguments, **options):
        outputs = in_batches(function, model, arrays, *arguments, **options)
        changes.append(-len(outputs))
        return outputs

    monkeypatch.setattr(predictions, "read_unchecked", decode)
    monkeypatch.setattr(predictions, "in_batches", classify)
    monkeypatch.setattr(predictions, "_BYTES_AT_ONCE", images.nbytes)
    found = predictions.predict(model, [folder] * 12)["predictions"]
    assert np.cumsum(changes).max() <= 3 * 20
    expected = np.tile(probabilities(run, images).max(axis=1), 12)
    assert [each["probability"] for each in found] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("resize", "fit"), [("crop", ImageOps.fit), ("pad", ImageOps.pad)])
def test_predict_resizes_as_the_run_did(tmp_path, resize, fit):
    random = np.random.default_rng(0)
    for name in "ab":
        save(tmp_path / "data" / name, random.integers(0, 256, (10, 8, 8), np.uint8))
    fields = {**SMALLEST, "data.path": tmp_path / "data", "data.resize": resize}
    sr_jax.train(config.load("custom_sr", fields), tmp_path / "run")

    wide = np.zeros((8, 24), np.uint8)
    wide[:, 8:16] = 255
    picture = Image.fromarray(wide)
    picture.save(tmp_path / "wide.png")
    prepared = [fit(picture, (8, 8), Image.BILINEAR), picture.resize((8, 8), Image.BILINEAR)]
    expected, stretched = probabilities(tmp_path / "run", np.stack(prepared)).max(axis=1)
    (found,) = cli_json("predict", tmp_path / "run", tmp_path / "wide.png")["predictions"]
    assert found["probability"] == pytest.approx(expected, abs=1e-6)
    assert found["probability"] != pytest.approx(stretched, abs=1e-4)
