"""Joins this process to the other processes of one run."""

import contextlib
import ipaddress
import json
import os
import socket
import uuid
from collections.abc import Sequence

import jax

from sr_jax.errors import UserError
from sr_jax.runtime import console, gpus

_WAIT_MS = 300_000
# A process that is silent for this long counts as dead, and the others stop too.
_HEARTBEAT_SECONDS = 30


def join(
    coordinator: str | None,
    processes: int | None,
    process_id: int | None,
    *,
    bind_address: str | None = None,
    local_devices: Sequence[int] | None = None,
) -> None:
    """Starts `jax.distributed`. Call it before JAX first computes.

    Args:
      coordinator: HOST:PORT of process 0. With None, JAX looks for a cluster: a TPU slice, Slurm or
        MPI.
      processes: how many processes there are.
      process_id: which process this is, from 0.
      bind_address: the HOST:PORT on which process 0 listens. By default it is
        `JAX_COORDINATOR_BIND_ADDRESS`, or else `listening_address(coordinator)`. In a cluster that
        JAX finds, process 0 listens on every interface.
      local_devices: this process's GPUs, by their position among the visible ones. By default,
        processes that see the same GPUs divide them equally.

    Raises:
      UserError: if an address cannot be used, or if the GPUs cannot be divided equally.
    """
    bind_address = bind_address or os.environ.get("JAX_COORDINATOR_BIND_ADDRESS") or None
    for address in filter(None, (coordinator, bind_address)):
        _host_and_port(address)
    if coordinator and process_id == 0:
        bind_address = bind_address or listening_address(coordinator)
        _require_free(bind_address)
    # Under Slurm and MPI, `initialize` picks one GPU by the local rank. Only a choice made before
    # that is the user's.
    has_chosen = local_devices or os.environ.get("JAX_LOCAL_DEVICE_IDS")
    has_chosen = has_chosen or jax.config.values["jax_cuda_visible_devices"] != "all"
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    # That service would catch SIGTERM and keep the process alive. Every epoch is saved, so the
    # process may just end.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            coordinator,
            processes,
            process_id,
            local_devices,
            cluster_detection_method=None if coordinator is None else "deactivate",
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
            coordinator_bind_address=bind_address,
        )
    except ValueError as error:
        raise UserError(
            f"Cannot join the other hosts: {error} Give --coordinator, --processes and "
            "--process-id."
        ) from error
    shares_gpus = not has_chosen and jax.config.values["jax_platforms"] != "cpu"
    _take_share_of([gpu.uuid for gpu in gpus.visible()] if shares_gpus else [], process_id or 0)
    # CPU and GPU hosts wait for each other while they compile, so they hang if only some have the
    # program cached.
    if jax.default_backend() != "tpu":
        jax.config.update("jax_enable_compilation_cache", False)


def require_joined() -> None:
    """Refuses a TPU slice without `join`.

    JAX sees all of its hosts anyway, but Orbax cannot save a checkpoint.
    """
    if jax.process_count() > 1 and not jax.distributed.is_initialized():
        raise UserError(
            f"This machine is one of {jax.process_count()} hosts of a TPU slice. For one run on "
            "the whole slice, add --distributed on every host, or call "
            "jax.distributed.initialize() first. To use each host by itself, set "
            "TPU_PROCESS_BOUNDS=1,1,1 and the other variables that docs/clusters.md lists."
        )


def listening_address(coordinator: str) -> str:
    """The address on which process 0 must listen, so that the others reach it at `coordinator`.

    Debian and Ubuntu resolve a machine's own name to a loopback address, which no other machine can
    reach. For such a name, process 0 listens on every interface. For `localhost` or a numeric
    address it never does.
    """
    host, port = _host_and_port(coordinator)
    with contextlib.suppress(OSError):  # `_require_free` reports an unknown name.
        address = socket.getaddrinfo(host, port)[0][4][0]
        if ipaddress.ip_address(address).is_loopback and host.lower() not in ("localhost", address):
            return f"0.0.0.0:{port}"
    return coordinator


def _host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise UserError(
            f"An address must be HOST:PORT, with a port from 1 to 65535, and not {address!r}."
        )
    return host.strip("[]"), int(port)


def _require_free(address: str) -> None:
    """If JAX's server cannot listen, it ends the process without a Python error.

    So this tries first.
    """
    host, port = _host_and_port(address)
    try:
        socket.create_server((host, port), family=socket.getaddrinfo(host, port)[0][0]).close()
    except OSError as error:
        raise UserError(
            f"Process 0 cannot listen on {address}: {error.strerror or error}. Choose another "
            "port, or give --bind-address=HOST:PORT with an address of this machine."
        ) from error


def _take_share_of(seen: list[str], rank: int) -> None:
    """Divides the GPUs `seen` among the processes that see them.

    Otherwise each would reserve the memory of all.
    """
    import orbax.checkpoint as ocp  # noqa: PLC0415  It takes a second to import.

    # JAX's public ways to exchange values open the GPUs first. Orbax exposes the key-value store,
    # which does not.
    store = ocp.multihost.get_jax_distributed_client()
    me = f"sr_jax/gpus/{rank:06}-{uuid.uuid4().hex}"
    store.key_value_set(me, json.dumps(seen))
    store.wait_at_barrier("sr_jax/gpus", _WAIT_MS)
    if not seen:
        return
    everyone = store.key_value_dir_get("sr_jax/gpus/")
    sharers = sorted(key for key, theirs in everyone if json.loads(theirs) == seen)
    each, left = divmod(len(seen), len(sharers))
    if left:
        raise UserError(
            f"The {len(sharers)} processes on this host cannot share its {len(seen)} GPU(s) "
            "equally. Start one process on each host, or give each process its own GPUs with "
            "--local-devices."
        )
    first = each * sharers.index(me)
    mine = ",".join(map(str, range(first, first + each)))
    jax.config.update("jax_cuda_visible_devices", mine)
    if len(sharers) > 1:
        console.say(f"{len(sharers)} processes share this host's GPUs. This one takes {mine}.")
