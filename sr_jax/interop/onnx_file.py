"""A model as one ONNX file, which runs without JAX."""

import importlib.util
import json
from collections.abc import Callable
from typing import Any
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from sr_jax import __version__, kernels
from sr_jax.errors import UserError
from sr_jax.loading import Model
from sr_jax.runtime import phrases
from sr_jax.types import Array

_HOW_TO_PREPARE = (
    "Turn the picture upright by its EXIF tag. Scale white, which is `pixel_max` if that is not "
    "null, to 255, and round. Lay the picture on white if it is transparent, convert it to sRGB "
    "if it has another colour profile, and convert it to Pillow's `mode`. Bring it to `resize_to` "
    "(height, width) with Pillow's bilinear filter: by Image.resize if `resize` is stretch, "
    "ImageOps.fit if it is crop, and ImageOps.pad with black if it is pad. If `image_shape` is "
    "smaller, keep the centre. If it is larger, centre the picture on black. An odd row or column "
    "is cut or added at the bottom or the right. Divide by 255."
)
_TOLERANCE = 1e-3
"""How far a probability may be from JAX's. It is to catch a wrong translation, and not rounding."""


def to_onnx(model: Model) -> bytes:
    """The model with its weights as the content of an ONNX file. It needs the `onnx` extra.

    The input `images` is float32 [B, H, W, C] in [0, 1], for any B. The output `log_probabilities`
    is [B, classes]. The metadata has `classes`, `image_shape`, `mode`, `resize`, `resize_to` and
    `pixel_max`, and says in `preparation` how to use them. Each value is JSON.

    Raises:
      UserError: if the model cannot be converted, or the file does not give the model's scores.
    """
    if importlib.util.find_spec("jax2onnx") is None:
        raise UserError("ONNX needs the `onnx` extra. Run `pip install '.[onnx]'` in the checkout.")
    import jax2onnx  # noqa: PLC0415  It is optional.
    import onnx.helper  # noqa: PLC0415

    # Only the plain form consists of operations that ONNX has.
    network = model.network.clone(implementation="plain", dtype="float32", precision="default")
    variables = jax.device_get(model.variables)

    original_full = jnp.full

    def log_probabilities(images: Array) -> Any:
        # While it traces, jax2onnx replaces jnp.full by a function that refuses a symbolic batch.
        with (
            mock.patch.object(jnp, "full", original_full),
            mock.patch.object(kernels, "max_pool", _max_pool),
        ):
            return network.apply(variables, images)

    try:
        converted = jax2onnx.to_onnx(
            log_probabilities,
            [("B", *model.image_shape)],
            input_names=["images"],
            output_names=["log_probabilities"],
        )
        # jax2onnx notes wrong shapes for some broadcast products. A runtime infers them by itself.
        del converted.graph.value_info[:]
        onnx.helper.set_model_props(converted, _metadata(model))
        content = bytes(converted.SerializeToString())
        _require_same_scores(content, log_probabilities, model.image_shape)
    except Exception as error:
        # The user's own parts may use anything.
        reason = phrases.first_line(error).rstrip(".")
        raise UserError(
            f"This model cannot be written as ONNX: {reason}. Try --to=stablehlo."
        ) from error
    return content


def _max_pool(x: Array, size: int, stride: int, padding: int, plain: bool) -> Array:
    """`kernels.max_pool` in the one form that jax2onnx turns into a pooling over two axes."""
    margins = [(0, 0), (padding, padding), (padding, padding), (0, 0)]
    padded = jnp.pad(x, margins, constant_values=-jnp.inf)
    return nn.max_pool(padded, window_shape=(size, size), strides=(stride, stride))


def _metadata(model: Model) -> dict[str, str]:
    described = {
        "classes": model.classes,
        "image_shape": model.image_shape,
        "mode": {1: "L", 3: "RGB"}.get(model.image_shape[2]),
        "resize": model.resize,
        "resize_to": model.data_info.stored_shape[:2],
        "pixel_max": model.pixel_max,
        "preparation": _HOW_TO_PREPARE,
        "sr_jax": __version__,
    }
    return {name: json.dumps(value) for name, value in described.items()}


def _require_same_scores(
    content: bytes, log_probabilities: Callable[[Array], Array], image_shape: tuple[int, ...]
) -> None:
    """Runs the file on a few images, since jax2onnx can write one that is wrong."""
    import onnxruntime  # noqa: PLC0415  It comes with jax2onnx.

    images = np.random.default_rng(0).random((3, *image_shape), np.float32)
    with jax.default_matmul_precision("highest"):  # A GPU would otherwise round its products.
        expected = jax.jit(log_probabilities)(images)
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    (actual,) = session.run(None, {"images": images})
    difference = np.abs(np.exp(actual) - np.exp(expected)).max()
    if not difference <= _TOLERANCE:  # Written so, it refuses a NaN too.
        raise ValueError(f"ONNX Runtime's probabilities differ from JAX's by {difference:.2g}.")
