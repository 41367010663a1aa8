"""Shows that a process is at work on a run, so that `sr-jax status` can tell a live run from a
killed one.

The run's lock cannot show that: whoever tests a lock holds it for a moment, and could lock out a
run that is starting. So a process keeps an empty file in the folder, whose name has its id and
host, and keeps renewing the file's time.
"""

import contextlib
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import psutil
from etils import epath

from sr_jax.runtime import buckets, storage

_MARKERS = ".working-*"


@contextlib.contextmanager
def announced(folder: epath.Path) -> Iterator[None]:
    """`is_live(folder)` holds during the block.

    In a bucket, the lease of the run's lock does this job.
    """
    if storage.is_remote(folder):
        yield
        return
    marker = Path(folder, f".working-{uuid.uuid4().hex[:8]}-{os.getpid()}-{socket.gethostname()}")
    has_ended = threading.Event()

    def keep_renewing() -> None:
        while not has_ended.wait(buckets.LEASE_SECONDS / 4):
            with contextlib.suppress(OSError):
                marker.touch()

    with contextlib.suppress(OSError):  # A finished run may lie in a read-only folder.
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
        for other in marker.parent.glob(_MARKERS):
            if not _is_current(other):
                other.unlink()
    renewer = threading.Thread(target=keep_renewing, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        has_ended.set()
        renewer.join()
        with contextlib.suppress(OSError):
            marker.unlink()


def is_live(folder: epath.Path) -> bool:
    """Whether a process is at work in `folder`.

    One that was killed on another host counts for two more minutes.
    """
    if storage.is_remote(folder):
        return buckets.Lease(folder / ".lock").is_held()
    return any(map(_is_current, Path(folder).glob(_MARKERS)))


def _is_current(marker: Path) -> bool:
    try:
        _, _, process_id, host = marker.name.split("-", 3)
        if time.time() - marker.stat().st_mtime > buckets.LEASE_SECONDS:
            return False
        return (
            host != socket.gethostname()
            or psutil.Process(int(process_id)).status() != psutil.STATUS_ZOMBIE
        )
    except (OSError, ValueError, psutil.Error):
        return False
