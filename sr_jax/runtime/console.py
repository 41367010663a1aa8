"""Everything that the package prints: messages and progress bars on standard error, and results on
standard output.

Control characters are shown as text, so a class name or a file name cannot change what a terminal
displays. If standard error is closed or full, messages are dropped and the work goes on.
"""

import contextlib
import contextvars
import os
import re
import sys
from collections.abc import Iterator
from typing import Any, TextIO, cast

import humanize
from tqdm import tqdm

from sr_jax.errors import UserError

# Unicode's control characters but tab and newline, and those that reverse the direction of text.
_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_prefix: contextvars.ContextVar[str] = contextvars.ContextVar("prefix", default="")


def printable(text: str) -> str:
    r"""`text` with each control character written out, as in `\x1b`."""
    return _CONTROL_CHARACTER.sub(lambda found: ascii(found[0])[1:-1], text)


def say(message: str) -> None:
    """Prints a message without breaking a progress bar."""
    line = printable(_prefix.get() + message)
    if _stderr.isatty():
        tqdm.write(line, file=_stderr)
    else:
        _stderr.write(f"{line}\n")


def warn(message: str) -> None:
    """Prints a warning."""
    say(f"warning: {message}")


def print_result(text: str) -> None:
    """Writes to standard output.

    It is not an error if the reader, such as `head`, has stopped reading.
    """
    try:
        print(printable(text), end="", flush=True)
    except OSError as error:
        _discard(sys.stdout)
        if not isinstance(error, BrokenPipeError):
            raise UserError(
                f"Cannot write the result to standard output: {error.strerror}."
            ) from error


def flush() -> None:
    """Flushes both streams, and ignores a failure.

    Python's own last flush would change the exit code.
    """
    with contextlib.suppress(UserError):
        print_result("")
    _stderr.flush()


def progress(total: int | None, label: str, unit: str, show: bool = True, **options: Any) -> tqdm:
    """A progress bar with the speed and the time left.

    In a log file it is a plain line, twice a minute.
    """
    options |= {
        "total": total,
        "desc": printable(_prefix.get() + label),
        "unit": unit,
        "disable": not show,
    }
    options |= {"file": _stderr, "leave": False, "miniters": 1, "delay": 1}
    if _stderr.isatty():
        return tqdm(mininterval=0.2, maxinterval=0.2, dynamic_ncols=True, **options)
    return _ProgressLines(mininterval=30, maxinterval=30, ncols=0, **options)


@contextlib.contextmanager
def speaking_for(name: str) -> Iterator[None]:
    """Starts this thread's messages with `name`.

    This tells runs apart when they share a terminal.
    """
    token = _prefix.set(f"[{name}] ")
    try:
        yield
    finally:
        _prefix.reset(token)


def size(count: float) -> str:
    """A number of bytes in words, such as `3.4 GB`."""
    return humanize.naturalsize(count)


class _ProgressLines(tqdm):
    """Writes whole lines, where tqdm would move the cursor and draw over its bar."""

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if msg != "":  # tqdm erases a finished bar by displaying an empty message.
            _stderr.write(f"{self}\n")
        return False


class _SafeStderr:
    """The current `sys.stderr`, on which a write never fails."""

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)

    def write(self, text: str) -> None:
        self._attempt("write", text)

    def flush(self) -> None:
        self._attempt("flush")

    def isatty(self) -> bool:
        return bool(self._attempt("isatty"))

    def _attempt(self, method: str, *arguments: str) -> Any:
        try:
            return getattr(sys.stderr, method)(*arguments) if sys.stderr else None
        except OSError:
            _discard(sys.stderr)
        except ValueError:  # The file object is closed.
            pass
        return None


_stderr = cast(TextIO, _SafeStderr())


def _discard(stream: TextIO) -> None:
    """Redirects a broken stream to the null device, so that later writes succeed."""
    with contextlib.suppress(OSError, ValueError), open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())
