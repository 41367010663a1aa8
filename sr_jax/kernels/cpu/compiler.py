"""Compiles Python functions of integers to C functions.

The machine code is kept in `~/.cache/sr_jax/kernels`.
"""

import contextlib
import functools
import hashlib
import inspect
import pickle
import shutil
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
from numba import types

from sr_jax.kernels.cpu import vectors
from sr_jax.runtime import storage

lock = threading.RLock()
"""Held while a kernel is compiled, because the runs of a sweep share a process."""
_shared: dict[str, Callable[..., int]] = {}
_compiled: list[Any] = []  # XLA may call these for as long as the process lives.


def shared(function: Callable[..., int]) -> Any:
    """Decorates a function of integers that is too long to compile into each of its callers."""
    symbol = f"sr_jax{function.__name__}"
    _shared[symbol] = function
    return types.ExternalFunction(symbol, _signature(function))


def address_of(function: Callable[..., int]) -> int:
    """Compiles a function of integers, or loads it from the cache.

    Each function needs a `__qualname__` of its own.
    """
    with lock:
        for symbol in list(_shared):
            llvmlite.binding.add_symbol(symbol, _compile(_shared[symbol]))
            # It is removed last, so that the next call still compiles it after a Ctrl-C.
            del _shared[symbol]
        return _compile(function)


def _signature(function: Callable[..., int]) -> Any:
    arguments = [types.int64 for _ in inspect.signature(function).parameters]
    return types.int64(*arguments)


def _compile(function: Callable[..., int]) -> int:
    cache_name = f"kernels/{_digest()}"
    folder = storage.cache_folder(cache_name)
    can_cache = storage.writable_cache_folder(cache_name) is not None
    # The kernels are written in vectors already. More optimisation would only compile for longer.
    level = type(numba.config.OPT)(1)
    with _numba_settings(CACHE_DIR=str(folder), OPT=level, LOOP_VECTORIZE=False):
        compile_with = functools.partial(numba.cfunc, _signature(function), **vectors.OPTIONS)
        try:
            compiled = compile_with(cache=can_cache)(function)
        except (OSError, EOFError, pickle.UnpicklingError):
            # The disk is full, or the cache is damaged.
            shutil.rmtree(folder, ignore_errors=True)
            compiled = compile_with(cache=False)(function)
    _compiled.append(compiled)
    return int(compiled.address)


@contextlib.contextmanager
def _numba_settings(**settings: Any) -> Iterator[None]:
    """Changes Numba's settings only for a while, because the user's program may use Numba too."""
    previous = {name: getattr(numba.config, name) for name in settings}
    vars(numba.config).update(settings)
    try:
        yield
    finally:
        vars(numba.config).update(previous)


@functools.cache
def _digest() -> str:
    """Names the cache's folder.

    By itself, Numba would miss an edit to a function that a kernel calls.
    """
    kernels_folder = Path(__file__).parents[1]
    sources = [file.read_bytes() for file in sorted(kernels_folder.rglob("*.py"))]
    settings = numba.__version__, numba.config.CPU_NAME, vectors.FEATURES, numba.config.BOUNDSCHECK
    return hashlib.sha256(repr((sources, settings)).encode()).hexdigest()[:16]
