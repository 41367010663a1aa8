"""Counts what the host launches in a train step on an H100, with and without the convolutions in
XLA's CUDA graphs.

It runs census.py, and so needs no GPU. Its arguments go there: --only=SR-1 --implementation=fast
--dtype=float32.
"""

import collections
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from sr_jax.planning.choice import COMPILER_OPTIONS


def launches(sequence: str) -> collections.Counter[str]:
    """By kind, the operations directly in the longest loop of XLA's dump, which is the loop over
    steps.
    """
    bodies = re.finditer(r"^( *)body:\n((?:\1 +\S.*\n|condition:\n)+)", sequence, re.MULTILINE)
    body = max(bodies, key=lambda found: len(found[2]))
    return collections.Counter(re.findall(rf"^{body[1]}  \d+: k(\w+)", body[2], re.MULTILINE))


def main() -> None:
    for label, options in (("XLA's default", {}), COMPILER_OPTIONS["gpu"]):
        with tempfile.TemporaryDirectory() as folder:
            flags = " ".join(
                f"--{name}={value}" for name, value in {"xla_dump_to": folder, **options}.items()
            )
            command = [sys.executable, str(Path(__file__).with_name("census.py")), *sys.argv[1:]]
            subprocess.run(
                command,
                env={**os.environ, "XLA_FLAGS": flags},
                stdout=subprocess.DEVNULL,
                check=True,
            )
            dump = max(
                Path(folder).glob("*thunk_sequence_after_thunk_passes.txt"),
                key=lambda f: f.stat().st_size,
            )
            counts = launches(dump.read_text())
        print(f"{label}: {counts.total()} launches a step, {dict(counts)}")


if __name__ == "__main__":
    main()
