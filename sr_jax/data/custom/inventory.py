"""Walks the folders under `data.path`, and records what is left out and why the data may be
refused.
"""

import collections
import dataclasses
import fnmatch
import os
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath

from sr_jax.data import files, images
from sr_jax.errors import UserError
from sr_jax.runtime import console

_SYSTEM = (
    "thumbs.db",
    "ehthumbs.db",
    "desktop.ini",
    "icon\r",
    "__macosx",
    "@eadir",
    "$recycle.bin",
    "lost+found",
)
_MOST_NAMED = 30
_MOST_LEVELS = 64


def text(name: object) -> str:
    """A name as printable text, which is the same however its accents were stored."""
    return unicodedata.normalize("NFC", os.fsencode(str(name)).decode(errors="backslashreplace"))


def listed(names: Iterable[object]) -> str:
    """Names joined by commas. If there are very many, the first ones and a count of the rest."""
    every = list(names)
    more = f" and {len(every) - _MOST_NAMED:,} more" if len(every) > _MOST_NAMED else ""
    return ", ".join(map(text, every[:_MOST_NAMED])) + more


@dataclasses.dataclass(eq=False)
class Folder:
    """A folder's visible entries, in sorted order. `real` is its path with links resolved."""

    path: Path
    real: Path
    is_link: bool = False
    images: list[Path] = dataclasses.field(default_factory=list)
    others: list[Path] = dataclasses.field(default_factory=list)
    folders: list["Folder"] = dataclasses.field(default_factory=list)
    has_images: bool = False

    @property
    def name(self) -> str:
        return text(self.path.name)

    @property
    def with_images(self) -> list["Folder"]:
        """The folders in this one that have images, at any depth."""
        return [folder for folder in self.folders if folder.has_images]

    def walk(self) -> Iterator["Folder"]:
        """This folder, and every folder below it."""
        yield self
        for folder in self.folders:
            yield from folder.walk()

    def all_images(self) -> list[Path]:
        return [file for folder in self.walk() for file in folder.images]

    def all_others(self) -> list[Path]:
        return [file for folder in self.walk() for file in folder.others]


class Inventory:
    """A context manager.

    At its end, it prints what was left out, and raises all the problems as one error.

    Args:
      root: the file or folder that is read. Names are shown relative to it.
      exclude: the patterns of `data.exclude`.
      strict: whether a problem refuses the data. For a run that exists already, a problem is only a
        warning.
    """

    def __init__(self, root: Path, exclude: Sequence[str] = (), strict: bool = True) -> None:
        self.root, self.strict = root, strict
        self.excluded: list[Path] = []
        self._patterns = {
            p: text(p).replace("\\", "/").removeprefix("./").rstrip("/") for p in exclude
        }
        self._matched: set[str] = set()
        self._left_out: dict[str, list[Path | str]] = collections.defaultdict(list)
        self._problems: list[str] = []

    def __enter__(self) -> "Inventory":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for reason, entries in self._left_out.items():
            console.say(f"Leaving out {self.names(entries)}: {reason}.")
        if error is None and (
            idle := [pattern for pattern in self._patterns if pattern not in self._matched]
        ):
            self.problem(
                f"data.exclude={','.join(idle)} would have no effect: nothing in {self.root} "
                "matches it."
            )
        problems = list(dict.fromkeys(self._problems))
        if not self.strict:
            for problem in problems:
                console.warn(problem)
        elif problems and (error is None or isinstance(error, UserError)):
            raise UserError("\n".join([*problems, *([str(error)] if error else [])])) from None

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
        if not self._patterns:
            return False
        parts = self.name(entry).split("/")
        endings = [text(entry), *("/".join(parts[start:]) for start in range(len(parts)))]
        matches = [
            given
            for given, pattern in self._patterns.items()
            if any(ending == pattern or fnmatch.fnmatchcase(ending, pattern) for ending in endings)
        ]
        if matches:
            self._matched.update(matches)
            self.leave_out(entry, f"data.exclude has {matches[0]}")
            self.excluded += [entry] if isinstance(entry, Path) else []
        return bool(matches)

    def name(self, entry: Path | str) -> str:
        """An entry's path from the root."""
        if (
            isinstance(entry, Path)
            and entry != self.root
            and entry.parts[: len(self.root.parts)] == self.root.parts
        ):
            return text("/".join(entry.parts[len(self.root.parts) :]))
        return text(entry)

    def names(self, entries: Iterable[Path | str]) -> str:
        """Entries by name.

        If there are very many, they are counted by folder and suffix: `3,000 of cat/*.xml`.
        """
        names = sorted(set(map(self.name, entries)))
        if len(names) <= _MOST_NAMED:
            return ", ".join(names)
        kinds = collections.defaultdict(list)
        for path in map(PurePosixPath, names):
            kinds[path.parent / f"*{path.suffix}"].append(path)
        shown = (
            listed(some) if len(some) <= 3 else f"{len(some):,} of {kind}"
            for kind, some in kinds.items()
        )
        return f"{len(names):,} entries ({listed(shown)})"

    def scan(self) -> Folder:
        """The tree of folders under the root, without what is hidden, excluded or out of reach."""
        return self._visit((Folder(self.root, self.root.resolve()),), set())

    def leave_out_others(self, top: Folder, used: Collection[Path] = ()) -> None:
        """Leaves out the empty folders, and the files that are neither images nor `used`."""
        for folder in top.walk():
            if folder is not top and not (folder.images or folder.others or folder.folders):
                self.leave_out(folder.path, "a folder with no images")
            for file in folder.others:
                if file not in used:
                    self.leave_out(
                        file,
                        files.format_by_name(file.name, images_only=True) or "not an image file",
                    )

    def _visit(self, chain: tuple[Folder, ...], seen: set[Path]) -> Folder:
        """Fills the last folder of `chain`, which starts at the root.

        `seen` has the folders visited so far.
        """
        folder = chain[-1]
        if len(chain) > _MOST_LEVELS + 1:
            raise UserError(
                f"{folder.path} lies more than {_MOST_LEVELS} folders deep, which is the limit."
            )
        seen.add(folder.real)
        try:
            entries = sorted(os.scandir(folder.path), key=lambda entry: entry.name)
        except OSError as error:
            self.problem(
                f"{text(folder.path)} cannot be listed: {error.strerror}. Fix it, or add it to "
                "data.exclude."
            )
            return folder
        for entry in entries:
            path, is_link = folder.path / entry.name, entry.is_symlink()
            if self.excludes(path):
                continue
            if entry.name[0] == "." or entry.name.lower() in _SYSTEM:
                self.leave_out(path, "hidden, or kept by the system")
            elif is_link and not os.path.exists(path):
                if path.suffix.lower() in (".txt", ".md", ".json", ".xml", ".yaml", ".py"):
                    self.leave_out(path, "a link that leads nowhere")
                else:
                    self.problem(
                        f"{text(path)} is a link to {text(path.readlink())}, which is not there. "
                        "Mount or restore it, or leave the link out with data.exclude."
                    )
            elif entry.is_dir():
                inner = Folder(
                    path, path.resolve() if is_link else folder.real / entry.name, is_link
                )
                if is_link and any(outer.real.is_relative_to(inner.real) for outer in chain):
                    self.leave_out(path, "a link that leads back up")
                elif is_link and inner.real in seen and any(outer.is_link for outer in chain):
                    self.leave_out(path, "a link to a folder that is read already")
                else:
                    folder.folders.append(self._visit((*chain, inner), seen))
            elif entry.is_file():
                (folder.images if path.suffix.lower() in images.SUFFIXES else folder.others).append(
                    path
                )
            else:
                self.leave_out(path, "not a regular file")
        folder.has_images = bool(folder.images or folder.with_images)
        return folder
