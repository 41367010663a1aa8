"""Stores an evaluation's result, and reuses it while its data, weights and code are the same."""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np
from etils import epath

from sr_jax.errors import RunBusy, UserError
from sr_jax.runs import code_record
from sr_jax.runs.folder import Run
from sr_jax.runtime import console, digests, storage
from sr_jax.types import Json

_SUFFIXES = (".npz", ".png", ".json")


def differences(run: Run, result: Json) -> Json:
    """The result's data, dtype, precision and code, where they differ from those of training."""
    model = run.config().model
    own = {
        "fingerprint": _own_fingerprint(run, result.get("split", "")),
        "dtype": model.dtype,
        "precision": model.precision,
    }
    different = {
        key: result[key] for key, value in own.items() if value and result.get(key, value) != value
    }
    if "code" in result and code_record.edited_fields(run.trained_code(), result["code"]):
        different["code"] = result["code"]
    return different


def _own_fingerprint(run: Run, split: str) -> str | None:
    """The fingerprint of a split.

    An imported run may have none, and then its first evaluation decides.
    """
    known = run.data_info().fingerprints
    if known:
        return known.get(split, "no such split")
    for result in run.results("").values():
        if result.get("split") == split and not result.get("label"):
            return result.get("fingerprint")
    return None


def label(different: Json, data_name: str = "") -> str:
    """`differences` in words, such as `other data: night.npz, bfloat16`.

    Empty if there are none.
    """
    words = {
        "fingerprint": f"other data: {data_name or different.get('fingerprint', '')[:6]}",
        "dtype": different.get("dtype"),
        "precision": f"precision {different.get('precision')}",
        "code": f"edited code {digests.of_json(different.get('code'))[:6]}",
    }
    return ", ".join(str(words[key]) for key in different)


def name_of(name: str, different: Json) -> str:
    """The name of the files of a result with these `differences`."""
    return f"{name}_other{digests.of_json(different)[:8]}" if different else name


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
      is_stored: False once a write has failed.
    """

    run: Run
    base_name: str
    provenance: Json
    different: Json
    label: str
    is_stored: bool = True

    @property
    def name(self) -> str:
        """The name of its files."""
        return name_of(self.base_name, self.different)

    def file(self, suffix: str = ".json") -> epath.Path:
        """Where the figures, the arrays (`.npz`) or a picture (`.png`) are."""
        return self.run.result_file(self.name, suffix)

    def read(self, *keys: str, with_arrays: bool = False) -> Json | None:
        """The stored result, or None if it must be made.

        It must have `keys`, and `with_arrays` its arrays.
        """
        result = self._stored()
        if result is None or not self._is_current(result):
            return None
        for key in keys:
            if key not in result:
                self.run.note_damage(UserError(f"{self.file()} is damaged: it has no {key}."))
                return None
        if with_arrays and not storage.exists(self.file(".npz")):
            self.run.note_damage(UserError(f"{self.file('.npz')} is missing."))
        if with_arrays and self.read_arrays() is None:
            return None
        return self._labelled(result)

    def read_arrays(self) -> dict[str, np.ndarray] | None:
        """The stored arrays, or None. They may be those of an evaluation that was interrupted."""
        with self.run.skipping_damage():
            arrays = self.run.arrays(self.name) or {}
            if str(arrays.get("provenance")) == digests.of_json(self.provenance):
                return arrays
        return None

    def write(self, figures: Json) -> Json:
        """Stores `figures` with the provenance and the label, and returns all that.

        Write the arrays first.
        """
        result = self._labelled(self.provenance | figures)
        self._store(lambda: self.run.write_result(self.name, result))
        return result

    def write_arrays(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Stores arrays, with a digest of the provenance as `provenance`."""
        stamped = {**arrays, "provenance": np.array(digests.of_json(self.provenance))}
        self._store(lambda: self.run.write_arrays(self.name, stamped))

    def write_picture(self, png: bytes) -> epath.Path | None:
        """Stores a picture, and returns its path. None if the write failed."""
        self._store(lambda: storage.write(self.file(".png"), png))
        return self.file(".png") if self.is_stored else None

    def _labelled(self, result: Json) -> Json:
        return {**result, "label": self.label} if self.label else result

    def _stored(self) -> Json | None:
        with self.run.skipping_damage():
            return self.run.result(self.name)
        return None

    def _is_current(self, result: Json) -> bool:
        wanted = {"code": None, **self.provenance}
        found = {key: result.get(key) for key in wanted}
        # As JSON, where a tuple is a list.
        return digests.of_json(found) == digests.of_json(wanted)

    def _store(self, write: Callable[[], None]) -> None:
        if not self.is_stored:
            return
        try:
            self._set_aside_other_result()
            write()
        except RunBusy:
            raise
        except UserError as error:
            self.is_stored = False
            reason = getattr(error.__cause__, "strerror", None) or error
            console.warn(
                f"could not store {self.file()}: {reason}. The result is given all the same."
            )

    def _set_aside_other_result(self) -> None:
        """Renames a result on other data or arithmetic that has this name, to keep it."""
        old = self._stored()
        if old is None or self._is_current(old):
            return
        different = differences(self.run, old)
        proper_name = name_of(self.base_name, different)
        if not different or proper_name == self.name:
            return
        for suffix in _SUFFIXES:
            if storage.exists(self.file(suffix)):
                storage.write(
                    self.run.result_file(proper_name, suffix), storage.read(self.file(suffix))
                )
        for suffix in reversed(_SUFFIXES):
            storage.remove(self.file(suffix))
