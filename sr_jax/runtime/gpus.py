"""Lists this machine's NVIDIA GPUs with `nvidia-smi`, without opening any.

Run as a script, it prints the name of the package's extra that they need. The Makefile does that
before anything is installed, so this file imports only the standard library.
"""

import csv
import os
import re
import subprocess
import sys
from typing import NamedTuple

_COLUMNS = "uuid,name,driver_version"
_TURING = 7.5
"""The least compute capability that CUDA 13 and cuDNN 9.11 support."""
_DRIVER_FOR_CUDA_12 = 525
_DRIVER_FOR_CUDA_13 = 580


class Gpu(NamedTuple):
    """One card, with the version of its driver.

    An old driver does not tell the compute capability.
    """

    uuid: str
    name: str
    driver: str
    compute_capability: str = ""

    @property
    def extra(self) -> str | None:
        """The package's extra for this card, or None if the driver is too old for any."""
        driver = int(self.driver.partition(".")[0])
        if driver < _DRIVER_FOR_CUDA_12:
            return None
        is_known = re.fullmatch(r"\d+\.\d+", self.compute_capability)
        is_old_card = is_known and float(self.compute_capability) < _TURING
        return "cuda12" if is_old_card or driver < _DRIVER_FOR_CUDA_13 else "cuda"


def visible() -> list[Gpu]:
    """The GPUs that this process may use. Without a working driver there are none."""
    # An old driver refuses the whole query if it does not know one of the columns.
    gpus = _query(f"{_COLUMNS},compute_cap") or _query(_COLUMNS)
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        return gpus
    found = []
    for entry in chosen.split(","):
        gpu = _named(entry.strip(), gpus)
        if gpu is None:  # CUDA also stops at the first entry that it does not know, such as -1.
            break
        found.append(gpu)
    return found


def _query(columns: str) -> list[Gpu]:
    command = ("nvidia-smi", f"--query-gpu={columns}", "--format=csv,noheader")
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    rows = csv.reader(answer.stdout.splitlines(), skipinitialspace=True)
    return [Gpu(*row) for row in rows if len(row) in (3, 4) and re.match(r"\d+\.", row[2])]


def _named(entry: str, gpus: list[Gpu]) -> Gpu | None:
    """The GPU that an entry of `CUDA_VISIBLE_DEVICES` names, by its position or by its UUID."""
    for position, gpu in enumerate(gpus):
        if entry.startswith("MIG-"):  # A slice of a card, which the listing leaves out.
            return gpu._replace(uuid=entry)
        if entry == str(position) or (entry and gpu.uuid.startswith(entry)):
            return gpu
    return None


def extra() -> str | None:
    """The extra for all the visible GPUs, if there are any and their driver is new enough."""
    extras = {gpu.extra for gpu in visible()}
    if not extras or None in extras:
        return None
    return "cuda12" if "cuda12" in extras else "cuda"


if __name__ == "__main__" and sys.platform == "linux":
    print(extra() or "")
