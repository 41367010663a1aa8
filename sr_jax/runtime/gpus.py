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

_QUERY = ("nvidia-smi", "--query-gpu=uuid,name,driver_version", "--format=csv,noheader")
_BEFORE_TURING = re.compile(
    r"\b(V100S?|GV100|GP100|P100|P40|P4|M40|M60|TITAN (V|X|Xp)|GTX (9|10)\d\d|Quadro [PM]\d+)\b"
)


class Gpu(NamedTuple):
    """One card, with the version of its driver."""

    uuid: str
    name: str
    driver: str

    @property
    def extra(self) -> str | None:
        """The package's extra for this card, or None if the driver is too old for any.

        CUDA 13 and cuDNN 9.11 dropped the cards before Turing. So `cuda12` also keeps cuDNN below
        9.11.
        """
        major = int(self.driver.partition(".")[0])
        if major < 525:
            return None
        return "cuda" if major >= 580 and not _BEFORE_TURING.search(self.name) else "cuda12"


def visible() -> list[Gpu]:
    """The GPUs that this process may use. Without a working driver there are none."""
    try:
        listing = subprocess.run(
            _QUERY, capture_output=True, text=True, timeout=20, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    rows = csv.reader(listing.splitlines(), skipinitialspace=True)
    gpus = [Gpu(*row) for row in rows if len(row) == 3 and re.match(r"\d+\.", row[2])]
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return gpus
    found = []
    for word in map(str.strip, chosen.split(",")):
        named = [
            gpu
            for place, gpu in enumerate(gpus)
            if word == str(place) or (word and gpu.uuid.startswith(word))
        ]
        if word.startswith("MIG-"):  # A slice of a card, which the listing leaves out.
            named = [gpu._replace(uuid=word) for gpu in gpus]
        if not named:  # CUDA also stops at the first entry that it does not know, such as -1.
            break
        found.append(named[0])
    return found


def extra() -> str | None:
    """The extra for all the visible GPUs, if there are any and their driver is new enough."""
    extras = {gpu.extra for gpu in visible()}
    return None if None in extras or not extras else "cuda12" if "cuda12" in extras else "cuda"


if __name__ == "__main__":
    print(extra() or "" if sys.platform == "linux" else "")
