"""Runs the CPU kernels on buffers of our own, with guard values round each, and watches what every
part writes.
"""

import contextlib
import ctypes
import functools

import jax
import numpy as np
import pytest

from sr_jax.kernels.cpu import bridge, compiler, convolution, kernel, operation

GUARD = 4096  # In 16-bit words.
# Two of these make a NaN, so a kernel that reads a guard or an unwritten entry spoils its result.
RUBBISH = 0xFFFF


@functools.cache
def compiled(called):
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)(compiler.address_of(called.entry()))


class Guarded:
    """An array between two guards, and XLA's description of it."""

    def __init__(self, shape, dtype, values=None):
        words = int(np.prod(shape)) * np.dtype(dtype).itemsize // 2
        self.memory = np.full(words + 2 * GUARD, RUBBISH, np.uint16)
        self.array = self.memory[GUARD : GUARD + words].view(dtype).reshape(shape)
        if values is not None:
            self.array[...] = values
        self.buffer = np.zeros(bridge.BUFFER_DATA + 1, np.int64)
        self.buffer[bridge.BUFFER_DATA] = self.memory.ctypes.data + 2 * GUARD


def run(called, faults, results, aliases, *operands):
    inputs = [Guarded(x.shape, x.dtype, x) for x in operands]
    outputs = [Guarded(x.shape, x.dtype) for x in results]
    for old, new in aliases.items():
        outputs[new] = inputs[old]
    lists = [np.array([x.buffer.ctypes.data for x in side]) for side in (inputs, outputs)]
    everything = list(dict.fromkeys(inputs + outputs))
    writers = [np.zeros(len(x.memory), int) for x in everything]

    parts = int(operands[0][1])
    for part in reversed(range(parts)):
        before = [x.memory.copy() for x in everything]
        compiled(called)(lists[0].ctypes.data, lists[1].ctypes.data, part, parts)
        for count, x, old in zip(writers, everything, before, strict=True):
            count += x.memory != old

    for count, x in zip(writers, everything, strict=True):
        if count[:GUARD].any() or count[-GUARD:].any():
            faults.append(f"{called.name} wrote outside an array")
        if x not in outputs and count.any():
            faults.append(f"{called.name} wrote to an input")
        if count.max() > 1:
            faults.append(f"two parts of {called.name} wrote to one entry")
    return [x.array for x in outputs]


@contextlib.contextmanager
def cores(count):
    """Kernels cut even the least work for so many cores, and take Winograd's algorithm even for
    that.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernel, "cores", lambda: count)
        patch.setattr(kernel, "_LEAST_WORK", 1)
        patch.setattr(convolution, "_LEAST_PRODUCTS", 1)
        operation._by_kernels.clear_cache()
        try:
            yield patch
        finally:
            operation._by_kernels.clear_cache()


@contextlib.contextmanager
def guarded(count):
    """Inside, a newly jitted function runs its kernels here, for so many cores.

    At least one must run.
    """
    faults, launched = [], []

    def launch(called, results, operands, aliases):
        launched.append(called.name)
        return jax.pure_callback(
            functools.partial(run, called, faults, results, aliases), results, *operands
        )

    with cores(count) as patch:
        patch.setattr(kernel.Kernel, "launch", launch)
        yield
    assert launched
    assert not faults, faults
