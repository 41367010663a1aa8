"""Walks the folders under `data.path`."""

import dataclasses
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from sr_jax.data import files, picture_files
from sr_jax.data.custom.survey import Survey, text
from sr_jax.errors import UserError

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
_NEVER_IMAGES = (".txt", ".md", ".json", ".xml", ".yaml", ".py")
_MOST_LEVELS = 64


@dataclasses.dataclass(eq=False)
class Folder:
    """A folder's visible entries, in sorted order.

    Attributes:
      real: its path with links resolved.
      others: the files that are not images.
      has_images: whether it has an image at any depth.
    """

    path: Path
    real: Path
    is_link: bool = False
    images: list[Path] = dataclasses.field(default_factory=list)
    others: list[Path] = dataclasses.field(default_factory=list)
    folders: list["Folder"] = dataclasses.field(default_factory=list)
    has_images: bool = False

    @property
    def name(self) -> str:
        """The last part of its path."""
        return text(self.path.name)

    @property
    def with_images(self) -> list["Folder"]:
        """The folders in this one that have images."""
        return [folder for folder in self.folders if folder.has_images]

    def walk(self) -> Iterator["Folder"]:
        """This folder, and every folder below it."""
        yield self
        for folder in self.folders:
            yield from folder.walk()

    def all_images(self) -> list[Path]:
        """The images at any depth."""
        return [file for folder in self.walk() for file in folder.images]

    def all_others(self) -> list[Path]:
        """The other files at any depth."""
        return [file for folder in self.walk() for file in folder.others]


def scan(survey: Survey) -> Folder:
    """The tree of folders under the survey's root.

    What is hidden, excluded or out of reach is not in it.
    """
    top = Folder(survey.root, survey.root.resolve())
    return _fill((top,), set(), survey)


def leave_out_others(top: Folder, survey: Survey, used: Collection[Path] = ()) -> None:
    """Leaves out the empty folders, and the files that are neither images nor `used`."""
    for folder in top.walk():
        if folder is not top and not (folder.images or folder.others or folder.folders):
            survey.leave_out(folder.path, "a folder with no images")
        for file in folder.others:
            if file not in used:
                reason = files.format_by_name(file.name, images_only=True) or "not an image file"
                survey.leave_out(file, reason)


def subfolders(home: Folder, homes: set[Path], survey: Survey) -> Iterator[tuple[Folder, str]]:
    """`home` and the folders below it, each with its path from `home`.

    Links to any of `homes` are not followed.
    """
    visited = set()
    waiting = [(home, "")]
    while waiting:
        folder, branch = waiting.pop()
        is_inner_link = folder is not home and folder.is_link
        leads_to_a_home = is_inner_link and any(_overlap(folder.real, other) for other in homes)
        if folder.real in visited or leads_to_a_home:
            survey.leave_out(folder.path, "a link to a folder that is read already")
            continue
        visited.add(folder.real)
        yield folder, branch
        waiting += [(inner, f"{branch}{inner.name}/") for inner in folder.with_images]


def in_order(paths: Collection[Path]) -> list[Path]:
    """Files in an order that depends neither on their formats nor on how accents are stored."""
    return sorted(paths, key=sort_key)


def sort_key(path: Path) -> tuple[str, str]:
    """The key of `in_order`."""
    return text(path.with_suffix("")), path.suffix.lower()


def list_images(folder: Path) -> list[Path]:
    """The image files in a folder and below it, in sorted order.

    Other entries are named and left out.
    """
    with Survey(folder, strict=False) as survey:
        top = scan(survey)
        leave_out_others(top, survey)
        images = []
        for inner, _ in subfolders(top, {top.real}, survey):
            images += inner.images
        return in_order(images)


def _overlap(one: Path, other: Path) -> bool:
    """Whether two paths are the same, or one lies within the other."""
    depth = min(len(one.parts), len(other.parts))
    return one.parts[:depth] == other.parts[:depth]


def _fill(chain: tuple[Folder, ...], visited: set[Path], survey: Survey) -> Folder:
    """Fills the last folder of `chain`, which starts at the root."""
    folder = chain[-1]
    if len(chain) > _MOST_LEVELS + 1:
        raise UserError(
            f"{folder.path} lies more than {_MOST_LEVELS} folders deep, which is the limit."
        )
    visited.add(folder.real)
    try:
        entries = sorted(os.scandir(folder.path), key=lambda entry: entry.name)
    except OSError as error:
        survey.problem(
            f"{text(folder.path)} cannot be listed: {error.strerror}. Fix it, or add it to "
            "data.exclude."
        )
        return folder

    for entry in entries:
        path = folder.path / entry.name
        if survey.excludes(path):
            continue
        if entry.name[0] == "." or entry.name.lower() in _SYSTEM:
            survey.leave_out(path, "hidden, or kept by the system")
        elif entry.is_symlink() and not os.path.exists(path):
            _note_broken_link(path, survey)
        elif entry.is_dir():
            _add_folder(chain, path, entry.is_symlink(), visited, survey)
        elif not entry.is_file():
            survey.leave_out(path, "not a regular file")
        elif path.suffix.lower() in picture_files.SUFFIXES:
            folder.images.append(path)
        else:
            folder.others.append(path)
    folder.has_images = bool(folder.images or folder.with_images)
    return folder


def _add_folder(
    chain: tuple[Folder, ...], path: Path, is_link: bool, visited: set[Path], survey: Survey
) -> None:
    parent = chain[-1]
    real = path.resolve() if is_link else parent.real / path.name
    if is_link and any(outer.real.is_relative_to(real) for outer in chain):
        survey.leave_out(path, "a link that leads back up")
    elif is_link and real in visited and any(outer.is_link for outer in chain):
        # Links within links could make the tree grow exponentially.
        survey.leave_out(path, "a link to a folder that is read already")
    else:
        inner = Folder(path, real, is_link)
        parent.folders.append(_fill((*chain, inner), visited, survey))


def _note_broken_link(path: Path, survey: Survey) -> None:
    if path.suffix.lower() in _NEVER_IMAGES:
        survey.leave_out(path, "a link that leads nowhere")
    else:
        survey.problem(
            f"{text(path)} is a link to {text(path.readlink())}, which is not there. "
            "Mount or restore it, or leave the link out with data.exclude."
        )
