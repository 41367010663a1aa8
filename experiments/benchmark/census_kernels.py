"""What each GPU kernel of a program needs: its grid, reads, registers and shared memory."""

import collections
import math
import re
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend import core

from sr_jax.kernels.pallas.cards import RESERVED_BYTES

# The registers of an SM on every card, and the threads of a program.
REGISTERS, THREADS = 65_536, 128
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
        name, (mesh,), (body,) = (call.params[key] for key in ("name", "meshes", "jaxprs"))
        if name not in rows:
            programs, shared, (spilled, registers) = (
                math.prod(mesh.grid),
                _shared_bytes(body),
                max(assembled[name]),
            )
            # A thread gets registers in eights.
            by_registers = REGISTERS // (THREADS * -(-registers // 8) * 8)
            fit = min(
                by_registers,
                (device.shared_memory_per_block_optin + 1024) // (shared + RESERVED_BYTES),
            )
            rows[name] = {
                "kernel": name,
                "calls": 0,
                "programs": programs,
                "programs_per_sm": fit,
                "waves": round(programs / (fit * device.core_count), 2),
                "read_mb": round(programs * _bytes_read(body, {}) / 1e6),
                "registers": registers,
                "shared_kb": round(shared / 1024),
                "spilled_bytes": spilled,
            }
        rows[name]["calls"] += 1
    return list(rows.values())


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
    return sum(
        _bytes(x.aval)
        for x in scope.params["jaxpr"].invars
        if x.aval.dtype in ("bfloat16", "float32")
    )


def _bytes_read(jaxpr: Any, known: dict[Any, Any]) -> int:
    """What the grid's first program reads, which is the most.

    `known` holds the scalars that give loop lengths.
    """
    total = 0
    for equation in jaxpr.eqns:
        name, params, avals = (
            equation.primitive.name,
            equation.params,
            [x.aval for x in equation.invars],
        )
        values = [x.val if isinstance(x, core.Literal) else known.get(x) for x in equation.invars]
        if name == "axis_index":
            known[equation.outvars[0]] = 0
        elif name in _SCALAR and not any(x is None for x in values):
            known[equation.outvars[0]] = equation.primitive.bind(
                *map(jax.numpy.asarray, values), **params
            )
        # The others read shared memory.
        elif name == "load" and equation.outvars[0].aval.dtype == "float32":
            total += _bytes(equation.outvars[0].aval)
        elif name == "copy_gmem_to_smem":
            source, slices, leaves = (
                avals[0],
                params["src_transforms_treedef"],
                avals[2 + params["has_barrier"] :],
            )
            for transform in slices.unflatten(leaves[: slices.num_leaves]):
                source = transform.transform_type(source)
            total += _bytes(source)
        elif name == "while":  # This is a `fori_loop`. Its carry starts with its index and its end.
            first, body = (
                params["cond_nconsts"] + params["body_nconsts"],
                params["body_jaxpr"].jaxpr,
            )
            outer = dict(zip(body.invars, values[params["cond_nconsts"] : first], strict=False))
            total += _bytes_read(body, outer) * int(values[first + 1] - values[first])
        else:
            for body in core.jaxprs_in_params(params):
                outer = (
                    dict(zip((*body.constvars, *body.invars), values, strict=False))
                    if name != "cond"
                    else {}
                )
                total += _bytes_read(body, outer) * params.get("length", 1)
    return total
