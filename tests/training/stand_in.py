"""A small routing whose `pallas` form has a fault of the test's choosing.

A trial's process imports it too.
"""

import os
import resource

import flax.linen as nn
import jax
import jax.numpy as jnp

from sr_jax.routing import Routing
from sr_jax.types import Capsules

TRAINING_ROWS = 36


def _abort(_):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.abort()


def _kills(w, rows):
    jax.debug.callback(_abort, w)
    return w


def _raises(message):
    def fault(w, rows):
        raise NotImplementedError(message)

    return fault


FAULTS = {
    "none": lambda w, rows: w + 0.0,
    "kills": _kills,
    "raises": _raises("this card is too old\nand more"),
    "memory": _raises("RESOURCE_EXHAUSTED: Out of memory"),
    "values": lambda w, rows: 1.01 * w,
    "gradient": lambda w, rows: w + 0.01 * (w - jax.lax.stop_gradient(w)),
    "nan": lambda w, rows: w * jnp.nan,
    "other shapes": lambda w, rows: w + 0.0 if rows == TRAINING_ROWS else -w,
}


class StandIn(Routing):
    fault: str = "none"
    faulty_form: str = "pallas"

    @nn.compact
    def __call__(self, children):
        rows, count, entries = children.pose.shape
        w = self.param(
            "W", nn.initializers.normal(0.3), (count, entries, self.parents, self.pose_size)
        )
        if self.implementation == self.faulty_form:
            w = FAULTS[self.fault](w, rows)
        pose = jnp.einsum("bn,bnc,ncmd->bmd", children.activation, children.pose, w) / count
        self.record(jnp.full((rows, count, self.parents), 1 / self.parents))
        return Capsules(pose, jax.nn.softmax(pose.sum(axis=2)))
