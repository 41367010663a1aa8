"""The rule for splits: no held-out image, nor a copy of one, nor another image of its group, is
trained on.
"""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sr_jax import UserError, config, data
from sr_jax.building import dataset
from sr_jax.data import DataInfo, sampling
from sr_jax.data.trained_images import TrainedImages
from sr_jax.data.types import Source, Table
from tests.data.support import RULES

_NOISE = np.random.default_rng(0).integers(0, 256, (1200, 8, 8, 1), np.uint8)


def pictures(numbers):
    """Noise whose first two pixels spell out its number, so that equal numbers are copies."""
    pixels = _NOISE[np.asarray(numbers)]
    pixels[:, 0, :2, 0] = np.asarray(numbers, "<u2")[:, None].view(np.uint8)
    return pixels


def split(
    numbers,
    labels,
    groups=None,
    splits=None,
    earlier=None,
    rule=3,
    keys=None,
    images=None,
    **fields,
):
    labels = np.asarray(labels, np.int32)
    splits = np.asarray(["train"] * len(labels) if splits is None else splits)
    images = pictures(numbers) if images is None else images
    table = Table(images, labels, splits, None if groups is None else np.asarray(groups), keys)
    source = Source(DataInfo((8, 8, 1), tuple(map(str, range(labels.max() + 1)))), lambda: table)
    changes = {name if name == "seed" else f"data.{name}": value for name, value in fields.items()}
    settings = config.with_values({"data": {"name": "custom"}}, changes)
    inherited = earlier.trained.handed_on() if earlier else TrainedImages()
    return dataset.split(source, settings, inherited, RULES[rule])


def numbers_in(result):
    return {
        name: x.images[:, 0, :2, 0].copy().view("<u2")[:, 0].tolist()
        for name, x in result.splits.items()
    }


def class_sizes(result):
    return {
        name: np.bincount(x.labels, minlength=len(result.info.classes)).tolist()
        for name, x in result.splits.items()
    }


def saved_again(pixels, random):
    """The images with the small errors of a lossy format, in all but the row with the number."""
    errors = random.integers(-2, 3, pixels.shape)
    errors[:, 0] = 0
    return (pixels + errors).clip(0, 255).astype(np.uint8)


@settings(max_examples=20)
@given(
    seed=st.integers(0, 10_000),
    has_groups=st.booleans(),
    has_test=st.booleans(),
    keeps_old_images=st.booleans(),
)
def test_no_held_out_image_was_ever_trained_on(seed, has_groups, has_test, keeps_old_images):
    """Three generations each get a folder, and fine-tune the last run with another seed.

    A folder has new images, some of which are of earlier groups, and copies of earlier images. Each
    generation spells the groups in its own way, and saves half of its images again.
    """
    random = np.random.default_rng(seed)
    label_of = random.choice(4, 900, p=[0.5, 0.35, 0.12, 0.03])
    group_of = np.arange(900) // 300 * 1000 + random.integers(0, 110, 900)
    returning = random.choice(np.arange(300, 900), 40, replace=False)
    group_of[returning] = group_of[random.integers(0, returning // 300 * 300)]
    numbers, run, trained = np.zeros(0, int), None, set()
    for size, spelling in ((300, "P{}"), (600, "p {}"), (900, "P-{:05}")):
        old = numbers if keeps_old_images else numbers[:0]
        numbers = random.permutation(np.r_[old, size - 300 : size, random.integers(0, size, 60)])
        images, is_saved_again = pictures(numbers), random.random(len(numbers)) < 0.5
        images[is_saved_again] = saved_again(images[is_saved_again], random)
        given_splits = np.where(random.random(len(numbers)) < 0.2 * has_test, "test", "train")
        groups = [spelling.format(group) for group in group_of[numbers]] if has_groups else None
        run = split(
            numbers,
            label_of[numbers],
            groups,
            given_splits,
            run,
            images=images,
            seed=int(random.integers(1000)),
        )
        found = numbers_in(run)
        trained |= set(found["train"])
        sides = [sorted(trained), found["validation"], found["test"]]
        for one, other in itertools.combinations(sides, 2):
            assert one and other
            assert not set(one) & set(other)
            assert not (has_groups and set(group_of[one]) & set(group_of[other]))


@pytest.mark.parametrize("seed", range(5))
def test_every_class_gives_its_share_to_every_split(seed):
    sizes = class_sizes(split(range(418), np.repeat(range(6), [200, 200, 12, 3, 2, 1]), seed=seed))
    assert sizes == {
        "train": [144, 144, 9, 1, 1, 1],
        "validation": [16, 16, 1, 1, 0, 0],
        "test": [40, 40, 2, 1, 1, 0],
    }


@pytest.mark.parametrize("seed", range(5))
def test_a_large_group_is_not_held_out_where_a_small_one_will_do(seed):
    groups = np.r_[[0] * 90, [1] * 5, [2] * 5, 3:103]
    sizes = class_sizes(split(range(200), np.arange(200) // 100, groups, seed=seed))
    assert sizes == {"train": [90, 72], "validation": [5, 8], "test": [5, 20]}


def test_too_few_groups_are_refused():
    with pytest.raises(UserError, match=r"test split has no examples.*images or groups"):
        split(range(40), np.arange(40) % 2, groups=[7] * 40)


def test_the_users_test_set_keeps_its_images_and_their_copies_leave_training(capsys):
    numbers = np.r_[0:40, 30:50, 45:60]
    found = numbers_in(
        split(numbers, numbers % 2, splits=["train"] * 40 + ["test"] * 20 + ["validation"] * 15)
    )
    expected = {"train": range(30), "test": range(30, 50), "validation": range(50, 60)}
    assert {name: sorted(some) for name, some in found.items()} == {
        name: list(x) for name, x in expected.items()
    }
    said = capsys.readouterr().err
    assert "10 image(s) out of the train split" in said
    assert "5 image(s) out of the validation split" in said


def test_a_copy_is_known_at_another_size():
    keys = np.arange(100, dtype=np.uint64)
    first = split(range(100), np.arange(100) % 2, keys=keys)
    second = numbers_in(
        split(range(1000, 1100), np.arange(100) % 2, keys=keys, earlier=first, seed=1)
    )
    assert {n - 1000 for n in second["test"] + second["validation"]}.isdisjoint(
        numbers_in(first)["train"]
    )


def test_fine_tuning_with_the_same_seed_keeps_the_splits():
    first = split(range(200), np.arange(200) % 3)
    assert numbers_in(split(range(200), np.arange(200) % 3, earlier=first)) == numbers_in(first)


def test_fine_tuning_shares_the_unseen_images_between_validation_and_test():
    first = split(range(200), np.arange(200) % 2, validation_fraction=0)
    assert class_sizes(split(range(200), np.arange(200) % 2, earlier=first, seed=1)) == {
        "train": [80, 80],
        "validation": [6, 6],
        "test": [14, 14],
    }


def test_nothing_can_be_held_out_of_images_that_were_all_trained_on(capsys):
    given_splits = ["train"] * 30 + ["test"] * 10
    first = split(range(40), np.arange(40) % 2, splits=given_splits, validation_fraction=0)
    with pytest.raises(UserError, match=r"trained on all the images.*data.validation_fraction=0"):
        split(
            range(40),
            np.arange(40) % 2,
            splits=given_splits,
            earlier=first,
            validation_fraction=0.2,
        )
    assert set(split(range(40), np.arange(40) % 2, splits=given_splits, earlier=first).splits) == {
        "train",
        "test",
    }
    assert "there is no validation split" in capsys.readouterr().err


def test_the_first_images_are_a_fair_sample_whatever_the_order_of_the_files():
    numbers, given_splits = np.arange(1200), np.repeat(["train", "test"], 600)
    labels = np.tile(np.repeat([0, 1, 2], [300, 200, 100]), 2)
    test = split(numbers, labels, splits=given_splits).splits["test"]
    for count in (6, 30, 101):
        assert np.abs(np.bincount(test.labels[:count]) - count * np.array([3, 2, 1]) / 6).max() <= 1
    backwards = split(numbers[::-1], labels[::-1], splits=given_splits[::-1], seed=3).splits["test"]
    np.testing.assert_array_equal(backwards.images, test.images)
    limited = class_sizes(
        split(numbers, labels, splits=given_splits, limit=60, validation_fraction=0)
    )
    assert limited == {"train": [30, 20, 10], "test": [30, 20, 10]}


def test_the_first_rule_gives_the_splits_of_earlier_releases():
    numbers = np.r_[0:16, 0:4]
    assert numbers_in(split(numbers, numbers % 2, rule=1)) == {
        "train": [0, 1, 2, 4, 5, 7, 8, 9, 11, 13, 14, 15, 1, 2],
        "test": [3, 10, 0, 3],
        "validation": [6, 12],
    }


def test_the_digits_keep_their_splits():
    assert data.load(config.load("digits_sr", {"seed": 1})).info.fingerprints == {
        "train": "04551d8e1d9fcf1a",
        "test": "00b1352166d5cab6",
        "validation": "09825baa72b4dcbf",
    }


def test_a_limit_warns_only_of_rows_that_are_sorted_by_class(capsys):
    sampling.choose_rows(np.tile([0, 0, 1, 2], 9), limit=3)
    assert not capsys.readouterr().err
    sampling.choose_rows(np.repeat([0, 1, 2], 9), limit=12)
    assert "leaves only 2 of the 3 classes" in capsys.readouterr().err


@given(seed=st.integers(0, 10_000), folds=st.integers(2, 5), has_groups=st.booleans())
def test_the_folds_cover_every_image_once_whatever_the_seed_and_the_order(seed, folds, has_groups):
    random = np.random.default_rng(seed)
    label_of, group_of = random.choice(3, 300, p=[0.7, 0.23, 0.07]), random.integers(0, 90, 300)
    numbers, tested = np.r_[:300, random.integers(0, 300, 30 * has_groups)], []

    def run(numbers, **fields):
        own = np.where(numbers % 7, "train", "validation")
        return split(
            numbers,
            label_of[numbers],
            group_of[numbers] if has_groups else None,
            own,
            folds=folds,
            **fields,
        )

    for fold in range(folds):
        found = numbers_in(result := run(numbers, fold=fold))
        assert sorted(itertools.chain(*found.values())) == sorted(numbers)
        assert (
            numbers_in(run(random.permutation(numbers), fold=fold, seed=seed + 1))["test"]
            == found["test"]
        )
        for one, other in itertools.combinations(found.values(), 2):
            assert not set(group_of[one] if has_groups else one) & set(
                group_of[other] if has_groups else other
            )
        share = np.bincount(label_of[numbers]) / folds
        assert (
            abs(class_sizes(result)["test"] - share) < (2 + share / 5 if has_groups else 1)
        ).all()
        tested += found["test"]
    assert sorted(tested) == sorted(numbers)


def test_the_folds_of_the_digits_pool_their_test_set(capsys):
    settings = [
        config.load("digits_sr", {"data.folds": 3, "data.fold": fold, "seed": fold})
        for fold in range(3)
    ]
    runs = [dataset.split(data.open_source(each), each, TrainedImages()) for each in settings]
    assert sorted(np.concatenate([run.details["test"].names for run in runs])) == list(range(1797))
    assert "pools the data's own splits (test, train)" in capsys.readouterr().err
    expected = dataset.splitter_of(settings[0]).training_examples(
        data.open_source(settings[0]).info
    )
    assert abs(runs[0].info.examples["train"] - expected) < 10


def test_a_fold_loses_what_the_initial_weights_trained_on():
    numbers = np.arange(200)
    earlier = split(numbers[:60], numbers[:60] % 2)
    whole, run = (split(numbers, numbers % 2, earlier=x, folds=4, fold=1) for x in (None, earlier))
    left = set(numbers_in(whole)["test"]) - set(numbers_in(earlier)["train"])
    assert set(numbers_in(run)["test"]) == left
    assert run.info.seen == {"test": 50 - len(left)}


def test_too_few_groups_for_the_folds():
    numbers = np.arange(60)
    with pytest.raises(UserError, match="needs at least 4 groups, and the data has 3"):
        split(numbers, numbers % 2, numbers % 3, folds=4, fold=0)


def test_a_class_that_is_rarer_than_the_folds_is_still_tested_once():
    numbers = np.arange(60)
    runs = [split(numbers, numbers < 2, folds=4, fold=fold) for fold in range(4)]
    assert sorted(class_sizes(run)["test"][1] for run in runs) == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"folds": 3}, "needs data.fold, from 0 to 2"),
        ({"fold": 0}, "needs data.folds"),
        ({"folds": 3, "fold": 3}, "from 0 to 2, not 3"),
        ({"folds": 3, "fold": 0, "test_fraction": 0.3}, "one fold is the test set"),
    ],
)
def test_fields_of_folds_that_do_not_fit_are_refused(fields, cause):
    with pytest.raises(UserError, match=cause):
        data.load(
            config.load("digits_sr", {f"data.{name}": value for name, value in fields.items()})
        )
