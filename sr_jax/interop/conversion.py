"""A model in the forms that other frameworks use: a PyTorch module, safetensors and StableHLO."""

import contextlib
import dataclasses
import functools
import importlib.util
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict
from jax import lax

from sr_jax import __version__, loading, parts
from sr_jax.errors import UserError
from sr_jax.interop.onnx_file import to_onnx
from sr_jax.kernels import platforms as tunings
from sr_jax.loading import Model
from sr_jax.runtime import console, storage
from sr_jax.types import Array, Json, PyTree

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def as_torch(model: Callable[[Array], Array]) -> Any:
    """A model as a `torch.nn.Module`, so that PyTorch's attack libraries run on it.

    JAX does the computing, with full float32 products. The module is always in inference mode, even
    after `train()`. It has first derivatives for its input, and none for the weights.

    Args:
      model: from `sr_jax.load`, or any JAX function from images [B, H, W, C] to scores [B, classes]
        that treats each image on its own.

    Returns:
      A module from float images [B, C, H, W] in [0, 1] to the model's log-probabilities [B,
      classes], which serve as logits. They have the images' type and device.

    Raises:
      UserError: if PyTorch is not installed.
    """
    if importlib.util.find_spec("torch") is None:
        raise UserError("as_torch needs PyTorch, which is not installed. Run `pip install torch`.")
    if not callable(model):
        raise UserError(f"as_torch takes a model, such as sr_jax.load(RUN), not {model!r}.")
    from sr_jax.interop.torch_module import JaxModule  # noqa: PLC0415  PyTorch is optional.

    return JaxModule(model).eval()


def to_safetensors(model: Model) -> bytes:
    """The weights and BatchNorm statistics as the content of a safetensors file.

    An array is named by its path in Flax's variables, such as `params/backbone/stem/kernel`, and
    keeps Flax's layout. The metadata has `network` (the attributes of `Classifier`), `image_shape`
    and `classes`, each as JSON.

    Example:
      >>> import safetensors.numpy, sr_jax
      >>> arrays = safetensors.numpy.load(to_safetensors(sr_jax.load("cifar10_avgpool")))
      >>> arrays["params/backbone/stem/kernel"].shape
      (3, 3, 3, 16)
    """
    variables = flatten_dict(model.variables, sep="/")
    arrays = {name: np.array(value, order="C") for name, value in variables.items()}
    all_fields = dataclasses.fields(model.network)
    fields = [field.name for field in all_fields if field.name not in ("parent", "name")]
    described = {
        "network": {name: getattr(model.network, name) for name in fields},
        "image_shape": model.image_shape,
        "classes": model.classes,
    }
    metadata = {name: json.dumps(value, default=_as_json) for name, value in described.items()}
    return safetensors.numpy.save(arrays, {**metadata, "format": "flax", "sr_jax": __version__})


def _as_json(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else parts.name_of(value)


def to_stablehlo(model: Model, platforms: Sequence[str] = _PLATFORMS) -> bytes:
    """The model with its weights as a serialised `jax.export.Exported`.

    It runs without this package.

    Args:
      model: from `sr_jax.load`.
      platforms: where it is to run, of `cpu`, `cuda`, `rocm` and `tpu`. None of them need be here.
        With several, the StableHLO function takes the platform's index first; `Exported.call`
        supplies that.

    Returns:
      Bytes for `jax.export.deserialize`. The function maps float32 images [B, H, W, C] in [0, 1],
      for any B from 1 up, to log-probabilities [B, classes].

    Example:
      >>> import jax, sr_jax
      >>> jax.export.deserialize(bytearray(to_stablehlo(sr_jax.load("cifar10_avgpool")))).out_avals
      (ShapedArray(float32[batch,10]),)
    """
    if not platforms or not set(platforms) <= set(_PLATFORMS):
        raise UserError(
            f"StableHLO's platforms are among {', '.join(_PLATFORMS)}, not {list(platforms)}."
        )
    network = model.network
    if network.implementation != "plain":
        # Pallas kernels are outside StableHLO's promise of compatibility.
        network = network.clone(implementation="fast")
    variables = jax.device_get(model.variables)

    def arranged_for(platform: str, variables: PyTree, images: Array) -> Any:
        with tunings.tracing_for(platform):
            return network.apply(variables, images)

    def log_probabilities(images: Array) -> Array:
        on_cpu = functools.partial(arranged_for, "cpu")
        on_accelerator = functools.partial(arranged_for, "gpu")
        return lax.platform_dependent(variables, images, cpu=on_cpu, default=on_accelerator)

    def one_at_a_time(images: Array) -> Array:
        return lax.map(lambda image: log_probabilities(image[None])[0], images)

    (batch,) = jax.export.symbolic_shape("batch")
    images = jax.ShapeDtypeStruct((batch, *model.image_shape), jnp.float32)
    distinct_platforms = tuple(dict.fromkeys(platforms))
    export = functools.partial(jax.export.export, platforms=distinct_platforms)
    with _without_source_paths():
        try:
            exported = export(jax.jit(log_probabilities))(images)
        except (TypeError, jax.errors.InconclusiveDimensionOperation):
            exported = export(jax.jit(one_at_a_time))(images)
            console.warn(
                "a part of this model needs the batch size as a number, so the file takes a "
                "batch one image at a time. Writing x.shape[0] for len(x) usually avoids that."
            )
    return bytes(exported.serialize())


@contextlib.contextmanager
def _without_source_paths() -> Iterator[None]:
    """Keeps this machine's file paths out of the export.

    By default, each operation names the file that made it.
    """
    option = "jax_traceback_in_locations_limit"
    before = jax.config.values[option]
    jax.config.update(option, 0)
    try:
        yield
    finally:
        jax.config.update(option, before)


_FORMATS: dict[str, Any] = {
    "onnx": to_onnx,
    "safetensors": to_safetensors,
    "stablehlo": to_stablehlo,
}


def convert(
    run: storage.PathLike,
    out: storage.PathLike,
    to: str,
    *,
    overwrite: bool = False,
    changes: Mapping[str, Any] | None = None,
    **options: Any,
) -> Json:
    """Writes a run's best weights as one file, whole or not at all. It needs no data.

    Args:
      run: its folder, or the name of a pretrained model.
      out: the file to write.
      to: `onnx`, `safetensors` or `stablehlo`.
      overwrite: replace `out` if it exists.
      changes: config fields that say how to compute, such as `{"model.dtype": "bfloat16"}`.
      **options: for `to_stablehlo`.

    Returns:
      `file`, `format`, `bytes`, `image_shape` and `classes`.
    """
    if to not in _FORMATS:
        raise UserError(f"There is no format {to!r}. Use one of: {', '.join(_FORMATS)}.")
    target = storage.locate(out)
    if target.is_dir():
        raise UserError(
            f"{out} is a folder. Name the file to write, such as {target / f'model.{to}'}."
        )
    if target.exists() and not overwrite:
        raise UserError(
            f"{out} already exists. Choose another name, or add --overwrite to replace it."
        )
    model = loading.open_model(run, changes or {})
    content = _FORMATS[to](model, **options)
    storage.write(target, content)
    return {
        "file": str(target),
        "format": to,
        "bytes": len(content),
        "image_shape": list(model.image_shape),
        "classes": list(model.classes),
    }
