"""A JAX function inside PyTorch's autograd."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch

from sr_jax.errors import UserError
from sr_jax.types import Array


class JaxModule(torch.nn.Module):
    """Images [B, C, H, W] -> scores [B, classes], by a JAX function of images [B, H, W, C]."""

    def __init__(self, model: Callable[[Array], Array]) -> None:
        super().__init__()
        is_pytree = not jax.tree_util.all_leaves([model])
        self.model = model if is_pytree else jax.tree_util.Partial(model)
        # Libraries find a module's device as `next(module.parameters()).device`.
        self.placeholder = torch.nn.Parameter(torch.empty(0), requires_grad=False)

    def extra_repr(self) -> str:
        return repr(self.model)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        self._check(images)
        pixels = images.permute(0, 2, 3, 1)
        if pixels.requires_grad and torch.is_grad_enabled():
            return _Differentiable.apply(pixels, self.model)
        scores = _scores(self.model, _to_numpy(pixels))
        return _to_torch(scores, like=pixels)

    def _check(self, images: torch.Tensor) -> None:
        shape = getattr(self.model, "image_shape", None)
        wanted = (shape[2], *shape[:2]) if shape else ("C", "H", "W")
        if images.ndim != 4 or (shape and tuple(images.shape[1:]) != wanted):
            axes = ", ".join(map(str, wanted))
            raise UserError(f"The module takes images [B, {axes}], not {list(images.shape)}.")
        if not images.is_floating_point():
            raise UserError(
                f"The module takes float pixels in [0, 1], not {images.dtype}. Divide by 255."
            )


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, pixels: torch.Tensor, model: Any) -> torch.Tensor:
        scores, context.pullback = _scores_and_pullback(model, _to_numpy(pixels))
        return _to_torch(scores, like=pixels)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, cotangent: torch.Tensor) -> tuple[torch.Tensor, None]:
        gradient = _pull(context.pullback, _to_numpy(cotangent))
        return _to_torch(gradient, like=cotangent), None


@jax.jit
def _scores(model: Any, images: Array) -> Array:
    with jax.default_matmul_precision("highest"):
        return model(images).astype(images.dtype)


@jax.jit
def _scores_and_pullback(model: Any, images: Array) -> tuple[Array, Any]:
    return jax.vjp(lambda images: _scores(model, images), images)


@jax.jit
def _pull(pullback: Any, cotangent: Array) -> Array:
    with jax.default_matmul_precision("highest"):
        return pullback(cotangent)[0]


def _to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """A copy of a tensor, with rows of zeros added.

    Attacks drop images as they succeed, and each new batch size would be compiled.
    """
    at_least_float32 = torch.promote_types(tensor.dtype, torch.float32)
    values = tensor.detach().to("cpu", at_least_float32).numpy()
    added_rows = _padded_size(len(values)) - len(values)
    return np.pad(values, [(0, added_rows)] + [(0, 0)] * (values.ndim - 1))


def _padded_size(rows: int) -> int:
    """`rows`, rounded up to one of a few batch sizes."""
    if rows <= 16:
        return 1 << max(rows - 1, 0).bit_length()
    multiple = 16 if rows <= 128 else 64
    return multiple * math.ceil(rows / multiple)


def _to_torch(array: Array, like: torch.Tensor) -> torch.Tensor:
    return torch.tensor(np.asarray(array)[: len(like)], dtype=like.dtype, device=like.device)
