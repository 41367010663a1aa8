"""Whether the CPU kernels can run with this JAX. Asking does not load Numba."""

import functools
import os
import re
from pathlib import Path

import jax

from sr_jax.runtime import console

KNOWN_VERSIONS = ((0, 3), (0, 4), (0, 5))
"""The versions of XLA's foreign function interface that `cpu/bridge.py` fits.

They are those of JAX 0.10.2 to 0.12.1.
"""


def version() -> tuple[int, ...]:
    """The major and minor version of the interface, from the header that jaxlib ships.

    Without one, it is empty.
    """
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")
    text = header.read_text() if header.exists() else ""
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_(?:MAJOR|MINOR) (\d+)", text)))


@functools.cache
def is_known() -> bool:
    """Whether the bridge fits this JAX and this system. If not, it says so once."""
    if version() in KNOWN_VERSIONS and os.name == "posix":
        return True
    console.say(
        "Using XLA's slower form, because the CPU kernels do not know the interface of JAX "
        f"{jax.__version__} on this system. They know JAX 0.10.2 to 0.12.1, on Linux and macOS."
    )
    return False
