"""Words and caveats that the terminal, the pictures and the report must all give alike."""

from collections.abc import Iterable

SELECTED_ON_TEST = (
    "The epoch was picked on the novel views of the test set, as the authors' code does."
)
RELEASED_CLAMP = (
    "The released protocol clamps the standardised image to [−1, 1], as the authors' code does. "
    "That changes images by far more than ε, so use it only to compare with the paper."
)


def targeting(targeted: bool) -> str:
    """`targeted` or `untargeted`."""
    return "targeted" if targeted else "untargeted"


def percent(share: float | None) -> str:
    """`12.3%`, or nothing."""
    return "" if share is None else f"{share:.1%}"


def listed(items: Iterable[object], most: int = 10) -> str:
    """The first few items with commas between them, and the number of the others."""
    names = [str(item) for item in items]
    shown = ", ".join(names[:most])
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown


def absent_classes(names: Iterable[str]) -> str:
    """The caveat for figures that lack some classes."""
    return f"No image is of the class(es) {listed(names)}, so the figures say nothing about them."


def first_line(error: BaseException) -> str:
    """The start of an error's message. Libraries often add pages of detail to it."""
    return str(error).strip().partition("\n")[0]
