"""An attack that the user wrote, as a search that the audit can run.

Its images are checked before they count.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from sr_jax.attacks.core import Outcome, Problem, Search
from sr_jax.attacks.tracing import is_trained_model, predict
from sr_jax.errors import UserError
from sr_jax.types import Array, LogProbFn

OwnAttack = Callable[[LogProbFn, Array, Array, float, Array], Any]
"""(model, images [B, H, W, C], labels [B], eps, key) -> images [B, H, W, C]."""

_ROUNDING = 1e-6


class _State(NamedTuple):
    found: Outcome


def name_of(attack: OwnAttack) -> str:
    """The name of a function, of the function in a `functools.partial`, or of an object's class."""
    return str(getattr(getattr(attack, "func", attack), "__name__", type(attack).__name__))


def searches(attack: OwnAttack, classes: int, model: LogProbFn, eps: float) -> list[Search]:
    """One search of one step, which calls `attack`."""
    step = functools.partial(_step, attack, model, eps)
    return [Search(lambda problem: _State(problem.untouched()), step, 1)]


def _step(
    attack: OwnAttack, model: LogProbFn, eps: float, _: int, state: _State, problem: Problem
) -> _State:
    # `problem.model` is on this batch's device. But if it is a traced function, it takes only this
    # size of batch.
    model = problem.model if is_trained_model(model) else model
    images = attack(model, problem.clean, problem.labels, eps, problem.keys[0])
    x = _checked(images, problem, eps, name_of(attack))
    return _State(problem.visit(state.found, x, predict(problem.model, x)))


def _checked(images: Any, problem: Problem, eps: float, name: str) -> Array:
    clean = problem.clean
    norm = problem.goal.norm
    if getattr(images, "shape", None) != clean.shape:
        found = list(images.shape) if hasattr(images, "shape") else f"a {type(images).__name__}"
        raise UserError(f"The attack {name} must return images {list(clean.shape)}, not {found}.")
    x = jnp.asarray(images, clean.dtype)
    low = float(np.asarray(x).min())
    high = float(np.asarray(x).max())
    if not -_ROUNDING <= low <= high <= 1 + _ROUNDING:
        raise UserError(
            f"The attack {name} must return pixels in [0, 1], but they go from {low:.6g} to "
            f"{high:.6g}."
        )
    most = float(norm.length(x - clean).max())
    if most > eps + _ROUNDING * (1 + 10 * eps):
        raise UserError(
            f"The attack {name} moved an image by {most:.6g} in {norm.symbol}, but ε is {eps:.6g}."
        )
    return x.clip(0, 1)
