"""The routings as XLA's own operations or as Pallas kernels.

`routing.py` describes the arguments.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from sr_jax.kernels import blocks, platforms
from sr_jax.kernels.pallas import cards
from sr_jax.kernels.passes import dynamic, em
from sr_jax.kernels.passes import self_routing as self_passes
from sr_jax.kernels.passes.skeleton import Backend, Layer
from sr_jax.kernels.passes.xla import WholeBatch
from sr_jax.numerics import (
    as_linear_maps,
    log_weighted_mean,
    product,
    transpose_poses,
    with_offsets,
)
from sr_jax.types import Array, Capsules

_LONGEST_GPU_POSE = 64  # A longer one does not fit in shared memory.
_ROUNDING_PRECISIONS = (None, "default", "high", "bfloat16", "tensorfloat32", "bfloat16_3x")


def self_routing(
    implementation: str, w1: Array, w2: Array, b2: Array, dtype: Any, children: Capsules
) -> tuple[Array, Array]:
    """Σ_i w W1 u [B, M, D] and Σ_i w [B, M]."""
    layer = Layer(children.pose, w1, children.activation, w2, b2)
    return _run(self_passes.sums, implementation, layer, dtype)


def self_routing_classes(implementation: str, w2: Array, b2: Array, children: Capsules) -> Array:
    """W2 [N, M, C], b2 [N, M] and a batch -> log a' [B, M]."""
    if implementation == "pallas":
        layer = _promoted(Layer(children.pose, None, children.activation, w2, b2))
        backend = _backend(implementation, layer, None)
        if backend.holds_all_parents and not isinstance(backend, WholeBatch):
            return self_passes.log_activation(backend, layer)
    logits = jnp.einsum("nmc,ncb->nmb", w2, children.pose.transpose(1, 2, 0)) + b2[..., None]
    return log_weighted_mean(jax.nn.log_softmax(logits, axis=1), children.activation.T).T


def dynamic_routing(
    implementation: str, weights: Array, pose: Array, iterations: int, dtype: Any
) -> Array:
    """W [N, M, D, C] and pose [B, N, C] -> the sums before the last squash [B, M, D]."""
    route = functools.partial(dynamic.sums, iterations=iterations)
    return _run(route, implementation, Layer(pose, weights), dtype)


def em_routing(
    implementation: str,
    transforms: Array,
    beta_u: Array,
    beta_a: Array,
    offsets: Array | None,
    children: Capsules,
    iterations: int,
    dtype: Any,
) -> tuple[Array, Array]:
    """mu [B, M, P²] and the logit of a' [B, M]."""
    route = functools.partial(em.route, betas=(beta_u, beta_a), iterations=iterations)
    # The zeros of the block-diagonal maps cost a matrix unit next to nothing.
    weights, pose = with_offsets(as_linear_maps(transforms), children.pose, offsets)
    return _run(route, implementation, Layer(pose, weights, children.activation), dtype)


def votes(
    weights: Array, pose: Array, offsets: Array | None, as_matrices: bool, dtype: Any
) -> Array:
    """W [N, M, D, C], u [b, N, C] and offsets [N, D] -> W u + offsets, as [N, M, D, b].

    With `as_matrices`, W is [N, M, P, P], and the result is (u @ W + offsets)ᵀ. It is transposed
    because Wᵀ uᵀ is one matrix product for all parents and examples of a child.
    """
    n, m, d, c = weights.shape
    if as_matrices:
        columns = pose.reshape(-1, n, c, c).transpose(1, 3, 2, 0).reshape(n, c, -1)
        found = product("nqk,nkr->nqr", weights.swapaxes(2, 3).reshape(n, m * c, c), columns, dtype)
        found = found.reshape(n, m, c * c, -1)
        if offsets is not None:
            offsets = transpose_poses(offsets)
    else:
        matrices = weights.reshape(n, m * d, c)
        found = product("nkc,ncb->nkb", matrices, pose.transpose(1, 2, 0), dtype)
        found = found.reshape(n, m, d, -1)
    return found if offsets is None else found + offsets[:, None, :, None]


def why_no_kernels(pose_size: int = 16) -> str | None:
    """Why the GPU that is being compiled for gets no kernels.

    It is None if it gets them, and on other platforms.
    """
    if platforms.platform() != "gpu":
        return None
    if jax.__version_info__ < (0, 11, 2):
        return f"the GPU kernels need JAX 0.11.2 or later, and this is {jax.__version__}"
    if pose_size > _LONGEST_GPU_POSE:
        return f"the GPU kernels take poses of at most {_LONGEST_GPU_POSE} entries"
    if not cards.current().has_kernels:
        return (
            "the GPU kernels need an NVIDIA card of the Ampere "
            "generation or later, such as an A100 or an RTX 3090"
        )
    return None


def _promoted(layer: Layer) -> Layer:
    """The layer with all its arrays in one type, of float32 or wider."""
    dtype = jnp.result_type(jnp.float32, *jax.tree.leaves(layer))
    layer = jax.tree.map(lambda x: jnp.asarray(x, dtype), layer)
    # Under `shard_map`, the weights' gradient varies between the devices as the poses do, so the
    # weights must too.
    varying = jax.typeof(layer.pose).manual_axis_type.varying

    def as_varying(x: Array) -> Array:
        axes = tuple(varying - jax.typeof(x).manual_axis_type.varying)
        return jax.lax.pcast(x, axes, to="varying") if axes else x

    return jax.tree.map(as_varying, layer)


def _backend(implementation: str, layer: Layer, dtype: Any) -> Backend:
    """Chooses the back end.

    It records the precision, because the backward pass may be traced under another one.
    """
    rows, children, pose_size = layer.pose.shape
    platform = platforms.platform()
    if layer.weights is None:  # Self-routing's class layer has no votes.
        parents = layer.router.shape[1]
        entries = 0
    else:
        parents, entries = layer.weights.shape[1:3]
    narrow = None if dtype is None or jnp.dtype(dtype) == layer.pose.dtype else jnp.dtype(dtype)
    precision = jax.config.jax_default_matmul_precision
    exact = precision not in _ROUNDING_PRECISIONS
    has_router = layer.router is not None
    whole = WholeBatch(
        rows, children, parents, entries, pose_size, narrow, exact, has_router, precision
    )
    # A device's kernels have no wider types.
    is_32_bit = jax.dtypes.canonicalize_dtype(float) == jnp.float32
    has_types = platform == "cpu" or (is_32_bit and narrow in (None, jnp.bfloat16))
    has_rows = not jax.export.is_symbolic_dim(rows) and rows > 0
    if implementation != "pallas" or not has_types or not has_rows or why_no_kernels(pose_size):
        return whole
    # Pallas is imported only here, because it loads slowly.
    if platform == "gpu":
        from sr_jax.kernels.pallas.gpu import MosaicGpu  # noqa: PLC0415

        return MosaicGpu(**vars(whole))
    from sr_jax.kernels.pallas.tpu import Tpu  # noqa: PLC0415

    tpu = Tpu(**vars(whole), interpret=platform == "cpu")
    return tpu if tpu.fits else whole


def _run(
    passes: Callable[[Backend, Layer], Any], implementation: str, layer: Layer, dtype: Any
) -> Any:
    """Runs the passes. XLA's form takes a batch with too many votes in blocks."""
    layer = _promoted(layer)
    backend = _backend(implementation, layer, dtype)
    rows = backend.rows
    votes = backend.children * backend.parents * backend.entries
    most_votes = platforms.tuning().most_votes
    if jax.export.is_symbolic_dim(rows):
        # On an accelerator, a loop over small blocks would waste the device.
        fits = platforms.platform() != "cpu"
    else:
        fits = rows * votes <= most_votes
    if fits or not isinstance(backend, WholeBatch):
        return passes(backend, layer)

    def route_block(pose: Array, activation: Array | None = None) -> Any:
        block = layer._replace(pose=pose, activation=activation)
        return passes(dataclasses.replace(backend, rows=pose.shape[0]), block)

    inputs = jax.tree.leaves((layer.pose, layer.activation))
    return blocks.map_blocks(route_block, inputs, votes, least=max(most_votes // votes, 1))
