"""Compiles a program for a GPU that this machine need not have, and counts what the program would
do.

It needs JAX's CUDA plug-in, which `make census` installs in a folder of its own. Nothing is
autotuned and nothing runs.
"""

import collections
import functools
import importlib.util
import math
import mmap
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
from jax.experimental import topologies

from sr_jax.kernels import platforms

PLUGIN = Path(os.environ.get("SR_JAX_CUDA_PLUGIN") or Path(__file__).parents[2] / ".cuda-plugin")
CARDS = {
    "h100": "NVIDIA H100 80GB HBM3",
    "a100": "NVIDIA A100-SXM4-80GB",
    "a6000": "NVIDIA RTX A6000",
    "b200": "NVIDIA B200",
    "rtx6000pro": "NVIDIA RTX PRO 6000 Blackwell",
}
# These skip optimising the machine code of XLA's own operations, which is not counted. They do not
# affect Pallas.
_QUICKLY = {"xla_backend_optimization_level": 0, "xla_gpu_disable_gpuasm_optimizations": True}
_BYTES = {
    "f64": 8,
    "s64": 8,
    "u64": 8,
    "f32": 4,
    "s32": 4,
    "u32": 4,
    "bf16": 2,
    "f16": 2,
    "u8": 1,
    "s8": 1,
    "pred": 1,
}
_LINE = re.compile(r"\s*(ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)")
_FREE = {
    "parameter",
    "constant",
    "bitcast",
    "tuple",
    "get-tuple-element",
    "partition-id",
    "replica-id",
}
_PARTIAL = {"slice", "dynamic-slice", "gather"}
Op = collections.namedtuple("Op", "name bytes kind operands rest is_root")


@functools.cache
def device(card: str) -> Any:
    """One of `CARDS`, as a device that can only compile.

    Call this before anything starts JAX or imports Pallas.

    A process can compile Pallas kernels for one card only.
    """
    sys.path.append(str(PLUGIN))
    jax.config.update("jax_platforms", "cpu")
    # A cached program comes without the assembler's report.
    jax.config.update("jax_enable_compilation_cache", False)
    os.environ["MOSAIC_GPU_DUMP_PTXAS"] = "1"
    found = importlib.util.find_spec("jax_plugins") and importlib.util.find_spec(
        "jax_plugins.xla_cuda13"
    )
    if not found:
        sys.exit(f"error: JAX's CUDA plug-in is not in {PLUGIN}. `make census` installs it.")
    # The plug-in holds a description of each common card, and offers no other way to it.
    library = Path(found.origin).with_name("xla_cuda_plugin.so")
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        at = data.find(f'device_description_str: "{CARDS[card]}"'.encode())
        description = data[data.rfind(b"\0", 0, at) + 1 : data.find(b"\0", at)].decode()
    # Mosaic GPU writes code for sm_120a, and this card's description names plain sm_120.
    if card == "rtx6000pro":
        description = description.replace(
            "feature_extension: NONE", "feature_extension: ACCELERATED_FEATURES"
        )
    jax.devices()  # Registers the plug-in.
    return topologies.get_topology_desc(
        card, "cuda", target_config=description, topology="1x1x1"
    ).devices[0]


def compile_for(card: str, jitted: Any, *shapes: Any) -> tuple[Any, Any, str]:
    """The jaxpr, the compiled program, and the report of ptxas on its Pallas kernels."""
    # Mosaic GPU compiles for the default device.
    with platforms.tracing_for("gpu"), jax.default_device(device(card)):
        traced = jitted.trace(*shapes)
        lowered = traced.lower()
    saved = os.dup(1)
    with tempfile.TemporaryFile("w+") as report:
        os.dup2(report.fileno(), 1)  # Mosaic GPU prints the report from C++, past `sys.stdout`.
        compiled = lowered.compile(_QUICKLY)
        os.dup2(saved, 1)
        report.seek(0)
        return traced.jaxpr, compiled, report.read()


def count(text: str) -> tuple[collections.Counter[str], collections.Counter[str], int]:
    """Reads compiled HLO.

    Returns each operation's launches and bytes, and how often the host waits for the device.

    The host waits to learn a branch or a loop's length. A loop of unknown length is counted as one
    iteration.
    """
    computations, entry = _parse(text)
    launches, moved, waits = collections.Counter(), collections.Counter(), 0

    def visit(name: str, times: int) -> None:
        nonlocal waits
        ops = computations[name]
        for op in ops.values():
            if op.kind == "while":
                known = re.search(r'known_trip_count":\{"n":"(\d+)"', op.rest)
                waits += 0 if known else times
                visit(
                    re.search(r"body=%([\w.-]+)", op.rest)[1], times * int(known[1] if known else 1)
                )
            elif op.kind in ("call", "async-start"):
                visit(re.search(r"(?:to_apply|calls)=%([\w.-]+)", op.rest)[1], times)
            elif op.kind not in _FREE and not op.kind.endswith("-done"):
                waits += times * (op.kind == "conditional")
                source = re.search(r'op_name="([^"]*)"', op.rest)
                key = f"{op.name} {source[1][-90:] if source else ''}"
                launches[key] += times
                moved[key] += times * _moved(op, ops, computations)

    visit(entry, 1)
    return launches, moved, waits


def _parse(text: str) -> tuple[dict[str, dict[str, Op]], str]:
    computations, entry, current = {}, "", None
    for line in text.splitlines():
        if header := re.match(r"(ENTRY )?%(\S+) \(.*\{$", line):
            current = computations[header[2]] = {}
            entry = header[2] if header[1] else entry
        elif current is not None and (found := _LINE.match(line)):
            root, name, shape, kind, operands, rest = found.groups()
            arrays = re.findall(r"(\w+)\[([\d,]*)\]", shape)
            sizes = [
                _BYTES.get(dtype, 4) * math.prod(map(int, re.findall(r"\d+", dims)))
                for dtype, dims in arrays
            ]
            current[name] = Op(
                name, sum(sizes), kind, re.findall(r"%([\w.#-]+)", operands), rest, bool(root)
            )
            # XLA's dumps write an element as `%tuple#2`.
            for index, size in enumerate(sizes if shape.startswith("(") else ()):
                current[f"{name}#{index}"] = Op(
                    f"{name}#{index}", size, "get-tuple-element", [], "", False
                )
    return computations, entry


def _moved(op: Op, ops: dict[str, Op], computations: dict[str, dict[str, Op]]) -> int:
    """The bytes of the operands and results.

    Where a fusion slices an array or updates a part, only that counts.
    """
    if op.kind not in ("fusion", "fusion-start"):
        return op.bytes + sum(ops[name].bytes for name in op.operands)
    inner = computations[re.search(r"calls=%([\w.-]+)", op.rest)[1]]
    users = collections.defaultdict(list)
    for user in inner.values():
        for name in user.operands:
            users[name].append(user)

    def read(value: Op) -> int:
        parts = [
            user.bytes
            if user.kind in _PARTIAL and user.operands[0] == value.name
            else inner[user.operands[1]].bytes
            if user.kind == "dynamic-update-slice"
            else read(user)
            if user.kind == "bitcast" and not user.is_root
            else value.bytes
            for user in users[value.name]
        ]
        return min(value.bytes, sum(parts))

    updates = [o for o in inner.values() if o.kind == "dynamic-update-slice"]
    written = next(o.bytes for o in inner.values() if o.is_root) - sum(
        o.bytes - inner[o.operands[1]].bytes for o in updates
    )
    return max(written, 0) + sum(read(o) for o in inner.values() if o.kind == "parameter")
