"""Reads one run's folder for a report.

A damaged file is listed in `run.damage`, and the other files are still used.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator

import numpy as np
from etils import epath

from sr_jax.config import Config
from sr_jax.errors import UserError
from sr_jax.runs import Run, result_files
from sr_jax.types import Json

_WRONG_CONTENT = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError)


class Entry:
    """The contents of one run's folder.

    Attributes:
      is_readable: whether the run has started and its description is whole. Only then does it have
        `config`, `info`, `weights` and `code`.
      copies: other folders with the same run. They may hold results that this one lacks.
      not_counted: why the tables leave this run out, if they do: it is a copy, or only a trial in a
        search.
      run_names: the names of the report's runs by the digest of their weights, to name a transfer
        attack's source.
      searched: for a fold with a search of its own, the values that were tried for each field.
      search_notes: what the reader should know of the search that picked its values.
      size: its network's `parameters` and `flops_per_image`, if it stored them.
    """

    config: Config

    def __init__(self, run: Run, name: str) -> None:
        self.run = run
        self.name = name
        self.status = run.status()
        self.model_name = run.model_name()
        self.is_readable = False
        self.copies: list[Entry] = []
        self.not_counted: str | None = None
        self.run_names: dict[str | None, str] = {}
        self.searched: dict[str, list[object]] = {}
        self.search_notes: list[str] = []
        self.size: Json = {}
        self.metrics: list[Json] = []
        self.hardware: str | None = None
        self.initial_weights: str | None = None
        if not run.exists() or self.status["state"] == "unreadable":
            return
        try:
            self.config = run.config()
            self.info = run.data_info()
            self.weights = run.weights()
            self.code = run.trained_code()
        except UserError as error:
            self.status = {"state": "unreadable", "message": str(error)}
            run.note_damage(error)
            return
        self.is_readable = True
        self._read_training_records()

    def _read_training_records(self) -> None:
        run = self.run
        with self.reading(run.path):
            self.metrics = run.metrics()
        with self.reading(run.path):
            environment = run.environment()
            self.hardware = "{device_count} × {device_kind}".format(**environment)
            self.initial_weights = environment.get("initial_weights")
            self.size = environment.get("size", {})
        final = self.status.get("result", {})
        final_size = {key: final.get(key) for key in ("parameters", "flops_per_image")}
        if all(isinstance(count, int) for count in final_size.values()):
            self.size = final_size

    @contextlib.contextmanager
    def reading(self, file: epath.Path) -> Iterator[None]:
        """Records `file` as damaged if it does not hold what the block expects.

        The rest of the block is then skipped.
        """
        try:
            yield
        except UserError as error:
            self.run.note_damage(error)
        except _WRONG_CONTENT as error:
            why = f"it has no {error}" if isinstance(error, KeyError) else str(error)
            if not any(str(file) in message for message in self.run.damage):
                self.run.note_damage(UserError(f"{file} is damaged: {why}."))

    @property
    def is_done(self) -> bool:
        """Whether the run's weights are final."""
        return self.is_readable and self.status["state"] in ("finished", "imported")

    @property
    def is_imported(self) -> bool:
        """Whether the model was trained by another program."""
        return bool(self.status["state"] == "imported")

    @property
    def seed_and_fold(self) -> tuple[int, int]:
        """What tells this run from the others of its experiment."""
        return self.config.seed, self.config.data.fold or 0

    def results(self, kind: str) -> dict[str, Json]:
        """The stored results of the final weights whose names start with `kind`, by name.

        A result with other data or settings than the run's own has a `label` and its `differences`.
        If the images differ, it also has `other_data`. The scores from the end of training count as
        results of the kind `eval`, and are named after their splits.
        """
        stored = {name: result for name, result in self._stored.items() if name.startswith(kind)}
        if kind != "eval" or not self.is_done:
            return stored
        scores = {}
        for split, score in self._final_scores.items():
            # `eval` may have scored the same images again, and left out more that the weights had
            # trained on.
            again = stored.get(f"eval_{split}")
            if again and not again.get("label"):
                scores[split] = score | stored.pop(f"eval_{split}")
            else:
                scores[split] = score
        return scores | stored

    def arrays(self, name: str) -> dict[str, np.ndarray] | None:
        """The arrays of one of its `results`, if it has any that are whole."""
        stored_name = f"eval_{name}" if name in self._final_scores else name
        with self.run.skipping_damage():
            return self.run.arrays(stored_name)
        return None

    def measured_on(self, result: Json) -> str:
        """Says how a result differs from the usual one.

        It may differ in its images, its arithmetic, its code, or the source of a transfer attack.
        """
        parts = [result.get("label"), "a sample" if result.get("sample") else None]
        source = result.get("transfer_weights")
        if source:
            name = self.run_names.setdefault(source, result.get("transfer_from") or "a model")
            parts.append(f"transfer from {name} (weights {source[:6]})")
        return ", ".join(filter(None, parts))

    def shared_size(self, result: Json) -> int | None:
        """The size by which results of several runs are matched.

        Each seed or fold may have its own test set, of another size. So all whole splits count as
        one size, and the results of folds count by the number that was asked for. None means that
        they are matched by their actual number of images.
        """
        if "other_data" in result:
            return None
        if self.config.data.folds:
            return int(result.get("limit") or result.get("sample") or sys.maxsize)
        size = self.info.examples.get(result.get("split", ""), 0)
        is_whole_split = result.get("examples") in (size, size - (result.get("seen") or 0))
        return sys.maxsize if is_whole_split else None

    @property
    def _final_scores(self) -> dict[str, Json]:
        """The scores from the end of training, by split."""
        return self.status.get("result", {}).get("splits", {})

    @functools.cached_property
    def _stored(self) -> dict[str, Json]:
        """Every stored result of the final weights, by name."""
        if not self.is_done:
            return {}
        results = {}
        for name, result in self.run.results("").items():
            with self.reading(self.run.result_file(name)):
                if result["weights"] == self.weights:
                    results[name] = self._with_differences(result)
        return results

    def _with_differences(self, result: Json) -> Json:
        """Adds `label`, `differences` and `other_data` to a result, where they apply."""
        differences = result_files.differences(self.run, result)
        label = result.get("label") or result_files.label(differences)
        # An imported run may have no data of its own to differ from.
        if label.startswith("other data"):
            differences["fingerprint"] = result["fingerprint"]
        marks = {
            "label": label,
            "differences": differences,
            "other_data": "fingerprint" in differences,
        }
        return result | {key: value for key, value in marks.items() if value}
