"""FAB (Croce and Hein, 2020): steps to the nearest point of a linearised decision boundary."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp

from sr_jax.attacks.checks import check_counts
from sr_jax.attacks.core import (
    Outcome,
    Problem,
    Search,
    gap,
    has_nan,
    margin,
    merge,
    probe,
    select,
    solve,
)
from sr_jax.attacks.norms import per_image
from sr_jax.attacks.tracing import compiled, predict
from sr_jax.types import Array, LogProbFn

_MOST_PULL = 0.1  # The paper's α_max.
_OVERSHOOT = 1.05  # η
_RETREAT = 0.9  # β


def fab(
    model: LogProbFn,
    images: Any,
    labels: Any,
    eps: Any,
    *,
    steps: int = 100,
    most_targets: int = 9,
    targeted: bool = False,
    key: Array | None = None,
    norm: str = "linf",
) -> Array:
    """The fast adaptive boundary attack, towards each of the likeliest wrong classes t in turn.

    This is AutoAttack's FAB-T. Let δ and δ₀ be the shortest steps within [0, 1], from x and from
    the clean image x₀, to the plane on which the linear estimate of z[t] − z[y] at x is 0. Then

        x ← (1 − α)(x + 1.05 δ) + α (x₀ + 1.05 δ₀),   with α = min(‖δ‖ / (‖δ‖ + ‖δ₀‖), 0.1)

    A point that fools the model is moved a tenth of the way back to x₀.

    Args:
      model, images, labels, eps, targeted, norm: as for every attack; see `sr_jax.attacks`.
      steps: the number of steps towards each class.
      most_targets: how many classes are tried. With `targeted=True` it runs once, towards `labels`.
      key: has no effect, since FAB starts at the clean image and uses no random numbers.

    Returns:
      The first point within ε that succeeds, or else the clean image: float [B, H, W, C]. For the
      nearest point however far it is, use `minimum`.

    Example:
      >>> brightest = lambda x: x.reshape(len(x), -1)
      >>> found = fab(brightest, jnp.array([[[[0.75], [0.25]]]]), jnp.array([0]), 0.3)
      >>> [round(pixel, 4) for pixel in found.ravel().tolist()]
      [0.4875, 0.5125]

    Reference:
      Croce and Hein, Minimally distorted adversarial examples with a fast adaptive boundary attack,
      2020.
    """
    check_counts(steps=steps, most_targets=most_targets)
    problem = Problem.of(model, images, labels, eps, targeted, key, norm)
    return solve(problem, searches(problem.classes, steps, 1 if targeted else most_targets))


def searches(classes: int, steps: int = 100, most_targets: int = 9) -> list[Search]:
    """One search for each target."""
    return [
        Search(functools.partial(_start, rank), _step, steps)
        for rank in range(min(most_targets, classes - 1))
    ]


class Move(NamedTuple):
    """One step: the point that it reached, the scores there, and where the next step starts."""

    point: Array
    scores: Array
    met_nan: Array
    following: Array


def move(x: Array, problem: Problem, rivals: Array) -> Move:
    """One step from `x` towards the boundary between each label and its rival. ε plays no part."""

    def objective(scores: Array, problem: Problem) -> Array:
        # A target has to beat whichever class leads now.
        return -margin(scores, problem) if problem.goal.targeted else gap(scores, problem, rivals)

    norm = problem.goal.norm
    clean = problem.clean
    seen = probe(problem.model, objective, x, problem)
    rise = -jnp.nan_to_num(seen.value).astype(x.dtype)
    from_here = norm.step_to_plane(x, seen.gradient, rise)
    rise_from_clean = rise + (seen.gradient * (x - clean)).reshape(len(x), -1).sum(axis=1)
    from_clean = norm.step_to_plane(clean, seen.gradient, rise_from_clean)
    near = jnp.maximum(norm.length(from_here), 1e-8)
    far = jnp.maximum(norm.length(from_clean), 1e-8)
    pull = per_image(jnp.minimum(near / (near + far), _MOST_PULL), x)
    point = (1 - pull) * (x + _OVERSHOOT * from_here) + pull * (clean + _OVERSHOOT * from_clean)
    point = jnp.clip(point, 0, 1)
    scores = predict(problem.model, point)
    following = select(problem.reached(scores), clean + _RETREAT * (point - clean), point)
    return Move(point, scores, seen.met_nan | has_nan(scores), following)


class _State(NamedTuple):
    x: Array
    rivals: Array
    found: Outcome


def _start(rank: int, problem: Problem) -> _State:
    found = problem.visit(problem.untouched(), problem.clean, predict(problem.model, problem.clean))
    return _State(problem.clean, problem.rivals(rank), found)


@compiled
def _step(_: Array, state: _State, problem: Problem) -> _State:
    moved = move(state.x, problem, state.rivals)
    # FAB does not keep to the ball, so a point counts only if it happens to lie within ε.
    is_inside = (problem.project(moved.point) == moved.point).reshape(len(state.x), -1).all(axis=1)
    succeeded = is_inside & problem.reached(moved.scores)
    outcome = Outcome(select(succeeded, moved.point, problem.clean), succeeded, moved.met_nan)
    return _State(moved.following, state.rivals, merge(state.found, outcome))
