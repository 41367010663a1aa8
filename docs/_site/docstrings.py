"""A Griffe extension for the two ways in which our docstrings differ from what it reads."""

import re

import griffe


class Docstrings(griffe.Extension):
    """Reads `Example:` as a doctest, and `a, b: text` as the description of two arguments."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            text = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)
            obj.docstring.value = re.sub(
                r"(?m)^  (\w+(?:, \w+)+):(.*(?:\n {4}.*)*)", _one_each, text
            )


def _one_each(entry: re.Match[str]) -> str:
    return "\n".join(f"  {name}:{entry[2]}" for name in entry[1].split(", "))
