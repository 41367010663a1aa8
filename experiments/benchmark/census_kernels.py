"""What each GPU kernel of a program needs: its grid, reads, registers and shared memory."""

import collections
import math
import re
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend import core

from sr_jax.kernels.pallas.cards import RESERVED_BYTES

REGISTERS = 65_536
"""The registers of an SM, on every card."""
THREADS = 128
"""The threads of a program."""
_SCALAR = {"add", "sub", "mul", "min", "convert_element_type"}
_REPORT = re.compile(
    r"Function properties for (\w+?)_mosaic_gpu_kernel\w*"
    r"\s+\d+ bytes stack frame, (\d+) bytes spill stores"
    r".*?Used (\d+) registers",
    re.DOTALL,
)


def describe(jaxpr: Any, report: str, device: Any) -> list[dict[str, Any]]:
    """A row for each distinct kernel in `jaxpr`.

    `report` is the output of ptxas from compiling it for `device`.
    """
    assembled = collections.defaultdict(list)
    for name, spilled, registers in _REPORT.findall(report):
        assembled[name].append((int(spilled), int(registers)))
    rows: dict[str, dict[str, Any]] = {}
    for call in _kernel_calls(jaxpr):
        name = call.params["name"]
        if name not in rows:
            spilled, registers = max(assembled[name])
            rows[name] = _row(call, spilled, registers, device)
        rows[name]["calls"] += 1
    return list(rows.values())


def _row(call: Any, spilled: int, registers: int, device: Any) -> dict[str, Any]:
    """A kernel's row, with no call counted yet."""
    (mesh,) = call.params["meshes"]
    (body,) = call.params["jaxprs"]
    programs = math.prod(mesh.grid)
    shared = _shared_bytes(body)
    programs_per_sm = _programs_per_sm(registers, shared, device)
    return {
        "kernel": call.params["name"],
        "calls": 0,
        "programs": programs,
        "programs_per_sm": programs_per_sm,
        "waves": round(programs / (programs_per_sm * device.core_count), 2),
        "read_mb": round(programs * _bytes_read(body, {}) / 1e6),
        "registers": registers,
        "shared_kb": round(shared / 1024),
        "spilled_bytes": spilled,
    }


def _programs_per_sm(registers: int, shared_bytes: int, device: Any) -> int:
    """How many programs fit on an SM at once."""
    allotted = 8 * math.ceil(registers / 8)  # A thread gets registers in eights.
    by_registers = REGISTERS // (THREADS * allotted)
    by_memory = (device.shared_memory_per_block_optin + 1024) // (shared_bytes + RESERVED_BYTES)
    return min(by_registers, by_memory)


def _kernel_calls(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        if equation.primitive.name == "mpmd_map":
            yield equation
        else:
            for inner in core.jaxprs_in_params(equation.params):
                yield from _kernel_calls(inner)


def _bytes(aval: Any) -> int:
    return math.prod(aval.shape) * aval.dtype.itemsize


def _shared_bytes(body: Any) -> int:
    (scope,) = (equation for equation in body.eqns if equation.primitive.name == "run_scoped")
    buffers = [variable.aval for variable in scope.params["jaxpr"].invars]
    return sum(_bytes(buffer) for buffer in buffers if buffer.dtype in ("bfloat16", "float32"))


def _bytes_read(jaxpr: Any, known: dict[Any, Any]) -> int:
    """What the grid's first program reads, which is the most.

    `known` holds the scalars that give loop lengths.
    """
    total = 0
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        values = [_value(operand, known) for operand in equation.invars]
        if name == "axis_index":
            known[equation.outvars[0]] = 0
        elif name in _SCALAR and all(value is not None for value in values):
            operands = [jax.numpy.asarray(value) for value in values]
            known[equation.outvars[0]] = equation.primitive.bind(*operands, **equation.params)
        elif name == "load" and equation.outvars[0].aval.dtype == "float32":
            # Loads of other types read shared memory.
            total += _bytes(equation.outvars[0].aval)
        elif name == "copy_gmem_to_smem":
            total += _bytes_copied(equation)
        elif name == "while":
            total += _bytes_read_in_loop(equation.params, values)
        else:
            for body in core.jaxprs_in_params(equation.params):
                known_inside = {}
                if name != "cond":
                    known_inside = dict(zip((*body.constvars, *body.invars), values, strict=False))
                total += _bytes_read(body, known_inside) * equation.params.get("length", 1)
    return total


def _value(operand: Any, known: dict[Any, Any]) -> Any:
    """The operand's value, or None if it is not known."""
    return operand.val if isinstance(operand, core.Literal) else known.get(operand)


def _bytes_copied(equation: Any) -> int:
    """The size of the slice that a `copy_gmem_to_smem` reads."""
    avals = [operand.aval for operand in equation.invars]
    source = avals[0]
    treedef = equation.params["src_transforms_treedef"]
    # The source, the destination and any barrier come before the source's transforms.
    first_leaf = 2 + equation.params["has_barrier"]
    leaves = avals[first_leaf : first_leaf + treedef.num_leaves]
    for transform in treedef.unflatten(leaves):
        source = transform.transform_type(source)
    return _bytes(source)


def _bytes_read_in_loop(params: dict[str, Any], values: list[Any]) -> int:
    """What a `while` reads. It is a `fori_loop`, whose carry starts with its index and its end."""
    body = params["body_jaxpr"].jaxpr
    first_constant = params["cond_nconsts"]
    first_carried = first_constant + params["body_nconsts"]
    known = dict(zip(body.invars, values[first_constant:first_carried], strict=False))
    start, end = values[first_carried : first_carried + 2]
    return _bytes_read(body, known) * int(end - start)
