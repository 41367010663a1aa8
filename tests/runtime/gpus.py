"""A stand-in for NVIDIA's driver tool."""

import os

COMPUTE_CAPABILITIES = {"H100": "9.0", "T4": "7.5", "V100": "7.0", "1080": "6.1", "960M": "5.0"}


def pretend(monkeypatch, folder, *names, driver="580.65.06"):
    """Puts an `nvidia-smi` that lists GPUs called `names` first on the path of every process."""
    tool = folder / "bin/nvidia-smi"
    tool.parent.mkdir(exist_ok=True)
    lines = ["#!/bin/sh"]
    for index, name in enumerate(names):
        (capability,) = [value for card, value in COMPUTE_CAPABILITIES.items() if card in name]
        lines.append(f"echo 'GPU-{index}abc, {name}, {driver}, {capability}'")
    tool.write_text("\n".join(lines))
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tool.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return tool
