"""Compares digests of the user's code, as `sr_jax.building.code_digest` makes them.

A digest is `LIBRARIES:PROGRAM`. Another version of JAX traces the same code into another program,
so two digests show an edit only if their first parts are equal.
"""

from collections.abc import Mapping

Code = Mapping[str, str]
"""For each config field that names a part of the user's own, that part's digest."""


def of_network(code: Code) -> dict[str, str]:
    """The parts that a trained model computes with."""
    return {field: digest for field, digest in code.items() if field.startswith("model.")}


def are_comparable(first: Code, second: Code) -> bool:
    """Whether both have the same fields, and were made with the same libraries."""
    if first.keys() != second.keys():
        return False
    return all(_libraries(first[field]) == _libraries(second[field]) for field in first)


def edited_fields(before: Code, now: Code) -> list[str]:
    """The fields whose code is known to differ."""
    shared = [field for field in now if field in before]
    comparable = [field for field in shared if _libraries(before[field]) == _libraries(now[field])]
    return [field for field in comparable if before[field] != now[field]]


def as_edits_of(before: Code, now: Code) -> dict[str, str]:
    """`now`, made to count as an edit of `before`, for code that is otherwise known to differ."""
    return {
        field: f"{_libraries(before.get(field, ''))}:{digest.rpartition(':')[2]}"
        for field, digest in now.items()
    }


def _libraries(digest: str) -> str:
    return digest.rpartition(":")[0]
