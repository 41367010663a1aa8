"""The paper's headline: SR-1 and AvgPool on CIFAR-10 after 350 epochs, under FGSM and BIM.

This is the CIFAR-10 study of docs/findings.md.

The other evaluations tell what a gap between the two is made of. The audit and the least
perturbations show how much of it is real robustness. Transfer needs no gradient of the model under
attack, so masked gradients cannot help against it. The kept epochs show when the gap opens, and the
two `modern` models show how much of it belongs to the recipe.
"""

import dataclasses
import functools
import itertools

import numpy as np

from sr_jax.evaluation import accuracy
from sr_jax.evaluation.paper_protocols import RELEASED_IMAGES, PaperAttack, perturb
from sr_jax.loading import LoadedRun, Model
from sr_jax.runs import checkpoints
from sr_jax.runtime.batches import in_batches
from sr_jax.runtime.devices import Devices
from sr_jax.sweep import Attacks, Audit, Minimum, Pretrained, Runs, Transfer

IMAGES = 1000
KEEP_EVERY = 50
EPS = 0.1
"""The paper's smallest ε. It is in standardised units, and about 5/255."""


@dataclasses.dataclass(frozen=True)
class AttacksByEpoch:
    """Untargeted FGSM and BIM under both protocols, at each epoch that `train.keep_every` kept.

    It stores `epochs`, and arrays of bool [epochs, images]: `correct`, and for each attack and
    protocol, as in `bim_released`, whether it turned a correct image.
    """

    limit: int = RELEASED_IMAGES

    def result_names(self) -> list[str]:
        return [f"by_epoch_test{self.limit}"]

    def run(self, opened: LoadedRun, devices: Devices = None) -> None:
        opened = opened.with_full_precision()
        images, labels = opened.split("test").take(slice(self.limit))
        # The best epoch has a checkpoint too, but it differs from run to run.
        every = opened.run.config().train.keep_every
        epochs = [
            epoch for epoch in checkpoints.epochs(opened.run.checkpoints) if epoch % every == 0
        ]
        outcomes = [_attack(opened.model_at(epoch), images, labels, devices) for epoch in epochs]
        arrays = {name: np.stack([outcome[name] for outcome in outcomes]) for name in outcomes[0]}

        files = opened.result_files(self.result_names()[0], "test")
        files.write_arrays({"epochs": np.array(epochs), **arrays})
        files.write({"examples": len(labels), "eps": EPS})


def _attack(
    model: Model, images: np.ndarray, labels: np.ndarray, devices: Devices
) -> dict[str, np.ndarray]:
    """One epoch's row of each array that `AttacksByEpoch` stores."""
    correct = accuracy.log_probs(model, images, devices).argmax(axis=1) == labels
    outcomes = {"correct": correct}
    batch_size = min(model.batch_size, len(labels))
    for attack, protocol in itertools.product(("fgsm", "bim"), ("released", "corrected")):
        attack_batch = functools.partial(perturb, eps=EPS, spec=PaperAttack(attack, protocol))
        outcome = in_batches(attack_batch, model, [images, labels], batch_size, devices).outcome
        # As in `sr-jax attack`, a NaN does not pass for robustness.
        outcomes[f"{attack}_{protocol}"] = correct & (outcome.succeeded | outcome.met_nan)
    return outcomes


def get_sweep() -> list[Runs | Pretrained]:
    evaluations = [
        Attacks(),
        Minimum(limit=IMAGES),
        Audit(eps=(1 / 255, 2 / 255), limit=IMAGES),
        Transfer(eps=5 / 255, limit=IMAGES),
    ]
    models = [{"model.head": head, "train.keep_every": KEEP_EVERY} for head in ("self", "avgpool")]
    return [
        Runs(["cifar10_sr"], models, evaluations=[AttacksByEpoch(), *evaluations]),
        Pretrained(["cifar10_sr1_modern", "cifar10_avgpool_modern"], evaluations),
    ]
