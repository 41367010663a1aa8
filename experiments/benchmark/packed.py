"""Lets the scripts here run from a checkout, on a machine that has JAX but no network to install
the rest.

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
"""The machine has its own JAX, and with it NumPy and SciPy.

Training on arrays does not need TFDS.
"""

sys.path.insert(0, str(ROOT))
sys.path.append(str(FOLDER))


def pack(with_compiled: bool = False) -> list[str]:
    """Copies the package's dependencies from this environment into `FOLDER`, and returns their
    names.

    Those with compiled code, such as Pillow, are large, and work only with this version of Python
    on this system.
    """
    from packaging.requirements import Requirement  # noqa: PLC0415  Only packing needs it.

    waiting = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"][
        "dependencies"
    ]
    seen, copied = set(_LEFT_OUT), []
    shutil.rmtree(FOLDER, ignore_errors=True)
    while waiting:
        requirement = Requirement(waiting.pop())
        name = requirement.name.lower().replace("_", "-")
        if name in seen or (requirement.marker and not requirement.marker.evaluate()):
            continue
        seen.add(name)
        distribution = importlib.metadata.distribution(name)
        waiting += distribution.requires or []
        if with_compiled or "-none-any" in (distribution.read_text("WHEEL") or ""):
            copied.append(name)
            for file in distribution.files or []:
                if not {"..", "__pycache__"} & set(file.parts):
                    (FOLDER / file).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(file.locate(), FOLDER / file)
    return sorted(copied)
