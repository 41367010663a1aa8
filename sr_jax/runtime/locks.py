"""Lets one process at a time write to a folder, on a disk or in a bucket."""

import contextlib
import errno
import os
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import filelock
from etils import epath

from sr_jax.errors import RunBusy
from sr_jax.runtime import buckets, console, storage

T = TypeVar("T")

_FILE = ".lock"
_WAIT_SECONDS = 0.5
"""`is_held` takes the lock for a moment, which must not lock out a run that is starting."""
_BUSY_PAUSE_SECONDS = 5
_NO_FILE_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
"""How a mount says that it cannot lock files, as some clusters' do."""


@contextlib.contextmanager
def exclusive(folder: epath.Path) -> Iterator[Callable[[], None]]:
    """Locks `folder` for this process, or raises `RunBusy`.

    The system releases a file lock when its process dies. A bucket has no such locks, and nor do
    some mounts, so there the lock is a lease, which expires.

    Yields:
      A function that raises `RunBusy` if the lease has expired and another process has taken it.
    """
    storage.make_folder(folder)
    try:
        with storage.writing(folder):
            lock = _file_lock(folder, _WAIT_SECONDS)
    except RunBusy:
        raise RunBusy(
            f"Another process is writing {folder}. Wait for it, or choose another --workdir."
        ) from None

    if lock is None:
        with buckets.Lease(folder / _FILE) as lease:
            yield lease.confirm
        return
    try:
        yield lambda: None
    finally:
        lock.release()


def is_held(folder: epath.Path) -> bool:
    """Whether a process has locked `folder`. A lease counts until it expires."""
    if not storage.exists(folder / _FILE):
        return False
    try:
        lock = _file_lock(folder, wait_seconds=0)
    except RunBusy:
        return True
    except OSError:  # The folder is read-only, or someone else's.
        return False
    if lock is None:
        return buckets.Lease(folder / _FILE).is_held()
    lock.release()
    return False


def in_turn(folder: epath.Path, work: Callable[[], T]) -> T:
    """Calls `work`, which locks `folder`. If another process has the lock, this waits for it."""
    has_said = False
    while True:
        try:
            return work()
        except RunBusy:
            if not has_said:
                console.say(f"Waiting for another process that is writing {folder}")
            has_said = True
            time.sleep(_BUSY_PAUSE_SECONDS)


def _file_lock(folder: epath.Path, wait_seconds: float) -> filelock.BaseFileLock | None:
    """The folder's file lock, already taken, or None if there can be none."""
    if storage.is_remote(folder):
        return None
    # filelock's own fallback is a marker file, which a killed job would leave behind for good.
    lock = filelock.FileLock(os.fspath(folder / _FILE), fallback_to_soft=False)
    try:
        lock.acquire(timeout=wait_seconds)
    except filelock.Timeout:
        raise RunBusy from None
    except OSError as error:
        if error.errno in _NO_FILE_LOCKS:
            return None
        raise
    return lock
