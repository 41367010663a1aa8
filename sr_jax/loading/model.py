"""A trained network as a function of images."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sr_jax import parts
from sr_jax.data import DataInfo, read_pictures
from sr_jax.errors import UserError
from sr_jax.kernels import platforms
from sr_jax.models import Classifier
from sr_jax.models.classifier import variables_of
from sr_jax.numerics import to_unit
from sr_jax.routing.base import RECORDED
from sr_jax.runs import best_weights
from sr_jax.runtime import storage
from sr_jax.types import Array, PyTree

_SLACK = 0.75
"""How far outside [0, 1] a pixel may be.

It is more than attacks and noise add, and less than standardising does.
"""
_USUAL_BATCH = 64


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["variables"],
    meta_fields=[
        "network",
        "image_shape",
        "classes",
        "batch_size",
        "stored_shape",
        "pixel_max",
        "resize",
        "code",
    ],
)
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model:
    """Images in [0, 1] -> log-probabilities, in inference mode.

    It works under `jit`, `grad` and `vmap`.

    It is a pytree, so passing it to a jitted function does not turn its weights into constants.

    Attributes:
      variables: Flax's `params` and `batch_stats`.
      network: the Flax module, which standardises the images itself.
      image_shape: (H, W, C).
      classes: their names, by label.
      batch_size: how many images the commands give it at once.
      stored_shape: (H, W, C) to which a picture is resized before it is cropped or put on a canvas,
          if it is.
      pixel_max: the value of white in a picture file, if the run had a `data.pixel_max`.
      resize: the run's `data.resize`.
      code: a digest of each part of the network that is the user's own.

    Example:
      >>> import sr_jax
      >>> model = sr_jax.load("cifar10_sr1")
      >>> jax.eval_shape(model, jnp.zeros((2, *model.image_shape))).shape
      (2, 10)
    """

    variables: PyTree
    network: Classifier
    image_shape: tuple[int, ...]
    classes: tuple[str, ...]
    batch_size: int = _USUAL_BATCH
    stored_shape: tuple[int, ...] | None = None
    pixel_max: float | None = None
    resize: str = "stretch"
    code: Mapping[str, str] = parts.NO_ARGUMENTS

    @classmethod
    def of(
        cls,
        network: Classifier,
        info: DataInfo,
        state: PyTree,
        train_batch_size: int = _USUAL_BATCH,
        code: Mapping[str, str] = parts.NO_ARGUMENTS,
    ) -> "Model":
        """The `network` with the weights in `state`, for the data that `info` describes."""
        # A run that had to train on small batches would not fit large ones now.
        share = min(train_batch_size / _USUAL_BATCH, 1)
        batch_size = max(1, int(share * platforms.tuning().inference_batch))
        network = network.clone(axis_name=None)
        # The kernels are checked only at the shapes of the train step.
        if network.implementation == "pallas":
            network = network.clone(implementation="fast")
        variables = jax.device_put(variables_of(state))
        return cls(
            variables,
            network,
            info.shape,
            info.classes,
            batch_size,
            info.stored_shape,
            info.pixel_max,
            info.resize,
            parts.hashable(code),
        )

    def __repr__(self) -> str:
        network = self.network
        kind = type(network).__name__
        if isinstance(network, Classifier):
            kind = f"{parts.name_of(network.backbone)}, head={parts.name_of(network.head)}"
        return f"Model({kind}, images={self.image_shape}, classes={len(self.classes)})"

    def __call__(self, images: Any) -> Array:
        """Float [B, H, W, C] -> [B, classes]; or one image, [H, W, C] -> [classes]."""
        if jnp.ndim(images) == 3 and jnp.shape(images) == self.image_shape:
            return self(images[None])[0]
        return log_probs(self, self._checked(images))

    @property
    def data_info(self) -> DataInfo:
        """How its pictures are read."""
        stored_size = self.stored_shape and self.stored_shape[:2]
        return DataInfo(
            self.image_shape,
            self.classes,
            stored_size=stored_size,
            pixel_max=self.pixel_max,
            resize=self.resize,
        )

    def read(self, *files: storage.PathLike) -> np.ndarray:
        """Reads image files as the training images were read: float [N, H, W, C] in [0, 1]."""
        return np.asarray(to_unit(read_pictures(files, self.data_info)))

    @property
    def has_capsules(self) -> bool:
        """Whether the head routes."""
        return isinstance(self.network, Classifier) and bool(self.network.plan)

    def routing(self, images: Any) -> dict[str, dict[str, Array]]:
        """What each capsule layer did, in order: `primary`, `conv_caps0`, ... and `classes`.

        Each has `activation`, [B, H, W, M], and `pose`, [B, H, W, M, D]. A ConvCaps also has
        `coefficients`, [B, H, W, N, M]. `classes` has `activation`, [B, M], and `coefficients`, [B,
        N, M]. This runs the plain form, which holds every vote, so give it few images. A CNN head
        has no layers to show.
        """
        return dict(_recorded(self, self._checked(images)).items()) if self.has_capsules else {}

    def features(self, images: Any) -> Array:
        """The backbone's map, [B, H', W', C'], of float images [B, H, W, C]."""
        return _apply(self, "features", self._checked(images))

    def poses(self, images: Any) -> Array:
        """The class capsules' poses, [B, classes, D], of float images [B, H, W, C].

        Self-routing's class layer has no transforms unless it was trained with a decoder. Without
        them, a class's pose is the mean of the children's poses, weighted as they are routed to it.
        """
        _, poses = _apply(self, "log_scores_and_poses", self._checked(images))
        return poses

    def decode(self, poses: Any, labels: Any) -> Array:
        """The images [B, H, W, C] in [0, 1] that the decoder of `train.reconstruction` draws.

        Args:
          poses: [B, classes, D], as `poses` gives them, changed or not.
          labels: integers [B]: the class whose pose each image is drawn from.
        """
        poses, labels = jnp.asarray(poses), jnp.asarray(labels)
        classes, pose_size = len(self.classes), self.network.pose_size
        if self.has_capsules:
            pose_size = self.network.plan[-1].pose_size or pose_size
        if poses.shape[1:] != (classes, pose_size):
            raise UserError(
                f"The decoder takes poses [B, {classes}, {pose_size}], not {list(poses.shape)}."
            )
        if labels.shape != poses.shape[:1] or not jnp.issubdtype(labels.dtype, jnp.integer):
            raise UserError(
                f"labels must be one integer for each pose, not {labels.dtype} "
                f"{list(labels.shape)}."
            )
        if _is_concrete(labels) and not np.isin(labels, range(classes)).all():
            raise UserError(f"labels must be from 0 to {classes - 1}.")
        return _apply(self, "decode", poses, labels)

    def vote_surrogate(self) -> Callable[[Array], Array] | None:
        """The vote attack's function of images, which skips the class layer's routing.

        None if the head has none.
        """
        if not self.has_capsules:
            return None
        surrogate = jax.tree_util.Partial(_vote_log_probs, self)
        try:
            jax.eval_shape(surrogate, jax.ShapeDtypeStruct((1, *self.image_shape), jnp.float32))
        except NotImplementedError:
            return None
        return surrogate

    def fingerprint(self) -> str:
        """A digest of the weights."""
        return best_weights.fingerprint(self.variables)

    def _checked(self, images: Any) -> Array:
        images = jnp.asarray(images)
        if images.shape[1:] != self.image_shape or images.shape[0] == 0:
            sides = ", ".join(map(str, self.image_shape))
            raise UserError(f"The model takes images [B, {sides}], not {list(images.shape)}.")
        if not jnp.issubdtype(images.dtype, jnp.floating):
            raise UserError(
                f"The model takes float pixels in [0, 1], not {images.dtype}. Divide by 255."
            )
        if _is_concrete(images):
            pixels = np.asarray(images)
            low, high = float(pixels.min()), float(pixels.max())
            if low < -_SLACK or high > 1 + _SLACK:
                raise UserError(
                    f"The model takes pixels in [0, 1], and these span {low:.3g} to {high:.3g}. "
                    "Divide by 255, and leave standardising to the model."
                )
        return images


def _is_concrete(x: Array) -> bool:
    return not isinstance(x, jax.core.Tracer) and x.is_fully_addressable


@functools.partial(jax.jit, static_argnums=1)
def _apply(model: Model, method: str, *inputs: Array) -> Any:
    return model.network.apply(model.variables, *inputs, method=method)


@jax.jit
def log_probs(model: Model, images: Array) -> Any:
    """`model(images)` without the check of the pixels, which waits for the device."""
    return model.network.apply(model.variables, images)


def _vote_log_probs(model: Model, images: Array) -> Array:
    logits: Any = model.network.apply(model.variables, images, votes_only=True, method="log_scores")
    return jax.nn.log_softmax(logits)


@jax.jit
def _recorded(model: Model, images: Array) -> Any:
    _, collections_written = model.network.apply(model.variables, images, mutable=[RECORDED])
    head = collections_written[RECORDED]["head"]
    layers = collections.OrderedDict()  # JAX would sort the keys of a plain dict.
    for layer in model.network.plan:
        recorded = dict(head[layer.name])
        coefficients = recorded.pop("routing", {}).get("coefficients")
        if coefficients is not None:  # A ConvCaps has routed one row for each window.
            grid = recorded["activation"].shape[:-1]
            recorded["coefficients"] = coefficients.reshape(*grid, *coefficients.shape[1:])
        layers[layer.name] = recorded
    return layers
