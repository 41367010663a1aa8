"""Files in a bucket, such as `gs://BUCKET/run`, and the lease that locks a folder there.

The bucket's own client retries after a transient error. Each function raises `FileNotFoundError`
for a missing file, and `Unreachable` for any other failure.
"""

import contextlib
import contextvars
import json
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any

import fsspec
from etils import epath

from sr_jax.errors import RunBusy, UserError

LEASE_SECONDS = 120.0
"""A lease expires if it is not renewed for this long."""
LEASE_SETTLE_SECONDS = 2.0
"""How long a process waits after it has written a lease.

It then checks that no other process has overwritten it.
"""
_leases: contextvars.ContextVar[tuple["Lease", ...]] = contextvars.ContextVar("leases", default=())


class Unreachable(UserError):
    """A request to a bucket failed. This says nothing about whether the file exists."""


def kind(path: epath.Path) -> str | None:
    """`file` or `directory`, or None if there is nothing at `path`."""
    with contextlib.suppress(FileNotFoundError), _client(path) as client:
        return str(client.info(str(path))["type"])
    return None


def entries(folder: epath.Path) -> list[epath.Path]:
    """The files and folders directly in `folder`."""
    with _client(folder) as client:
        names = client.ls(str(folder), detail=False)
    paths = [_path_of(name, folder) for name in names]
    return [path for path in paths if path != folder]  # The listing may include the folder itself.


def read(file: epath.Path) -> bytes:
    """A file's content."""
    with _client(file) as client:
        return bytes(client.cat_file(str(file)))


def write(file: epath.Path, content: bytes) -> None:
    """Replaces a file. It appears in the bucket only when it is complete."""
    _confirm_leases(file)
    with _client(file) as client:
        client.pipe_file(str(file), content)


def remove(path: epath.Path) -> None:
    """Deletes a file, or all the files under a folder."""
    with _client(path) as client:
        names = client.find(str(path))
    for file in (_path_of(name, path) for name in names):
        _confirm_leases(file)
        with contextlib.suppress(FileNotFoundError), _client(file) as client:
            client.rm_file(str(file))  # `rm` would take a name with brackets for a pattern.


def _protocol(path: epath.Path) -> str:
    protocol, separator, _ = str(path).partition("://")
    return protocol if separator else "file"  # A mount that cannot lock files has a lease too.


def _path_of(listed_name: str, asked: epath.Path) -> epath.Path:
    if _protocol(asked) == "file":
        return epath.Path(listed_name)
    return epath.Path(f"{_protocol(asked)}://{listed_name.strip('/')}")


@contextlib.contextmanager
def _client(path: epath.Path) -> Iterator[Any]:
    try:
        # Other processes write here too.
        yield fsspec.filesystem(_protocol(path), use_listings_cache=False)
    except FileNotFoundError as error:
        raise FileNotFoundError(2, "No such file or directory", str(path)) from error
    except Exception as error:
        # gcsfs's HttpError, and the errors of aiohttp and google-auth, are not OSErrors.
        raise Unreachable(
            f"Cannot reach {path}: {str(error) or type(error).__name__}. A gs:// folder needs "
            "credentials and the `gcs` extra. Nothing that was already saved is lost."
        ) from error


def _confirm_leases(file: epath.Path) -> None:
    for lease in _leases.get():
        if str(file).startswith(f"{lease.file.parent}/") and file != lease.file:
            lease.confirm()


class Lease:
    """A lock on a folder in a bucket.

    It is a file that names the process that holds it, and a thread keeps renewing it.

    Inside a `with` block, every write to the folder first checks that this process still holds the
    lease.
    """

    def __init__(self, file: epath.Path) -> None:
        self.file = file
        self._me = uuid.uuid4().hex
        self._released = threading.Event()
        self._is_lost = False
        self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)

    def __enter__(self) -> "Lease":
        _, left = self._current()
        if left > 0:
            raise RunBusy(
                f"Another process is writing {self.file.parent}. If it has died, try again in "
                f"{left:.0f} s."
            )
        self._take()
        self._renewer.start()
        _leases.set((*_leases.get(), self))
        return self

    def __exit__(self, *error: object) -> None:
        _leases.set(tuple(lease for lease in _leases.get() if lease is not self))
        self._released.set()
        self._renewer.join()
        # The lease then expires by itself.
        with contextlib.suppress(Unreachable, FileNotFoundError):
            holder, _ = self._current()
            if holder == self._me:
                remove(self.file)

    def is_held(self) -> bool:
        """Whether any process holds the lease. This only reads."""
        _, left = self._current()
        return left > 0

    def confirm(self) -> None:
        """Raises `RunBusy` unless this process holds the lease."""
        # The lease has expired, so another process may be taking it right now.
        if self._seconds_left() <= 0:
            self._take()

    def _seconds_left(self) -> float:
        holder, left = self._current()
        self._is_lost |= holder != self._me
        if self._is_lost:
            raise RunBusy(
                f"Another process has taken over {self.file.parent}, so this one has stopped "
                "writing."
            )
        return left

    def _take(self) -> None:
        self._renew()
        time.sleep(LEASE_SETTLE_SECONDS)
        self._seconds_left()  # This raises if another process wrote the lease after this one.

    def _renew(self) -> None:
        try:
            write(self.file, json.dumps({"holder": self._me, "renewed": time.time()}).encode())
        except FileNotFoundError as error:
            raise UserError(
                f"Cannot write {self.file.parent}, because its bucket does not exist."
            ) from error

    def _current(self) -> tuple[str | None, float]:
        """The holder, and the seconds until the lease expires.

        A missing or damaged lease has expired.
        """
        try:
            lease = json.loads(read(self.file))
            return lease["holder"], lease["renewed"] + LEASE_SECONDS - time.time()
        except (FileNotFoundError, json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
            return None, 0.0

    def _keep_renewing(self) -> None:
        while not self._released.wait(LEASE_SECONDS / 4) and not self._is_lost:
            with contextlib.suppress(UserError):  # If the failure lasts, the next write reports it.
                self.confirm()
                self._renew()
