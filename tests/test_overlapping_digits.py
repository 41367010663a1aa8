"""The example in experiments/overlapping_digits."""

import importlib.util
import json

import numpy as np
import pytest
from PIL import Image

from sr_jax.data import Examples
from tests.support import ROOT


@pytest.fixture(scope="module")
def example():
    file = ROOT / "experiments/overlapping_digits/run.py"
    spec = importlib.util.spec_from_file_location("overlapping_digits", file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_a_pair_has_two_classes_and_each_digit_moves_by_up_to_4_pixels(example):
    labels = np.arange(300) % 3
    squares = np.broadcast_to((100 + 50 * labels)[:, None, None, None], (300, 28, 28, 1))
    digits = Examples(squares.astype(np.uint8), labels)
    alone, pairs = example.overlap(digits, np.arange(300), np.random.default_rng(0))

    assert alone.shape == (300, 2, 36, 36, 1)
    assert (pairs[:, 0] == labels).all()
    assert (pairs[:, 1] != labels).all()
    np.testing.assert_allclose(alone.max(axis=(2, 3, 4)), (100 + 50 * pairs) / 255, rtol=1e-6)
    assert (np.count_nonzero(alone, axis=(2, 3, 4)) == 28 * 28).all()
    for other_axis in (2, 3):
        shifts = alone[..., 0].any(axis=other_axis).argmax(axis=2) - 4
        assert set(shifts.ravel()) == set(range(-4, 5))
    assert example.merged(alone).max() == 1


def test_both_digits_must_be_right_in_either_order(example):
    scores = np.tile([0.1, 0.5, 0.4, 0.0], (4, 1))
    assert example.share_right(scores, np.array([[1, 2], [2, 1], [1, 0], [0, 3]])) == 0.5


@pytest.mark.slow
@pytest.mark.optimised
def test_three_networks_of_one_size_learn_in_a_few_steps(example, shared, tmp_path):
    example.main([f"--data={shared / 'data/mnist'}", "--steps=100", f"--out={tmp_path}"])
    results = json.loads((tmp_path / "results.json").read_text())
    sizes = [results[head]["weights"] for head in example.HEADS]
    assert max(sizes) < 1.1 * min(sizes)
    # A guess is right for one of the 45 pairs of classes.
    assert min(results[head]["both_right"] for head in example.HEADS) > 3 / 45
    assert Image.open(tmp_path / "separated.png").size == (840, 500)


def test_the_manual_gives_the_stored_figures(example):
    results = json.loads((ROOT / "experiments/overlapping_digits/results.json").read_text())
    page = (ROOT / "docs/overlapping_digits.md").read_text()
    assert f"{results['steps']:,} steps of {example.BATCH}" in page
    for head, name in example.HEADS.items():
        assert "| {} | {weights:,} | {both_right:.1%} |".format(name, **results[head]) in page
