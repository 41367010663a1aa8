"""The record of the images and groups that a model's weights have trained on."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from sr_jax.data import near_copies
from sr_jax.data.identity import NO_KEY


class Known(NamedTuple):
    """A set of images, by which their copies, variants and groups are recognised.

    Attributes:
      keys: uint64, sorted: those of the images' pixels and names.
      groups: uint64, sorted.
      signatures: int8 [N, S], for `near_copies`.
    """

    keys: np.ndarray = np.zeros(0, np.uint64)
    groups: np.ndarray = np.zeros(0, np.uint64)
    signatures: np.ndarray = np.zeros((0, near_copies.SIZE), np.int8)

    @classmethod
    def of(cls, identities: np.ndarray) -> "Known":
        """The set of the images with these identities."""
        # A variant is also known by the complement of its origin's key, which is what an original
        # looks for. So two files that only share a name never match.
        as_variants = ~identities["origin"][identities["is_variant"]]
        keys = np.concatenate(
            [identities["stored"], identities["original"], identities["origin"], as_variants]
        )
        no_key = np.array([NO_KEY], np.uint64)
        return cls(
            keys=np.setdiff1d(keys, no_key),
            groups=np.setdiff1d(identities["group"], no_key),
            signatures=np.unique(identities["signature"], axis=0),
        )

    @property
    def has_only_keys(self) -> bool:
        """Whether the set knows its images' exact copies, but not their near copies or groups."""
        return bool(len(self.keys)) and not len(self.signatures)

    def union(self, other: "Known") -> "Known":
        """The images that are in either set."""
        return Known(
            keys=np.union1d(self.keys, other.keys),
            groups=np.union1d(self.groups, other.groups),
            signatures=np.unique(np.concatenate([self.signatures, other.signatures]), axis=0),
        )

    def has_copy_of(self, identities: np.ndarray) -> np.ndarray:
        """bool [N]: whether the set has an image with the very same pixels."""
        return np.isin(identities["stored"], self.keys) | np.isin(identities["original"], self.keys)

    def has_relative_of(self, identities: np.ndarray) -> np.ndarray:
        """bool [N]: whether the set has a copy, near copy or variant, or an image of its group."""
        origins = np.where(identities["is_variant"], identities["origin"], ~identities["origin"])
        return (
            self.has_copy_of(identities)
            | np.isin(origins, self.keys)
            | np.isin(identities["group"], self.groups)
            | near_copies.are_among(identities["signature"], self.signatures)
        )


class TrainedImages(NamedTuple):
    """What a run's weights have trained on.

    Attributes:
      own: the run's training split.
      inherited: what the weights had trained on before the run began.
      is_complete: false if the training images of one of those earlier runs are unknown.
    """

    own: Known = Known()
    inherited: Known = Known()
    is_complete: bool = True

    @property
    def everything(self) -> Known:
        """The run's own images and the inherited ones."""
        return self.own.union(self.inherited)

    def handed_on(self) -> "TrainedImages":
        """The record that a run inherits if it starts from these weights."""
        return TrainedImages(Known(), self.everything, self.is_complete)

    def as_arrays(self) -> dict[str, np.ndarray]:
        """The arrays to store."""
        arrays = {"is_complete": np.array(self.is_complete)}
        for name, known in (("own", self.own), ("inherited", self.inherited)):
            arrays |= {
                name: known.keys,
                f"{name}_groups": known.groups,
                f"{name}_signatures": known.signatures,
            }
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "TrainedImages":
        """Undoes `as_arrays`."""

        def known(name: str) -> Known:
            return Known(arrays[name], arrays[f"{name}_groups"], arrays[f"{name}_signatures"])

        return cls(known("own"), known("inherited"), bool(arrays["is_complete"]))


UNKNOWN = TrainedImages(is_complete=False)
