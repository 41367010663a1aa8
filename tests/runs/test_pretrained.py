import shutil

import numpy as np
import pytest
from PIL import Image

import sr_jax
from sr_jax.config.model_names import PRETRAINED_MODELS
from sr_jax.runs import Run, pretrained
from tests import formats
from tests.support import ROOT, cli, cli_json, refusal

FOLDER = ROOT / "sr_jax/runs/pretrained"
CIFAR_MODELS = [name for name in PRETRAINED_MODELS if "cifar10" in name]


@pytest.fixture(autouse=True)
def _elsewhere_and_the_package_untouched(tmp_path, monkeypatch):
    def listing():
        return {file: file.stat().st_mtime_ns for file in FOLDER.glob("[a-z]*/**/*")}

    monkeypatch.chdir(tmp_path)
    before = listing()
    yield
    assert listing() == before


def test_they_are_small_and_hold_no_local_path():
    assert {file.parent.name for file in FOLDER.glob("*/config.json")} == set(PRETRAINED_MODELS)
    content = b"".join(file.read_bytes() for file in FOLDER.glob("[a-z]*/**/*") if file.is_file())
    assert len(content) < 3e6 * len(PRETRAINED_MODELS)
    assert not any(pretrained.original(name).config().data.path for name in PRETRAINED_MODELS)


@pytest.mark.parametrize("name", CIFAR_MODELS)
def test_the_card_gives_the_stored_figures(name):
    run, model = pretrained.original(name), sr_jax.load(name)
    result, card = run.status()["result"], (FOLDER / name / "README.md").read_text()
    assert model.fingerprint() == result["weights"]
    parameters = sr_jax.models.classifier.count(model.variables["params"])
    assert f"{parameters:,}" in card
    for accuracy in (result["accuracy"], result["validation_accuracy"]):
        assert f"| {accuracy:.1%} |" in card or f"| {accuracy:.2%} |" in card


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize("name", CIFAR_MODELS)
def test_they_have_their_cards_accuracy(name, shared):
    result = cli_json("eval", name, f"--config.data.path={shared / 'data/cifar10'}")
    assert (result["examples"], result["dtype"]) == (1000, "float32")
    assert (
        f"| its first 1,000 | {result['accuracy']:.1%} |"
        in (FOLDER / name / "README.md").read_text()
    )


def test_one_that_was_trained_in_bfloat16_computes_in_float32(tmp_path):
    name = "cifar10_sr1_robust"
    assert pretrained.original(name).config().model.dtype == "bfloat16"
    assert sr_jax.load(name).network.dtype == "float32"
    assert (
        sr_jax.load(pretrained.install(name, Run(tmp_path / "copy")).path).network.dtype
        == "float32"
    )
    assert sr_jax.load(name, dtype="bfloat16").network.dtype == "bfloat16"


def test_predict_needs_no_data_and_writes_nothing(tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)).save(
        "noise.png"
    )
    (prediction,) = cli_json("predict", "cifar10_avgpool", "noise.png")["predictions"]
    model = sr_jax.load("cifar10_avgpool")
    assert prediction["label"] == model.classes[model(model.read("noise.png")).argmax()]
    assert [file.name for file in tmp_path.iterdir()] == ["noise.png"]
    assert "cifar10_sr1, cifar10_avgpool" in refusal("predict", "cifar10_sr", "noise.png")


def test_a_users_run_of_the_same_name_comes_first(trained_runs):
    shutil.copytree(trained_runs(), "cifar10_sr1")
    assert sr_jax.load("cifar10_sr1").image_shape == (8, 8, 1)
    shutil.copytree(trained_runs(), "runs/shipped/cifar10_avgpool")
    assert "already holds another run" in refusal("eval", "cifar10_avgpool")


@pytest.mark.slow
def test_results_go_under_the_working_directory(tmp_path):
    formats.write_cifar(tmp_path / "data")
    words = ["--limit=8", "--config.data.path=data"]
    finished = cli("attack", "cifar10_avgpool", "--eps=0.1", *words)
    assert (finished.code, "not what the run was trained with" in finished.err) == (0, True)
    assert len(Run("runs/shipped/cifar10_avgpool").results("attack")) == 1
    assert (
        cli_json("report", "cifar10_avgpool")["report"]
        == f"{tmp_path}/runs/shipped/cifar10_avgpool/report/index.html"
    )

    (tmp_path / "mine.py").write_text(
        "from sr_jax.sweep import *\ndef get_sweep():\n    return Pretrained('cifar10_avgpool', "
        "[Attacks(['fgsm'], [0.1], ['corrected'], [False])])\n"
    )
    assert cli_json("sweep", "mine.py", "--dry-run")["train_flops"] == 0
    assert "would have no effect" in refusal("sweep", "mine.py", "--config.train.epochs=1", *words)
    (swept,) = cli_json("sweep", "mine.py", *words)["runs"]
    assert "90.10% on 1,000 images at the end of training" in cli("sweep", "mine.py", *words).out
    assert Run(f"runs/mine/{swept['name']}").results("attack") == Run(
        "runs/shipped/cifar10_avgpool"
    ).results("attack")
