"""How much memory is free, on the host and on a device."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import psutil

_OWN_GROUPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")


def on_host() -> int:
    """The bytes that this process may still take, within its container's or Slurm job's limit."""
    free = int(psutil.virtual_memory().available)
    for limit in _control_group_limits():
        usage = psutil.Process().memory_info()
        # The shared pages are of mapped files, and are freed on demand.
        held = usage.rss - usage.shared
        free = min(free, limit - held)
    return free


def on_device(device: Any) -> int:
    """The bytes that one device has for a run. Simulated CPU devices share the host's."""
    if device.platform != "cpu":
        statistics = device.memory_stats() or {}
        if statistics.get("bytes_limit"):
            return int(statistics["bytes_limit"])
    return on_host() // jax.local_device_count()


def _control_group_limits() -> Iterator[int]:
    """The memory limits of this process's control group on Linux, and of the groups above it."""
    if not _OWN_GROUPS.exists():
        return
    for line in _OWN_GROUPS.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # Version 2 of control groups has one tree for all controllers.
            root, name = _GROUPS, "memory.max"
        elif "memory" in controllers.split(","):
            root, name = _GROUPS / "memory", "memory.limit_in_bytes"
        else:
            continue
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            try:
                yield int((root / folder / name).read_text())
            except (OSError, ValueError):
                # The group is hidden from a container, or its limit is `max`.
                continue
