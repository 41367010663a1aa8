"""The images that an evaluation uses."""

import dataclasses
from typing import NamedTuple

import numpy as np

from sr_jax.attacks.checks import check_counts
from sr_jax.data.sampling import choose_rows
from sr_jax.errors import UserError
from sr_jax.loading import LoadedRun
from sr_jax.types import Json


class Chosen(NamedTuple):
    """N images of a split.

    Attributes:
      images, labels: as in `Examples`.
      clusters: [N], as `LoadedRun.clusters` gives them.
      rows: [N], their places in the split.
      description: what a result says of them. `seen` counts the images that were left out because
        the weights trained on them. `groups` counts the clusters, and is None if every image is
        independent.
    """

    images: np.ndarray
    labels: np.ndarray
    clusters: np.ndarray
    rows: np.ndarray
    description: Json


@dataclasses.dataclass(frozen=True)
class Selection:
    """A whole split, its first `limit` images, or a `sample` of them.

    A sample has the classes' proportions, and is the same for every model, so models can be
    compared image by image.
    """

    split: str = "test"
    limit: int | None = None
    sample: int | None = None

    def __post_init__(self) -> None:
        if self.limit is not None:
            check_counts(limit=self.limit)
        if self.sample is not None:
            check_counts(sample=self.sample)
        if self.limit and self.sample:
            raise UserError("Give a limit or a sample, not both.")

    @property
    def name(self) -> str:
        """The part of a result's name that describes these images."""
        if self.sample:
            return f"{self.split}_sample{self.sample}"
        return f"{self.split}{self.limit or ''}"

    def take(self, opened: LoadedRun) -> Chosen:
        """The selected images of a run."""
        examples = opened.split(self.split)
        rows = choose_rows(examples.labels, self.limit, self.sample, what=f"the {self.split} split")
        if len(rows) < len(examples.labels):
            examples = examples.take(rows)
        clusters = opened.clusters(self.split)[rows]
        description = {
            "limit": self.limit,
            "sample": self.sample,
            "seen": opened.seen(self.split),
            "groups": count_groups(clusters),
        }
        return Chosen(*examples, clusters, rows, description)


def count_groups(clusters: np.ndarray) -> int | None:
    """The number of clusters, or None if each has only one image."""
    count = len(np.unique(clusters))
    return count if count < len(clusters) else None
