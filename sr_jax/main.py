"""`sr-jax` and `python -m sr_jax.main`."""

import json
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import Any

from absl import logging as absl_logging

from sr_jax.cli import arguments
from sr_jax.errors import Diverged, NonFiniteGradient, UserError
from sr_jax.runtime import console

# As a shell reports SIGINT and SIGPIPE.
_INTERRUPTED = 130
_PIPE_CLOSED = 141


def run(argv: Sequence[str], owns_process: bool = False) -> int:
    """Runs a command line, and returns its exit code.

    That is 2 for a user's mistake, and 1 for a run that failed.

    With `owns_process`, it first applies the settings that hold for the whole process.
    """
    try:
        parsed = arguments.parse(argv)
        from sr_jax.runtime import accelerators, process  # noqa: PLC0415  They load JAX.

        if owns_process and not arguments.needs_accelerator(parsed):
            process.use_only_the_cpu()
        # It writes nothing, not even the folder for compiled programs.
        if owns_process and parsed.verb != "status":
            process.configure()
        with accelerators.explaining():
            result, text = arguments.COMMANDS[parsed.verb].action(parsed)
    except (UserError, Diverged, NonFiniteGradient) as error:
        console.say(f"error: {error}")
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        console.say("\nInterrupted. Run the same command again to go on from what was saved.")
        return _INTERRUPTED

    output = json.dumps(result, allow_nan=False) if parsed.json else console.printable(text)
    if output:
        print(output, flush=True)
    for message in result.get("refused", ()):
        console.say(f"error: {message}")
    if result.get("refused"):
        return 2
    return 1 if result.get("failed") else 0


def _find_own_parts(argv: Sequence[str]) -> None:
    """Lets `module:Class` name a file in the working directory, unless that is a run's folder.

    A run may come from someone else, so its files are imported only if the command itself names the
    user's code.
    """
    here = os.getcwd()
    trains = not argv or argv[0].startswith("-") or argv[0] in ("train", "plan", "sweep", "import")
    flags_of_parts = ("--config.model.head", "--config.model.backbone", "--config.model.layers")
    names_part = any(word.startswith(flags_of_parts) for word in argv)
    is_run = all(os.path.exists(name) for name in ("config.json", "data.json", "environment.json"))
    if is_run and not (trains or names_part):
        sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    elif here not in sys.path:
        sys.path.append(here)


def _keep_output_clean() -> None:
    """Keeps standard output for the result, and sends warnings and logs through the console."""
    sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace")
    os.dup2(2, 1)  # Gloo announces its connections on file descriptor 1.

    # Tracebacks and warnings may quote the user's text, whose control characters the console
    # escapes.
    def show_exception(*error: Any) -> None:
        console.say("".join(traceback.format_exception(*error)).rstrip())

    def show_warning(*warning: Any, **_: Any) -> None:
        console.say(warnings.formatwarning(*warning[:4]).rstrip())

    sys.excepthook = show_exception
    warnings.showwarning = show_warning

    # A failed write is reported once, as a `UserError`. Orbax and gcsfs would also log it, with a
    # traceback.
    absl_logging.set_verbosity(absl_logging.FATAL)
    logging.getLogger("gcsfs").setLevel(logging.CRITICAL)
    usual_hook = sys.unraisablehook
    sys.unraisablehook = lambda event: (
        None if str(event.exc_value) == "Event loop is closed" else usual_hook(event)
    )


def main() -> None:
    """Sets up the process, and runs its command line."""
    _find_own_parts(sys.argv[1:])
    _keep_output_clean()
    try:
        code = run(sys.argv[1:], owns_process=True)
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. The work may be unfinished, so this is no 0.
        os._exit(_PIPE_CLOSED)
    # Other threads may be busy inside XLA. Every saved file is whole, so there is no need to wait.
    if code == _INTERRUPTED:
        os._exit(code)
    sys.exit(code)


if __name__ == "__main__":
    main()
