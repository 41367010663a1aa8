"""Tells whether two runs were given the same data, and names each run's data set."""

from collections.abc import Sequence
from pathlib import PurePath

from sr_jax.report.entry import Entry


def have_same_data(first: Entry, second: Entry) -> bool:
    """Whether two runs with the same settings were given the same images and labels."""
    own, other = first.info, second.info
    if (own.classes, own.shape, own.official) != (other.classes, other.shape, other.official):
        return False
    if own.digest and other.digest:
        return own.digest == other.digest

    # Without a digest of the whole source there are only those of the splits, which may depend on
    # the seed.
    if first.config.seed == second.config.seed or own.examples != other.examples:
        return own.fingerprints == other.fingerprints

    def is_same(split: str) -> bool:
        return own.fingerprints.get(split) == other.fingerprints.get(split)

    if is_same("test"):
        if (own.mean, own.std) != (other.mean, other.std):
            return False
        # Two seeds that hold out the same images must also train on the same ones.
        return is_same("train") or not is_same("validation")
    if _path(first) != _path(second):
        return False
    return _may_have_drawn_test_set(first) and _may_have_drawn_test_set(second)


def data_names(entries: Sequence[Entry]) -> list[str]:
    """Names each run's data set.

    The user's own data gets the shortest end of its path that is unique.
    """
    paths = [_first_path(entry, entries) for entry in entries]
    names = []
    for entry, path in zip(entries, paths, strict=True):
        data = entry.config.data
        name = f"custom:{_shortest_end(path, paths)}" if data.name == "custom" else data.name
        names.append(name if data.viewpoints == "all" else f"{name} {data.viewpoints}")
    return names


def _first_path(entry: Entry, entries: Sequence[Entry]) -> tuple[str, ...]:
    """The path in the first run with the same source. So data that has moved keeps its name."""
    first = next(other for other in entries if other is entry or _is_same_source(entry, other))
    return _path(first)


def _shortest_end(path: tuple[str, ...], paths: Sequence[tuple[str, ...]]) -> str:
    for length in range(1, len(path) + 1):
        is_unique = all(other[-length:] != path[-length:] for other in paths if other != path)
        if is_unique or length == len(path):
            return PurePath(*path[-length:]).as_posix()
    return ""


def _may_have_drawn_test_set(entry: Entry) -> bool:
    """Whether the test set has the size that `data.test_fraction` gives.

    That size is rounded in each class.
    """
    data = entry.config.data
    examples = entry.info.examples
    if data.name != "custom" and not data.name.startswith("tfds:"):
        return False
    expected = data.test_fraction * sum(examples.values())
    return bool(data.limit or abs(examples.get("test", 0) - expected) <= len(entry.info.classes))


def _path(entry: Entry) -> tuple[str, ...]:
    """The parts of the path to the user's own data. Other data has none."""
    data = entry.config.data
    return PurePath(data.path or "").parts if data.name == "custom" else ()


def _is_same_source(first: Entry, second: Entry) -> bool:
    if not (_path(first) and _path(second)):
        return False
    own, other = first.info, second.info
    if own.digest and other.digest:
        return own.digest == other.digest
    return bool(own.fingerprints) and own.fingerprints == other.fingerprints
