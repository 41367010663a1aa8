"""What a command is, and the types of flags.

A command imports what it needs when it runs, so --help is quick.
"""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

from sr_jax.config.field_types import read_number
from sr_jax.runtime import console

Json = dict[str, Any]  # As in `sr_jax.types`, which loads JAX.
Output = tuple[Json, str]
"""A command's result, as JSON and as text."""


class Command(NamedTuple):
    """One command.

    Attributes:
      takes: `config` gives the command a --config flag. `run` gives it a run's folder as an
        argument, as does `model`, which does not read the run's data. These and `sweep` allow
        --config.FIELD=VALUE. A `folder` command only handles files, and never opens an accelerator.
      add_flags: adds its own flags to its parser.
    """

    name: str
    summary: str
    takes: Literal["config", "run", "model", "sweep", "folder"]
    add_flags: Callable[[ArgumentParser], object]
    action: Callable[[Namespace], Output]


def workdir_of(arguments: Namespace, file: str) -> str:
    """--workdir, or by default a folder named after the config or sweep `file`."""
    if arguments.workdir:
        return str(arguments.workdir)
    workdir = f"runs/{Path(file).stem}"
    console.say(f"No --workdir was given, so the folder is {workdir}")
    return workdir


def typed(
    wanted: str, read: Callable[[str], Any], holds: Callable[[Any], bool]
) -> Callable[[str], Any]:
    """A flag's type for argparse.

    `read` parses the text, `holds` checks the value, and `wanted` describes it.
    """

    def convert(text: str) -> Any:
        try:
            value = read(text)
            if holds(value):
                return value
        except (ValueError, ZeroDivisionError):
            pass
        raise ArgumentTypeError(f"must be {wanted}, not {text!r}")

    return convert


count = typed("a whole number from 1 up", int, lambda n: n >= 1)
index = typed("a whole number from 0 up", int, lambda n: 0 <= n < 2**31)
sizes = typed(
    "numbers from 0 up, such as 0.1,0.2 or 8/255",
    lambda t: [read_number(x) for x in t.split(",")],
    lambda v: min(v) >= 0,
)
