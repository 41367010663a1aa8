"""Finds and runs config files and sweep files, which are Python."""

import runpy
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from sr_jax.config.values import Config, with_values
from sr_jax.errors import UserError


def load(name: str | Path, changes: Mapping[str, Any] | None = None) -> Config:
    """The config in a file, or the built-in one called `name`.

    `changes` has new values for its fields, as in {"model.head": "em"}.
    """
    path = find(name, "configs")
    config = call(path, "get_config")
    if not isinstance(config, Mapping | ConfigDict):
        raise UserError(
            f"{path}: get_config() must return a config, such as sr_jax.config.default()."
        )
    return with_values(config, changes or {})


def shipped_folder(name: str) -> Path:
    """The folder `name` that is beside the package in a checkout, and inside it once installed."""
    package = Path(__file__).resolve().parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def find(name: str | Path, folder: str) -> Path:
    """The Python file `name`, or else the built-in one of that name in `folder`.

    A built-in file may be written as `NAME`, `NAME.py` or `folder/NAME.py`.
    """
    path = Path(name).expanduser()
    if path.is_file():
        return path
    shipped = shipped_folder(folder) / f"{path.stem}.py"
    if str(path.parent) in (".", folder) and shipped.is_file():
        return shipped
    names = ", ".join(sorted(file.stem for file in shipped.parent.glob("*.py")))
    raise UserError(
        f"There is no file {name}. Give a path, or one of the built-in {folder}: {names}."
    )


def call(path: Path, function: str) -> Any:
    """Runs the user's Python file and returns what its `function` returns."""
    if path.suffix != ".py":
        raise UserError(f"{path} is not a Python file. It should define {function}().")
    try:
        namespace = runpy.run_path(str(path))
        if function not in namespace:
            raise UserError(f"it defines no {function}().")
        return namespace[function]()
    except Exception as error:  # The user's file may raise anything.
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        place = f"{path}, line {lines[-1]}" if lines else path
        cause = error if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        raise UserError(f"{place}: {cause}") from error
