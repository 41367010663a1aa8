"""Products with the usual 4×4 poses.

They are too short for `matmul`, but a whole pose fits in registers.
"""

from sr_jax.kernels.cpu.vectors import (
    LANES,
    Floats,
    Vectors,
    inlined,
    registers,
    reshaped,
    splat,
    transpose_square,
)

SIDE = 4
_ENTRIES = SIDE * SIDE


@inlined
def _in_registers(pose: Vectors, u: Vectors) -> None:
    for x in range(SIDE):
        for column in range(SIDE):
            u[x * SIDE + column] = pose[x, column]


@inlined
def make_votes(weights: Floats, pose: Vectors, votes: Vectors) -> None:
    """votes [K, 4] = weights [K, 4] @ pose [4, 4]ᵀ."""
    u = registers(_ENTRIES)
    _in_registers(pose, u)
    for row in range(len(votes)):
        w0, w1, w2, w3 = weights[row, 0], weights[row, 1], weights[row, 2], weights[row, 3]
        for x in range(SIDE):
            votes[row, x] = (
                w0 * u[x * SIDE]
                + w1 * u[x * SIDE + 1]
                + w2 * u[x * SIDE + 2]
                + w3 * u[x * SIDE + 3]
            )


@inlined
def add_weights_gradient(d_votes: Vectors, pose: Vectors, sums: Vectors, adds: bool) -> None:
    """sums [K, 4] = d_votes [K, 4] @ pose [4, 4], or `adds` that.

    Each lane has its own example's share.
    """
    u = registers(_ENTRIES)
    _in_registers(pose, u)
    for row in range(len(d_votes)):
        d0, d1, d2, d3 = d_votes[row, 0], d_votes[row, 1], d_votes[row, 2], d_votes[row, 3]
        for column in range(SIDE):
            before = sums[row, column] if adds else splat(0)
            sums[row, column] = (
                before
                + d0 * u[column]
                + d1 * u[column + 4]
                + d2 * u[column + 8]
                + d3 * u[column + 12]
            )


@inlined
def add_lanes(sums: Vectors, totals: Vectors) -> None:
    """Adds up the lanes of each of the `sums`. The results fill the lanes of `totals`, in order."""
    flat, square = reshaped(sums, (sums.size,)), registers(LANES)
    for index in range(len(totals)):
        transpose_square(flat[index * LANES : (index + 1) * LANES], square)
        total = splat(0)
        for lane in range(LANES):
            total += square[lane]
        totals[index] = total
