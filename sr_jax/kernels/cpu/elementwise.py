"""Small functions of vectors, and of rows of vectors. Each of them keeps a NaN."""

import math

from sr_jax.kernels.cpu.vectors import Vector, Vectors, exceeds, inlined, shift_bits, splat, where

_LEAST_EXPONENT = -87.0  # Below it, exp is too small for a normal float32.
# In a sum with this, float32 has no bits for a fraction. 127 is an exponent's bias.
_ROUNDER = 1.5 * 2**23 + 127
# log 2 in two parts. The high one has few bits, so its product with a whole number is exact.
_LOG_2_HIGH = 0.693359375
_LOG_2_LOW = math.log(2) - _LOG_2_HIGH


@inlined
def maximum(x: Vector, y: Vector) -> Vector:
    """The larger of x and y, and NaN where x is NaN."""
    return where(exceeds(x, y), x, y)


@inlined
def exp(x: Vector) -> Vector:
    """eˣ for x ≤ 88, as 2ⁿ eʳ, where n is whole and |r| ≤ ½ log 2."""
    rounded = x * (1 / math.log(2)) + _ROUNDER
    n = rounded - _ROUNDER
    r = x - n * _LOG_2_HIGH - n * _LOG_2_LOW
    series = 1 + r * (
        1
        + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720 + r * (1 / 5040))))))
    )
    power_of_two = shift_bits(rounded, 23)  # The last bits of `rounded` become the exponent.
    return where(exceeds(x, _LEAST_EXPONENT), power_of_two * series, 0)


@inlined
def clear(rows: Vectors) -> None:
    """Sets vectors [m, n] to zero."""
    for i in range(rows.shape[0]):
        for j in range(rows.shape[1]):
            rows[i, j] = splat(0)


@inlined
def exponentiate(logits: Vectors, powers: Vectors) -> Vector:
    """Subtracts the largest logit from each, and writes their exponentials.

    Returns 1 / the sum of those. `logits` and `powers` may be one array.
    """
    largest = logits[0]
    for j in range(len(logits)):
        largest = maximum(logits[j], largest)
    total = splat(0)
    for j in range(len(logits)):
        logits[j] -= largest
        powers[j] = exp(logits[j])
        total += powers[j]
    return 1 / total


@inlined
def softmax(logits: Vectors) -> None:
    """Replaces the logits by softmax_j(logits[j]) in each lane."""
    share = exponentiate(logits, logits)
    for j in range(len(logits)):
        logits[j] *= share


@inlined
def dot(x: Vectors, y: Vectors) -> Vector:
    """Σ_j x[j] y[j] in each lane."""
    total = splat(0)
    for j in range(len(x)):
        total += x[j] * y[j]
    return total


@inlined
def through_softmax(coefficients: Vectors, activation: Vector, gradients: Vectors) -> Vector:
    """For w = activation · softmax(logits): turns w's `gradients` into the logits'.

    Returns the activation's.
    """
    d_activation = dot(coefficients, gradients)
    for j in range(len(gradients)):
        gradients[j] = activation * coefficients[j] * (gradients[j] - d_activation)
    return d_activation
