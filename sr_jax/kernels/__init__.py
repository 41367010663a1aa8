"""The fast forms of the computations in `routing` and `layers`. Tests hold each one equal to its plain form."""

from sr_jax.kernels.batch_norm import moments, scale_and_shift
from sr_jax.kernels.blocks import map_blocks
from sr_jax.kernels.convolution import convolve, relu
from sr_jax.kernels.cpu_tiles import sum_of_products
from sr_jax.kernels.fast_routing import dynamic_routing, em_routing, self_routing, self_routing_classes, why_no_kernels
from sr_jax.kernels.platforms import transposed
from sr_jax.kernels.random_draws import draw

__all__ = [
    "convolve",
    "draw",
    "dynamic_routing",
    "em_routing",
    "map_blocks",
    "moments",
    "relu",
    "scale_and_shift",
    "self_routing",
    "self_routing_classes",
    "sum_of_products",
    "transposed",
    "why_no_kernels",
]
