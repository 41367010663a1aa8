"""L∞ attacks on any function from images to log-probabilities.

Every attack takes the same first arguments, and returns the adversarial images:

    model:    float [B, H, W, C] in [0, 1] -> log-probabilities [B, classes], each image on its own
    images:   float [B, H, W, C] in [0, 1]
    labels:   int [B]: the true classes, or with `targeted=True` the classes to reach
    eps:      in pixel units, such as 8 / 255: a number, or one for each channel
    key:      for attacks that draw: one key, or one for each image. By default, `jax.random.key(0)`

No image leaves [0, 1] or moves by more than `eps`, and another `eps` compiles nothing. FGSM and BIM return their
last point, as in the paper; the others return the first point at which they succeed. If an attack meets a NaN
and fails, it raises `NonFiniteGradient`; under `jit`, where it cannot, that image is all NaN.
"""

from typing import Any

from sr_jax.attacks import apgd, random_search, sign_steps
from sr_jax.attacks.core import Problem, as_pytree, finished
from sr_jax.errors import NonFiniteGradient, UserError
from sr_jax.types import Array, LogProbFn

__all__ = ["NonFiniteGradient", "apgd_ce", "apgd_t", "bim", "fgsm", "pgd", "square", "transfer", "vote"]


def fgsm(model: LogProbFn, images: Any, labels: Any, eps: Any, *, targeted: bool = False) -> Array:
    """x + ε sign(∇ₓ cross-entropy) (Goodfellow et al., 2015)."""
    return bim(model, images, labels, eps, steps=1, targeted=targeted)


def bim(
    model: LogProbFn, images: Any, labels: Any, eps: Any, *, steps: int = 10, step_size: float | None = None,
    targeted: bool = False,
) -> Array:  # fmt: skip
    """`steps` FGSM steps, of ε / `steps` by default (Kurakin et al., 2017)."""
    _require_positive(steps=steps)
    return finished(sign_steps.iterate(Problem.of(model, images, labels, eps, targeted), steps, step_size))


def pgd(
    model: LogProbFn, images: Any, labels: Any, eps: Any, *, steps: int = 40, step_size: float | None = None,
    restarts: int = 1, targeted: bool = False, key: Array | None = None,
) -> Array:  # fmt: skip
    """Sign steps, of 2.5 ε / `steps` by default, from a uniform random start (Madry et al., 2018)."""
    _require_positive(steps=steps, restarts=restarts)
    return finished(sign_steps.pgd(Problem.of(model, images, labels, eps, targeted, key), steps, step_size, restarts))


def apgd_ce(
    model: LogProbFn, images: Any, labels: Any, eps: Any, *, steps: int = 100, targeted: bool = False,
    key: Array | None = None,
) -> Array:  # fmt: skip
    """Auto-PGD on the cross-entropy (Croce and Hein, 2020)."""
    _require_positive(steps=steps)
    return finished(apgd.apgd_ce(Problem.of(model, images, labels, eps, targeted, key), steps))


def apgd_t(
    model: LogProbFn, images: Any, labels: Any, eps: Any, *, steps: int = 100, most_targets: int = apgd.MOST_TARGETS,
    targeted: bool = False, key: Array | None = None,
) -> Array:  # fmt: skip
    """Auto-PGD on the targeted DLR loss, towards each of the likeliest wrong classes in turn (Croce and Hein, 2020).

    `labels` are the true classes, and any mistake is a success. With `targeted=True` it aims at `labels` alone.
    """
    _require_positive(steps=steps, most_targets=most_targets)
    return finished(apgd.apgd_t(Problem.of(model, images, labels, eps, targeted, key), steps, most_targets))


def square(
    model: LogProbFn, images: Any, labels: Any, eps: Any, *, queries: int = 5000, targeted: bool = False,
    key: Array | None = None,
) -> Array:  # fmt: skip
    """Random search over squares of ±ε, with no gradient (Andriushchenko et al., 2020)."""
    _require_positive(queries=queries)
    return finished(random_search.square(Problem.of(model, images, labels, eps, targeted, key), queries))


def transfer(
    model: LogProbFn, images: Any, labels: Any, eps: Any, *, source: LogProbFn, steps: int = 40,
    targeted: bool = False, key: Array | None = None,
) -> Array:  # fmt: skip
    """PGD with the gradients of `source`. Success is judged on `model`."""
    _require_positive(steps=steps)
    problem = Problem.of(model, images, labels, eps, targeted, key)
    return finished(sign_steps.pgd(problem, steps, surrogate=as_pytree(source)))


def vote(
    model: Any, images: Any, labels: Any, eps: Any, *, steps: int = 40, targeted: bool = False, key: Array | None = None
) -> Array:
    """PGD on the class layer's votes, which skips its routing (Gu et al., 2021).

    `model` comes from `sr_jax.load` and has a capsule head. For a surrogate of your own, use `transfer`.
    """
    surrogate = model.vote_surrogate() if hasattr(model, "vote_surrogate") else None
    if surrogate is None:
        raise UserError("The vote attack needs a model from sr_jax.load whose routing has vote_logits.")
    return transfer(model, images, labels, eps, source=surrogate, steps=steps, targeted=targeted, key=key)


def _require_positive(**counts: int) -> None:
    for name, count in counts.items():
        if count < 1:
            raise UserError(f"{name} must be at least 1, not {count}.")
