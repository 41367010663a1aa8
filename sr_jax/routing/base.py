"""The contract that every routing algorithm keeps."""

import dataclasses
import inspect
import math
from collections.abc import Callable
from typing import Any, ClassVar

import chex
import flax.linen as nn
import jax.numpy as jnp

from sr_jax.errors import UserError
from sr_jax.numerics import safe_log, squash, squashed_length
from sr_jax.types import Array, Capsules

RECORDED = "routing"
"""The Flax collection that receives coefficients and activations when a caller makes it mutable."""
LOSSES = "losses"
"""The Flax collection into which any part may sow a loss.

Training adds its mean to the loss, and logs it by name.
"""


@dataclasses.dataclass(frozen=True)
class Quick:
    """How the `quick` recipe trains a head.

    Attributes:
      optimizer: `sgd` or `adamw`.
      learning_rate: the peak learning rate.
      class_rate: the class layer's learning rate, as a multiple of `learning_rate`.
      class_rate_per_child: is added to `class_rate` for each child of the class layer. A layer that
        averages over N children gives each weight only 1/N of a gradient, and needs a larger rate.
      logit_scale: the `model.logit_scale` of the `modern` recipe, which also uses the other
        attributes.
    """

    optimizer: str = "sgd"
    learning_rate: float = 0.1
    class_rate: float = 1.0
    class_rate_per_child: float = 0.0
    logit_scale: float | None = None


class Routing(nn.Module):
    """Maps N children to M parents, and knows nothing of images.

    A subclass writes `__call__` under `@nn.compact`, sets the traits that differ from the defaults,
    and passes its coefficients to `record`. `sr_jax.routing.conformance.check` tests the rest of
    the contract.

    `__call__`, `log_activation` and `class_pose` may declare a second argument, `train`. While it
    is true, the routing may draw from the `dropout` stream and update `batch_stats`. It may sow a
    loss into the collection `losses`.

    Attributes:
      parents: M.
      pose_size: D, the entries of a parent's pose.
      is_class_layer: only the activations are used, so the pose may be left with no entries.
      iterations: for algorithms that iterate.
      implementation: `plain`, `fast` or `pallas`. An algorithm with one form ignores it.
      init_scheme: `he`, `convnet` (the authors' weights for that backbone) or `quick`. An algorithm
        with one way to start ignores it.
      dtype: what matrix products may round their operands to. Poses and activations are never
        narrower than float32.
      shared_over: (rows, columns) of the children's map, if all its positions are to share their
        weights.

    Traits:
      squashes: an activation is the length of a squashed pose, so PrimaryCaps squashes its poses
        and has no convolution for activations. `squashed_capsules` says how.
      has_activations: if not, PrimaryCaps has no convolution for them, and every activation below
        the class layer is 1.
      coefficients_sum_to_one: each child's recorded coefficients do, over the parents.
      can_share: it follows `shared_over`, by taking its weights from `child_param` and adding
        `coordinate_offsets` to its votes.
      wants_batch_norm: ConvCaps normalises the poses that this algorithm returns.
      class_layer_has_pose: as a class layer it still votes for poses. If not, a model with a
        decoder builds its last layer as a hidden one.
      viewpoint_loss: the loss on smallNORB, where the paper gives each algorithm its original one.
      quick: how the `quick` recipe trains it.
    """

    parents: int
    pose_size: int = 16
    is_class_layer: bool = False
    iterations: int = 3
    implementation: str = "fast"
    init_scheme: str = "he"
    dtype: Any = None
    shared_over: tuple[int, int] | None = dataclasses.field(default=None, kw_only=True)

    squashes: ClassVar[bool] = False
    has_activations: ClassVar[bool] = True
    coefficients_sum_to_one: ClassVar[bool] = True
    can_share: ClassVar[bool] = False
    wants_batch_norm: ClassVar[bool] = True
    class_layer_has_pose: ClassVar[bool] = True
    viewpoint_loss: ClassVar[str] = "cross_entropy"
    quick: ClassVar[Quick] = Quick()

    def __call__(self, children: Capsules) -> Capsules:
        """Pose [B, N, C] and activation [B, N] -> pose [B, M, D] and activation [B, M]."""
        raise NotImplementedError(
            f"{type(self).__name__} must define __call__(children) -> Capsules"
        )

    def log_activation(self, children: Capsules, train: bool = False) -> Array:
        """log a' [B, M], which the class layer calls. Override it if a' can fall below 1e-30."""
        return safe_log(call(self.__call__, children, train).activation)

    def class_pose(self, children: Capsules, train: bool = False) -> Array:
        """u' [B, M, D] of the class layer, for a decoder and `Model.poses`.

        Override it if that layer gives none.
        """
        return call(self.__call__, children, train).pose

    def vote_logits(self, children: Capsules) -> Array:
        """Class logits [B, M] that skip the routing, for the vote attack (Gu et al. 2021).

        Optional.
        """
        raise NotImplementedError(f"{type(self).__name__} has no vote_logits")

    @staticmethod
    def squashed_capsules(s: Array) -> Capsules:
        """Poses [..., D] -> squashed poses and their lengths, for a routing that `squashes`."""
        return Capsules(squash(s), squashed_length(s))

    @property
    def shared_positions(self) -> int:
        """The number of positions that share one set of weights."""
        return math.prod(self.shared_over or ())

    def child_param(
        self, name: str, initialiser: Callable[..., Array], shape: tuple[int, ...]
    ) -> Array:
        """Like `self.param`, for weights [N, ...].

        With `shared_over`, one position's are stored and repeated.
        """
        stored = self.param(
            name, lambda key: initialiser(key, shape)[: shape[0] // self.shared_positions]
        )
        return jnp.concatenate([stored] * self.shared_positions)

    def coordinate_offsets(self, children: int) -> Array | None:
        """Coordinate addition: what to add to each child's votes, [N, D].

        It is None without `shared_over`.

        Entries 0 and 1 are the child's column and row, on a map that spans −½ to ½. The other
        entries are 0.
        """
        if not self.shared_over:
            return None
        rows, columns = jnp.meshgrid(
            *((jnp.arange(n) + 0.5) / n - 0.5 for n in self.shared_over), indexing="ij"
        )
        places = jnp.stack([columns.ravel(), rows.ravel()], axis=1).repeat(
            children // self.shared_positions, axis=0
        )
        return jnp.pad(places, [(0, 0), (0, self.pose_size)])[:, : self.pose_size].astype(
            jnp.float32
        )

    @property
    def recording(self) -> bool:
        """Whether the caller asked for the coefficients."""
        return self.is_mutable_collection(RECORDED) and not self.is_initializing()

    @property
    def plain(self) -> bool:
        """Whether to run the plain form.

        Only it has the coefficients at hand, so recording uses it too.
        """
        return self.implementation == "plain" or self.recording

    def record(self, coefficients: Array) -> None:
        """Offers the last coefficients [B, N, M] to a caller who asked."""
        if self.recording:
            self.put_variable(RECORDED, "coefficients", coefficients)

    def sizes(self, children: Capsules) -> tuple[int, int]:
        """(N, C), once the shapes are checked."""
        chex.assert_rank(children.pose, 3)
        chex.assert_shape(children.activation, children.pose.shape[:2])
        return children.pose.shape[1], children.pose.shape[2]

    def matrix_side(self, children: Capsules) -> int:
        """P, for a routing whose poses are P×P matrices. It refuses other sizes."""
        c = self.sizes(children)[1]
        if not c == self.pose_size == math.isqrt(c) ** 2:
            raise UserError(
                f"{type(self).__name__} needs square poses of one size, such as a model.pose_size "
                f"of 9 or 16, not {c} entries in and {self.pose_size} out."
            )
        return math.isqrt(c)


def takes_train(method: Callable[..., Any]) -> bool:
    """Whether a routing's method declares the argument `train`."""
    return "train" in inspect.signature(method).parameters


def call(method: Callable[..., Any], children: Capsules, train: bool) -> Any:
    """Calls a routing's method, and passes `train` on if the method declares it."""
    return method(children, train=train) if takes_train(method) else method(children)
