"""Lets XLA call compiled kernels through its foreign function interface.

They run on XLA's own threads, without the GIL. XLA calls one handler for every kernel. The first
operand says which kernel it is, and into how many parts its work is cut. The handler asks XLA's
pool for helpers, and then all of them take parts until none is left.

The constants below are places in the structs of `xla/ffi/api/c_api.h`, in words of 8 bytes. jaxlib
ships that header, and a test holds them against it.
"""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import llvmlite.binding
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from sr_jax.kernels import cpu_interface
from sr_jax.kernels.cpu import compiler
from sr_jax.kernels.cpu.vectors import inlined, intrinsic

FRAME_EXTENSION = 1
FRAME_API = 2
FRAME_CONTEXT = 3
FRAME_INPUTS = 9
FRAME_OUTPUT_COUNT = 12
FRAME_OUTPUTS = 14
BUFFER_DATA = 3
BUFFER_RANK = 4
BUFFER_SHAPE = 5
API_SCHEDULE = 17
EXTENSION_METADATA = 3
METADATA_VERSION = 3
METADATA_TRAITS = 4
SCHEDULE_WORDS = 5

# Our own record of one call. It ends in the arguments with which XLA schedules a helper, and a flag
# for each part.
_INPUTS, _OUTPUTS, _KERNEL, _PARTS, _PARTS_DONE, _USERS, _SCHEDULE = range(7)
_TAKEN = _SCHEDULE + SCHEDULE_WORDS
_WORD = ir.IntType(64)

_IS_LINUX = sys.platform == "linux"
_HUGE_PAGE = 2 << 20
_MADV_HUGEPAGE = 14

_MOST_KERNELS = 64
_addresses = np.zeros(_MOST_KERNELS, np.int64)
"""Each compiled kernel, by its number.

A program names a kernel by number, because JAX stores programs on disk.
"""

_malloc = types.ExternalFunction("malloc", types.int64(types.int64))
_free = types.ExternalFunction("free", types.void(types.int64))
_madvise = types.ExternalFunction("madvise", types.int32(types.int64, types.int64, types.int32))
_yield = types.ExternalFunction("sched_yield", types.int32())


@intrinsic
def _words(_: Any, address: Any) -> Any:
    """The memory at `address` as an array of 64-bit integers."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], _WORD.as_pointer())

    return types.CPointer(types.int64)(types.int64), generate


@intrinsic
def _add_atomically(_: Any, record: Any, field: Any, amount: Any) -> Any:
    """`record[field] += amount`, safely between threads. It returns the value from before."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", builder.gep(values[0], [values[1]]), values[2], "acq_rel")

    return types.int64(record, types.int64, types.int64), generate


@intrinsic
def _call(_: Any, function: Any, arguments: Any) -> Any:
    """Calls the C function at an address with a tuple of integers."""
    function_type = ir.FunctionType(_WORD, [_WORD] * len(arguments))

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = builder.inttoptr(values[0], function_type.as_pointer())
        return builder.call(pointer, cgutils.unpack_tuple(builder, values[1]))

    return types.int64(types.int64, types.UniTuple(types.int64, len(arguments))), generate


@intrinsic(prefer_literal=True)
def _symbol(_: Any, name: Any) -> Any:
    """The address that this process has given to a name.

    Cached code cannot hold an address itself.
    """
    if not isinstance(name, types.StringLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ptrtoint(ir.GlobalVariable(builder.module, _WORD, name.literal_value), _WORD)

    return types.int64(name), generate


@inlined
def _take_parts(job: int) -> None:
    """Does every part that no other thread has taken.

    A thread starts at its core's number, so a core mostly gets the images that its cache holds.
    """
    record = _words(job)
    parts = record[_PARTS]
    # The C function returns 32 bits, so the rest of the word may hold anything.
    core = _call(_symbol("sr_jax_core"), (0,)) & 0xFFFF
    for turn in range(parts):
        part = (core + turn) % parts
        if _add_atomically(record, _TAKEN + part, 1) == 0:
            _call(record[_KERNEL], (record[_INPUTS], record[_OUTPUTS], part, parts))
            _add_atomically(record, _PARTS_DONE, 1)


@inlined
def _leave(job: int) -> None:
    """Gives up one thread's use of the record.

    A helper may start long after the work is done, so whoever leaves last frees it.
    """
    if _add_atomically(_words(job), _USERS, -1) == 1:
        _free(job)


@inlined
def _ask_for_huge_pages(address: int) -> None:
    """Does for a large output what NumPy does for a large array.

    XLA gets a program's memory from the system anew in every call. In pages of 4 KB, that takes as
    long as the kernels.
    """
    buffer = _words(address)
    size = 4  # In bytes, starting from one 32-bit value.
    for axis in range(buffer[BUFFER_RANK]):
        size *= _words(buffer[BUFFER_SHAPE])[axis]
    if size >= _HUGE_PAGE // 4:
        start = buffer[BUFFER_DATA] // _HUGE_PAGE * _HUGE_PAGE
        stop = (buffer[BUFFER_DATA] + size + _HUGE_PAGE - 1) // _HUGE_PAGE * _HUGE_PAGE
        _madvise(start, stop - start, _MADV_HUGEPAGE)


@inlined
def _tell_version(address: int) -> None:
    """Writes which version of XLA's interface we speak into the call frame at `address`."""
    extension = _words(_words(address)[FRAME_EXTENSION])
    metadata = _words(extension[EXTENSION_METADATA])
    metadata[METADATA_VERSION] = _words(_symbol("sr_jax_version"))[0]
    metadata[METADATA_TRAITS] = 0


@inlined
def _new_job(address: int) -> int:
    """Makes the record of a call from XLA's call frame at `address`. Returns its address."""
    frame = _words(address)
    first_operand = _words(_words(frame[FRAME_INPUTS])[0])
    number_and_parts = _words(first_operand[BUFFER_DATA])[0]  # Two 32-bit integers.
    number = number_and_parts & 0xFFFFFFFF
    parts = number_and_parts >> 32

    job = _malloc(8 * (_TAKEN + parts))
    record = _words(job)
    record[_INPUTS] = frame[FRAME_INPUTS]
    record[_OUTPUTS] = frame[FRAME_OUTPUTS]
    record[_KERNEL] = _words(_symbol("sr_jax_kernels"))[number]
    record[_PARTS] = parts
    for part in range(parts):
        record[_TAKEN + part] = 0
    record[_PARTS_DONE] = 0
    record[_USERS] = parts
    schedule_arguments = (8 * SCHEDULE_WORDS, 0, frame[FRAME_CONTEXT], _symbol("sr_jax_help"), job)
    for index, word in enumerate(schedule_arguments):
        record[_SCHEDULE + index] = word
    return job


def _help(job: int) -> int:
    """What a helper from XLA's pool runs."""
    _take_parts(job)
    _leave(job)
    return 0


def _handle(address: int) -> int:
    """What XLA calls, with the address of its call frame."""
    frame = _words(address)
    if frame[FRAME_EXTENSION]:  # XLA only asks a question, and wants no kernel to run.
        _tell_version(address)
        return 0

    if _IS_LINUX:
        for output in range(frame[FRAME_OUTPUT_COUNT]):
            _ask_for_huge_pages(_words(frame[FRAME_OUTPUTS])[output])

    job = _new_job(address)
    record = _words(job)
    parts = record[_PARTS]
    for _ in range(parts - 1):
        error = _call(_words(frame[FRAME_API])[API_SCHEDULE], (job + 8 * _SCHEDULE,))
        if error:  # There is no pool, so this helper will never come.
            _leave(job)
    _take_parts(job)
    while _add_atomically(record, _PARTS_DONE, 0) < parts:
        _yield()  # The helper that we wait for may be waiting for this core.
    _leave(job)
    return 0


@functools.cache
def _handler() -> tuple[Any, np.ndarray]:
    """The handler as XLA takes it, and the memory from which it reads the interface's version."""
    version = np.array(cpu_interface.version(), np.int32)
    llvmlite.binding.add_symbol("sr_jax_version", version.ctypes.data)
    llvmlite.binding.add_symbol("sr_jax_kernels", _addresses.ctypes.data)
    libc = ctypes.CDLL(None)
    core = libc.sched_getcpu if _IS_LINUX else libc.getpid  # Elsewhere, any number will do.
    llvmlite.binding.add_symbol("sr_jax_core", ctypes.cast(core, ctypes.c_void_p).value)
    llvmlite.binding.add_symbol("sr_jax_help", compiler.address_of(_help))
    function = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(compiler.address_of(_handle))
    return jax.ffi.pycapsule(function), version


def register(name: str, number: int, entry: Callable[[int, int, int, int], int]) -> None:
    """Compiles `entry(inputs, outputs, part, parts)`, and gives it to XLA under `name`."""
    with compiler.lock:
        if not _addresses[number]:
            address = compiler.address_of(entry)
            handler, _ = _handler()
            jax.ffi.register_ffi_target(name, handler, platform="cpu")
            _addresses[number] = address
