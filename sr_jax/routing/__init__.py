"""Routing algorithms: Flax modules that map N children to M parents."""

import lazy_loader

from sr_jax import parts
from sr_jax.routing.base import Quick, Routing
from sr_jax.routing.dynamic import DynamicRouting
from sr_jax.routing.em import EMRouting
from sr_jax.routing.inverted_attention import InvertedAttentionRouting
from sr_jax.routing.self_attention import SelfAttentionRouting
from sr_jax.routing.self_routing import SelfRouting
from sr_jax.routing.uniform import UniformRouting
from sr_jax.routing.variational import VariationalRouting
from sr_jax.routing.voting import mean_vote, route_votes

__all__ = [
    "BUILT_IN",
    "DynamicRouting",
    "EMRouting",
    "InvertedAttentionRouting",
    "Quick",
    "Routing",
    "SelfAttentionRouting",
    "SelfRouting",
    "UniformRouting",
    "VariationalRouting",
    "conformance",
    "find",
    "mean_vote",
    "route_votes",
]
__getattr__, _, _ = lazy_loader.attach(__name__, ["conformance"])

BUILT_IN: dict[str, type[Routing]] = {
    "self": SelfRouting,
    "dynamic": DynamicRouting,
    "em": EMRouting,
    "variational": VariationalRouting,
    "inverted_attention": InvertedAttentionRouting,
    "self_attention": SelfAttentionRouting,
    "uniform": UniformRouting,
}


def find(name: str, field: str = "model.head") -> type[Routing]:
    """The routing called `name`: one of `BUILT_IN`, or `package.module:Class`.

    A message blames `field`.
    """
    return parts.find(name, BUILT_IN, field, Routing, "sr_jax.routing.Routing")
