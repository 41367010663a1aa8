"""Writes a report's files.

It replaces or removes only files that an earlier report wrote and nobody has edited.
"""

import hashlib
import itertools
import re
from collections.abc import Iterable, Mapping

from etils import epath

from sr_jax.errors import UserError
from sr_jax.runs import upgrade
from sr_jax.runtime import storage

_RECORD = "sr_jax_files.json"
"""Lists each file of the report, with the digests of what was written to it."""


def file_names(names: Iterable[str]) -> list[str]:
    """Turns `names` into distinct file names that every file system and LaTeX accept."""
    found: list[str] = []
    for name in names:
        plain = re.sub(r"[^a-z0-9]+", "_", name.lower().replace("∞", "inf")).strip("_")[:100]
        candidates = itertools.chain(
            [plain], (f"{plain}_{number}" for number in itertools.count(2))
        )
        found.append(next(candidate for candidate in candidates if candidate not in found))
    return found


def write(folder: epath.Path, files: Mapping[str, bytes | str]) -> None:
    """Makes `files` the report in `folder`.

    If that would overwrite a file of the user's, it writes nothing.
    """
    contents = {
        name: content.encode(errors="backslashreplace") if isinstance(content, str) else content
        for name, content in files.items()
    }
    new = {name: _digest(content) for name, content in contents.items()}
    recorded = _recorded(folder)
    present = {
        name: _digest_of(folder / name)
        for name in [*new, *recorded]
        if storage.exists(folder / name)
    }
    theirs = [
        name
        for name, digest in present.items()
        if digest not in (*recorded.get(name, ()), new.get(name))
    ]
    in_the_way = [name for name in theirs if name in new]
    if in_the_way:
        raise UserError(
            f"{folder} has files that sr_jax did not write, or that were changed since: "
            f"{', '.join(in_the_way)}. The report would overwrite them. Move or delete them, or "
            "give another folder with --out."
        )
    ours = {name: digest for name, digest in present.items() if name not in theirs}
    # Record the old and the new digests first, so that the next report knows its files even if this
    # one is killed.
    storage.write_json(
        folder / _RECORD,
        {name: [d for d in (ours.get(name), new.get(name)) if d] for name in [*ours, *new]},
    )
    for name, content in contents.items():
        if ours.get(name) != new[name]:
            storage.write(folder / name, content)
    for name in ours.keys() - new.keys():
        storage.remove(folder / name)
    storage.write_json(folder / _RECORD, {name: [digest] for name, digest in new.items()})


def _recorded(folder: epath.Path) -> dict[str, list[str]]:
    file, page = folder / _RECORD, folder / "index.html"
    if storage.exists(file):
        try:
            record = {name: list(digests) for name, digests in storage.read_json(file).items()}
        except (UserError, AttributeError, TypeError) as error:
            raise UserError(
                f"{file} is damaged. Delete the report's files, or give another folder with --out."
            ) from error
        return {
            name: digests
            for name, digests in record.items()
            if re.fullmatch(r"(plots/)?\w+\.\w+", name)
        }
    if storage.exists(page) and not storage.is_folder(page):
        names = upgrade.files_of_report(
            storage.read(page), [entry.name for entry in storage.entries(folder)]
        )
        return {name: [_digest_of(folder / name)] for name in names}
    return {}


def _digest_of(file: epath.Path) -> str:
    return "a folder" if storage.is_folder(file) else _digest(storage.read(file))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
