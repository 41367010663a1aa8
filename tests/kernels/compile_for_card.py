"""Compiles routing layers and their gradients for GPUs, and prints their kernels.

It needs a process of its own.
"""

import json
import sys

import jax

from tests.kernels.forms import make, random_case, with_gradients
from tests.support import ROOT


def shapes_of(layer, rows, children, pose_size):
    variables, one = random_case(layer, 1, children, pose_size)
    return variables, jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype), one
    )


def kernels(card, name, rows, children, parents, pose_size, dtype=None, precision=None):
    sys.path.insert(0, str(ROOT / "experiments/benchmark"))
    import census_cards
    import census_kernels

    device = census_cards.device(card)
    layer = make(name, parents, pose_size, implementation="pallas", dtype=dtype)
    jitted = jax.jit(with_gradients(layer), in_shardings=jax.sharding.SingleDeviceSharding(device))
    with jax.default_matmul_precision(precision):
        jaxpr, _, report = census_cards.compile_for(
            card, jitted, *shapes_of(layer, rows, children, pose_size)
        )
    # ptxas says this of tensor-core products that it cannot overlap.
    assert "serialized" not in report
    return census_kernels.describe(jaxpr, report, device)


if __name__ == "__main__":
    print(json.dumps([kernels(*case) for case in json.loads(sys.argv[1])]))
