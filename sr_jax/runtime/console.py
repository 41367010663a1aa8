"""Messages and progress bars, on standard error. Standard output is kept for results.

Control characters are shown as text, so a class name or a file name cannot change what a terminal
displays.
"""

import contextlib
import contextvars
import re
import sys
from collections.abc import Iterator
from typing import Any

import humanize
from tqdm import tqdm

# Unicode's control characters but tab and newline, and those that reverse the direction of text.
_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_SEPARATOR = re.compile("[\t\n\u2028\u2029]")
_prefix: contextvars.ContextVar[str] = contextvars.ContextVar("prefix", default="")


def printable(text: str) -> str:
    r"""`text` with each control character written out, as in `\x1b`."""
    return _CONTROL_CHARACTER.sub(_escaped, text)


def cell(text: str) -> str:
    """`printable`, with tabs and newlines written out too, so that a name cannot forge a row."""
    return _SEPARATOR.sub(_escaped, printable(text))


def _escaped(character: re.Match[str]) -> str:
    return ascii(character[0]).strip("'")


def say(message: str) -> None:
    """Prints a message without breaking a progress bar."""
    line = printable(_prefix.get() + message)
    if sys.stderr.isatty():
        tqdm.write(line, file=sys.stderr)
    else:
        sys.stderr.write(f"{line}\n")  # One write, so that the lines of threads do not mix.


def warn(message: str) -> None:
    """Prints a warning."""
    say(f"warning: {message}")


def progress(total: int | None, label: str, unit: str, show: bool = True, **options: Any) -> tqdm:
    """A progress bar with the speed and the time left.

    In a log file it is a plain line, twice a minute.
    """
    options |= {
        "total": total,
        "desc": printable(_prefix.get() + label),
        "unit": unit,
        "disable": not show,
        "file": sys.stderr,
        "leave": False,
        "miniters": 1,
        "delay": 1,
    }
    if sys.stderr.isatty():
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
            sys.stderr.write(f"{self}\n")
        return False
