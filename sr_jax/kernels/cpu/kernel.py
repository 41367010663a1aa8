"""The decorator `kernel`, which makes a function of arrays an XLA operation.

A kernel names the axes of its arrays in its annotations. From those names, a call checks that the
inputs fit together, and makes the outputs. So an index that stays within one array's axis stays
within every axis of that name. docs/kernels.md says how to write one.
"""

import dataclasses
import functools
import inspect
import itertools
import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar

import jax
import numpy as np
from llvmlite import ir
from numba import types

from sr_jax.kernels.cpu import bridge, vectors
from sr_jax.kernels.cpu.vectors import LANES, inlined, intrinsic
from sr_jax.types import Array

MOST_IN_A_LIST = 6
_LEAST_WORK = 100_000  # Waking another thread takes about as long as so many operations on vectors.
_ENTRIES = {"vectors": vectors.vector, "floats": types.float32, "masks": vectors.mask}


@dataclasses.dataclass(frozen=True)
class _Array:
    """An array, with the names of its axes.

    In JAX, an array of vectors has one more axis at the end, of `LANES`.

    Attributes:
      axes: names or numbers, with spaces between them.
      entries: `vectors`, `floats` or `masks`.
    """

    axes: str
    entries: str = "vectors"

    def struct(self, shape: Sequence[int]) -> jax.ShapeDtypeStruct:
        lanes = (LANES,) if self.entries == "vectors" else ()
        dtype = np.uint16 if self.entries == "masks" else np.float32
        return jax.ShapeDtypeStruct((*shape, *lanes), dtype)

    def in_xla(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """XLA sees vectors as a flat array.

        Otherwise it would copy a map that two kernels take in different shapes.
        """
        return shape if self.entries == "floats" else (math.prod(shape),)

    def shape(self, sizes: Mapping[str, int]) -> list[int]:
        return [int(axis) if axis.isdigit() else sizes[axis] for axis in self.axes.split()]


class In(_Array):
    """An input.

    If the kernel allows it, the caller may pass None. The array is then absent: its `size` is 0.
    """


class InList(_Array):
    """A list of up to `MOST_IN_A_LIST` inputs.

    The kernel gets a tuple of that length, which ends in absent arrays.
    """


class Out(_Array):
    """An output. It holds rubbish at first, so the kernel must write every entry."""


class Scratch(_Array):
    """Memory that one part has to itself. It holds rubbish at first."""


def cores() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def parts_for(work: int, pieces: int) -> int:
    """Into how many parts to cut a kernel's work.

    `work` counts its operations on vectors, and they come in `pieces` that cannot be cut.
    """
    return max(min(cores(), pieces, work // _LEAST_WORK), 1)


@inlined
def share(count: int, part: int, parts: int) -> tuple[int, int]:
    """The start and the stop of one part's share of `range(count)`."""
    return count * part // parts, count * (part + 1) // parts


class Kernel:
    """`function(part, parts, ...)` does one part of the work.

    Its other arguments are arrays, integers, and named tuples of integers.
    """

    by_name: ClassVar[dict[str, "Kernel"]] = {}

    def __init__(self, function: Callable[..., None]) -> None:
        self.name = f"sr_jax_{function.__module__.rpartition('.')[2]}_{function.__name__}"
        self.function = inlined(function)
        self.number = len(self.by_name)
        self.by_name[self.name] = self
        parameters = list(inspect.signature(function).parameters.values())[2:]
        # An annotation is `Annotated[..., In(...)]` or the like, or the type of some integers.
        declared = {
            x.name: getattr(x.annotation, "__metadata__", [x.annotation])[0] for x in parameters
        }
        self.outputs = {name: x for name, x in declared.items() if isinstance(x, Out | Scratch)}
        self.inputs = {name: x for name, x in declared.items() if name not in self.outputs}
        assert list(declared) == [*self.inputs, *self.outputs], "the inputs come first"

    def __call__(
        self,
        parts: int,
        *,
        sizes: Mapping[str, int] | None = None,
        without: Collection[str] = (),
        reuses: Mapping[str, str] | None = None,
        **given: Any,
    ) -> list[Array]:
        """Runs the kernel, and returns its outputs in their order.

        Args:
          parts: how many threads may share the work. It is also the size of an axis named `parts`.
          sizes: of the axes that no input has.
          without: the outputs that are not wanted. The kernel sees them as absent.
          reuses: for an input, the output that may take its memory. The kernel must read an entry
            before it writes it.
          given: the inputs and the integers, by name.
        """
        sizes = {"parts": parts, **(sizes or {})}
        integers: list[int] = []
        operands: list[Any] = []
        places = {}
        for name, argument in self.inputs.items():
            value = given.pop(name)
            if not isinstance(argument, _Array):
                integers += [value] if argument is int else value
                continue
            places[name] = 1 + len(operands)  # The integers will be operand 0.
            arrays = _filled(value) if isinstance(argument, InList) else [value]
            for array in arrays:
                integers += self._shape_of(name, array, sizes)
                if array is None:
                    operands.append(np.zeros(0, np.float32))
                else:
                    operands.append(array.reshape(argument.in_xla(array.shape)))
        assert not given, f"{self.name} does not take {list(given)}"

        results = []
        for name, argument in self.outputs.items():
            shape = argument.shape(sizes)
            shape = [0] * len(shape) if name in without else shape
            integers += shape
            if isinstance(argument, Scratch):
                shape = [parts, *shape]
            results.append(argument.struct(shape))

        flat_results = [
            x.update(shape=y.in_xla(x.shape))
            for x, y in zip(results, self.outputs.values(), strict=True)
        ]
        aliases = {
            places[old]: list(self.outputs).index(new) for old, new in (reuses or {}).items()
        }
        header = np.array([self.number, parts, *integers], np.int32)
        found = self.launch(flat_results, [header, *operands], aliases)
        outputs = zip(self.outputs.values(), found, results, strict=True)
        return [
            x.reshape(result.shape) for argument, x, result in outputs if isinstance(argument, Out)
        ]

    def launch(
        self, results: list[jax.ShapeDtypeStruct], operands: list[Any], aliases: dict[int, int]
    ) -> Any:
        """The XLA operation itself.

        The first operand has the integers, and the sizes of all the arrays' axes.
        """
        return jax.ffi.ffi_call(self.name, results, input_output_aliases=aliases)(*operands)

    def _shape_of(self, name: str, array: Array | None, sizes: dict[str, int]) -> list[int]:
        """Refuses an input that does not fit those before it, and adds its axes to `sizes`."""
        argument = self.inputs[name]
        axes = argument.axes.split()
        if array is None:
            return [0] * len(axes)
        for axis, size in zip(axes, array.shape, strict=False):
            sizes.setdefault(axis, size)
        expected = argument.struct(argument.shape(sizes))
        if (array.shape, array.dtype) != (expected.shape, expected.dtype):
            raise TypeError(
                f"{self.name} takes {name} as {argument}, with {sizes}, and got "
                f"{jax.typeof(array)}."
            )
        return argument.shape(sizes)

    def register(self) -> None:
        """Compiles the kernel, unless it is cached.

        XLA needs that before it compiles a program that calls it.
        """
        bridge.register(self.name, self.number, self.entry())

    def entry(self) -> Callable[[int, int, int, int], int]:
        """The kernel as a function of the addresses of XLA's two lists of buffers."""
        # Numba's cache knows a function by what it closes over, so that is only a name.
        name = self.name

        def entry(inputs: int, outputs: int, part: int, parts: int) -> int:
            _run(name, inputs, outputs, part, parts)
            return 0

        entry.__qualname__ = name
        return entry


kernel = Kernel


def _filled(arrays: Sequence[Array | None]) -> list[Array | None]:
    assert len(arrays) <= MOST_IN_A_LIST
    return [*arrays, *[None] * (MOST_IN_A_LIST - len(arrays))]


@intrinsic(prefer_literal=True)
def _run(typing: Any, name: Any, inputs: Any, outputs: Any, part: Any, parts: Any) -> Any:
    """Emits the call of a kernel's function, with an array over each of XLA's buffers."""
    if not isinstance(name, types.StringLiteral):
        return None
    called = Kernel.by_name[name.literal_value]
    declared = [*called.inputs.values(), *called.outputs.values()]
    kinds = list(map(_numba_type, declared))
    function = types.Dispatcher(called.function)
    call_signature = function.get_call_type(typing, (types.int64, types.int64, *kinds), {})

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        _, inputs, outputs, part, parts = values

        def word(address: Any, index: int, kind: Any = part.type) -> Any:
            pointer = builder.inttoptr(address, kind.as_pointer())
            return builder.load(builder.gep(pointer, [part.type(index)]))

        # These are read in the order in which `Kernel.__call__` wrote them. The first two integers
        # are the kernel's number and its parts.
        integers = word(word(inputs, 0), bridge.BUFFER_DATA)
        next_integer = (
            builder.sext(word(integers, index, ir.IntType(32)), part.type)
            for index in itertools.count(2)
        )
        next_input = (word(inputs, index) for index in itertools.count(1))
        next_output = (word(outputs, index) for index in itertools.count())

        def value_of(argument: Any, kind: Any) -> Any:
            if isinstance(kind, types.BaseTuple):
                return context.make_tuple(
                    builder, kind, [value_of(argument, entry) for entry in kind]
                )
            if not isinstance(kind, types.Array):
                return next(next_integer)
            shape = [next(next_integer) for _ in range(kind.ndim)]
            buffer = next(next_output if isinstance(argument, Out | Scratch) else next_input)
            pointer_type = context.get_data_type(kind.dtype).as_pointer()
            data = builder.inttoptr(word(buffer, bridge.BUFFER_DATA), pointer_type)
            if isinstance(argument, Scratch):
                # It is never absent, so the compiler may know the sizes that are numbers. Each part
                # has its own.
                axes = zip(argument.axes.split(), shape, strict=True)
                shape = [part.type(int(axis)) if axis.isdigit() else size for axis, size in axes]
                data = builder.gep(data, [functools.reduce(builder.mul, shape, part)])
            return vectors.new_view(context, builder, kind, data, shape)

        arguments = [part, parts, *map(value_of, declared, kinds)]
        return context.get_function(function, call_signature)(builder, arguments)

    return types.none(name, *[types.int64] * 4), generate


def _numba_type(argument: Any) -> Any:
    if argument is int:
        return types.int64
    if not isinstance(argument, _Array):
        return types.NamedUniTuple(types.int64, len(argument._fields), argument)
    array = vectors.array_type(_ENTRIES[argument.entries], len(argument.axes.split()))
    return types.UniTuple(array, MOST_IN_A_LIST) if isinstance(argument, InList) else array
