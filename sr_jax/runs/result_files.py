"""Stores an evaluation's result, and reuses it only while its data, weights and code are unchanged."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
from etils import epath

from sr_jax.errors import RunBusy, UserError
from sr_jax.runs.code_digest import digest
from sr_jax.runs.folder import Run
from sr_jax.runtime import console, storage
from sr_jax.types import Json

T = TypeVar("T")

_SET_APART_BY = ("fingerprint", "dtype", "precision", "code")
_SUFFIXES = (".npz", ".png", ".json")


def differences(run: Run, result: Json) -> Json:
    """The result's data, dtype, precision and code, where they differ from those that the run was
    trained with.
    """
    model = run.config().model
    own = {
        "fingerprint": _own_fingerprint(run, result.get("split", "")),
        "dtype": model.dtype,
        "precision": model.precision,
        "code": {
            field: value
            for field, value in run.trained_code().items()
            if field.startswith("model.")
        },
    }
    return {
        key: result[key]
        for key in _SET_APART_BY
        if own[key] and result.get(key, own[key]) != own[key]
    }


def _own_fingerprint(run: Run, split: str) -> str | None:
    """The fingerprint of a split.

    An imported run may have none, and then its first evaluation decides.
    """
    if known := run.data_info().fingerprints:
        return known.get(split, "no such split")
    unlabelled = (
        r for r in run.results("").values() if r.get("split") == split and not r.get("label")
    )
    return next((result.get("fingerprint") for result in unlabelled), None)


def label(different: Json, data_name: str = "") -> str:
    """`differences` in words, such as `other data: night.npz, bfloat16`.

    Empty if there are none.
    """
    words = {
        "fingerprint": f"other data: {data_name or different.get('fingerprint', '')[:6]}",
        "dtype": different.get("dtype"),
        "precision": f"precision {different.get('precision')}",
        "code": f"edited code {digest(different.get('code'))[:6]}",
    }
    return ", ".join(str(words[key]) for key in different)


def name_of(name: str, different: Json) -> str:
    """The name of the files of a result with these `differences`."""
    return f"{name}_other{digest(different)[:8]}" if different else name


@dataclasses.dataclass
class ResultFiles:
    """The files of one result.

    An outdated result reads as missing, and a failed write is only a warning.

    Attributes:
      run: the run that they lie in.
      base_name: what the run's own result is called.
      provenance: the data, weights and code that the result depends on.
      different: the entries of `provenance` that differ from the run's own.
      label: `different` in words.
      accepted: the provenances with which a stored result is reused: `provenance`, and how an
        earlier release would have recorded the same code.
      is_stored: False once a write has failed.
    """

    run: Run
    base_name: str
    provenance: Json
    different: Json
    label: str
    accepted: list[Json]
    is_stored: bool = True

    def __post_init__(self) -> None:
        self.name = name_of(self.base_name, self.different)
        # The first release stored results on other data under the plain name. There they stay.
        if self.different and self._fits(self._whole(self.run.result, self.base_name)):
            self.name = self.base_name

    def file(self, suffix: str = ".json") -> epath.Path:
        """Where the figures, the arrays (`.npz`) or a picture (`.png`) are."""
        return self.run.result_file(self.name, suffix)

    def read(self, *keys: str, with_arrays: bool = False) -> Json | None:
        """The stored result, or None if it must be made.

        It must have `keys`, and `with_arrays` its arrays.
        """
        result = self._whole(self.run.result, self.name)
        if result is None or not self._fits(result):
            return None
        if missing := [key for key in keys if key not in result]:
            self.run.note_damage(UserError(f"{self.file()} is damaged: it has no {missing[0]}."))
            return None
        if with_arrays and not self.file(".npz").exists():
            self.run.note_damage(UserError(f"{self.file('.npz')} is missing."))
        return (
            None if with_arrays and self.read_arrays() is None else {**result, **self._labelled()}
        )

    def read_arrays(self) -> dict[str, np.ndarray] | None:
        """The stored arrays, or None. They may be those of an evaluation that was interrupted."""
        arrays = self._whole(self.run.arrays, self.name)
        if arrays is None:
            return None
        if "provenance" not in arrays:
            return arrays if self._fits(self._whole(self.run.result, self.name)) else None
        return arrays if str(arrays["provenance"]) in map(digest, self.accepted) else None

    def write(self, figures: Json) -> Json:
        """Stores `figures` with the provenance and the label, and returns all that.

        Write the arrays first.
        """
        result = {**self.provenance, **figures, **self._labelled()}
        self._store(lambda: self.run.write_result(self.name, result))
        return result

    def write_arrays(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Stores arrays, with a digest of the provenance as `provenance`."""
        stamped = {**arrays, "provenance": np.array(digest(self.provenance))}
        self._store(lambda: self.run.write_arrays(self.name, stamped))

    def write_picture(self, png: bytes) -> epath.Path | None:
        """Stores a picture, and returns its path. None if the write failed."""
        self._store(lambda: storage.write(self.file(".png"), png))
        return self.file(".png") if self.is_stored else None

    def _labelled(self) -> Json:
        return {"label": self.label} if self.label else {}

    def _fits(self, result: Json | None) -> bool:
        return result is not None and any(
            result.get("code") == wanted.get("code")
            and all(_same(result.get(k), v) for k, v in wanted.items())
            for wanted in self.accepted
        )

    def _whole(self, read: Callable[[str], T | None], name: str) -> T | None:
        try:
            return read(name)
        except UserError as error:
            self.run.note_damage(error)
            return None

    def _store(self, write: Callable[[], None]) -> None:
        if not self.is_stored:
            return
        try:
            self._make_room()
            write()
        except RunBusy:
            raise
        except UserError as error:
            self.is_stored = False
            reason = getattr(error.__cause__, "strerror", None) or error
            console.warn(
                f"could not store {self.file()}: {reason}. The result is given all the same."
            )

    def _make_room(self) -> None:
        """Moves aside a result on other data or settings that the first release stored under this
        name.
        """
        old = self._whole(self.run.result, self.name)
        if old is None or self._fits(old) or not (different := differences(self.run, old)):
            return
        if (aside := name_of(self.base_name, different)) != self.name:
            for suffix in _SUFFIXES:
                if self.file(suffix).exists():
                    storage.write(
                        self.run.result_file(aside, suffix), storage.read(self.file(suffix))
                    )
            for suffix in reversed(_SUFFIXES):
                storage.remove(self.file(suffix))


def _same(stored: Any, wanted: Any) -> bool:
    """Equal as JSON, where a tuple is a list."""
    return bool(stored == wanted) or digest(stored) == digest(wanted)
