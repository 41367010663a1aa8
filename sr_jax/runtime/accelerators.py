"""Tells the user what to do when JAX cannot use this machine's GPU."""

import contextlib
import functools
import importlib.metadata
import sys
from collections.abc import Iterator

import jax

from sr_jax.errors import UserError
from sr_jax.runtime import console, gpus


@functools.cache
def warn_if_unused() -> None:
    """Warns once if there is a GPU, but JAX uses the CPU without being asked to.

    This starts JAX's back end.
    """
    if jax.default_backend() != "cpu" or jax.config.values["jax_platforms"]:
        return
    found = gpus.visible()
    if found:
        console.warn(
            f"this machine has a GPU ({found[0].name}) that JAX cannot use, so this runs on the "
            f"CPU. {_advice(found)} To use the CPU on purpose, set JAX_PLATFORMS=cpu."
        )


@contextlib.contextmanager
def explaining() -> Iterator[None]:
    """Turns the failure of JAX's back end to start into a `UserError` that says what to do."""
    try:
        yield
    except RuntimeError as error:
        if not str(error).startswith("Unable to initialize backend"):
            raise
        found = gpus.visible()
        fix = f"{_advice(found)} " if found else ""
        raise UserError(
            f"JAX cannot start. {error}\n{fix}To use the CPU, set JAX_PLATFORMS=cpu."
        ) from error


def _advice(found: list[gpus.Gpu]) -> str:
    if sys.platform != "linux":
        return "JAX's GPU build is for Linux, which includes WSL2."
    extra = gpus.extra()
    if extra is None:
        return (
            f"Its driver, {found[0].driver}, is too old. Install version 525 or later, and run "
            "`make run` again."
        )

    plugin = "jax-cuda12-plugin" if extra == "cuda12" else "jax-cuda13-plugin"
    install = f"`pip install '.[{extra}]'` in the checkout"
    try:
        version = importlib.metadata.version(plugin)
    except importlib.metadata.PackageNotFoundError:
        return f"Install JAX's GPU build for this card and driver: `make run`, or {install}."
    wanted = importlib.metadata.version("jaxlib")
    if version != wanted:
        return f"{plugin} is {version}, and must be {wanted} as jaxlib is. Run {install}."
    return (
        "JAX's GPU build is installed, but did not start. Unset LD_LIBRARY_PATH, which can hide "
        "its CUDA libraries, and check with nvidia-smi that the card has free memory. `python -c "
        "'import jax; jax.devices()'` says more."
    )
