"""The one matrix product that every kernel uses.

It keeps a tile of sums in registers, and is compiled once.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from sr_jax.kernels.cpu import compiler
from sr_jax.kernels.cpu.vectors import (
    LANES,
    REGISTERS,
    Floats,
    Vectors,
    broadcast,
    inlined,
    intrinsic,
)

WIDEST = REGISTERS // 8
"""The most vectors in a row of a tile.

Six such rows leave a quarter of the registers for the operands.
"""
_DEPTH = 256  # So many rows of B stay in the cache, while every row of A is multiplied by them.
_VECTOR_BYTES = 4 * LANES
_VECTOR = ir.VectorType(ir.FloatType(), LANES)

Matrix = tuple[int, int, int]
"""The address of a matrix, and its strides in bytes: from row to row, and column to column."""


def _opaque(builder: Any, address: Any) -> Any:
    """`address`, with its origin hidden.

    LLVM would find each row by an addition to the last, one after another.
    """
    return builder.asm(
        ir.FunctionType(address.type, [address.type]), "", "=r,0", [address], side_effect=False
    )


@contextlib.contextmanager
def _loop_of(builder: Any, count: Any) -> Iterator[Any]:
    """A loop that runs at least once.

    Its end is hidden, or LLVM would unroll it and run out of registers.
    """
    before = builder.block
    body = builder.append_basic_block()
    after = builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    index = builder.phi(count.type)
    remaining = builder.phi(count.type)
    yield index
    still_remaining = builder.sub(_opaque(builder, remaining), count.type(1))
    index.add_incoming(count.type(0), before)
    index.add_incoming(builder.add(index, count.type(1)), body)
    remaining.add_incoming(count, before)
    remaining.add_incoming(still_remaining, body)
    builder.cbranch(builder.icmp_signed(">", still_remaining, count.type(0)), body, after)
    builder.position_at_end(after)


@intrinsic(prefer_literal=True)
def _tile(_: Any, rows: Any, columns: Any, depth: Any, a: Any, b: Any, c: Any, adds: Any) -> Any:
    """One tile of the product.

    `rows` and `columns` are constants, and each sum gets a register. It emits this:

        sums = c if adds else 0
        for k in range(depth):
            for i in range(rows):
                for j in range(columns):
                    sums[i, j] += a[i, k] * b[k, j]
        c = sums
    """
    if not isinstance(rows, types.IntegerLiteral) or not isinstance(columns, types.IntegerLiteral):
        return None
    places = [(i, j) for i in range(rows.literal_value) for j in range(columns.literal_value)]

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        depth, a, b, c, adds = values[2:]

        def rows_of(matrix: Any, count: int) -> list[Any]:
            start, row_bytes, _ = cgutils.unpack_tuple(builder, matrix)
            return [
                builder.add(start, builder.mul(row_bytes, start.type(row))) for row in range(count)
            ]

        def at(start: Any, index: Any, step: Any, kind: Any) -> Any:
            pointer = builder.inttoptr(start, ir.IntType(8).as_pointer())
            return builder.bitcast(
                builder.gep(pointer, [builder.mul(index, step)]), kind.as_pointer()
            )

        a_step = builder.extract_value(a, 2)
        b_start, b_step, b_column_bytes = cgutils.unpack_tuple(builder, b)
        a_rows = [_opaque(builder, start) for start in rows_of(a, rows.literal_value)]
        b_columns = [
            builder.add(b_start, builder.mul(b_column_bytes, depth.type(j)))
            for j in range(columns.literal_value)
        ]
        c_rows = rows_of(c, rows.literal_value)
        results = {
            (i, j): at(c_rows[i], depth.type(j), depth.type(_VECTOR_BYTES), _VECTOR)
            for i, j in places
        }

        sums = {place: cgutils.alloca_once_value(builder, _VECTOR(None)) for place in places}
        with builder.if_then(adds):
            for place in places:
                builder.store(builder.load(results[place], align=4), sums[place])
        with _loop_of(builder, depth) as k:
            left = [
                broadcast(builder, builder.load(at(row, k, a_step, ir.FloatType())))
                for row in a_rows
            ]
            right = [builder.load(at(column, k, b_step, _VECTOR), align=4) for column in b_columns]
            for i, j in places:
                product = builder.fmul(left[i], right[j], flags=["contract"])
                builder.store(
                    builder.fadd(builder.load(sums[i, j]), product, flags=["contract"]), sums[i, j]
                )
        for place in places:
            builder.store(builder.load(sums[place]), results[place], align=4)
        return context.get_dummy_value()

    return types.none(rows, columns, types.intp, a, b, c, types.boolean), generate


@inlined
def _from(matrix: Matrix, row: int, column: int) -> Matrix:
    """`matrix[row:, column:]`."""
    start, row_bytes, column_bytes = matrix
    return start + row * row_bytes + column * column_bytes, row_bytes, column_bytes


def _panel(most_rows: int, columns: int) -> Any:
    """The product for so many columns of B.

    Its tiles have `most_rows` rows, but for the last few.
    """

    @inlined
    def multiply(m: int, depth: int, a: Matrix, b: Matrix, c: Matrix, adds: bool) -> int:
        row = 0
        while row < m:
            left, result = _from(a, row, 0), _from(c, row, 0)
            if m - row >= most_rows:
                _tile(most_rows, columns, depth, left, b, result, adds)
                row += most_rows
            elif m - row >= 4:
                _tile(4, columns, depth, left, b, result, adds)
                row += 4
            elif m - row >= 2:
                _tile(2, columns, depth, left, b, result, adds)
                row += 2
            else:
                _tile(1, columns, depth, left, b, result, adds)
                row += 1
        return columns

    return multiply


# A processor needs eight sums or more under way, to start two multiplications in every cycle.
_widest_panel = _panel(6, WIDEST)
_double_panel = _panel(8 if REGISTERS == 32 else 6, 2)
_single_panel = _panel(8, 1)


@compiler.shared
def _multiply(
    m: int,
    n: int,
    k: int,
    a_start: int,
    a_row_bytes: int,
    a_column_bytes: int,
    b_start: int,
    b_row_bytes: int,
    b_column_bytes: int,
    c_start: int,
    c_row_bytes: int,
    adds: int,
) -> int:
    a = a_start, a_row_bytes, a_column_bytes
    b = b_start, b_row_bytes, b_column_bytes
    c = c_start, c_row_bytes, _VECTOR_BYTES
    for first in range(0, k, _DEPTH):
        depth = min(k - first, _DEPTH)
        column = 0
        while column < n:
            operands = (
                m,
                depth,
                _from(a, 0, first),
                _from(b, first, column),
                _from(c, 0, column),
                adds + first > 0,
            )
            if n - column >= WIDEST:
                column += _widest_panel(*operands)
            elif n - column >= 2:
                column += _double_panel(*operands)
            else:
                column += _single_panel(*operands)
    return 0


@inlined
def matmul(a: Floats, b: Vectors, c: Vectors, adds: bool) -> None:
    """c = a @ b, or with `adds`, c += a @ b.

    The operands are floats [m, k], vectors [k, n] and vectors [m, n], where k > 0. They may have
    any strides, but the vectors of a row of `c` must lie side by side.
    """
    # The sizes are the least that the arrays have, so no mistake in a kernel can make this leave
    # them.
    m = min(a.shape[0], c.shape[0])
    n = min(b.shape[1], c.shape[1])
    k = min(a.shape[1], b.shape[0])
    _multiply(
        m,
        n,
        k,
        a.ctypes.data,
        *a.strides,
        b.ctypes.data,
        *b.strides,
        c.ctypes.data,
        c.strides[0],
        adds,
    )
