"""Each head learns translated MNIST, and is tested under affine maps and rotations."""

from sr_jax.sweep import Runs, Shifts, study

SEEDS, CAPSULES = 3, 8
SHARED = {"data.canvas": 40, "data.pad": 6, "model.channels": 8}
"""A digit of 28×28 lies anywhere on a canvas of 40×40, and nothing else varies."""
FULL = {"train.epochs": 2}
SHORT = {"train.epochs": 1, "data.limit": 12_000}
"""Gives each head a lower accuracy too, so that heads can be compared at the same one."""


def get_sweep() -> list[Runs]:
    cnns = [
        {"model.head": "avgpool"},
        {"model.head": "maxpool"},
        {"model.head": "conv", "model.capsules": CAPSULES},
    ]
    heads = [*cnns, *study.capsule_heads(capsules=CAPSULES)]
    affine, rotations = Shifts(["affine:1"]), Shifts(["rotate:-60,-40,-20,0,20,40,60"], limit=2000)
    return [
        Runs(
            ["mnist_sr"],
            [{**SHARED, **length, **head} for head in heads],
            SEEDS,
            evaluations=evaluations,
        )
        for length, evaluations in ((FULL, [affine, rotations]), (SHORT, [affine]))
    ]
