"""Lets the scripts here run from a checkout, on a machine that has JAX but no network.

Importing this module puts the checkout first on the path, and the folder `.packed` last, so that
whatever the environment has itself is preferred. `pack` fills that folder.
"""

import importlib.metadata
import shutil
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FOLDER = ROOT / ".packed"
_LEFT_OUT = {
    "jax",
    "jaxlib",
    "flax",
    "optax",
    "orbax-checkpoint",
    "numpy",
    "scipy",
    "tensorflow-datasets",
}
"""The machine has its own JAX, and with it NumPy and SciPy. Arrays are read without TFDS."""

sys.path.insert(0, str(ROOT))
sys.path.append(str(FOLDER))


def pack(with_compiled: bool = False) -> list[str]:
    """Copies the package's dependencies from this environment into `FOLDER`. Returns their names.

    Those with compiled code, such as Pillow, are large, and work only with this version of Python
    on this system.
    """
    from packaging.requirements import Requirement  # noqa: PLC0415  Only packing needs it.

    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    waiting = pyproject["project"]["dependencies"]
    seen = set(_LEFT_OUT)
    copied = []
    shutil.rmtree(FOLDER, ignore_errors=True)
    while waiting:
        requirement = Requirement(waiting.pop())
        name = requirement.name.lower().replace("_", "-")
        if name in seen or (requirement.marker and not requirement.marker.evaluate()):
            continue
        seen.add(name)
        distribution = importlib.metadata.distribution(name)
        waiting += distribution.requires or []
        is_pure_python = "-none-any" in (distribution.read_text("WHEEL") or "")
        if with_compiled or is_pure_python:
            copied.append(name)
            _copy(distribution)
    return sorted(copied)


def _copy(distribution: importlib.metadata.Distribution) -> None:
    for file in distribution.files or []:
        if ".." in file.parts or "__pycache__" in file.parts:
            continue
        (FOLDER / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file.locate(), FOLDER / file)
