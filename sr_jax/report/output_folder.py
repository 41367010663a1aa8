"""Writes a report's files.

It replaces or removes only files that an earlier report wrote and nobody has edited.
"""

import hashlib
import re
from collections.abc import Iterable, Mapping

from etils import epath

from sr_jax.errors import UserError
from sr_jax.runs import upgrade
from sr_jax.runtime import storage

_RECORD = "sr_jax_files.json"
"""Lists each file of the report, with the digests of what was written to it."""
_FILE_NAME = re.compile(r"(plots/)?\w+\.\w+")
"""Any other name in the record is ignored, so that no file outside the report is removed."""


def file_names(names: Iterable[str]) -> list[str]:
    """Turns `names` into distinct file names that every file system and LaTeX accept."""
    taken: list[str] = []
    for name in names:
        spelled_out = name.lower().replace("∞", "inf")
        plain = re.sub(r"[^a-z0-9]+", "_", spelled_out).strip("_")[:100]
        candidate = plain
        number = 2
        while candidate in taken:
            candidate = f"{plain}_{number}"
            number += 1
        taken.append(candidate)
    return taken


def write(folder: epath.Path, files: Mapping[str, bytes | str]) -> None:
    """Makes `files` the report in `folder`.

    If that would overwrite a file of the user's, it writes nothing.
    """
    contents = {name: _as_bytes(content) for name, content in files.items()}
    new = {name: _digest(content) for name, content in contents.items()}
    old = _replaceable_files(folder, new)

    # Record the old and the new digests first, so that the next report knows its files even if this
    # one is killed.
    old_and_new = {name: [digest] for name, digest in old.items()}
    for name, digest in new.items():
        old_and_new.setdefault(name, []).append(digest)
    storage.write_json(folder / _RECORD, old_and_new)

    for name, content in contents.items():
        if old.get(name) != new[name]:
            storage.write(folder / name, content)
    for name in old.keys() - new.keys():
        storage.remove(folder / name)
    storage.write_json(folder / _RECORD, {name: [digest] for name, digest in new.items()})


def _replaceable_files(folder: epath.Path, new: Mapping[str, str]) -> dict[str, str]:
    """The digests of the files in `folder` that are as a report wrote them, by name.

    `new` has the digests of the files to be written. If a file of the user's has one of their
    names, it raises `UserError`.
    """
    recorded = _recorded(folder)
    replaceable = {}
    in_the_way = []
    for name in dict.fromkeys([*new, *recorded]):
        if not storage.exists(folder / name):
            continue
        digest = _digest_of(folder / name)
        if digest in recorded.get(name, ()) or digest == new.get(name):
            replaceable[name] = digest
        elif name in new:
            in_the_way.append(name)
    if in_the_way:
        raise UserError(
            f"{folder} has files that sr_jax did not write, or that were changed since: "
            f"{', '.join(in_the_way)}. The report would overwrite them. Move or delete them, or "
            "give another folder with --out."
        )
    return replaceable


def _recorded(folder: epath.Path) -> dict[str, list[str]]:
    """The files that an earlier report wrote, each with the digests that it may have."""
    file = folder / _RECORD
    if storage.exists(file):
        try:
            record = {name: list(digests) for name, digests in storage.read_json(file).items()}
        except (UserError, AttributeError, TypeError) as error:
            raise UserError(
                f"{file} is damaged. Delete the report's files, or give another folder with --out."
            ) from error
        return {name: digests for name, digests in record.items() if _FILE_NAME.fullmatch(name)}

    page = folder / "index.html"
    if storage.exists(page) and not storage.is_folder(page):
        in_folder = [entry.name for entry in storage.entries(folder)]
        names = upgrade.files_of_report(storage.read(page), in_folder)
        return {name: [_digest_of(folder / name)] for name in names}
    return {}


def _as_bytes(content: bytes | str) -> bytes:
    return content.encode(errors="backslashreplace") if isinstance(content, str) else content


def _digest_of(file: epath.Path) -> str:
    return "a folder" if storage.is_folder(file) else _digest(storage.read(file))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
