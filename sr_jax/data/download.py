"""Downloads published files with pooch, which checks their SHA-256."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pooch
import requests

from sr_jax.errors import UserError
from sr_jax.runtime import console

RETRIES = 2
_TIMEOUT_SECONDS = (4, 30)
"""To connect, and to wait for more bytes."""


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
    if present:
        candidates: Sequence[Sequence[Download]] = present[:1]
    elif mirror:
        candidates = choices
    else:
        candidates = choices[:1]

    failures = []
    for files in candidates:
        try:
            for file in files:
                url = f"{mirror.rstrip('/')}/{file.name}" if mirror else file.url
                _retrieve(url, file, folder)
            return [folder / file.name for file in files]
        except (requests.RequestException, ValueError) as error:
            failures.append(f"Cannot download {url}: {_cause(error)}.\n")

    if mirror:
        remedy = f"check data.mirror={mirror}"
    else:
        remedy = "set data.mirror to a server that has the files"
    addresses = "".join(f"  {file.url}\n" for file in choices[0])
    raise UserError(
        f"{''.join(failures)}Try again, or {remedy}. Or get these files another way:\n{addresses}"
        "and give their folder as --config.data.path=FOLDER."
    )


def _retrieve(url: str, file: Download, folder: Path) -> None:
    if not (folder / file.name).is_file():
        console.say(f"Downloading {url} ({console.size(file.size)})")
    pooch.get_logger().setLevel(logging.WARNING)
    registry = pooch.create(
        folder,
        "",
        registry={file.name: file.sha256},
        urls={file.name: url},
        retry_if_failed=RETRIES,
    )
    # Without this header a server may send a `.gz` file as gzip-encoded, and it would arrive
    # unpacked.
    headers = {"Accept-Encoding": "identity"}
    with console.progress(file.size, file.name, "B", unit_scale=True) as bar:
        downloader = pooch.HTTPDownloader(bar, timeout=_TIMEOUT_SECONDS, headers=headers)
        registry.fetch(file.name, downloader=downloader)


def _cause(error: Exception) -> str:
    if isinstance(error, requests.exceptions.SSLError):
        return f"the secure connection failed ({error})"
    if isinstance(error, requests.exceptions.ChunkedEncodingError):
        return "the connection was cut"
    if isinstance(error, requests.ConnectionError | requests.Timeout):
        return "there is no network, or the server does not answer"
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return f"the server answered {error.response.status_code} {error.response.reason}"
    if type(error) is ValueError:  # This is what pooch raises for a wrong checksum.
        return "its checksum is not the official one"
    return str(error)
