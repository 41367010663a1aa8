"""Digests of the user's own parts, so that a result is not reused after the code that made it was
edited.

A digest is of source code, without comments, docstrings or layout. It has to follow imports,
because a part's equations are often in another of the user's files.
"""

import ast
import hashlib
import importlib.machinery
import importlib.util
import inspect
import json
import re
import sys
import textwrap
import types
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from sr_jax.config import Config
from sr_jax.config.parts import NETWORK_FIELDS, TRAINING_FIELDS, own_parts

_BY_DEFINITION = "def-"
_LIBRARIES = {"__main__", "sr_jax", "jax", "flax", "optax", "numpy", *sys.stdlib_module_names}
_as_imported: dict[str, tuple[Any, ast.Module]] = {}
"""Each imported module's spec, and its source when it was first seen: an edit takes effect only
with a reload.
"""
_as_compiled: dict[str, str] = {}


def digests(
    config: Config, fields: Sequence[str] = (*NETWORK_FIELDS, *TRAINING_FIELDS)
) -> dict[str, str]:
    """A digest for each of `fields` that names a part of the user's own. Nothing is imported."""
    return {field: _of_part(part) for field, part in own_parts(config, fields).items()}


def network_digest(config: Config) -> dict[str, str]:
    """`digests` of the parts that a trained model computes with."""
    return digests(config, NETWORK_FIELDS)


def is_comparable(part: str, recorded: str) -> bool:
    """False if an earlier release made the digest in another way, as it did for parts in notebooks
    and libraries.
    """
    return recorded.startswith(_BY_DEFINITION) or re.split("[.:]", part)[0] not in _LIBRARIES


def forget_stale_programs(config: Config) -> None:
    """Empties JAX's caches if the network's code was edited.

    JAX does not notice an edit to a helper function.
    """
    now = {part: _of_part(part) for part in own_parts(config, NETWORK_FIELDS).values()}
    if any(_as_compiled.get(part, value) != value for part, value in now.items()):
        jax.clear_caches()
    _as_compiled.update(now)


def digest(value: object) -> str:
    """The SHA-256 of a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def importable_from(folder: Path, part: str) -> Path | None:
    """A file in `folder` that importing `package.module:attribute` would run, or would if `folder`
    were on the path.
    """
    name, folder = part.partition(":")[0], folder.resolve()
    files = [Path(spec.origin).resolve() for spec in _reachable(name).values() if spec.origin]
    top = name.partition(".")[0]
    files = files or [
        file for file in (folder / f"{top}.py", folder / top / "__init__.py") if file.exists()
    ]
    return next((file for file in files if file.is_relative_to(folder)), None)


def _of_part(part: str) -> str:
    name, _, attribute = part.partition(":")
    if name.partition(".")[0] not in _LIBRARIES:
        return digest(_sources(name))[:16]
    # A notebook has no file, and most of a script is not the part.
    definitions = (
        _definitions(getattr(sys.modules[name], attribute, None), set())
        if name == "__main__"
        else ()
    )
    return _BY_DEFINITION + digest([_sources(name), *definitions])[:16]


def _definitions(value: Any, visited: set[int]) -> Iterator[Any]:
    """The source of a class or function of `__main__`, and the constants, functions and modules
    that it names.
    """
    if isinstance(value, int | float | str | None):
        yield repr(value)
    elif isinstance(value, tuple | list | dict):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _definitions(item, visited)
    elif isinstance(value, types.ModuleType):
        yield _sources(value.__name__, is_part=False)
    elif callable(value) and id(value := inspect.unwrap(value)) not in visited:
        visited.add(id(value))
        if getattr(value, "__module__", None) != "__main__":
            yield _sources(getattr(value, "__module__", None) or "", is_part=False)
        elif isinstance(value, type):
            members = {
                k: v
                for k, v in vars(value).items()
                if k == "__call__" or not k.startswith(("__", "_abc"))
            }
            yield from _definitions([*value.__bases__, members], visited)
        elif isinstance(value, types.FunctionType):
            tree = _parse(_source_of(value))
            yield ast.unparse(tree)
            names = [node.id for node in ast.walk(tree) if isinstance(node, ast.Name)]
            yield from _definitions([value.__globals__.get(name) for name in names], visited)


def _source_of(function: types.FunctionType) -> str:
    try:
        return textwrap.dedent(inspect.getsource(function))
    except OSError:  # Without its source, each new definition has to count as an edit.
        return repr(repr(function.__code__))


def _sources(name: str, is_part: bool = True) -> dict[str, str]:
    return {found: ast.unparse(_tree(spec)) for found, spec in _reachable(name, is_part).items()}


def _reachable(start: str, is_part: bool = True) -> dict[str, importlib.machinery.ModuleSpec]:
    """The user's modules that importing `start` runs.

    Installed packages count only if they hold the part itself.
    """
    found, visited, waiting = {}, set(), [start]
    home = start.partition(".")[0] if is_part else None
    while waiting:
        name = waiting.pop()
        package = name.partition(".")[0]
        if (
            not name
            or name in visited
            or package in ("__main__", "sr_jax")
            or package in _LIBRARIES - {home}
        ):
            continue
        visited.add(name)
        waiting.append(name.rpartition(".")[0])
        spec = _find(name)
        if spec and spec.has_location and spec.origin:
            is_installed = {"site-packages", "dist-packages"} & set(Path(spec.origin).parts)
            if not is_installed or (package == home and package not in _LIBRARIES):
                found[name] = spec
                waiting += _imports(_tree(spec), spec.parent or "")
    return found


def _find(name: str) -> importlib.machinery.ModuleSpec | None:
    """As `importlib.util.find_spec`, but without importing the packages above `name`."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    parent, _, leaf = name.rpartition(".")
    if not parent:
        return importlib.util.find_spec(name)
    folders = list(getattr(_find(parent), "submodule_search_locations", None) or ())
    if spec := importlib.machinery.PathFinder.find_spec(leaf, folders):
        spec.submodule_search_locations = spec.submodule_search_locations and [
            str(Path(f, leaf)) for f in folders
        ]
        spec.name = name
    return spec


def _tree(spec: importlib.machinery.ModuleSpec) -> ast.Module:
    if spec.name not in sys.modules or _as_imported.get(spec.name, (None,))[0] is not spec:
        file = Path(str(spec.origin))
        _as_imported[spec.name] = (
            spec,
            _parse(file.read_bytes() if file.is_file() else repr(str(file))),
        )
    return _as_imported[spec.name][1]


def _parse(source: str | bytes) -> ast.Module:
    """The syntax tree, without docstrings.

    What is not Python source, such as an extension, is kept as its hash.
    """
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return ast.parse(repr(digest(repr(source))))
    for node in ast.walk(tree):
        if (
            isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
            and ast.get_docstring(node) is not None
        ):
            node.body = node.body[1:]
    return tree


def _imports(tree: ast.Module, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = package.rsplit(".", node.level - 1)[0] if node.level else ""
            module = ".".join(filter(None, (above, node.module)))
            yield from (module, *(f"{module}.{alias.name}" for alias in node.names))
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(
            ("import_module", "__import__")
        ):
            yield from (
                str(arg.value).lstrip(".") for arg in node.args[:1] if isinstance(arg, ast.Constant)
            )
