"""The settings that say how to read the user's images."""

from collections.abc import Iterable
from typing import NamedTuple

from sr_jax.data.rules import CURRENT, Rules
from sr_jax.data.types import DataInfo
from sr_jax.errors import UserError

AS_THEY_ARE = "folders"
"""With this as `labels`, the folders are the classes, whatever their names and contents."""


class Options(NamedTuple):
    """Each attribute is the `data.` field of its name, except the last two.

    Attributes:
      rules: those that the run began with.
      run: the data of the run, if the images are a test set for it.
    """

    labels: str | None = None
    file_column: str | None = None
    label_column: str | None = None
    groups: str | None = None
    exclude: tuple[str, ...] = ()
    layout: str | None = None
    pixel_max: float | None = None
    image_size: tuple[int, ...] | None = None
    resize: str = "stretch"
    cache: str | None = None
    rules: Rules = CURRENT
    run: DataInfo | None = None

    @property
    def pixel_max_of_run(self) -> float | None:
        """The value of white in the run's own images, if it was given one."""
        return self.run.pixel_max if self.run else None

    def refuse(self, fields: Iterable[str], reason: str) -> None:
        """Raises if one of `fields` is set, because it would have no effect for this `reason`."""
        for field in fields:
            value = getattr(self, field)
            if value:
                raise UserError(f"data.{field}={value} would have no effect: {reason}.")
