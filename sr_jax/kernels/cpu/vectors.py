"""The vector that kernels compute with: `LANES` floats, which one instruction adds or multiplies.

An array of vectors is an ordinary Numba array, whose entries are vectors. It is indexed and sliced
as in NumPy. Vectors take + − × /, with each other and with numbers. Unlike in NumPy, a comparison
is a function, and gives a mask.

This file teaches Numba that type, so it is written in LLVM's terms. A kernel needs only the names
and the docstrings.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import llvmlite.binding
import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable
from numba.np.arrayobj import populate_array

FEATURES: str = numba.config.CPU_FEATURES
"""What the processor can do. `NUMBA_CPU_FEATURES` overrides it."""
if FEATURES is None:
    FEATURES = llvmlite.binding.get_host_cpu_features().flatten()

# AVX-512 has 32 registers of 16 floats, and AVX2 has 16 of 8. Arm has 32 of 4, which LLVM uses in
# pairs.
LANES, REGISTERS = (16, 32) if "+avx512f" in FEATURES.split(",") else (8, 16)

OPTIONS = {"error_model": "numpy", "_nrt": False}
"""Kernels allocate nothing, so they count no references.

As in NumPy, dividing by zero raises no error.
"""
inlined: Callable[..., Any] = numba.njit(
    forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS
)
"""The decorator of a function that kernels call."""
intrinsic: Any = numba.extending.intrinsic
"""The decorator of a function that emits LLVM's instructions.

Its callers leave out the first argument.
"""

# For type annotations. A mask has one bit for each lane.
Vector: TypeAlias = Any
Vectors: TypeAlias = Any
Floats: TypeAlias = Any
Masks: TypeAlias = Any

_INDEX = ir.IntType(32)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTEGERS = ir.VectorType(_INDEX, LANES)
_BITS = ir.VectorType(ir.IntType(1), LANES)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


vector = _VectorType()
mask = types.uint16
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def array_type(entry: Any, rank: int, layout: str = "C") -> Any:
    """Numba's type of an array.

    XLA does not promise that a buffer starts at a multiple of a vector's size.
    """
    return types.Array(entry, rank, layout, aligned=False)


def new_view(
    context: Any,
    builder: Any,
    kind: Any,
    data: Any,
    shape: Sequence[Any],
    strides: Sequence[Any] | None = None,
) -> Any:
    """Emits an array of Numba's type `kind` over the memory at `data`.

    Without `strides`, it is contiguous.
    """
    view = context.make_array(kind)(context, builder)
    entry_type = context.get_data_type(kind.dtype)
    entry_bytes = context.get_constant(types.intp, context.get_abi_sizeof(entry_type))
    if strides is None:
        strides = [entry_bytes]
        for size in reversed(shape[1:]):
            strides.insert(0, builder.mul(strides[0], size))
    data = builder.bitcast(data, view.data.type)
    populate_array(
        view, data=data, shape=shape, strides=strides, itemsize=entry_bytes, meminfo=None
    )
    return view._getvalue()


def fields_of(
    context: Any, builder: Any, kind: Any, array: Any
) -> tuple[Any, list[Any], list[Any]]:
    """Emits the address, the shape and the strides of an array."""
    fields = context.make_array(kind)(context, builder, array)
    return (
        fields.data,
        cgutils.unpack_tuple(builder, fields.shape),
        cgutils.unpack_tuple(builder, fields.strides),
    )


def broadcast(builder: Any, scalar: Any) -> Any:
    """Emits a vector with `scalar` in every lane."""
    empty = ir.VectorType(scalar.type, LANES)(None)
    first = builder.insert_element(empty, scalar, _INDEX(0))
    return builder.shuffle_vector(first, first, _INTEGERS(None))


def _as_vector(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    if kind == vector:
        return value
    return broadcast(builder, context.cast(builder, value, kind, types.float32))


def _lanewise(result: Any, emit: Callable[..., Any], *kinds: Any) -> Any:
    """The body of an intrinsic whose operands are vectors, or numbers that stand for vectors."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands = [
            _as_vector(context, builder, value, kind)
            for value, kind in zip(values, kinds, strict=True)
        ]
        return emit(builder, *operands)

    return result(*kinds), generate


def _define_operator(function: Callable[..., Any], instruction: str) -> None:
    @type_callable(function)
    def result_type(context: Any) -> Any:
        return lambda x, y: vector if vector in (x, y) else None

    def emit(builder: Any, x: Any, y: Any) -> Any:
        # The flag lets x y + z be one instruction.
        return getattr(builder, instruction)(x, y, flags=["contract"])

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _lanewise(vector, emit, *signature.args)[1](context, builder, signature, values)

    for kinds in ((vector, vector), (vector, types.Number), (types.Number, vector)):
        lower_builtin(function, *kinds)(generate)


for _name, _instruction in (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")):
    _define_operator(getattr(operator, _name), _instruction)
    _define_operator(getattr(operator, f"i{_name}"), _instruction)


@intrinsic
def splat(_: Any, number: Any) -> Any:
    """A vector with `number` in every lane."""
    return _lanewise(vector, lambda builder, x: x, number)


@intrinsic
def exceeds(_: Any, x: Any, y: Any) -> Any:
    """The mask of the lanes where x > y, or where either is NaN.

    So `where(exceeds(x, y), x, y)` keeps a NaN in x.
    """

    def emit(builder: Any, x: Any, y: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_unordered(">", x, y), ir.IntType(LANES))
        return builder.zext(bits, ir.IntType(mask.bitwidth))

    return _lanewise(mask, emit, x, y)


@intrinsic
def where(_: Any, chosen: Any, x: Any, y: Any) -> Any:
    """x in the lanes of the mask `chosen`, and y in the others."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = builder.bitcast(builder.trunc(values[0], ir.IntType(LANES)), _BITS)
        return builder.select(
            bits,
            _as_vector(context, builder, values[1], x),
            _as_vector(context, builder, values[2], y),
        )

    return vector(types.uint32, x, y), generate


@intrinsic
def shift_bits(_: Any, x: Any, places: Any) -> Any:
    """Shifts the 32 bits of each lane to the left, or if `places` is negative to the right."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = builder.bitcast(values[0], _INTEGERS)
        count = broadcast(builder, values[1])
        to_the_right = builder.icmp_signed("<", values[1], _INDEX(0))
        shifted = builder.select(
            to_the_right, builder.lshr(bits, builder.neg(count)), builder.shl(bits, count)
        )
        return builder.bitcast(shifted, _FLOATS)

    return vector(vector, types.int32), generate


@intrinsic
def floats(_: Any, array: Any) -> Any:
    """A view of vectors [..., n] as floats [..., n · LANES].

    The vectors of a row must lie side by side.
    """
    result = array_type(types.float32, array.ndim, "A")

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data, shape, strides = fields_of(context, builder, array, values[0])
        shape[-1] = builder.mul(shape[-1], shape[-1].type(LANES))
        strides[-1] = strides[-1].type(4)
        return new_view(context, builder, result, data, shape, strides)

    return result(array), generate


@intrinsic
def reshaped(_: Any, array: Any, shape: Any) -> Any:
    """A view of the first entries of a contiguous array, in another shape."""
    if array.layout != "C":
        return None
    result = array_type(array.dtype, len(shape))

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = fields_of(context, builder, array, values[0])[0]
        return new_view(context, builder, result, data, cgutils.unpack_tuple(builder, values[1]))

    return result(array, types.UniTuple(types.intp, len(shape))), generate


@intrinsic(prefer_literal=True)
def registers(_: Any, count: Any) -> Any:
    """A new row of `count` vectors of zeros.

    It stays in registers if every loop over it has a constant length.
    """
    if not isinstance(count, types.IntegerLiteral):
        return None
    result = array_type(vector, 1)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        memory = cgutils.alloca_once(
            builder, ir.ArrayType(_FLOATS, count.literal_value), zfill=True
        )
        length = context.get_constant(types.intp, count.literal_value)
        return new_view(context, builder, result, memory, [length])

    return result(count), generate


def _call(builder: Any, name: str, result: Any, arguments: list[Any]) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _first_lanes(builder: Any, count: Any) -> Any:
    lanes = _INTEGERS(list(range(LANES)))
    return builder.icmp_signed("<", lanes, broadcast(builder, builder.trunc(count, _INDEX)))


@intrinsic
def load(_: Any, row: Any, start: Any) -> Any:
    """`row[start : start + LANES]` of contiguous floats as a vector, with zeros past the end."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data, (length,), _ = fields_of(context, builder, row, values[0])
        address = builder.bitcast(builder.gep(data, [values[1]]), _FLOATS.as_pointer())
        room = builder.sub(length, values[1])
        result = cgutils.alloca_once(builder, _FLOATS)
        fits = builder.icmp_signed(">=", room, room.type(LANES))
        with builder.if_else(fits, likely=True) as (whole, in_part):
            with whole:  # Masked loads and stores are slow on some processors.
                builder.store(builder.load(address, align=4), result)
            with in_part:
                arguments = [address, _INDEX(4), _first_lanes(builder, room), _FLOATS(None)]
                builder.store(
                    _call(builder, f"llvm.masked.load.v{LANES}f32.p0", _FLOATS, arguments), result
                )
        return builder.load(result)

    return vector(row, types.intp), generate


@intrinsic
def store(_: Any, row: Any, start: Any, value: Any) -> Any:
    """Writes a vector to `row[start : start + LANES]` of contiguous floats, up to the row's end."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data, (length,), _ = fields_of(context, builder, row, values[0])
        address = builder.bitcast(builder.gep(data, [values[1]]), _FLOATS.as_pointer())
        room = builder.sub(length, values[1])
        fits = builder.icmp_signed(">=", room, room.type(LANES))
        with builder.if_else(fits, likely=True) as (whole, in_part):
            with whole:
                builder.store(values[2], address, align=4)
            with in_part:
                arguments = [values[2], address, _INDEX(4), _first_lanes(builder, room)]
                _call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), arguments)
        return context.get_dummy_value()

    return types.none(row, types.intp, vector), generate


@intrinsic
def fetch(_: Any, row: Any, index: Any) -> Any:
    """Starts to bring `row[index]` into the second-level cache, and does not wait for it."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data, _, (stride,) = fields_of(context, builder, row, values[0])
        address = cgutils.pointer_add(
            builder, data, builder.mul(stride, values[1]), ir.IntType(8).as_pointer()
        )
        options = [_INDEX(0), _INDEX(2), _INDEX(1)]  # To read, into that cache, as data.
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), [address, *options])
        return context.get_dummy_value()

    return types.none(row, types.intp), generate


@intrinsic
def transpose_square(_: Any, source: Any, target: Any) -> Any:
    """Lane j of `source[i]` becomes lane i of `target[j]`.

    Both are rows of at most `LANES` vectors. Vectors that the source lacks count as zeros, and
    those that the target lacks are dropped.
    """

    def addresses(context: Any, builder: Any, kind: Any, array: Any, spare: Any) -> list[Any]:
        data, (length,), (stride,) = fields_of(context, builder, kind, array)
        found = []
        for index in map(length.type, range(LANES)):
            address = cgutils.pointer_add(builder, data, builder.mul(stride, index))
            found.append(builder.select(builder.icmp_signed("<", index, length), address, spare))
        return found

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        spare = cgutils.alloca_once_value(builder, _FLOATS(None))
        rows = [
            builder.load(address, align=4)
            for address in addresses(context, builder, source, values[0], spare)
        ]
        # Each round interleaves the first half of the rows with the second. log₂ LANES rounds
        # transpose the square.
        order = [lane + side for lane in range(LANES) for side in (0, LANES)]
        halves = _INTEGERS(order[:LANES]), _INTEGERS(order[LANES:])
        for _ in range(LANES.bit_length() - 1):
            pairs = zip(rows[: LANES // 2], rows[LANES // 2 :], strict=True)
            rows = [builder.shuffle_vector(x, y, half) for x, y in pairs for half in halves]
        targets = addresses(context, builder, target, values[1], spare)
        for row, address in zip(rows, targets, strict=True):
            builder.store(row, address, align=4)
        return context.get_dummy_value()

    return types.none(source, target), generate
