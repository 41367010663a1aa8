"""What a sweep asks of an evaluation: the names of its results, and to make the missing ones."""

import dataclasses
from typing import Any, Protocol, runtime_checkable

import numpy as np

from sr_jax.errors import UserError
from sr_jax.loading import LoadedRun
from sr_jax.runtime.devices import Devices


@runtime_checkable
class Evaluation(Protocol):
    """Something that is measured of a trained run, and stored in its folder.

    A sweep accepts any object with these two methods. If the object is a dataclass with a field
    `limit`, then `sweep --limit` sets that field. If its attribute `reads_other_data` is true,
    every sweep runs it, because the names of its results cannot show that they are up to date. The
    built-in evaluations also have a `Summary`, as `summary`.
    """

    def result_names(self) -> list[str]:
        """The names of the results that it stores.

        A sweep runs it if one is missing or out of date.
        """

    def run(self, opened: LoadedRun, devices: Devices) -> object:
        """Measures what is missing, and stores it in the run's folder."""


def limited(evaluation: Any, limit: int | None) -> Evaluation:
    """Checks that `evaluation` follows the protocol, and sets its `limit`.

    If it uses a `sample`, that is set instead.
    """
    if isinstance(evaluation, type):
        raise UserError(
            f"A sweep takes an evaluation, not its class. Write {evaluation.__name__}()."
        )
    if not isinstance(evaluation, Evaluation):
        raise UserError(
            f"{evaluation!r} is not an evaluation: it needs result_names() and run(opened, "
            "devices)."
        )
    if not limit or not dataclasses.is_dataclass(evaluation):
        return evaluation
    name = "sample" if getattr(evaluation, "sample", None) else "limit"
    has_field = any(field.name == name for field in dataclasses.fields(evaluation))
    return dataclasses.replace(evaluation, **{name: limit}) if has_field else evaluation


def as_tuple(values: Any) -> tuple[Any, ...]:
    """A list, or one value, as a tuple."""
    return tuple(np.atleast_1d(values).tolist())
