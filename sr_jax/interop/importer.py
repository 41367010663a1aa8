"""Makes a run of a checkpoint of the authors' code."""

from pathlib import Path

import numpy as np

from sr_jax import config as configs
from sr_jax import data
from sr_jax.config import Config, parts
from sr_jax.config.fields import POOLING_HEADS
from sr_jax.data.builtin import SETS
from sr_jax.errors import UserError
from sr_jax.interop import torch_file, weights
from sr_jax.models.classifier import count
from sr_jax.runs import checkpoints
from sr_jax.runs.folder import Run, environment_of
from sr_jax.runs.model import Model
from sr_jax.runs.resolve import network_of, resolve, with_given_statistics
from sr_jax.runtime import console, parallel, storage
from sr_jax.types import Json


def import_checkpoint(file: storage.PathLike, config: Config, workdir: storage.PathLike) -> Json:
    """Writes a run that can be scored, attacked and fine-tuned from.

    For the paper's data sets, it needs no data.
    """
    config, run = resolve(config), Run(workdir)
    if parts.is_timm(config.model.backbone):
        raise UserError(
            "`import` reads checkpoints of the authors' code, and that has none of timm's "
            "backbones."
        )
    if config.model.layers:
        raise UserError(
            "`import` reads the authors' ResNets and their 7-layer CNN, which need no model.layers."
        )
    state = {
        name: value.astype(np.float32) for name, value in torch_file.read_state(Path(file)).items()
    }
    if broken := [name for name, value in state.items() if not np.isfinite(value).all()]:
        raise UserError(
            f"{file} has values that are not finite in {broken[0]}: that training had diverged."
        )
    known = data.open_source(config).info if config.data.name in SETS else None
    info = with_given_statistics(config, known if known and known.mean else data.load(config).info)
    stride = weights.first_stride(state, network_of(config, info), info.shape)
    if stride != config.model.first_stride:
        console.say(
            f"The checkpoint's first ConvCaps has stride {stride}; the run sets "
            "model.first_stride to that."
        )
        config = configs.with_values(config, {"model.first_stride": stride})
    variables = weights.to_variables(state, network_of(config, info), info.shape)
    if config.model.head in POOLING_HEADS:
        console.say(
            f"AvgPool and MaxPool checkpoints look alike; this one is taken as {config.model.head}."
        )
    fingerprint = Model.of(config, info, variables).fingerprint()
    with run.lock():
        if run.exists() and (
            run.status()["state"] != "imported" or checkpoints.epochs(run.checkpoints)
        ):
            run.require_same(config)
            if run.status().get("weights") != fingerprint:
                raise UserError(f"{run.path} already holds another run. Choose another --workdir.")
        else:
            run.set_status("imported", source=Path(file).name, weights=fingerprint)
            run.create(config, info, environment_of(parallel.DeviceGroup.of()))
            checkpoints.save(run.checkpoints, 0, variables)
    return {"workdir": str(run.path), "parameters": count(variables["params"])}
