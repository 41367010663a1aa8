"""A table in Markdown, and the figures in its cells."""

from collections.abc import Sequence


def table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in (head, ["---"] * len(head), *rows))


def percent_interval(share: float, low: float, high: float, decimals: int = 1) -> str:
    """A share and its interval in percent, such as 14.6 (12.5 to 16.9)."""
    return f"{100 * share:.{decimals}f} ({100 * low:.1f} to {100 * high:.1f})"


def signed(difference: float, decimals: int = 1) -> str:
    """A difference with its sign, such as +0.7 or −1.9."""
    return f"{difference:+z.{decimals}f}".replace("-", "−")


def signed_interval(difference: float, low: float, high: float, decimals: int = 1) -> str:
    """A difference and its interval, such as −1.9 (−3.7 to −0.1)."""
    return f"{signed(difference, decimals)} ({signed(low, decimals)} to {signed(high, decimals)})"
