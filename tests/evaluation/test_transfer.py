import dataclasses
import shutil

import flax.linen as nn
import jax
import numpy as np
import pytest

import sr_jax
from sr_jax import loading
from sr_jax.data.trained_images import Known, TrainedImages
from sr_jax.evaluation import transferred_attacks
from sr_jax.evaluation.accuracy import log_probs
from sr_jax.runs import Run


def test_each_source_is_attacked_once_and_the_results_are_reused(run, trained_runs, monkeypatch):
    other, memo = shutil.copytree(trained_runs("avgpool"), run.with_name("other")), {}
    target, eps = loading.open_run(run), 0.2
    own, foreign = transferred_attacks.measure(target, [run, other], eps, limit=32, memo=memo)
    assert (
        own["accuracy"] < foreign["accuracy"] < foreign["clean_accuracy"] == own["clean_accuracy"]
    )
    images, labels = target.split("test").take(slice(32))
    adversarial = list(memo.values())[1][0]
    assert np.abs(adversarial - images / 255).max() == pytest.approx(eps, abs=1e-6)
    assert foreign["accuracy"] == np.mean(target.model(adversarial).argmax(axis=1) == labels)
    name = transferred_attacks.result_name(eps, "linf", 32, Run(other).weights())
    assert Run(run).result(name) == foreign
    predictions = Run(run).arrays(name)["adversarial_predictions"]
    np.testing.assert_array_equal(predictions, target.model(adversarial).argmax(axis=1))

    monkeypatch.setattr(transferred_attacks, "Pool", None)
    assert transferred_attacks.measure(target, [run, other], eps, limit=32) == [own, foreign]
    assert (
        transferred_attacks.measure(loading.open_run(other), [other], eps, limit=32, memo=memo)[0][
            "success_rate"
        ]
        > 0.5
    )


def test_an_output_with_a_nan_is_not_correct(run, monkeypatch):
    def nan_once_attacked(model, images, devices):
        outputs = log_probs(model, images, devices)
        return outputs if images.dtype == np.uint8 else np.full_like(outputs, np.nan)

    target = loading.open_run(run)
    assert 0 in target.split("test").labels[:32]  # That is the argmax of NaNs.
    monkeypatch.setattr(transferred_attacks, "log_probs", nan_once_attacked)
    (result,) = transferred_attacks.measure(target, [run], 0.1, limit=32)
    assert (result["accuracy"], result["success_rate"]) == (0, 1)


def test_images_that_the_source_trained_on_are_left_out(run):
    other, target = shutil.copytree(run, run.with_name("other")), loading.open_run(run)
    identities = target.dataset.details["test"].identities
    Run(other).write_trained_images(TrainedImages(Known.of(identities[5:])))
    assert transferred_attacks.measure(target, [other], 0.2, limit=32)[0]["examples"] == 5
    Run(other).write_trained_images(TrainedImages(Known.of(identities)))
    with pytest.raises(sr_jax.UserError, match="trained on all"):
        transferred_attacks.measure(target, [other], 0.1)


def test_a_source_without_gradients_does_not_pass_for_one_that_fails_to_transfer(
    run, monkeypatch, capsys
):
    class Blocked(nn.Module):
        def __call__(self, images):
            return nn.log_softmax(
                jax.lax.stop_gradient(0 * images.reshape(len(images), -1)[:, :10])
            )

    target = loading.open_run(run)
    blocked = dataclasses.replace(target.model, network=Blocked())
    monkeypatch.setattr(transferred_attacks, "load", lambda path: blocked)
    (result,) = transferred_attacks.measure(target, [run], 0.1, limit=32)
    # It answers 0 for every image, so on all other images the attack has nothing left to do.
    zeros = np.sum(target.split("test").labels[:32] == 0)
    assert result["zero_gradients"] == zeros > 0
    assert f"exactly 0 for {zeros} image(s)" in capsys.readouterr().err
