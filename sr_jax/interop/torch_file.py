"""Reads what `torch.save` writes, in either format, without PyTorch and without running code from
the file.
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
        last = self.offset + sum(
            (size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)
        )
        if min(self.offset, *self.shape, *self.strides, 0) < 0 or max(
            last + 1, math.prod(self.shape)
        ) > len(values):
            raise ValueError("a tensor reaches outside its storage")
        strides = [stride * values.itemsize for stride in self.strides]
        return np.lib.stride_tricks.as_strided(values[self.offset :], self.shape, strides).copy()


_ALLOWED = {
    **pickles.PLAIN_DATA,
    **{f"torch.{name}Storage": np.dtype(dtype).name for name, dtype in _STORAGE_TYPES.items()},
    "torch._utils._rebuild_tensor_v2": lambda storage, offset, shape, strides, *_: _Tensor(
        storage, offset, shape, strides
    ),
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    # These occur beside the weights: a scheduler's milestones, and an accuracy that is a NumPy
    # number.
    "collections.Counter": pickles.Inert,
    "collections.defaultdict": pickles.Inert,
    **{
        f"{module}.{name}": pickles.Inert
        for module in ("builtins", "__builtin__")
        for name in ("dict", "set")
    },
    **{f"numpy.{core}.multiarray.scalar": pickles.Inert for core in ("core", "_core")},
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
            raise ValueError(
                f"it has no model_state of tensors, only {', '.join(map(str, list(content)[:8]))}"
            )
        return {name.removeprefix("module."): tensor.array() for name, tensor in state.items()}
    except Exception as error:  # Damaged bytes make an unpickler raise anything.
        raise UserError(
            f"{path} cannot be read as a PyTorch checkpoint: {error or type(error).__name__}."
        ) from error


def _read_zip(data: bytes) -> Any:
    storages: dict[str, _Storage] = {}
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        root = archive.namelist()[0].partition("/")[0]
        if (
            f"{root}/byteorder" in archive.namelist()
            and archive.read(f"{root}/byteorder") != b"little"
        ):
            raise ValueError("it was written on a big-endian machine")
        content = _Reader(io.BytesIO(archive.read(f"{root}/data.pkl")), storages).load()
        for key, storage in storages.items():
            storage.data = archive.read(f"{root}/data/{key}")
    return content


def _read_legacy(file: IO[bytes]) -> Any:
    """Five pickles (magic, protocol, system, content, storage keys), then each storage after its
    length.
    """
    storages: dict[str, _Storage] = {}
    if _Reader(file, storages).load() != _LEGACY_MAGIC:
        raise ValueError("it does not start as one")
    _, _, content, keys = (_Reader(file, storages).load() for _ in range(4))
    for key in keys:
        size = struct.unpack("<q", file.read(8))[0] * storages[key].dtype.itemsize
        storages[key].data = file.read(size)
        if len(storages[key].data) != size:
            raise ValueError("it is cut short")
    return content
