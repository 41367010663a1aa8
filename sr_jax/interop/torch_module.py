"""A JAX function inside PyTorch's autograd."""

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
        shape = getattr(self.model, "image_shape", None)
        wanted = (shape[2], *shape[:2]) if shape else ("C", "H", "W")
        if images.ndim != 4 or (shape and tuple(images.shape[1:]) != wanted):
            raise UserError(
                f"The module takes images [B, {', '.join(map(str, wanted))}], not "
                f"{list(images.shape)}."
            )
        if not images.is_floating_point():
            raise UserError(
                f"The module takes float pixels in [0, 1], not {images.dtype}. Divide by 255."
            )
        pixels = images.permute(0, 2, 3, 1)
        if pixels.requires_grad and torch.is_grad_enabled():
            return _Differentiable.apply(pixels, self.model)
        return _to_torch(_scores(self.model, _to_numpy(pixels)), like=pixels)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, pixels: torch.Tensor, model: Any) -> torch.Tensor:
        scores, context.pullback = _scores_and_pullback(model, _to_numpy(pixels))
        return _to_torch(scores, like=pixels)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, cotangent: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _to_torch(_pull(context.pullback, _to_numpy(cotangent)), like=cotangent), None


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
    """A copy, with zero rows added: attacks drop images as they succeed, and each new batch size
    would be compiled.
    """
    rows = len(tensor)
    padded = (
        1 << max(rows - 1, 0).bit_length()
        if rows <= 16
        else rows + -rows % (16 if rows <= 128 else 64)
    )
    values = tensor.detach().to("cpu", torch.promote_types(tensor.dtype, torch.float32)).numpy()
    return np.pad(values, [(0, padded - rows)] + [(0, 0)] * (values.ndim - 1))


def _to_torch(array: Array, like: torch.Tensor) -> torch.Tensor:
    return torch.tensor(np.asarray(array)[: len(like)], dtype=like.dtype, device=like.device)
