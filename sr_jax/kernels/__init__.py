"""The fast forms of the computations in `routing` and `layers`. Tests hold each one equal to its plain form."""

from sr_jax.kernels.batch_norm import moments, scale_and_shift
from sr_jax.kernels.blocks import map_blocks
from sr_jax.kernels.convolution import convolve, relu
from sr_jax.kernels.fast_routing import dynamic_routing, em_routing, self_routing, self_routing_classes, why_no_kernels
from sr_jax.kernels.random_draws import draw
from sr_jax.kernels.votes import fast_sum, matrix_votes, plain_sum, vector_votes

__all__ = [
    "convolve",
    "draw",
    "dynamic_routing",
    "em_routing",
    "fast_sum",
    "map_blocks",
    "matrix_votes",
    "moments",
    "plain_sum",
    "relu",
    "scale_and_shift",
    "self_routing",
    "self_routing_classes",
    "vector_votes",
    "why_no_kernels",
]
