"""Copies, variants and groups are recognised, however they were saved, named, spelt or read."""

import hashlib
import io
import re

import numpy as np
import pytest
from PIL import Image

from sr_jax import config, data
from sr_jax.building import dataset
from sr_jax.data import identity, near_copies
from sr_jax.data.custom.options import Options
from sr_jax.data.custom.own_images import read_test_set
from sr_jax.data.split_data import as_test_set, without_trained
from sr_jax.data.trained_images import TrainedImages
from tests.data.support import RULES, X, photographs, read, save

NOISE = np.random.default_rng(0).integers(0, 256, (400, 8, 8), np.uint8)
BY_PATIENT = r"patient(\d+)"


def split(path, earlier=None, rule=3, **fields):
    """The data of a run on `path`, which may start from the weights of an `earlier` one."""
    changes = {f"data.{name}": value for name, value in {"path": path, **fields}.items()}
    settings = config.load("custom_sr", changes)
    inherited = earlier.trained.handed_on() if earlier else TrainedImages()
    source = dataset.open_source(settings, rules=RULES[rule])
    return dataset.split(source, settings, inherited, RULES[rule])


def left_to_test(run, path, **options):
    """The files in `path` on which the weights of `run` may be scored."""
    table = read_test_set(path, run.info, None, Options(**options))
    whole = as_test_set(table, "test", run.info, run.trained)
    return set(without_trained(whole, run.trained).details["test"].names)


def numbers_in(run, *splits):
    """The first number in the name of each file of these splits."""
    return {number_of(name) for split in splits for name in run.details[split].names}


def number_of(name):
    return int(re.search(r"\d+", name.rpartition("/")[2])[0])


def write_patients(root, patients, views):
    """The views of a patient look nothing alike, so only the group can join them."""
    for patient in patients:
        for view in views:
            file = root / f"class{patient % 2}/patient{patient}_{view}.png"
            save(file, NOISE[5 * patient + view])
    return root


def test_later_images_of_a_trained_patient_are_not_scored(tmp_path):
    run = split(write_patients(tmp_path / "data", range(30), [0, 1]), groups=BY_PATIENT)
    later = write_patients(tmp_path / "later", range(35), [2])
    left = set(map(number_of, left_to_test(run, later, groups=BY_PATIENT)))
    assert left == set(range(35)) - numbers_in(run, "train")
    assert len(left) == 13


def test_groups_are_handed_on_through_a_run_that_never_had_them(tmp_path):
    first = split(write_patients(tmp_path / "a", range(30), [0, 1]), groups=BY_PATIENT)
    second = split(write_patients(tmp_path / "b", range(30, 50), [0]), first, groups=BY_PATIENT)
    third = split(write_patients(tmp_path / "c", range(70), [3]), second, groups=BY_PATIENT)
    trained = numbers_in(first, "train") | numbers_in(second, "train")
    assert numbers_in(third, "test")
    assert not trained & numbers_in(third, "test", "validation")


def test_grown_data_holds_out_no_new_image_of_a_trained_patient(tmp_path):
    run = split(write_patients(tmp_path, range(60), [0, 1]), groups=BY_PATIENT)
    write_patients(tmp_path, range(0, 60, 3), [2, 3])
    # Without the first images, only the record of the groups can tell.
    for file in tmp_path.glob("*/*_[01].png"):
        file.unlink()
    grown = split(write_patients(tmp_path, range(60), [4]), groups=BY_PATIENT)
    trained = numbers_in(run, "train")
    assert trained & numbers_in(grown, "test")
    left = without_trained(grown, run.trained)
    assert numbers_in(left, "test") == numbers_in(grown, "test") - trained


@pytest.mark.parametrize(
    "spellings", [("P{}", "p{}"), ("{}", "{:03}"), ("P {}", "P\u00a0{}"), ("{}", "{}.0")]
)
def test_a_group_that_is_spelt_in_two_ways_is_one(tmp_path, spellings):
    lines = ["file,label,patient"]
    for patient in range(30):
        for view, spelling in enumerate(spellings):
            save(tmp_path / f"{patient}_{view}.png", NOISE[2 * patient + view])
            lines.append(f"{patient}_{view}.png,c{patient % 3},{spelling.format(patient)}")
    (tmp_path / "labels.csv").write_text("\n".join(lines), "utf-8")
    run = split(tmp_path, labels="labels.csv", groups="patient")
    assert len(numbers_in(run, "test")) == 6
    assert not numbers_in(run, "train") & numbers_in(run, "test", "validation")


@pytest.mark.parametrize("separator", [".", ",", " ", "\u202f", "'"])
def test_a_spreadsheets_separators_of_thousands_make_no_other_group(tmp_path, separator):
    lines = ["file;label;patient"]
    for row, patient in enumerate([1, 999, 1000, 1001]):
        save(tmp_path / f"{row}.png", NOISE[row])
        lines.append(f"{row}.png;c{row % 2};{patient:_}".replace("_", separator))
    (tmp_path / "labels.csv").write_text("\n".join(lines), "utf-8")
    groups = read(tmp_path, labels="labels.csv", groups="patient")[1].groups
    assert list(map(identity.group_key, groups)) == list(
        map(identity.group_key, [1, 999, 1000, 1001])
    )


def test_different_groups_stay_different():
    groups = ["P1", "P10", "Q1", "1", "1-1", "11", "1-10", "P1a", "P", "0", "-", "?!"]
    assert len(set(map(identity.group_key, groups))) == len(groups)


def test_an_image_is_the_same_with_another_white(tmp_path):
    for index, pixels in enumerate(NOISE[:60]):
        save(tmp_path / f"class{index % 2}/{index}.png", 15 * pixels.astype(np.uint16))
    run = split(tmp_path, pixel_max=4095)
    for white in (4096, 3825, 16383):
        left = set(map(number_of, left_to_test(run, tmp_path, pixel_max=white)))
        assert left == numbers_in(run, "test", "validation")


@pytest.mark.parametrize(
    "pattern", ["p{0}_png.rf.{2}", "p{0}_aug{1}", "p{0}_rot{1}_flip", "p{0} - Copy ({1})"]
)
def test_files_that_are_named_as_variants_stay_on_one_side(tmp_path, pattern):
    for picture in range(40):
        for variant in range(3):
            code = hashlib.sha256(f"{picture} {variant}".encode()).hexdigest()[:32]
            name = pattern.format(picture, variant, code) if variant else f"p{picture}"
            save(tmp_path / f"class{picture % 2}/{name}.png", NOISE[3 * picture + variant])
    run, earlier_rule = split(tmp_path), split(tmp_path, rule=2)
    assert run.info.examples["test"] == 24
    assert not numbers_in(run, "train") & numbers_in(run, "test", "validation")
    assert numbers_in(earlier_rule, "train") & numbers_in(earlier_rule, "test")


def test_files_that_only_share_a_name_are_different(tmp_path):
    for index in range(40):
        for folder, pixels in (("data", NOISE[index]), ("later", NOISE[40 + index])):
            save(tmp_path / f"{folder}/class{index % 2}/{index}.png", pixels)
    assert len(left_to_test(split(tmp_path / "data"), tmp_path / "later")) == 40


def as_jpeg(pixels):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=75)
    return np.asarray(Image.open(buffer))


@pytest.mark.parametrize(
    "change",
    [
        as_jpeg,
        lambda x: np.asarray(Image.fromarray(x).resize((48, 48))),
        lambda x: np.uint8(0.8 * x),
    ],
    ids=["jpeg", "enlarged", "darker"],
)
def test_a_picture_that_was_saved_again_stays_with_its_original(tmp_path, change):
    for index, pixels in enumerate(photographs(40)):
        save(tmp_path / f"first/class{index % 2}/a{index}.png", pixels)
        for folder in ("first", "later"):
            save(tmp_path / f"{folder}/class{index % 2}/b{index}.png", change(pixels))
    both = split(tmp_path / "first", image_size=16)
    assert both.info.examples["test"] == 16
    assert not numbers_in(both, "train") & numbers_in(both, "test", "validation")

    originals = split(tmp_path / "first", exclude="b*")
    left = set(map(number_of, left_to_test(originals, tmp_path / "later")))
    assert left == numbers_in(originals, "test", "validation")


def test_near_copies_are_those_that_comparing_all_pairs_gives():
    random = np.random.default_rng(0)
    centres = random.integers(-60, 60, (60, near_copies.SIZE))
    spreads = random.choice([0, 1, 2, 4, 8], (60, 1))
    owners = random.integers(0, 60, 500)
    errors = np.rint(spreads[owners] * random.standard_normal((500, near_copies.SIZE)))
    found = np.unique((centres[owners] + errors).astype(np.int8), axis=0)

    distances = np.linalg.norm(found[:, None].astype(float) - found, axis=2)
    eighth = np.sort(distances, axis=1)[:, 8:9]
    is_near = distances <= np.minimum(0.15 * 32 * near_copies.SIZE**0.5, 0.2 * eighth)
    np.fill_diagonal(is_near, False)
    assert is_near.sum() > 100
    assert sorted(near_copies.pairs(found).tolist()) == np.argwhere(is_near).tolist()


def test_different_digits_and_blank_images_are_no_near_copies():
    images = np.concatenate([X, np.full((3, 8, 8), 7, np.uint8)])[..., None]
    assert not len(near_copies.pairs(near_copies.signatures(images)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mnist", "cifar10"])
def test_different_published_pictures_stay_different(shared, name):
    settings = config.load(f"{name}_sr", {"data.path": shared / "data" / name})
    images = data.load(settings).splits["train"].images[:10_000]
    joined = np.unique(near_copies.pairs(near_copies.signatures(images)))
    assert len(joined) <= len(images) / 1000
