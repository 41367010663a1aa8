"""Finds the image that a table's cell names."""

import collections
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from sr_jax.data.custom.columns import whole_number
from sr_jax.data.custom.survey import Survey

Find = Callable[[str], list[Path]]
"""A cell -> the files that it could mean."""


class FileFinder:
    """Finds files by the end of their path, with or without the suffix.

    If nothing fits exactly, the letter case may differ, and `7` or `7.0` finds `007.png`.
    """

    def __init__(self, paths: Sequence[Path], survey: Survey) -> None:
        self._root = survey.root.resolve()
        self._by_path = {survey.name(path): path for path in paths}
        self._by_ending = collections.defaultdict(list)
        self._by_loose_ending = collections.defaultdict(list)
        for name, path in self._by_path.items():
            for ending in (*_endings(name), *_endings(os.path.splitext(name)[0])):
                self._by_ending[ending].append(path)
                self._by_loose_ending[_loosened(ending)].append(path)

    def beside(self, table: Path) -> Find:
        """The function that finds the cells of `table`.

        A name is first taken as relative to the table's own folder.
        """
        folder = table.parent.resolve()
        is_below_root = folder != self._root and folder.is_relative_to(self._root)
        prefix = f"{folder.relative_to(self._root).as_posix()}/" if is_below_root else ""
        return functools.partial(self._find, prefix)

    def _find(self, prefix: str, cell: str) -> list[Path]:
        parts = [part for part in cell.replace("\\", "/").split("/") if part not in ("", ".")]
        name = "/".join(parts)
        for whole_path in (prefix + name, name):
            if whole_path in self._by_path:
                return [self._by_path[whole_path]]
        for ending in (prefix + name, name):
            if ending in self._by_ending:
                return self._by_ending[ending]
        loose_name = _loosened(name)
        if loose_name in self._by_loose_ending:
            return self._by_loose_ending[loose_name]
        # A table's paths may start further up, or on another machine.
        for ending in _endings(name):
            if ending in self._by_path:
                return [self._by_path[ending]]
        return []


def _endings(name: str) -> list[str]:
    """a/b/c -> a/b/c, b/c and c."""
    parts = name.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _loosened(name: str) -> str:
    """A number without its leading zeros, or any other name without its letter case."""
    number = whole_number(name)
    if not number.isdigit():
        return name.casefold()
    return number.lstrip("0") or "0"
