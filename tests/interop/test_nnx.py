import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from sr_jax import layers, losses, routing


class Network(nnx.Module):
    def __init__(self, algorithm, images, rngs):
        self.conv = nnx.Conv(1, 4, (3, 3), strides=2, rngs=rngs)
        self.primary = nnx.bridge.ToNNX(layers.PrimaryCaps(2, algorithm.squashes), rngs=rngs)
        self.middle = nnx.bridge.ToNNX(
            layers.ConvCaps(algorithm(2, init_scheme="quick")), rngs=rngs
        )
        last = algorithm(3, is_class_layer=True, init_scheme="quick")
        self.classes = nnx.bridge.ToNNX(layers.ClassCaps(last), rngs=rngs)
        nnx.bridge.lazy_init(self, images)

    def __call__(self, images, train=False):
        mutable = ["batch_stats"] if train else False
        capsules = self.primary(nnx.relu(self.conv(images)), train, mutable=mutable)
        return self.classes(self.middle(capsules, train, mutable=mutable))


@pytest.mark.slow
def test_the_layers_train_inside_an_nnx_model():
    images, labels = np.random.default_rng(0).random((6, 4, 4, 1), np.float32), jnp.arange(6) % 3
    network = nnx.jit(lambda: Network(routing.SelfRouting, images, nnx.Rngs(0)))()
    optimizer = nnx.Optimizer(network, optax.adam(0.03), wrt=nnx.Param)
    before = jax.device_get(jax.tree.leaves(nnx.state(network, nnx.Any(nnx.Param, nnx.BatchStat))))

    @nnx.jit
    def step(network, optimizer):
        loss, grads = nnx.value_and_grad(
            lambda n: losses.cross_entropy(n(images, True), labels).mean()
        )(network)
        optimizer.update(network, grads)
        return loss

    history = [float(step(network, optimizer)) for _ in range(40)]
    assert history[-1] < history[0] / 2
    after = jax.tree.leaves(nnx.state(network, nnx.Any(nnx.Param, nnx.BatchStat)))
    assert jax.tree.leaves(nnx.state(network, nnx.BatchStat))
    assert all((a != b).any() for a, b in zip(before, after, strict=True))
