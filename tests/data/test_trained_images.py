"""A figure never counts an image that the weights have trained on.

The data is noise, so an honest figure is chance.
"""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import sr_jax
from sr_jax import UserError, config
from sr_jax.building import run_data
from sr_jax.config.model_names import PRETRAINED_MODELS
from sr_jax.data import near_copies
from sr_jax.data.identity import image_key
from sr_jax.runs import Run, pretrained
from sr_jax.runs.loading import open_run
from tests.data.support import save
from tests.support import TINY, cli, cli_json, refusal, tiny_config

NOISE = np.random.RandomState(0).randint(0, 256, (120, 8, 8), np.uint8)


def write(folder, rows):
    for row in rows:
        (folder / f"class{row % 4}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(NOISE[row]).save(folder / f"class{row % 4}/patient{row}.png")


def own(folder, changes=None):
    fields = {
        "model.head": "avgpool",
        "train.epochs": 1,
        "train.batch_size": 16,
        "data.path": folder,
    }
    return config.load("custom_sr", {**TINY, "model.capsules": 32, **fields, **(changes or {})})


def contents(*splits):
    return {image.tobytes() for split in splits for image in split.images}


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    root = tmp_path_factory.mktemp("seen")
    write(root / "data", range(100))
    sr_jax.train(own(root / "data"), root / "run")
    return root


@pytest.fixture
def copy(first, tmp_path):
    """The run, which points to a copy of its data."""
    shutil.copytree(first, tmp_path, dirs_exist_ok=True)
    file = tmp_path / "run/config.json"
    file.write_text(file.read_text().replace(str(first), str(tmp_path)))
    return tmp_path


def test_the_record_has_a_few_bytes_an_image_and_no_name(first):
    record = Run(first / "run").trained_images()
    assert (len(record.own.signatures), len(record.inherited.keys)) == (72, 0)
    assert (first / "run/seen.npz").stat().st_size < (2 * 8 + near_copies.SIZE) * 72 + 2000
    assert {x.dtype.kind for x in np.load(first / "run/seen.npz").values()} <= set("biu")


def test_scoring_the_training_folder_counts_only_unseen_images(copy):
    result = cli_json("eval", copy / "run", f"--data={copy / 'data'}")
    assert (result["examples"], result["seen"]) == (28, 72)
    assert cli_json("eval", copy / "run", "--split=train")["examples"] == 72
    np.savez(copy / "trained.npz", **dict(zip(("images", "labels"), trained_on(copy), strict=True)))
    assert "trained on all 72" in refusal("eval", copy / "run", f"--data={copy / 'trained.npz'}")


def trained_on(root):
    images, labels = open_run(root / "run").split("train")
    return images, [f"class{label}" for label in labels]


def test_a_run_whose_data_has_grown_is_not_scored_on_its_training_images(copy):
    trained = contents(open_run(copy / "run").split("train"))
    write(copy / "data", range(100, 120))
    opened = open_run(copy / "run")
    assert opened.seen("test") > 0
    assert not trained & contents(opened.split("test"), opened.split("validation"))


@pytest.mark.slow
def test_fine_tuning_an_export_on_grown_data_holds_out_nothing_seen_even_once_the_source_is_gone(
    copy,
):
    trained = contents(open_run(copy / "run").split("train"))
    cli_json("export", copy / "run", copy / "source")
    write(copy / "data", range(100, 120))
    tuned = own(copy / "data", {"train.init_from": copy / "source", "seed": 5})
    result = sr_jax.train(tuned, copy / "second")
    assert (
        sr_jax.data.load(tuned).info.fingerprints == Run(copy / "second").data_info().fingerprints
    )
    shutil.rmtree(copy / "source")
    opened = open_run(copy / "second")
    assert (opened.provenance("test")["fingerprint"], opened.seen("test")) == (
        result["fingerprint"],
        0,
    )
    assert not trained & contents(opened.split("test"), opened.split("validation"))
    both = trained | contents(opened.split("train"))
    assert opened.on_test_set(copy / "data").seen("test") == len(both)


def test_a_run_without_a_record_gets_one_from_its_data(copy):
    before = Run(copy / "run").trained_images().own.keys
    (copy / "run/seen.npz").write_bytes(b"damaged")
    assert open_run(copy / "run", test_set=copy / "data").seen("test") == 72
    np.testing.assert_array_equal(Run(copy / "run").trained_images().own.keys, before)


def test_changed_data_of_a_run_without_a_record_is_refused(copy):
    (copy / "run/seen.npz").unlink()
    write(copy / "data", range(100, 120))
    assert "did not record its training images" in refusal("eval", copy / "run")
    with pytest.raises(UserError, match="no image there can be held out"):
        run_data.load(Run(copy / "second"), own(copy / "data", {"train.init_from": copy / "run"}))
    finished = cli("eval", copy / "run", f"--data={copy / 'data'}", "--json")
    assert (json.loads(finished.out)["seen"], "not all recorded" in finished.err) == (None, True)


def test_another_seed_validates_a_built_in_set_on_unseen_images(trained_runs, tmp_path):
    source = open_run(trained_runs())
    tuned = run_data.load(
        Run(tmp_path), tiny_config({"train.init_from": trained_runs(), "seed": 1})
    )
    assert contents(tuned.splits["validation"]) == contents(source.split("validation"))
    assert tuned.info.fingerprints["test"] == source.dataset.info.fingerprints["test"]


@pytest.mark.slow
def test_the_pretrained_models_know_their_training_images(shared):
    changes = {"data.path": shared / "data/cifar10"}
    original = sr_jax.data.load(config.load("cifar10_sr", changes))
    tuned = sr_jax.data.load(
        config.load("cifar10_sr", {**changes, "train.init_from": "cifar10_sr1_robust", "seed": 1})
    )
    assert tuned.info.fingerprints == original.info.fingerprints
    keys = np.unique(np.fromiter(map(image_key, original.splits["train"].images), np.uint64))
    for name in (name for name in PRETRAINED_MODELS if name.startswith("cifar10")):
        np.testing.assert_array_equal(pretrained.named(name).trained_images().everything.keys, keys)


@pytest.mark.slow
def test_an_unfinished_run_and_a_replaced_source_are_said_to_be_so(copy, capsys):
    tuned = own(copy / "data", {"train.init_from": copy / "run"})
    sr_jax.train(tuned, copy / "second")
    status = Run(copy / "run").status()
    Run(copy / "run").set_status("finished", result={**status["result"], "weights": "other"})
    capsys.readouterr()
    sr_jax.train(tuned, copy / "second")
    assert "has been replaced since" in capsys.readouterr().err
    Run(copy / "second").set_status("unfinished")
    assert "has not finished training" in cli("eval", copy / "second").err


def test_names_and_keys_follow_the_images_that_are_left(first, tmp_path):
    write(tmp_path / "more", range(120))
    np.savez(tmp_path / "a.npz", images=NOISE, labels=[f"class{row % 4}" for row in range(120)])
    for test_set in (None, tmp_path / "more", tmp_path / "a.npz"):
        opened = open_run(first / "run", test_set=test_set)
        images, names = opened.split("test").images, opened.names("test").tolist()
        number = {image.tobytes(): row for row, image in enumerate(NOISE)}
        rows = [number[image.tobytes()] for image in images]
        files = [f"class{row % 4}/patient{row}.png" for row in rows]
        assert len(names) + opened.seen("test") == (120 if test_set else 20)
        assert names == (rows if test_set and test_set.is_file() else files)
        assert opened.keys("test")[:, 0].tolist() == [image_key(image) for image in images]


def test_a_test_set_takes_the_runs_groups_unless_it_is_told_not_to(copy):
    """The later images are other noise, so only their names tell whose they are."""
    run, settings = Run(copy / "run"), own(copy / "data", {"data.groups": r"patient(\d+)"})
    stored = json.loads((file := copy / "run/config.json").read_text())
    stored["data"]["groups"] = settings.data.groups
    file.write_text(json.dumps(stored))
    run.write_trained_images(run_data.load(run, settings).trained)
    for row in range(100):
        save(copy / f"later/class{row % 4}/patient{row}_b.png", 255 - NOISE[row])
    opened = open_run(copy / "run", test_set=copy / "later")
    assert (len(opened.split("test").labels), opened.seen("test")) == (28, 72)

    save(copy / "later/class0/anonymous.png", NOISE[100])
    with pytest.raises(UserError, match=r"anonymous\.png.*data\.groups=none"):
        opened.on_test_set(copy / "later")
    assert len(opened.on_test_set(copy / "later", groups="none").split("test").labels) == 101
