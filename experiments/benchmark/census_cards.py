"""Compiles a program for a GPU that need not be here, and counts what the program would do.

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
from typing import Any, NamedTuple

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


class Op(NamedTuple):
    """One line of HLO. `bytes` is the size of its result, and `rest` follows its operands."""

    name: str
    bytes: int
    kind: str
    operands: list[str]
    rest: str
    is_root: bool


@functools.cache
def device(card: str) -> Any:
    """One of `CARDS`, as a device that can only compile.

    Call this before anything starts JAX or imports Pallas. A process can compile Pallas kernels for
    one card only.
    """
    sys.path.append(str(PLUGIN))
    jax.config.update("jax_platforms", "cpu")
    # A cached program comes without the assembler's report.
    jax.config.update("jax_enable_compilation_cache", False)
    os.environ["MOSAIC_GPU_DUMP_PTXAS"] = "1"
    description = _description(card)
    jax.devices()  # Registers the plug-in.
    topology = topologies.get_topology_desc(
        card, "cuda", target_config=description, topology="1x1x1"
    )
    return topology.devices[0]


def _description(card: str) -> str:
    """The plug-in holds a description of each common card, and offers no other way to it."""
    library = _plugin_library()
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        name_at = data.find(f'device_description_str: "{CARDS[card]}"'.encode())
        start = data.rfind(b"\0", 0, name_at) + 1
        end = data.find(b"\0", name_at)
        description = data[start:end].decode()
    # Mosaic GPU writes code for sm_120a, and this card's description names plain sm_120.
    if card == "rtx6000pro":
        description = description.replace(
            "feature_extension: NONE", "feature_extension: ACCELERATED_FEATURES"
        )
    return description


def _plugin_library() -> Path:
    spec = None
    if importlib.util.find_spec("jax_plugins"):  # Without its parent, the next call would raise.
        spec = importlib.util.find_spec("jax_plugins.xla_cuda13")
    if not spec:
        sys.exit(f"error: JAX's CUDA plug-in is not in {PLUGIN}. `make census` installs it.")
    return Path(spec.origin).with_name("xla_cuda_plugin.so")


def compile_for(card: str, jitted: Any, *shapes: Any) -> tuple[Any, Any, str]:
    """The jaxpr, the compiled program, and the report of ptxas on its Pallas kernels."""
    # Mosaic GPU compiles for the default device.
    with platforms.tracing_for("gpu"), jax.default_device(device(card)):
        traced = jitted.trace(*shapes)
        lowered = traced.lower()
    stdout = os.dup(1)
    with tempfile.TemporaryFile("w+") as report:
        os.dup2(report.fileno(), 1)  # Mosaic GPU prints the report from C++, past `sys.stdout`.
        compiled = lowered.compile(_QUICKLY)
        os.dup2(stdout, 1)
        report.seek(0)
        return traced.jaxpr, compiled, report.read()


def count(text: str) -> tuple[collections.Counter[str], collections.Counter[str], int]:
    """Each operation's launches and bytes in compiled HLO, and how often the host waits.

    The host waits to learn a branch or a loop's length. A loop of unknown length is counted as one
    iteration.
    """
    computations, entry = _parse(text)
    launches = collections.Counter()
    moved = collections.Counter()
    waits = 0

    def visit(name: str, times: int) -> None:
        nonlocal waits
        ops = computations[name]
        for op in ops.values():
            if op.kind == "while":
                body = re.search(r"body=%([\w.-]+)", op.rest)[1]
                if trip_count := re.search(r'known_trip_count":\{"n":"(\d+)"', op.rest):
                    visit(body, times * int(trip_count[1]))
                else:
                    waits += times
                    visit(body, times)
            elif op.kind in ("call", "async-start"):
                visit(re.search(r"(?:to_apply|calls)=%([\w.-]+)", op.rest)[1], times)
            elif op.kind not in _FREE and not op.kind.endswith("-done"):
                if op.kind == "conditional":
                    waits += times
                source = re.search(r'op_name="([^"]*)"', op.rest)
                key = f"{op.name} {source[1][-90:] if source else ''}"
                launches[key] += times
                moved[key] += times * _moved(op, ops, computations)

    visit(entry, 1)
    return launches, moved, waits


def _parse(text: str) -> tuple[dict[str, dict[str, Op]], str]:
    """The operations of each computation by name, and the name of the entry computation."""
    computations = {}
    entry = ""
    ops = None
    for line in text.splitlines():
        if header := re.match(r"(ENTRY )?%(\S+) \(.*\{$", line):
            is_entry, name = header.groups()
            ops = computations[name] = {}
            if is_entry:
                entry = name
        elif ops is not None:
            for op in _parse_line(line):
                ops[op.name] = op
    return computations, entry


def _parse_line(line: str) -> list[Op]:
    """The line's operation, if it has one. A tuple is followed by one for each of its elements."""
    match = _LINE.match(line)
    if not match:
        return []
    root, name, shape, kind, operands, rest = match.groups()
    sizes = _array_sizes(shape)
    operand_names = re.findall(r"%([\w.#-]+)", operands)
    ops = [Op(name, sum(sizes), kind, operand_names, rest, bool(root))]
    if shape.startswith("("):
        # XLA's dumps write an element as `%tuple#2`.
        for index, size in enumerate(sizes):
            ops.append(Op(f"{name}#{index}", size, "get-tuple-element", [], "", False))
    return ops


def _array_sizes(shape: str) -> list[int]:
    """The bytes of each array in a shape such as `(f32[8,4], s32[])`."""
    sizes = []
    for dtype, dimensions in re.findall(r"(\w+)\[([\d,]*)\]", shape):
        entries = math.prod(int(length) for length in re.findall(r"\d+", dimensions))
        sizes.append(_BYTES.get(dtype, 4) * entries)
    return sizes


def _moved(op: Op, ops: dict[str, Op], computations: dict[str, dict[str, Op]]) -> int:
    """The bytes of the operands and results.

    Where a fusion slices an array or updates a part, only that counts.
    """
    if op.kind not in ("fusion", "fusion-start"):
        return op.bytes + sum(ops[name].bytes for name in op.operands)
    fusion = computations[re.search(r"calls=%([\w.-]+)", op.rest)[1]]
    return _bytes_written(fusion) + _bytes_read(fusion)


def _bytes_written(fusion: dict[str, Op]) -> int:
    """The size of a fusion's result, less the parts that its updates leave as they are."""
    written = next(op.bytes for op in fusion.values() if op.is_root)
    for op in fusion.values():
        if op.kind == "dynamic-update-slice":
            update = fusion[op.operands[1]]
            written -= op.bytes - update.bytes
    return max(written, 0)


def _bytes_read(fusion: dict[str, Op]) -> int:
    """What a fusion reads of its parameters. Each counts for no more than its size."""
    users = collections.defaultdict(list)
    for user in fusion.values():
        for name in user.operands:
            users[name].append(user)

    def read(value: Op) -> int:
        total = 0
        for user in users[value.name]:
            if user.kind in _PARTIAL and user.operands[0] == value.name:
                total += user.bytes
            elif user.kind == "dynamic-update-slice":
                total += fusion[user.operands[1]].bytes
            elif user.kind == "bitcast" and not user.is_root:
                total += read(user)
            else:
                total += value.bytes
        return min(value.bytes, total)

    return sum(read(op) for op in fusion.values() if op.kind == "parameter")
