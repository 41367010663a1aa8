"""One PyTorch measurement, in a process of its own."""

from pathlib import Path

import torch
from torch.nn import functional as F

import torch_models
from timing import BIM_IMAGES, BIM_STEPS, Figures, compile_seconds, host_peak_mb, rounds, serve

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def model(head: str, depth: int, form: str) -> Figures:
    """The train step at batch 64, inference and BIM. `form` is `eager` or `compiled`."""
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high" if DEVICE == "cuda" else "highest")  # As JAX's default does.
    network = torch_models.channels_last(torch_models.Network(head, depth)).to(DEVICE)
    optimizer = torch.optim.SGD(network.parameters(), 0.001, momentum=0.9, weight_decay=1e-4, fused=True)
    forward = torch.compile(network, dynamic=False) if form == "compiled" else network
    images = torch.rand(64, 3, 32, 32, device=DEVICE).contiguous(memory_format=torch.channels_last)
    labels = torch.arange(64, device=DEVICE) % 10

    def step() -> float:
        network.train().requires_grad_(True)
        optimizer.zero_grad()
        loss = F.nll_loss(forward(images), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    @torch.no_grad()
    def infer() -> torch.Tensor:
        network.eval().requires_grad_(False)
        return forward(images).cpu()

    def bim(steps: int = BIM_STEPS) -> torch.Tensor:
        network.eval().requires_grad_(False)
        x = clean = images[:BIM_IMAGES]
        for _ in range(steps):
            x = x.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(F.nll_loss(forward(x), labels[:BIM_IMAGES]), x)
            x = (x.detach() + 0.002 * gradient.sign()).clamp(clean - 0.02, clean + 0.02).clamp(0, 1)
        return x.cpu()

    compile_s = compile_seconds(step)
    peak = torch.cuda.max_memory_allocated() / 1e6 if DEVICE == "cuda" else host_peak_mb()
    infer()
    bim(1)
    yield {"compile_s": compile_s, "peak_mb": peak}
    yield from rounds({"train_ms": step, "infer_ms": infer, "bim_ms": bim})


def check() -> Figures:
    """Refuses to serve as a baseline unless it computes what the authors' code does."""
    folder = Path(__file__).parents[2] / "tests/golden/networks"
    files = [f for head in ("avgpool", *torch_models.ROUTINGS) for f in sorted(folder.glob(f"resnet20_{head}_*.npz"))]
    error = max(torch_models.check(file) for file in files)
    if not error < 1e-12:
        raise SystemExit(f"The PyTorch baseline is off the authors' numbers by {error:.1e}.")
    yield {"torch": torch.__version__, "device": DEVICE, "networks_checked": len(files), "largest_error": error}


if __name__ == "__main__":
    serve({"model": model, "check": check})
