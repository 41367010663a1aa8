"""Other images are prepared as a run's own were; samples; and fields that would have no effect."""

import numpy as np
import pytest

import sr_jax
from sr_jax import config, data
from sr_jax.data.sampling import choose_rows
from tests.data.support import NAMES, X, Y, classes, flat, load, put


@pytest.fixture
def dataset(tmp_path):
    return load(classes(tmp_path / "own", "train", "test"), image_size=6, canvas=9)


def test_every_form_of_a_test_set_is_the_runs_own(tmp_path, dataset, capsys):
    rows = flat(tmp_path / "flat", 10)
    (tmp_path / "flat/labels.csv").write_text("\n".join(map(",".join, rows)))
    order = [np.flatnonzero(label == Y)[index] for index in range(10, 20) for label in (1, 2, 0)]
    np.savez(
        tmp_path / "a.npz",
        x_test=X[order, None].repeat(3, 1) / 255,
        y_test=np.array(NAMES)[Y[order]],
    )
    first = data.load_test_set(tmp_path / "own", dataset.info)
    assert sorted(zip(map(bytes, first.images), first.labels, strict=True)) == sorted(
        (bytes(image), label) for image, label in zip(*dataset.splits["test"], strict=True)
    )
    for path, options in (("own/test", {}), ("flat", {"labels": "labels.csv"}), ("a.npz", {})):
        found = data.load_test_set(tmp_path / path, dataset.info, **options)
        np.testing.assert_array_equal(found.images, first.images)
        np.testing.assert_array_equal(found.labels, first.labels)
    assert "Leaving out 30 train images" in capsys.readouterr().err
    files = [tmp_path / "flat" / name for name in ("031.png", "032.png")]
    np.testing.assert_array_equal(data.read_pictures(files, dataset.info), first.images[:2])


def test_classes_are_matched_by_name(tmp_path, dataset):
    put(tmp_path / "some/zero/images", 0, count=2)
    assert data.load_test_set(tmp_path / "some", dataset.info).labels.tolist() == [2, 2]
    put(tmp_path / "some/three", 3)
    with pytest.raises(sr_jax.UserError, match=r"not trained on: three.*one, two, zero"):
        data.load_test_set(tmp_path / "some", dataset.info)
    assert len(data.load_test_set(tmp_path / "some", dataset.info, exclude="three").labels) == 2
    with pytest.raises(sr_jax.UserError, match="no split 'validation'"):
        data.load_test_set(tmp_path / "own", dataset.info, split="validation")


def test_a_test_set_is_read_on_its_runs_scale_or_its_own(tmp_path):
    np.savez(tmp_path / "levels.npz", images=np.rint(X[:99] * (16 / 255)), labels=Y[:99])
    np.savez(tmp_path / "bytes.npz", images=X[:99], labels=Y[:99])
    info = load(tmp_path / "levels.npz", pixel_max=16).info
    for name in ("levels.npz", "bytes.npz"):
        np.testing.assert_array_equal(
            data.load_test_set(tmp_path / name, info).images[..., 0], X[:99]
        )


@pytest.mark.parametrize("seed", range(10))
def test_a_sample_keeps_the_proportions(seed):
    random = np.random.default_rng(seed)
    labels = np.sort(random.choice(7, 300, p=random.dirichlet(np.ones(7))))
    count = int(random.integers(20, 200))
    rows = choose_rows(labels, sample=count, seed=seed)
    assert len(rows) == count
    assert (np.diff(rows) > 0).all()
    assert (
        np.abs(
            np.bincount(labels[rows], minlength=7) - np.bincount(labels, minlength=7) * count / 300
        ).max()
        < 1
    )
    assert rows.tolist() == choose_rows(labels, sample=count, seed=seed).tolist()
    assert rows.tolist() != choose_rows(labels, sample=count, seed=seed + 1).tolist()


def test_seeds_share_their_test_sample_and_their_digest():
    first, second = (
        data.load(config.load("digits_sr", {"data.sample": 50, "seed": seed})).info
        for seed in (0, 1)
    )
    assert first.examples == {"train": 45, "validation": 5, "test": 50}
    assert (first.digest, first.fingerprints["test"]) == (
        second.digest,
        second.fingerprints["test"],
    )
    assert first.fingerprints["train"] != second.fingerprints["train"]
    assert data.load(config.load("digits_sr", {"seed": 2})).info.digest == first.digest


@pytest.mark.parametrize(
    "changes",
    [
        {"data.path": "a.npz"},
        {"data.labels": "a.csv"},
        {"data.exclude": "masks"},
        {"data.test_fraction": 0.5},
        {"data.pixel_max": 16},
    ],
)
def test_a_field_with_no_effect_is_refused(changes):
    with pytest.raises(sr_jax.UserError, match=f"{next(iter(changes))} would have no effect"):
        data.open_source(config.load("digits_sr", changes))


def test_a_stored_run_opens_in_spite_of_such_fields():
    stored = config.load("digits_sr", {"data.path": "a.npz", "data.test_fraction": 0.5})
    assert data.load(stored, strict=False).info.examples["test"] == 360
