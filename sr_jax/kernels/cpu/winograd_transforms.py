"""The transforms of Winograd's F(4×4, 3×3) (Lavin and Gray, 2016).

It needs a quarter of the multiplications:

    y = Aᵀ [(G k Gᵀ) ⊙ (Bᵀ x B)] A        for each 6×6 tile x, which gives 4×4 outputs y

A strip is one row of tiles. Its columns are transformed first, because neighbouring tiles share two
of them. Transformed tiles are vectors [6, 6, tiles, channels], so that the sum over the channels is
one matrix product for each of 36 points.
"""

from typing import Any

from sr_jax.kernels.cpu.vectors import Vector, Vectors, inlined, splat

# The polynomials are evaluated at 0, ±P, ±Q and infinity. These round less than the usual 0, ±1 and
# ±2.
P = 0.625
Q = 1.5
_AT_0 = 1 / (P * P * Q * Q)
_AT_P = 1 / (2 * P * P * (P * P - Q * Q))
_AT_Q = 1 / (2 * Q * Q * (Q * Q - P * P))

Values = Any
"""A tuple of vectors, or a row of them."""


@inlined
def _b_transposed(x: Values) -> Values:
    """6 -> 6."""
    p_even, p_odd = x[4] - Q * Q * x[2], x[3] - Q * Q * x[1]
    q_even, q_odd = x[4] - P * P * x[2], x[3] - P * P * x[1]
    first = x[4] + P * P * Q * Q * x[0] - (P * P + Q * Q) * x[2]
    last = x[5] + P * P * Q * Q * x[1] - (P * P + Q * Q) * x[3]
    return (
        first,
        p_even + P * p_odd,
        p_even - P * p_odd,
        q_even + Q * q_odd,
        q_even - Q * q_odd,
        last,
    )


@inlined
def _a_transposed(x: Values) -> Values:
    """6 -> 4."""
    p_even, p_odd = x[1] + x[2], x[1] - x[2]
    q_even, q_odd = x[3] + x[4], x[3] - x[4]
    last = x[5] + P * P * P * p_odd + Q * Q * Q * q_odd
    return x[0] + p_even + q_even, P * p_odd + Q * q_odd, P * P * p_even + Q * Q * q_even, last


@inlined
def _a(x: Values) -> Values:
    """4 -> 6."""
    p_even, p_odd = x[0] + P * P * x[2], x[1] + P * P * x[3]
    q_even, q_odd = x[0] + Q * Q * x[2], x[1] + Q * Q * x[3]
    return (
        x[0],
        p_even + P * p_odd,
        p_even - P * p_odd,
        q_even + Q * q_odd,
        q_even - Q * q_odd,
        x[3],
    )


@inlined
def _g(x0: Vector, x1: Vector, x2: Vector) -> Values:
    """3 -> 6."""
    p_even, p_odd = _AT_P * (x0 + P * P * x2), _AT_P * P * x1
    q_even, q_odd = _AT_Q * (x0 + Q * Q * x2), _AT_Q * Q * x1
    return _AT_0 * x0, p_even + p_odd, p_even - p_odd, q_even + q_odd, q_even - q_odd, x2


@inlined
def _g_transposed(x: Values) -> Values:
    """6 -> 3."""
    p_even, p_odd = _AT_P * (x[1] + x[2]), _AT_P * (x[1] - x[2])
    q_even, q_odd = _AT_Q * (x[3] + x[4]), _AT_Q * (x[3] - x[4])
    return (
        _AT_0 * x[0] + p_even + q_even,
        P * p_odd + Q * q_odd,
        x[5] + P * P * p_even + Q * Q * q_even,
    )


@inlined
def _put(row: Vectors, values: Values) -> None:
    for index in range(len(values)):
        row[index] = values[index]


@inlined
def _or_zero(row: Vectors, index: int) -> Vector:
    return row[index] if 0 <= index < len(row) else splat(0)


@inlined
def transform_weights(weights: Vectors, transformed: Vectors) -> None:
    """G k Gᵀ: [3, 3, C, F] -> [6, 6, C, F]."""
    for channel in range(weights.shape[2]):
        for feature in range(weights.shape[3]):
            k = weights[:, :, channel, feature]
            left, middle, right = (
                _g(k[0, 0], k[1, 0], k[2, 0]),
                _g(k[0, 1], k[1, 1], k[2, 1]),
                _g(k[0, 2], k[1, 2], k[2, 2]),
            )
            for i in range(6):
                _put(transformed[i, :, channel, feature], _g(left[i], middle[i], right[i]))


@inlined
def weights_gradient(d_transformed: Vectors, d_weights: Vectors) -> None:
    """The transpose of `transform_weights`: [6, 6, C, F] -> [3, 3, C, F]."""
    for channel in range(d_weights.shape[2]):
        for feature in range(d_weights.shape[3]):
            d = d_transformed[:, :, channel, feature]
            r0, r1, r2 = _g_transposed(d[0]), _g_transposed(d[1]), _g_transposed(d[2])
            r3, r4, r5 = _g_transposed(d[3]), _g_transposed(d[4]), _g_transposed(d[5])
            for j in range(3):
                _put(
                    d_weights[:, j, channel, feature],
                    _g_transposed((r0[j], r1[j], r2[j], r3[j], r4[j], r5[j])),
                )


@inlined
def transform_inputs(rows: Vectors, top: int, left: int, strip: Vectors, tiles: Vectors) -> None:
    """Bᵀ x B, for the strip whose first tile has its corner at (top, left) of `rows` [H, W, C].

    Around them are zeros.

    `strip` is scratch memory, [4 · tiles + 2, 6].
    """
    for channel in range(rows.shape[2]):
        for column in range(4 * tiles.shape[2] + 2):
            x = (
                rows[:, left + column, channel]
                if 0 <= left + column < rows.shape[1]
                else rows[:0, 0, channel]
            )
            upper = _or_zero(x, top), _or_zero(x, top + 1), _or_zero(x, top + 2)
            lower = _or_zero(x, top + 3), _or_zero(x, top + 4), _or_zero(x, top + 5)
            _put(strip[column], _b_transposed(upper + lower))
        for i in range(6):
            for tile in range(tiles.shape[2]):
                _put(tiles[i, :, tile, channel], _b_transposed(strip[4 * tile :, i]))


@inlined
def transform_outputs(tiles: Vectors, strip: Vectors, rows: Vectors, adds: bool) -> None:
    """Aᵀ m A, for one strip.

    It takes [6, 6, tiles, F], and writes or `adds` to `rows`, which is [at most 4, W, F].
    """
    for feature in range(rows.shape[2]):
        for i in range(6):
            for tile in range(tiles.shape[2]):
                _put(strip[4 * tile :, i], _a_transposed(tiles[i, :, tile, feature]))
        for column in range(rows.shape[1]):
            values = _a_transposed(strip[column])
            for row in range(4):
                if row < len(rows):
                    rows[row, column, feature] = (
                        rows[row, column, feature] + values[row] if adds else values[row]
                    )


@inlined
def spread_outputs(rows: Vectors, strip: Vectors, tiles: Vectors) -> None:
    """A y Aᵀ, the transpose of `transform_outputs`."""
    for feature in range(rows.shape[2]):
        for column in range(4 * tiles.shape[2]):
            y = rows[:, column, feature] if column < rows.shape[1] else rows[:0, 0, feature]
            _put(
                strip[column], _a((_or_zero(y, 0), _or_zero(y, 1), _or_zero(y, 2), _or_zero(y, 3)))
            )
        for i in range(6):
            for tile in range(tiles.shape[2]):
                _put(tiles[i, :, tile, feature], _a(strip[4 * tile :, i]))
