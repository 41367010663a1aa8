"""`sr-jax import`. The two real checkpoints are in test_golden.py."""

import collections
import dataclasses
import io
import os
import pickle
import sys
import types
import zipfile
from unittest import mock

import numpy as np
import pytest

import sr_jax
from sr_jax.data import builtin
from tests.support import GOLDEN, assert_close, cli_json, golden_network, refusal


def save_as_torch_does(path, content):
    """Writes PyTorch's zip format, with each array as a float32 tensor."""
    torch, utils, storages = types.ModuleType("torch"), types.ModuleType("torch._utils"), []
    torch.FloatStorage = type("FloatStorage", (), {"__module__": "torch"})
    utils._rebuild_tensor_v2 = type("_rebuild_tensor_v2", (), {"__module__": "torch._utils"})

    class Writer(pickle.Pickler):
        def persistent_id(self, value):
            if isinstance(value, memoryview):
                storages.append(value)
                return "storage", torch.FloatStorage, str(len(storages) - 1), "cpu", len(value)

        def reducer_override(self, value):
            if not isinstance(value, np.ndarray):
                return NotImplemented
            value = value.astype(np.float32, order="C")
            strides = tuple(stride // 4 for stride in value.strides)
            return utils._rebuild_tensor_v2, (
                value.ravel().data,
                0,
                value.shape,
                strides,
                False,
                {},
            )

    pickled = io.BytesIO()
    with mock.patch.dict(sys.modules, {"torch": torch, "torch._utils": utils}):
        Writer(pickled, 2).dump(content)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", pickled.getvalue())
        for key, storage in enumerate(storages):
            archive.writestr(f"archive/data/{key}", bytes(storage))
    return path


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    """A stride-1 SR-2 of the release, as several GPUs leave it; and the flags that fit it."""
    file, meta, _, _ = golden_network("convnet_self_2")
    real = builtin.SETS["smallnorb"]
    three_classes = dataclasses.replace(
        real, info=dataclasses.replace(real.info, classes=tuple("abc"))
    )
    monkeypatch.setitem(builtin.SETS, "smallnorb", three_classes)
    state = collections.OrderedDict(
        (f"module.{k[6:]}", file[k]) for k in file if k.startswith("state/")
    )
    path = save_as_torch_does(tmp_path / "x_model_best.pth.tar", {"epoch": 3, "model_state": state})
    fits = [f"--config.model.{key}={meta[key]}" for key in ("depth", "capsules", "channels")]
    return ["import", path, "--config=smallnorb_sr", f"--workdir={tmp_path / 'run'}", *fits]


def test_the_releases_stride_and_prefix_are_understood(checkpoint):
    file = np.load(GOLDEN / "networks/convnet_self_2.npz")
    model = sr_jax.load(cli_json(*checkpoint)["workdir"], precision="highest")
    assert_close(np.asarray(model(file["images"] / np.float32(255))), file["eval/log_probs"], 1e-4)
    assert "imported checkpoint" in refusal(*checkpoint[2:], "--config.model.first_stride=1")


@pytest.mark.parametrize(
    "flag",
    [
        "model.head=em",
        "model.capsules=7",
        "model.depth=1",
        "model.backbone=resnet20",
        "model.channels=5",
    ],
)
def test_a_misfit_names_the_field(checkpoint, tmp_path, flag):
    assert flag.partition("=")[0] in refusal(*checkpoint, f"--config.{flag}")
    assert not (tmp_path / "run").exists()


def test_a_truncated_checkpoint(checkpoint):
    checkpoint[1].write_bytes(checkpoint[1].read_bytes()[:-100])
    assert "cannot be read as a PyTorch checkpoint" in refusal(*checkpoint)


def test_an_error_without_a_message_is_named_by_its_kind(checkpoint):
    checkpoint[1].write_bytes(b"\x80\x04\x8e" + (2**62).to_bytes(8, "little"))
    assert "checkpoint: MemoryError." in refusal(*checkpoint)


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_checkpoint_cannot_run_code(checkpoint, tmp_path, is_zip):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    if is_zip:
        save_as_torch_does(checkpoint[1], {"model_state": Payload()})
    else:
        checkpoint[1].write_bytes(pickle.dumps(Payload()))
    assert "mkdir" in refusal(*checkpoint)
    assert not (tmp_path / "ran").exists()
