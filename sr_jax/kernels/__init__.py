"""The fast forms of the computations in `routing` and `layers`.

Tests hold each one equal to its plain form.
"""

from sr_jax.kernels.blocks import map_blocks
from sr_jax.kernels.convolution import Convolution, activate, max_pool, subsample_and_pad
from sr_jax.kernels.random_draws import draw
from sr_jax.kernels.routing import dynamic_routing, em_routing, self_routing, self_routing_classes
from sr_jax.kernels.votes import CHILD, ENTRY, PARENT, Votes, plain_sum
from sr_jax.kernels.xla_convolution import Moments, moments
from sr_jax.kernels.xla_routing import why_no_kernels

__all__ = [
    "CHILD",
    "ENTRY",
    "PARENT",
    "Convolution",
    "Moments",
    "Votes",
    "activate",
    "draw",
    "dynamic_routing",
    "em_routing",
    "map_blocks",
    "max_pool",
    "moments",
    "plain_sum",
    "self_routing",
    "self_routing_classes",
    "subsample_and_pad",
    "why_no_kernels",
]
