"""Fused kernels for a CPU, which Numba compiles and XLA calls. docs/kernels.md explains them."""

from sr_jax.kernels.cpu.activation import Activation
from sr_jax.kernels.cpu.convolution import Convolution
from sr_jax.kernels.cpu.dynamic_routing import DynamicRouting
from sr_jax.kernels.cpu.em_routing import EMRouting
from sr_jax.kernels.cpu.max_pool import MaxPool
from sr_jax.kernels.cpu.self_routing import SelfRouting
from sr_jax.kernels.cpu.self_routing_classes import SelfRoutingClasses
from sr_jax.kernels.cpu.sums_of_votes import SumOfVotes

__all__ = [
    "Activation",
    "Convolution",
    "DynamicRouting",
    "EMRouting",
    "MaxPool",
    "SelfRouting",
    "SelfRoutingClasses",
    "SumOfVotes",
]
