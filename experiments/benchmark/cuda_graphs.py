"""Counts what the host launches in a train step on an H100.

It counts with and without the convolutions in XLA's CUDA graphs. It runs census.py, and so needs no
GPU. Its arguments go there: --only=SR-1 --implementation=fast --dtype=float32.
"""

import collections
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from sr_jax.planning.choice import COMPILER_OPTIONS


def launches(sequence: str) -> collections.Counter[str]:
    """By kind, the operations directly in the loop over steps, the longest loop in XLA's dump."""
    loops = re.finditer(r"^( *)body:\n((?:\1 +\S.*\n|condition:\n)+)", sequence, re.MULTILINE)
    indent, body = max(loops, key=lambda loop: len(loop[2])).groups()
    return collections.Counter(re.findall(rf"^{indent}  \d+: k(\w+)", body, re.MULTILINE))


def dumped_sequence(options: dict[str, Any]) -> str:
    """Runs census.py with these options of XLA. Returns the largest sequence that XLA dumps."""
    command = [sys.executable, str(Path(__file__).with_name("census.py")), *sys.argv[1:]]
    with tempfile.TemporaryDirectory() as folder:
        options = {"xla_dump_to": folder, **options}
        flags = " ".join(f"--{name}={value}" for name, value in options.items())
        environment = {**os.environ, "XLA_FLAGS": flags}
        subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
        dumps = Path(folder).glob("*thunk_sequence_after_thunk_passes.txt")
        return max(dumps, key=lambda dump: dump.stat().st_size).read_text()


def main() -> None:
    for label, options in (("XLA's default", {}), COMPILER_OPTIONS["gpu"]):
        counts = launches(dumped_sequence(options))
        print(f"{label}: {counts.total()} launches a step, {dict(counts)}")


if __name__ == "__main__":
    main()
