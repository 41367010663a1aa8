"""A stand-in for NVIDIA's driver tool."""

import os


def pretend(monkeypatch, folder, *names, driver="580.65.06"):
    """Puts an `nvidia-smi` that lists GPUs called `names` first on the path, for subprocesses too."""
    tool = folder / "bin/nvidia-smi"
    tool.parent.mkdir(exist_ok=True)
    tool.write_text(
        "#!/bin/sh\n"
        + "".join(f"echo 'GPU-{i}abc, {name}, {driver}'\n" for i, name in enumerate(names))
    )
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tool.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return tool
