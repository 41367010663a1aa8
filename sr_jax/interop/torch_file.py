"""Reads what `torch.save` writes, in either format.

It needs no PyTorch, and runs no code from the file.
"""

import dataclasses
import io
import math
import pickle
import struct
import zipfile
from pathlib import Path
from typing import IO, Any

import jax.numpy as jnp
import numpy as np

from sr_jax.errors import UserError
from sr_jax.runtime import pickles

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_TYPES: dict[str, Any] = {
    "Double": "<f8",
    "Float": "<f4",
    "Half": "<f2",
    "BFloat16": jnp.bfloat16,
    "Long": "<i8",
    "Int": "<i4",
    "Short": "<i2",
    "Char": "i1",
    "Byte": "u1",
    "Bool": "?",
}


@dataclasses.dataclass
class _Storage:
    dtype: np.dtype
    data: bytes = b""


@dataclasses.dataclass
class _Tensor:
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def array(self) -> np.ndarray:
        values = np.frombuffer(self.storage.data, self.storage.dtype)
        axes = zip(self.shape, self.strides, strict=True)
        last = self.offset + sum((size - 1) * stride for size, stride in axes)
        has_negative = any(number < 0 for number in (self.offset, *self.shape, *self.strides))
        if has_negative or max(last + 1, math.prod(self.shape)) > len(values):
            raise ValueError("a tensor reaches outside its storage")
        strides = [stride * values.itemsize for stride in self.strides]
        return np.lib.stride_tricks.as_strided(values[self.offset :], self.shape, strides).copy()


def _rebuild_tensor(
    storage: _Storage, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any
) -> _Tensor:
    return _Tensor(storage, offset, shape, strides)


_ALLOWED = {
    **pickles.PLAIN_DATA,
    **{f"torch.{name}Storage": np.dtype(dtype).name for name, dtype in _STORAGE_TYPES.items()},
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    # These occur beside the weights: a scheduler's milestones, and an accuracy that is a NumPy
    # number.
    "collections.Counter": pickles.Inert,
    "collections.defaultdict": pickles.Inert,
    "builtins.dict": pickles.Inert,
    "builtins.set": pickles.Inert,
    "__builtin__.dict": pickles.Inert,
    "__builtin__.set": pickles.Inert,
    "numpy.core.multiarray.scalar": pickles.Inert,
    "numpy._core.multiarray.scalar": pickles.Inert,
}


class _Reader(pickles.Reader):
    def __init__(self, file: IO[bytes], storages: dict[str, _Storage]) -> None:
        super().__init__(file, _ALLOWED, encoding="latin1")
        self._storages = storages

    def persistent_load(self, pid: Any) -> _Storage:
        kind, dtype, key = pid[:3]
        if kind != "storage":
            raise pickle.UnpicklingError("it holds a whole module, not a state dict")
        return self._storages.setdefault(key, _Storage(np.dtype(dtype)))


def read_state(path: Path) -> dict[str, np.ndarray]:
    """A checkpoint's `model_state`, or a bare state dict, without any `module.` prefix."""
    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    try:
        data = path.read_bytes()
        content = _read_zip(data) if data[:2] == b"PK" else _read_legacy(io.BytesIO(data))
        state = content.get("model_state", content)
        if not state or not all(isinstance(value, _Tensor) for value in state.values()):
            first_keys = ", ".join(str(key) for key in list(content)[:8])
            raise ValueError(f"it has no model_state of tensors, only {first_keys}")
        return {name.removeprefix("module."): tensor.array() for name, tensor in state.items()}
    except Exception as error:
        # Damaged bytes make an unpickler raise anything.
        cause = str(error) or type(error).__name__
        raise UserError(f"{path} cannot be read as a PyTorch checkpoint: {cause}.") from error


def _read_zip(data: bytes) -> Any:
    storages: dict[str, _Storage] = {}
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        root = archive.namelist()[0].partition("/")[0]
        byte_order = f"{root}/byteorder"
        if byte_order in archive.namelist() and archive.read(byte_order) != b"little":
            raise ValueError("it was written on a big-endian machine")
        content = _Reader(io.BytesIO(archive.read(f"{root}/data.pkl")), storages).load()
        for key, storage in storages.items():
            storage.data = archive.read(f"{root}/data/{key}")
    return content


def _read_legacy(file: IO[bytes]) -> Any:
    """Reads the older format: five pickles, and then each storage after its length.

    The pickles hold a magic number, the protocol, the system, the content and the storages' keys.
    """
    storages: dict[str, _Storage] = {}

    def next_pickle() -> Any:
        return _Reader(file, storages).load()

    if next_pickle() != _LEGACY_MAGIC:
        raise ValueError("it does not start as one")
    _protocol = next_pickle()
    _system = next_pickle()
    content = next_pickle()
    keys = next_pickle()
    for key in keys:
        (length,) = struct.unpack("<q", file.read(8))
        storage = storages[key]
        size = length * storage.dtype.itemsize
        storage.data = file.read(size)
        if len(storage.data) != size:
            raise ValueError("it is cut short")
    return content
