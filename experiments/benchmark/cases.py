"""What the benchmark times. Both sides read this file, so it imports neither JAX nor PyTorch."""

from typing import NamedTuple

TASKS = ("training", "inference", "attack")
CLASSES = 10
ATTACK_STEPS = 10
ATTACK_EPS = 8 / 255
SECONDS_BETWEEN_LINES = 0.8


class Case(NamedTuple):
    """A network and its batches.

    `steps` is the length of an epoch on a CPU, and with 0 the case is not trained.
    """

    head: str
    depth: int = 1
    backbone: str = "resnet20"
    image_shape: tuple[int, int, int] = (32, 32, 3)
    batch: int = 64
    steps: int = 120

    @property
    def tasks(self) -> tuple[str, ...]:
        return TASKS if self.steps else TASKS[1:]


PAPER = {
    "AvgPool": Case("avgpool"),
    "SR-1": Case("self"),
    "DR-1": Case("dynamic", steps=60),
    "EM-1": Case("em", steps=60),
    "SR-2": Case("self", 2, steps=24),
    "DR-2": Case("dynamic", 2, steps=18),
    "EM-2": Case("em", 2, steps=18),
}
"""The paper's models for CIFAR-10, by their names there."""
OTHERS = {
    "smallNORB": Case("self", backbone="convnet", image_shape=(32, 32, 1), steps=240),
    "CapsNet": Case("dynamic", backbone="capsnet", image_shape=(28, 28, 1), batch=128, steps=6),
    "ResNet-18": Case(
        "avgpool", backbone="resnet18", image_shape=(224, 224, 3), batch=16, steps=10
    ),
    "odd sizes": Case("self", image_shape=(37, 45, 3), batch=25),
    "one image": Case("self", batch=1, steps=0),
}
CASES = PAPER | OTHERS
