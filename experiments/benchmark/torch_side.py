"""Runs the PyTorch baseline on one batch for ever, and prints its steps as it goes.

    python experiments/benchmark/torch_side.py CASE TASK DEVICE

These are bare steps. In training there is no augmentation, no validation and no checkpoint.
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import torch_models
from cases import ATTACK_EPS, ATTACK_STEPS, CASES, CLASSES, SECONDS_BETWEEN_LINES


def require_the_authors_numbers(head: str) -> None:
    """A baseline that computes something else is no baseline."""
    folder = Path(__file__).parents[2] / "tests/golden/networks"
    files = [*folder.glob(f"resnet20_{head}_*.npz"), folder / "convnet_self_1.npz"]
    for file in files:
        error = torch_models.check(file)
        if not error < 1e-12:  # A NaN fails too.
            raise SystemExit(
                f"The PyTorch baseline differs from the authors' numbers by {error:.1e}."
            )


def as_cuda_graph(step: Callable[[], None]) -> Callable[[], None]:
    """`step` as one launch. It must read and write only tensors that outlive it."""
    side = torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    # Compiling and autotuning cannot be captured, so they come first.
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def compiled_loss(network: nn.Module) -> Callable[[Tensor, Tensor], Tensor]:
    """(images, labels) -> the network's mean loss."""
    return torch.compile(lambda images, labels: F.nll_loss(network(images), labels), dynamic=False)


def training(network: nn.Module, images: Tensor, labels: Tensor) -> Callable[[], Tensor]:
    """Forward, backward and SGD.

    Like `inference` and `attack`, it returns a step, which returns a number that must be finite.
    """
    optimizer = torch.optim.SGD(
        network.parameters(), 0.001, momentum=0.9, weight_decay=1e-4, fused=True
    )
    loss_of = compiled_loss(network)

    def step() -> Tensor:
        optimizer.zero_grad()
        loss = loss_of(images, labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def inference(network: nn.Module, images: Tensor, labels: Tensor) -> Callable[[], Tensor]:
    compiled = torch.compile(network.eval(), dynamic=False)
    return torch.no_grad()(lambda: compiled(images).sum())


def attack(network: nn.Module, images: Tensor, labels: Tensor) -> Callable[[], Tensor]:
    """One step of BIM, with no gradient for the weights."""
    network.eval().requires_grad_(False)
    loss_of = compiled_loss(network)
    attacked = images.clone().requires_grad_()

    def step() -> Tensor:
        loss = loss_of(attacked, labels)
        (gradient,) = torch.autograd.grad(loss, attacked)
        with torch.no_grad():
            attacked.add_(gradient.sign(), alpha=ATTACK_EPS / ATTACK_STEPS)
            attacked.clamp_(images - ATTACK_EPS, images + ATTACK_EPS)
        return loss.detach()

    return step


def repeat(step: Callable[[], None], steps_between_waits: int, total_loss: Tensor) -> None:
    """Runs `step` for ever, unless the `total_loss` that it adds to stops being finite."""

    def advance() -> None:
        for _ in range(steps_between_waits):
            step()
        if not total_loss.isfinite():  # This also waits for a GPU.
            raise SystemExit("The PyTorch baseline diverged.")

    while True:
        advance()
        steps = steps_between_waits
        # The clock starts after the first wait, since the benchmark pauses us after each line.
        started = time.monotonic()
        while time.monotonic() - started < SECONDS_BETWEEN_LINES:
            advance()
            steps += steps_between_waits
        print(f"epoch of {steps} steps", flush=True)


def main(name: str, task: str, device: str) -> None:
    case = CASES[name]
    if task == "training":
        require_the_authors_numbers(case.head)
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    # On a GPU, products and convolutions use TF32, as JAX's do by default.
    torch.set_float32_matmul_precision("high" if device == "cuda" else "highest")
    # As XLA does. An untrained network has tiny gradients, which would slow a CPU.
    torch.set_flush_denormal(True)
    network = torch_models.channels_last(torch_models.of_case(case)).to(device)
    images = torch.randn(case.batch, *case.image_shape, device=device).permute(0, 3, 1, 2)
    labels = torch.arange(case.batch, device=device) % CLASSES
    total_loss = torch.zeros((), device=device)
    make_step = {"training": training, "inference": inference, "attack": attack}[task]
    one_step = make_step(network, images, labels)

    def step() -> None:
        total_loss.add_(one_step())

    if device == "cuda":
        repeat(as_cuda_graph(step), 64, total_loss)
    else:
        repeat(step, 1, total_loss)


if __name__ == "__main__":
    main(*sys.argv[1:])
