"""A routing in which each child favours the parents for which its vote is longest."""

import flax.linen as nn
import jax.numpy as jnp

from sr_jax import Capsules
from sr_jax.initializers import he_uniform
from sr_jax.routing import Routing


class LongestVote(Routing):
    temperature: float = 1.0

    @nn.compact
    def __call__(self, children: Capsules) -> Capsules:
        n, c = self.sizes(children)
        weights = self.param("W", he_uniform, (n, self.parents, self.pose_size, c))
        votes = jnp.einsum("nmdc,bnc->bnmd", weights, children.pose)
        coefficients = nn.softmax(jnp.square(votes).sum(axis=-1) / self.temperature, axis=2)
        self.record(coefficients)
        pose = jnp.einsum("bnm,bn,bnmd->bmd", coefficients, children.activation, votes)
        return Capsules(pose, nn.softmax(pose.sum(axis=-1)))
