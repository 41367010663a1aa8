"""A model as one ONNX file, which runs without JAX."""

import importlib.util
import json

import jax

from sr_jax import __version__
from sr_jax.errors import UserError
from sr_jax.loading import Model
from sr_jax.runtime import phrases
from sr_jax.types import Array

_HOW_TO_PREPARE = (
    "Turn the picture upright, lay it on white if it is transparent, and convert it to `mode`. "
    "If `pixel_max` is not null, scale that value to 255. Bring it to `resize_to` (height, "
    "width) with Pillow's bilinear filter: by Image.resize if `resize` is stretch, ImageOps.fit "
    "if it is crop, and ImageOps.pad with black if it is pad. If `image_shape` is smaller, keep "
    "the centre. If it is larger, centre the picture on black. Divide by 255."
)


def to_onnx(model: Model) -> bytes:
    """The model with its weights as the content of an ONNX file. It needs the `onnx` extra.

    The input `images` is float32 [B, H, W, C] in [0, 1], for any B. The output `log_probabilities`
    is [B, classes]. The metadata has `classes`, `image_shape`, `mode`, `resize`, `resize_to` and
    `pixel_max` as JSON, and says in `preparation` how to use them.
    """
    if importlib.util.find_spec("jax2onnx") is None:
        raise UserError("ONNX needs the `onnx` extra. Run `pip install '.[onnx]'` in the checkout.")
    import jax2onnx  # noqa: PLC0415  It is optional.
    import onnx.helper  # noqa: PLC0415

    # Only the plain form consists of operations that ONNX has.
    network = model.network.clone(implementation="plain", dtype="float32", precision="default")
    variables = jax.device_get(model.variables)

    def log_probabilities(images: Array) -> object:
        return network.apply(variables, images)

    try:
        converted = jax2onnx.to_onnx(
            log_probabilities,
            [("B", *model.image_shape)],
            input_names=["images"],
            output_names=["log_probabilities"],
        )
    except Exception as error:  # The user's own parts may use anything.
        raise UserError(
            f"This model cannot be written as ONNX: {phrases.first_line(error)} Try --to=stablehlo."
        ) from error

    described = {
        "classes": model.classes,
        "image_shape": model.image_shape,
        "mode": {1: "L", 3: "RGB"}.get(model.image_shape[2]),
        "resize": model.resize,
        "resize_to": model.data_info.stored_shape[:2],
        "pixel_max": model.pixel_max,
    }
    metadata = {name: json.dumps(value) for name, value in described.items()}
    onnx.helper.set_model_props(
        converted, {**metadata, "preparation": _HOW_TO_PREPARE, "sr_jax": __version__}
    )
    return bytes(converted.SerializeToString())
