"""Orbax checkpoints of NumPy trees, with one folder for each epoch.

They load on any number of devices.

Orbax's `CheckpointManager` is not used: under a path that contains `[`, Orbax silently writes an
unreadable checkpoint. So Orbax works in a temporary folder, and the checkpoint is published from
there, with a digest of its arrays.
"""

import hashlib
import itertools
import os
import re
import tempfile
import threading
import uuid
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath

from sr_jax.errors import UserError
from sr_jax.runtime import phrases, storage
from sr_jax.types import PyTree

_COMPLETE = "commit_success.txt"  # Orbax marks a complete checkpoint in a bucket with this file.
_DIGEST = "arrays.sha256"  # Orbax has no checksum of the values.
# Orbax numbers its operations with counters that threads would share.
_one_at_a_time = threading.Lock()


def epochs(folder: epath.Path) -> list[int]:
    """The epochs that have a checkpoint, in order."""
    names = [path.name for path in storage.entries(folder)]
    return sorted(int(name) for name in names if re.fullmatch("0|[1-9][0-9]*", name))


def is_marked_whole(folder: epath.Path, epoch: int) -> bool:
    """Whether the checkpoint's upload ended.

    The mark is an empty file, which a copy of the run may have lost.
    """
    return storage.exists(folder / str(epoch) / _COMPLETE)


def save(folder: epath.Path, epoch: int, tree: PyTree) -> None:
    """Writes a tree of arrays as the checkpoint of `epoch`.

    It appears complete or not at all, even after a kill.
    """
    target = folder / str(epoch)
    tree = jax.tree.map(np.asarray, tree)
    with storage.writing(target), tempfile.TemporaryDirectory() as scratch:
        written = Path(scratch, "checkpoint")
        try:
            with _one_at_a_time, _checkpointer() as checkpointer:
                checkpointer.save(written, tree)
        except ValueError as error:  # How TensorStore reports a full disk.
            raise OSError(str(error).split(" [")[0]) from error
        if not (written / "manifest.ocdbt").exists():
            raise OSError(
                f"Orbax cannot work in {scratch}. Set TMPDIR to a folder with a plain name"
            )
        # A bucket cannot rename a folder, so there only the last file shows that the upload has
        # ended.
        staged = target if storage.is_remote(folder) else folder / f"{uuid.uuid4().hex}.staging"
        _remove(target)
        _copy(epath.Path(written), staged)
        storage.write(staged / _DIGEST, _digest(tree))
        storage.write(staged / _COMPLETE, "")
        if staged != target:
            os.rename(staged, target)


def restore(folder: epath.Path, epoch: int) -> PyTree:
    """The tree saved at `epoch`, as NumPy arrays.

    Raises:
      UserError: if the checkpoint is missing or damaged.
    """
    source = folder / str(epoch)
    with storage.writing(tempfile.gettempdir()), tempfile.TemporaryDirectory() as scratch:
        local = _copy(source, epath.Path(scratch, "checkpoint"))
        if not local.exists():
            raise UserError(f"The checkpoint {source} is missing. Restore it from a copy.")
        expected = (local / _DIGEST).read_bytes() if (local / _DIGEST).exists() else b""
        # Outside the `try`: a device that cannot start is not a damaged file.
        checkpointer = _checkpointer()
        try:
            with _one_at_a_time, checkpointer:
                tree = checkpointer.restore(local)
            if re.fullmatch(b"[0-9a-f]{64}", expected) and expected.decode() != _digest(tree):
                raise ValueError(f"its arrays do not match {_DIGEST}")
        except Exception as error:
            # Orbax and TensorStore raise many kinds, plain Exception among them.
            cause = (
                phrases.first_line(error).replace(str(local), str(source))[:200]
                or type(error).__name__
            )
            raise UserError(
                f"The checkpoint {source} is damaged ({cause}). Restore it from a copy."
            ) from error
    return tree


def prune(folder: epath.Path, keep: Collection[int]) -> None:
    """Deletes every checkpoint but those in `keep`, and what a killed process left half-written."""
    for epoch in set(epochs(folder)) - set(keep):
        _remove(folder / str(epoch))
    for path in storage.entries(folder):
        if path.name.endswith(".staging"):
            storage.remove(path)


def set_aside(folder: epath.Path, epoch: int) -> epath.Path:
    """Renames a damaged checkpoint, so that it is kept but no longer read."""
    names = (folder / f"{epoch}.unused{count or ''}" for count in itertools.count())
    aside = _copy(folder / str(epoch), next(name for name in names if not storage.exists(name)))
    _remove(folder / str(epoch))
    return aside


def _remove(checkpoint: epath.Path) -> None:
    """Hides a checkpoint from readers in one atomic step, and then deletes its files."""
    if storage.is_remote(checkpoint):
        storage.remove(checkpoint / _COMPLETE)
    elif checkpoint.exists():
        with storage.writing(checkpoint):
            hidden = checkpoint.parent / f"{uuid.uuid4().hex}.staging"
            os.rename(checkpoint, hidden)
            checkpoint = hidden
    storage.remove(checkpoint)


def _copy(source: epath.Path, target: epath.Path) -> epath.Path:
    for path in storage.entries(source):
        if storage.is_folder(path):
            _copy(path, target / path.name)
        elif path.name != _COMPLETE:
            storage.write(target / path.name, storage.read(path))
    return target


def _digest(tree: PyTree) -> str:
    """A digest of the arrays in any order, because Orbax restores a named tuple as a dict."""
    each = sorted(
        hashlib.sha256(np.asarray(leaf).tobytes()).digest() for leaf in jax.tree.leaves(tree)
    )
    return hashlib.sha256(b"".join(each)).hexdigest()


def _checkpointer() -> Any:
    """An Orbax checkpointer that involves this process only."""
    import orbax.checkpoint as ocp  # noqa: PLC0415  It takes a second to import.

    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(
        primary_host=me, active_processes={me}, barrier_sync_key_prefix=str(me)
    )
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)
