"""The figures of docs/pretrained.md.

Every CIFAR-10 model is scored on the whole test set, and the robust ones are attacked.
"""

import dataclasses

import jax
import numpy as np

from sr_jax import attacks
from sr_jax.config.model_names import PRETRAINED_MODELS
from sr_jax.loading import LoadedRun, Model
from sr_jax.runtime.batches import in_batches
from sr_jax.runtime.devices import Devices
from sr_jax.sweep import Accuracy, Audit, Pretrained
from sr_jax.types import Array

EPS = 8 / 255


@dataclasses.dataclass(frozen=True)
class Pgd20:
    """Accuracy on the first `limit` test images under 20 steps of PGD, each of 2/255.

    This is the attack that Madry et al. (2018) report.
    """

    limit: int

    def result_names(self) -> list[str]:
        return [f"pgd20_test{self.limit}"]

    def run(self, opened: LoadedRun, devices: Devices = None) -> None:
        pixels, labels = opened.split("test").take(slice(self.limit))
        arrays = [pixels, labels, np.arange(len(labels))]
        robust = in_batches(_stays_correct, opened.model, arrays, opened.model.batch_size, devices)
        figures = {"examples": len(labels), "robust_accuracy": float(robust.mean())}
        opened.result_files(self.result_names()[0], "test").write(figures)


def _stays_correct(model: Model, images: Array, labels: Array, numbers: Array) -> Array:
    keys = jax.vmap(jax.random.key)(numbers)
    adversarial = attacks.pgd(model, images, labels, EPS, steps=20, step_size=2 / 255, key=keys)
    return (model(images).argmax(axis=1) == labels) & (model(adversarial).argmax(axis=1) == labels)


def get_sweep() -> list[Pretrained]:
    attacked = [Pgd20(limit=2000), Audit(eps=(EPS,), attacks=("autoattack", "vote"), limit=128)]
    robust = ["cifar10_sr1_robust", "cifar10_avgpool_robust"]
    cifar = [name for name in PRETRAINED_MODELS if "cifar10" in name]
    return [Pretrained(cifar, [Accuracy()]), Pretrained(robust, attacked)]
