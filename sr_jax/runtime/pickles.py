"""Reads pickles without running code from them. Only names that the caller lists are called."""

import codecs
import collections
import pickle
from collections.abc import Mapping
from typing import IO, Any

import numpy as np


class Inert:
    """Stands in for an object that a pickle describes and nobody needs. Making one does nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        del args, kwargs

    def __setstate__(self, state: Any) -> None:
        del state

    def __setitem__(self, key: Any, value: Any) -> None:
        del key, value


class PickledDtype(Inert):
    """A NumPy dtype's name.

    NumPy itself never sees a file's state, which could describe object arrays.
    """

    def __init__(self, name: str | bytes, *flags: Any) -> None:
        self.name = name.decode() if isinstance(name, bytes) else name


class PickledArray(Inert):
    """The parts of a NumPy array."""

    state: tuple[Any, ...] = ()

    def __setstate__(self, state: Any) -> None:
        self.state = tuple(state[-4:])

    @classmethod
    def from_buffer(
        cls, data: Any, dtype: PickledDtype, shape: tuple[int, ...], order: str, *_: Any
    ) -> "PickledArray":
        """How protocol 5 rebuilds an array."""
        array = cls()
        array.state = (shape, dtype, order == "F", data)
        return array

    def array(self) -> np.ndarray:
        """The array, if it holds integers."""
        shape, dtype, is_fortran, data = self.state
        if np.dtype(dtype.name).kind not in "iu":
            raise pickle.UnpicklingError(f"it holds an array of {dtype.name}, not of integers")
        return np.frombuffer(data, dtype.name).reshape(shape, order="F" if is_fortran else "C")


def _latin1(text: str, encoding: str) -> bytes:
    """How protocol 2 stores bytes."""
    return codecs.encode(text, "latin1")


PLAIN_DATA: dict[str, Any] = {
    "collections.OrderedDict": collections.OrderedDict,
    "_codecs.encode": _latin1,
    "numpy.dtype": PickledDtype,
    "numpy.ndarray": Inert,
    **{f"numpy.{core}.multiarray._reconstruct": PickledArray for core in ("core", "_core")},
    **{f"numpy.{core}.numeric._frombuffer": PickledArray.from_buffer for core in ("core", "_core")},
}


class Reader(pickle.Unpickler):
    """An unpickler that imports nothing, and refuses any name outside `allowed`."""

    def __init__(
        self, file: IO[bytes], allowed: Mapping[str, Any] = PLAIN_DATA, encoding: str = "bytes"
    ) -> None:
        super().__init__(file, encoding=encoding)
        self._allowed = allowed

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in self._allowed:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which is not plain data")
        return self._allowed[f"{module}.{name}"]
