"""The intervals against SciPy, and how often they hold the truth in seeded simulations.

In 1,000 trials, a coverage of 95% is measured to within 1.4 points (two standard errors). Where the
seeds do not differ at all, an interval that allows for their differing is on the wide side.
"""

import numpy as np
import pytest
from scipy.stats import binomtest

from sr_jax import intervals

TRIALS = 1000


def coverage(trial, truth):
    """The share of the intervals `trial(random)` that hold the truth."""
    random = np.random.default_rng(0)
    low, high = np.transpose([trial(random) for _ in range(TRIALS)])
    return np.mean((low <= truth) & (truth <= high))


def draw_groups(random, groups, sizes):
    """[N], each image's group. A group has from `sizes[0]` to `sizes[1]` images."""
    return np.repeat(np.arange(groups), random.integers(*sizes, groups, endpoint=True))


def draw_outcomes(random, accuracy, clusters, correlation):
    """bool [N]. Each group has its own accuracy, so two of its images have this correlation."""
    weight = 1 / correlation - 1
    of_groups = random.beta(accuracy * weight, (1 - accuracy) * weight, clusters.max() + 1)
    return random.random(len(clusters)) < of_groups[clusters]


def draw_differences(random, clusters, seeds=1, of_group=0.0, of_seed=0.0):
    """The arguments of `of_difference`, for a model that is better by 0.1 on average.

    The models disagree on half of the images. The advantage varies by up to `of_group` from group
    to group, and by up to `of_seed` from seed to seed.
    """
    advantage = (
        0.1
        + random.uniform(-of_group, of_group, clusters.max() + 1)[clusters]
        + random.uniform(-of_seed, of_seed, (seeds, 1))
    )
    wins = random.random(advantage.shape) < 0.5 + advantage
    differ = random.random(advantage.shape) < 0.5
    differences = np.where(wins, 1, -1) * differ
    return differences.ravel(), np.tile(clusters, seeds), np.arange(seeds).repeat(len(clusters))


@pytest.mark.parametrize(("hits", "count"), [(0, 5), (3, 7), (360, 360), (9000, 10000)])
def test_independent_images_get_scipys_wilson_interval(hits, count):
    expected = pytest.approx(list(binomtest(hits, count).proportion_ci(method="wilson")))
    outcomes = np.arange(count) < hits
    assert intervals.of_share(outcomes) == expected
    assert intervals.of_share(outcomes, np.arange(count)) == expected


@pytest.mark.parametrize(
    ("groups", "sizes", "accuracy", "correlation"),
    [
        (200, (1, 1), 0.8, 0.5),
        (12, (20, 20), 0.5, 0.5),
        (12, (20, 20), 0.8, 0.2),
        (40, (1, 30), 0.8, 0.5),
        (100, (1, 5), 0.95, 0.3),
        (12, (20, 20), 0.9, 0.5),  # The few bad groups are often not drawn.
        (30, (20, 20), 0.95, 0.2),
    ],
)
def test_the_interval_of_an_accuracy_covers_the_truth(groups, sizes, accuracy, correlation):
    def trial(random):
        clusters = draw_groups(random, groups, sizes)
        return intervals.of_share(draw_outcomes(random, accuracy, clusters, correlation), clusters)

    assert 0.93 <= coverage(trial, accuracy) <= 0.98


def test_an_interval_that_ignored_the_groups_would_miss_the_truth_half_of_the_time():
    def trial(random):
        clusters = draw_groups(random, 12, (20, 20))
        return intervals.of_share(draw_outcomes(random, 0.5, clusters, 0.5))

    assert coverage(trial, 0.5) < 0.55


def test_groups_whose_images_are_all_correct_count_once_each():
    clusters = np.arange(12).repeat(20)
    assert intervals.of_share(np.ones(240, bool), clusters) == intervals.wilson(1, 12)
    assert intervals.effective_size(np.arange(20) < 10, np.zeros(20, int)) == 1


@pytest.mark.parametrize(
    ("groups", "sizes", "variation"),
    [
        (200, (1, 1), {}),
        (200, (1, 1), {"seeds": 5}),
        (200, (1, 1), {"seeds": 3, "of_seed": 0.2}),
        (200, (1, 1), {"seeds": 5, "of_group": 0.3, "of_seed": 0.1}),
        (12, (20, 20), {"of_group": 0.4}),
        (40, (1, 30), {"of_group": 0.4}),
        (20, (5, 15), {"seeds": 5, "of_group": 0.3, "of_seed": 0.1}),
    ],
)
def test_the_interval_of_a_difference_covers_the_truth(groups, sizes, variation):
    def trial(random):
        clusters = draw_groups(random, groups, sizes)
        return intervals.of_difference(*draw_differences(random, clusters, **variation))

    assert 0.93 <= coverage(trial, 0.1) <= 0.99


def test_a_difference_is_uncertain_when_no_image_differs_and_unknown_with_one_group():
    same, seeds = np.zeros(100, int), np.zeros(100, int)
    low, high = intervals.of_difference(same, np.arange(100), seeds)
    assert 0.02 < high == -low < 0.04
    assert intervals.of_difference(same, np.zeros(100, int), seeds) == (-1, 1)
