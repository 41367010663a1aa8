"""Records what under `data.path` is left out, and why the data may be refused."""

import collections
import fnmatch
import os
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from sr_jax.errors import UserError
from sr_jax.runtime import console, phrases

_MOST_NAMED = 30


def text(name: object) -> str:
    """A name as printable text, which is the same however its accents were stored."""
    decoded = os.fsencode(str(name)).decode(errors="backslashreplace")
    return unicodedata.normalize("NFC", decoded)


def listed(names: Iterable[object]) -> str:
    """Names joined by commas. If there are very many, the first ones and a count of the rest."""
    return text(phrases.listed(names, _MOST_NAMED))


def matches(pattern: str, name: str) -> bool:
    """Whether a pattern of `data.exclude` matches a path from the root, or the end of one."""
    parts = name.split("/")
    endings = ("/".join(parts[start:]) for start in range(len(parts)))
    return any(_matches_whole(pattern, ending) for ending in endings)


def _matches_whole(pattern: str, name: str) -> bool:
    # A name with brackets in it does not match itself as a pattern.
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


def _normalised(pattern: str) -> str:
    """A pattern with forward slashes, and without `./` at its start or `/` at its end."""
    return text(pattern).replace("\\", "/").removeprefix("./").rstrip("/")


class Survey:
    """A context manager that collects what is left out, and the problems with the data.

    At its end, it prints what was left out, and raises all the problems as one error.

    Args:
      root: the file or folder that is read. Names are shown relative to it.
      exclude: the patterns of `data.exclude`.
      strict: whether a problem refuses the data. For a run that exists already, a problem is only a
          warning.

    Attributes:
      excluded: the files and folders that the patterns have matched.
    """

    def __init__(self, root: Path, exclude: Sequence[str] = (), strict: bool = True) -> None:
        self.root = root
        self.strict = strict
        self.excluded: list[Path] = []
        self._patterns = {given: _normalised(given) for given in exclude}
        self._used_patterns: set[str] = set()
        self._left_out: dict[str, list[Path | str]] = collections.defaultdict(list)
        self._problems: list[str] = []

    def __enter__(self) -> "Survey":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for reason, entries in self._left_out.items():
            console.say(f"Leaving out {self.names(entries)}: {reason}.")
        unused = [given for given in self._patterns if given not in self._used_patterns]
        if unused and error is None:
            self.problem(
                f"data.exclude={','.join(unused)} would have no effect: nothing in {self.root} "
                "matches it."
            )

        problems = list(dict.fromkeys(self._problems))
        if not self.strict:
            for problem in problems:
                console.warn(problem)
        elif problems and error is None:
            raise UserError("\n".join(problems))
        elif problems and isinstance(error, UserError):
            raise UserError("\n".join([*problems, str(error)])) from None

    def problem(self, message: str) -> None:
        """Records a reason to refuse the data.

        Reading goes on, so that the user learns all the reasons at once.
        """
        self._problems.append(message)

    def leave_out(self, entry: Path | str, reason: str) -> None:
        """Records a file, folder, row or array that is not used."""
        self._left_out[reason].append(entry)

    def excludes(self, entry: Path | str) -> bool:
        """Whether a pattern matches the entry's name or the end of its path.

        If so, the entry is left out.
        """
        matching = []
        for given, pattern in self._patterns.items():
            if matches(pattern, self.name(entry)) or _matches_whole(pattern, text(entry)):
                matching.append(given)
        if not matching:
            return False
        self._used_patterns.update(matching)
        self.leave_out(entry, f"data.exclude has {matching[0]}")
        if isinstance(entry, Path):
            self.excluded.append(entry)
        return True

    def name(self, entry: Path | str) -> str:
        """An entry's path from the root."""
        if isinstance(entry, Path) and entry != self.root:
            # Comparing parts is many times faster than `relative_to`.
            depth = len(self.root.parts)
            if entry.parts[:depth] == self.root.parts:
                return text("/".join(entry.parts[depth:]))
        return text(entry)

    def names(self, entries: Iterable[Path | str]) -> str:
        """Entries by name.

        If there are very many, they are counted by folder and suffix: `3,000 of cat/*.xml`.
        """
        names = sorted({self.name(entry) for entry in entries})
        if len(names) <= _MOST_NAMED:
            return ", ".join(names)
        by_pattern = collections.defaultdict(list)
        for path in map(PurePosixPath, names):
            by_pattern[path.parent / f"*{path.suffix}"].append(path)
        shown = []
        for pattern, paths in by_pattern.items():
            shown.append(listed(paths) if len(paths) <= 3 else f"{len(paths):,} of {pattern}")
        return f"{len(names):,} entries ({listed(shown)})"
