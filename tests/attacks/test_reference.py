"""Our FAB beside the reference package's.

Neither draws anything, so they can be compared image by image.
"""

import jax.numpy as jnp
import numpy as np
import pytest

from sr_jax import attacks
from tests.attacks.linear import length

torch = pytest.importorskip("torch")
reference = pytest.importorskip("pyautoattack.fab_pt")


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_fab_succeeds_just_where_the_reference_does(norm):
    random = np.random.default_rng(0)
    hidden, last = (random.standard_normal(shape, np.float32) / 2 for shape in ((48, 32), (32, 5)))
    images = random.uniform(-0.2, 1.2, (16, 4, 4, 3)).clip(0, 1).astype(np.float32)

    def model(x):
        return jnp.tanh((x.reshape(len(x), -1) - 0.5) @ hidden) @ last

    def in_torch(x):
        return torch.tanh((x.flatten(1) - 0.5) @ torch.from_numpy(hidden)) @ torch.from_numpy(last)

    labels = np.asarray(model(images).argmax(axis=1))
    theirs = reference.FABAttack_PT(
        in_torch, norm.capitalize(), n_iter=10, targeted=True, device="cpu"
    )
    theirs.target_class = 2
    nearest = theirs.attack_single_run(
        torch.from_numpy(images), torch.tensor(labels), is_targeted=True
    ).numpy()
    distances = length(nearest - images, norm)
    assert (distances > 0).sum() >= 12
    for factor in (0.99, 1.01):
        found = attacks.fab(
            model,
            images,
            labels,
            factor * distances[:, None, None, None],
            steps=10,
            most_targets=1,
            norm=norm,
        )
        np.testing.assert_array_equal(
            model(found).argmax(axis=1) != labels, (distances > 0) & (factor > 1)
        )
