"""The two cells of experiments/heads_and_losses.py in which SGD stalls."""

import runpy

import pytest

from tests.support import ROOT


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize(("head", "loss"), [("dynamic", "margin"), ("self", "spread")])
def test_a_loss_on_activations_learns_100_classes(head, loss):
    script = runpy.run_path(ROOT / "experiments/heads_and_losses.py")
    assert script["validation_accuracy"](head, loss, 100) > 0.5
