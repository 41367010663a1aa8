"""Keeps Python from importing a file in a run's folder, as a run may come from someone else."""

import importlib.machinery
import json
import shlex
import sys
from collections.abc import Collection
from pathlib import Path

from sr_jax.config import Config
from sr_jax.config.own_parts import NETWORK_FIELDS, own_parts
from sr_jax.errors import UserError
from sr_jax.runs import Run


def refuse_code_in_folder(run: Run, config: Config, trusted_fields: Collection[str]) -> None:
    """Refuses a part that could import a file in the run's folder.

    A part that the user has named in one of `trusted_fields` is allowed.
    """
    for field in NETWORK_FIELDS:
        if field in trusted_fields:
            continue
        for place, part in own_parts(config, [field]).items():
            file = _importable_file(Path(run.path).resolve(), module=part.partition(":")[0])
            if file:
                value = part if place == field else shlex.quote(json.dumps(config[field]))
                raise UserError(
                    f"{run.path} names {place}={part}, which could import {file.name} from inside "
                    "that folder. A run's files are never executed. If you trust it, add "
                    f"--config.{field}={value}, or move the code elsewhere."
                )


def _importable_file(folder: Path, module: str) -> Path | None:
    """A file of code in `folder` that importing `module` might run, with `folder` on the path."""
    if module in sys.modules:
        return None
    files = sorted(
        file for suffix in importlib.machinery.all_suffixes() for file in folder.rglob(f"*{suffix}")
    )
    names = module.split(".")
    roots = [Path(entry).resolve() for entry in sys.path]

    # With the folder on the path, a module from anywhere may import any of its files.
    is_on_path = any(root.is_relative_to(folder) for root in roots)
    packages = [
        root.joinpath(*names[:length]) for root in roots for length in range(1, len(names) + 1)
    ]
    leads_into_folder = any(package.is_relative_to(folder) for package in packages)
    named = [file for file in files if names[0] in (file.stem, file.parent.name)]
    if named:
        return named[0]
    return files[0] if files and (is_on_path or leads_into_folder) else None
