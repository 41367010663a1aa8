"""Downloads published files with pooch, which checks their SHA-256.

An interrupted download is resumed.
"""

import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pooch
import requests
import urllib3

from sr_jax.errors import UserError
from sr_jax.runtime import console

_RETRY = urllib3.Retry(
    total=5,
    connect=2,  # With no network at all, the user should hear so at once.
    other=0,  # A bad certificate is not transient.
    status_forcelist=(408, 425, 429, 500, 502, 503, 504),
    backoff_factor=0.25,
    retry_after_max=60,
    raise_on_status=False,
)
_CONNECT_SECONDS, _READ_SECONDS = 4, 30


class Download(NamedTuple):
    """A published file."""

    url: str
    size: int
    sha256: str

    @property
    def name(self) -> str:
        """The file's name."""
        return self.url.rpartition("/")[2]


def fetch(
    choices: Sequence[Sequence[Download]], folder: Path, mirror: str | None = None
) -> list[Path]:
    """Puts a data set's files in `folder`, unless they are there already, and returns their paths.

    Args:
      choices: lists of files that hold the same data. The first is the official download. Another
        is used only if it is already in `folder`, or if the mirror has it in place of the first.
      folder: where the files go. A file gets its name only once its checksum is right.
      mirror: the address of a folder with the same files, to use in place of the official
        addresses.
    """
    present = [files for files in choices if all((folder / file.name).is_file() for file in files)]
    failures = []
    for files in present[:1] or (choices if mirror else choices[:1]):
        try:
            for file in files:
                url = f"{mirror.rstrip('/')}/{file.name}" if mirror else file.url
                _retrieve(url, file, folder)
            return [folder / file.name for file in files]
        except (requests.RequestException, urllib3.exceptions.HTTPError, ValueError) as error:
            failures.append(f"Cannot download {url}: {_cause(error)}.\n")
    other = (
        f"check data.mirror={mirror}"
        if mirror
        else "set data.mirror to a server that has the files"
    )
    raise UserError(
        f"{''.join(failures)}Try again, which resumes the download, or {other}. Or get these "
        "files another way:\n  "
        + "\n  ".join(file.url for file in choices[0])
        + "\nand give their folder as --config.data.path=FOLDER."
    )


def _retrieve(url: str, file: Download, folder: Path) -> None:
    partial = folder / f".{file.name}.partial"

    def downloader(url: str, target: str, _: object) -> None:
        console.say(f"Downloading {url} ({console.size(file.size)})")
        _complete(url, file, partial)
        partial.replace(target)

    pooch.get_logger().setLevel(logging.WARNING)
    if partial.exists():
        # The bytes of the earlier try may be the wrong ones. Then start again.
        with contextlib.suppress(ValueError):
            pooch.retrieve(url, file.sha256, file.name, folder, downloader=downloader)
            return
    pooch.retrieve(url, file.sha256, file.name, folder, downloader=downloader)


def _complete(url: str, file: Download, partial: Path) -> None:
    """Fills `partial`. pooch's own downloader cannot resume, and unpacks a `.gz` file that is sent
    as gzip-encoded.
    """
    partial.touch()
    with requests.Session() as session:
        for scheme in ("http://", "https://"):
            session.mount(scheme, requests.adapters.HTTPAdapter(max_retries=_RETRY))
        while (start := partial.stat().st_size) < file.size:
            headers = {
                "Accept-Encoding": "identity",
                **({"Range": f"bytes={start}-"} if start else {}),
            }
            with session.get(
                url, headers=headers, stream=True, timeout=(_CONNECT_SECONDS, _READ_SECONDS)
            ) as response:
                # The server's file is too short, which the checksum will show.
                if response.status_code == 416:
                    return
                response.raise_for_status()
                with contextlib.suppress(
                    urllib3.exceptions.ProtocolError, urllib3.exceptions.ReadTimeoutError
                ):
                    _save(response, file, partial, start if response.status_code == 206 else 0)
            if partial.stat().st_size <= start:
                raise urllib3.exceptions.ProtocolError(
                    f"the connection was cut after {start:,} of {file.size:,} bytes"
                )


def _save(response: requests.Response, file: Download, partial: Path, start: int) -> None:
    is_packed = file.name.endswith(".gz")  # Its checksum is of the packed bytes.
    with (
        partial.open("ab" if start else "wb") as stream,
        console.progress(file.size, file.name, "B", unit_scale=True, initial=start) as bar,
    ):
        while stream.tell() <= file.size and (
            chunk := response.raw.read1(1 << 18, decode_content=not is_packed)
        ):
            bar.update(stream.write(chunk))


def _cause(error: Exception) -> str:
    if isinstance(error, requests.exceptions.SSLError):
        return f"the secure connection failed ({error})"
    if isinstance(error, requests.ConnectionError | requests.Timeout):
        return "there is no network, or the server does not answer"
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return f"the server answered {error.response.status_code} {error.response.reason}"
    return "its checksum is not the official one" if type(error) is ValueError else str(error)
