"""Tells whether two runs were given the same data, and names each run's data set."""

from collections.abc import Sequence
from pathlib import PurePath

from sr_jax.report.entry import Entry


def have_same_data(first: Entry, second: Entry) -> bool:
    """Whether two runs with the same settings were given the same images and labels."""
    a, b = first.info, second.info
    if (a.classes, a.shape, a.official) != (b.classes, b.shape, b.official):
        return False
    if a.digest and b.digest:
        return a.digest == b.digest

    # Without a digest of the whole source there are only those of the splits, which may depend on
    # the seed.
    if first.config.seed == second.config.seed or a.examples != b.examples:
        return a.fingerprints == b.fingerprints
    is_same = {
        name: a.fingerprints.get(name) == b.fingerprints.get(name)
        for name in ("train", "validation", "test")
    }
    if is_same["test"]:  # Two seeds that hold out the same images must also train on the same ones.
        return (a.mean, a.std) == (b.mean, b.std) and (
            is_same["train"] or not is_same["validation"]
        )
    return (
        _path(first) == _path(second)
        and _may_have_drawn_test_set(first)
        and _may_have_drawn_test_set(second)
    )


def data_names(entries: Sequence[Entry]) -> list[str]:
    """Names each run's data set.

    The user's own data gets the shortest end of its path that is unique.
    """
    # A data set that has moved keeps its first name.
    paths = [
        _path(next(other for other in entries if other is entry or _is_same_source(entry, other)))
        for entry in entries
    ]
    names = []
    for entry, path in zip(entries, paths, strict=True):
        data = entry.config.data
        name = f"custom:{_shortest_end(path, paths)}" if data.name == "custom" else data.name
        names.append(name if data.viewpoints == "all" else f"{name} {data.viewpoints}")
    return names


def _shortest_end(path: tuple[str, ...], paths: Sequence[tuple[str, ...]]) -> str:
    for length in range(1, len(path) + 1):
        is_unique = all(other[-length:] != path[-length:] for other in paths if other != path)
        if is_unique or length == len(path):
            return PurePath(*path[-length:]).as_posix()
    return ""


def _may_have_drawn_test_set(entry: Entry) -> bool:
    """Whether the test set has the size that `data.test_fraction` gives, which is rounded in each
    class.
    """
    data, examples = entry.config.data, entry.info.examples
    if data.name != "custom" and not data.name.startswith("tfds:"):
        return False
    expected = data.test_fraction * sum(examples.values())
    return bool(data.limit or abs(examples.get("test", 0) - expected) <= len(entry.info.classes))


def _path(entry: Entry) -> tuple[str, ...]:
    """The parts of the path to the user's own data. Other data has none."""
    return (
        PurePath(entry.config.data.path or "").parts if entry.config.data.name == "custom" else ()
    )


def _is_same_source(first: Entry, second: Entry) -> bool:
    a, b = first.info, second.info
    if not (_path(first) and _path(second)):
        return False
    if a.digest and b.digest:
        return a.digest == b.digest
    return bool(a.fingerprints) and a.fingerprints == b.fingerprints
