"""What several test files share."""

import contextlib
import io
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from sr_jax import config, main
from sr_jax.interop import weights
from sr_jax.models import Classifier
from sr_jax.runs import Run, checkpoints

ROOT = Path(__file__).parents[1]
GOLDEN = ROOT / "tests/golden"
TINY = {"model.backbone": "convnet", "model.channels": 4, "model.capsules": 4, "train.epochs": 2}
TRAINED = {"model.channels": 8, "train.epochs": 4}
"""Enough to get most digits right."""


def tiny_config(changes=None, name="digits_sr"):
    return config.load(name, {**TINY, **(changes or {})})


def flags(changes=None):
    return [f"--config.{name}={value}" for name, value in {**TINY, **(changes or {})}.items()]


class Finished(NamedTuple):
    code: int
    out: str
    err: str


def cli(*words):
    """Runs a command line in this process."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = main.run([str(word) for word in words])
    return Finished(code, out.getvalue(), err.getvalue())


def cli_json(*words):
    finished = cli(*words, "--json")
    assert finished.code == 0, finished.err
    return json.loads(finished.out)


def refusal(*words):
    """The message of a command that must exit 2."""
    finished = cli(*words)
    assert (finished.code, finished.out) == (2, ""), finished.err
    return finished.err[finished.err.index("error: ") :]


def start(*words, devices=1, python=("-m", "sr_jax.main"), **options):
    """Starts the command line as a process with simulated CPU devices."""
    env = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    command = [sys.executable, *python, *map(str, words)]
    return subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


def finish(process, code=0):
    try:
        out, err = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == code, err
    assert "Traceback" not in err, err
    return Finished(process.returncode, out, err)


def kill_when(process, condition):
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)
    process.kill()
    process.communicate()


def last_state(workdir):
    folder = Run(workdir).checkpoints
    return checkpoints.restore(folder, checkpoints.epochs(folder)[-1])


def untimed_metrics(workdir):
    return [
        {key: value for key, value in row.items() if "seconds" not in key}
        for row in Run(workdir).metrics()
    ]


def markdown_cells(table):
    """The header and the rows of a Markdown table, as lists of cells."""
    lines = [line.split("|")[1:-1] for line in table.splitlines()]
    header, _, *rows = [[cell.strip() for cell in line] for line in lines]
    return header, rows


def assert_close(actual, expected, tolerance):
    """Each array agrees to `tolerance` of its largest entry."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, a), e in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        assert np.shape(a) == np.shape(e)
        bound = tolerance * np.abs(e).max(initial=0)
        np.testing.assert_allclose(
            a, e, rtol=0, atol=bound, equal_nan=False, err_msg=jax.tree_util.keystr(path)
        )


def golden_network(name, implementation="fast", dtype=np.float64):
    """(the file, its meta, the network, its variables)."""
    file = np.load(GOLDEN / f"networks/{name}.npz")
    meta = json.loads(str(file["meta"]))
    state = {
        key.removeprefix("state/"): file[key].astype(dtype)
        for key in file
        if key.startswith("state/")
    }
    fields = {key: meta[key] for key in ("backbone", "head", "depth", "capsules", "channels")}
    network = Classifier(
        meta["classes"],
        tuple(meta["mean"]),
        tuple(meta["std"]),
        implementation=implementation,
        precision="highest",
        **fields,
    )
    shape = file["images"].shape[1:]
    network = network.clone(first_stride=weights.first_stride(state, network, shape))
    return file, meta, network, weights.to_variables(state, network, shape)
