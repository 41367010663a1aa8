"""The PyTorch baseline: the paper's networks, CapsNet and ResNet-18.

They run channels-last, and each layer's votes come from one einsum.

The parameters of the paper's networks have the names and shapes of the authors' checkpoints,
so that `check` can load their numbers.
"""

import itertools
import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cases import CLASSES, Case

POSE = 16
ITERATIONS = 3
TINY = 1e-12


def he(*shape: int) -> nn.Parameter:
    bound = math.sqrt(6 / math.prod(shape[1:]))
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound))


def conv(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)


def squash(s: Tensor) -> Tensor:
    length = s.norm(dim=-1, keepdim=True)
    return s * (length / (1 + length**2))


class SelfRouting(nn.Module):
    """Like every routing here: poses [B, N, C] and activations [B, N] -> [B, M, D] and [B, M]."""

    def __init__(self, n: int, m: int, is_last: bool) -> None:
        super().__init__()
        self.W1 = None if is_last else he(n, m * POSE, POSE)
        self.W2 = nn.Parameter(torch.zeros(n, m, POSE))
        self.b2 = nn.Parameter(torch.zeros(1, 1, n, m))

    def forward(self, u: Tensor, a: Tensor) -> tuple[Tensor | None, Tensor]:
        logits = torch.einsum("nmc,bnc->bnm", self.W2, u) + self.b2[0]
        w = logits.softmax(2) * a[..., None]
        mass = w.sum(1)
        activation = mass / a.sum(1, keepdim=True)
        if self.W1 is None:
            return None, activation
        votes = torch.einsum("nkc,bnc->bnk", self.W1, u).unflatten(2, (-1, POSE))
        return (w[..., None] * votes).sum(1) / mass[..., None], activation


class DynamicRouting(nn.Module):
    def __init__(self, n: int, m: int, is_last: bool, entries: int = POSE) -> None:
        super().__init__()
        self.W = he(n, m * POSE, entries)

    def forward(self, u: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
        votes = torch.einsum("nkc,bnc->bnk", self.W, u).unflatten(2, (-1, POSE))
        pose = squash(votes.sum(1) / votes.shape[2])  # The first softmax is of zeros.
        logits = 0
        for _ in range(ITERATIONS - 1):
            logits = logits + (votes * pose[:, None]).sum(3)
            pose = squash((logits.softmax(2)[..., None] * votes).sum(1))
        return pose, pose.norm(dim=-1)


class EMRouting(nn.Module):
    def __init__(self, n: int, m: int, is_last: bool) -> None:
        super().__init__()
        self.W = he(n, m, 4, 4)
        self.beta_u = nn.Parameter(torch.zeros(1, 1, m, 1))
        self.beta_a = nn.Parameter(torch.zeros(1, 1, m))

    def forward(self, u: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
        votes = torch.einsum("bnpk,nmkq->bnmpq", u.unflatten(2, (4, 4)), self.W).flatten(3)
        w = a[..., None].expand(votes.shape[:3])
        for t in range(1, ITERATIONS + 1):
            mass = w.sum(1, keepdim=True)
            share = (w / (mass + TINY))[..., None]
            mu = (share * votes).sum(1, keepdim=True)
            squares = (votes - mu) ** 2
            var = (share * squares).sum(1, keepdim=True) + TINY
            log_deviation = 0.5 * var.log()
            cost = mass * (self.beta_u + log_deviation).sum(3)
            inverse_temperature = 0.01 * (1 - 0.95**t)
            logit = inverse_temperature * (self.beta_a - cost)
            if t < ITERATIONS:
                log_density = -log_deviation.sum(3) - (squares * (0.5 / var)).sum(3)
                w = a[..., None] * (F.logsigmoid(logit) + log_density).softmax(2)
        return mu[:, 0], logit[:, 0].sigmoid()


ROUTINGS = {"self": SelfRouting, "dynamic": DynamicRouting, "em": EMRouting}


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.extra = (outputs - inputs) // 2
        self.conv1 = conv(inputs, outputs, stride=outputs // inputs)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = conv(outputs, outputs)
        self.bn2 = nn.BatchNorm2d(outputs)

    def residual(self, x: Tensor) -> Tensor:
        x = F.relu(self.bn1(self.conv1(x)))
        return self.bn2(self.conv2(x))

    def forward(self, x: Tensor) -> Tensor:
        shortcut = x
        if self.extra:
            shortcut = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.extra, self.extra))
        return F.relu(shortcut + self.residual(x))


def stage(inputs: int, outputs: int) -> nn.Sequential:
    """Three blocks of ResNet-20."""
    return nn.Sequential(Block(inputs, outputs), Block(outputs, outputs), Block(outputs, outputs))


def convnet(colours: int, channels: int) -> nn.Sequential:
    """Six convolutions, of which every second has a stride of 2."""
    layers = nn.Sequential()
    widths = [colours, *(factor * channels for factor in (1, 2, 2, 4, 4, 8))]
    for index, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
        stride = 2 if index % 2 else 1
        layers.extend([conv(inputs, outputs, stride), nn.BatchNorm2d(outputs), nn.ReLU()])
    return layers


def windows(x: Tensor, stride: int) -> Tensor:
    """[B, H, W, K] -> [B · H' · W', 9, K]."""
    cut = F.pad(x, (0, 0, 1, 1, 1, 1)).unfold(1, 3, stride).unfold(2, 3, stride)
    return cut.permute(0, 1, 2, 4, 5, 3).reshape(-1, 9, x.shape[3])


class Network(nn.Module):
    """Standardised images [B, C, H, W] -> log-probabilities [B, classes].

    The backbone is `resnet20` or `convnet`.
    """

    def __init__(
        self,
        backbone: str,
        head: str,
        depth: int,
        image_shape: tuple[int, ...],
        capsules: int = 32,
        channels: int = 16,
        classes: int = CLASSES,
    ) -> None:
        super().__init__()
        self.head = head
        self.is_resnet = backbone == "resnet20"
        height, width, colours = image_shape
        if self.is_resnet:
            self.conv1 = conv(colours, channels)
            self.bn1 = nn.BatchNorm2d(channels)
            self.layer1 = stage(channels, channels)
            self.layer2 = stage(channels, 2 * channels)
            self.layer3 = stage(2 * channels, 4 * channels)
            features = 4 * channels
            stride = 4
        else:
            if (head, depth) != ("self", 1):
                raise ValueError("On the convnet, only SR-1 is the same as the authors' network.")
            self.layers = convnet(colours, channels)
            features = 8 * channels
            stride = 8
        if head == "avgpool":
            self.fc = nn.Linear(features, classes)
            return

        self.conv_pose = conv(features, capsules * POSE)
        self.bn_pose = nn.BatchNorm2d(capsules * POSE)
        if head != "dynamic":
            self.conv_a = conv(features, capsules)
            self.bn_a = nn.BatchNorm2d(capsules)
            self.norm_layers = nn.ModuleList(
                nn.BatchNorm2d(capsules * POSE) for _ in range(depth - 1)
            )
        routing = ROUTINGS[head]
        self.conv_layers = nn.ModuleList(
            routing(9 * capsules, capsules, is_last=False) for _ in range(depth - 1)
        )
        if depth > 1:
            stride *= 2  # The first ConvCaps layer halves the grid.
        positions = math.ceil(height / stride) * math.ceil(width / stride)
        self.fc = routing(positions * capsules, classes, is_last=True)

    def forward(self, x: Tensor) -> Tensor:
        x = self._features(x)
        if self.head == "avgpool":
            return self.fc(x.mean((2, 3))).log_softmax(1)
        batch = len(x)
        pose, a = self._primary_capsules(x)
        for index in range(len(self.conv_layers)):
            pose, a = self._conv_capsules(index, pose, a)
        _, scores = self.fc(pose.reshape(batch, -1, POSE), a.reshape(batch, -1))
        return (scores / scores.sum(1, keepdim=True)).log()

    def _features(self, x: Tensor) -> Tensor:
        if not self.is_resnet:
            return self.layers(x)
        x = F.relu(self.bn1(self.conv1(x)))
        return self.layer3(self.layer2(self.layer1(x)))

    def _primary_capsules(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Features -> poses [B, H, W, capsules · POSE] and activations [B, H, W, capsules]."""
        pose = self.bn_pose(self.conv_pose(x)).permute(0, 2, 3, 1)
        if self.head == "dynamic":
            pose = squash(pose.unflatten(3, (-1, POSE))).flatten(3)
            a = pose[..., ::POSE].detach()  # Unused but for its shape.
        else:
            a = self.bn_a(self.conv_a(x)).sigmoid().permute(0, 2, 3, 1)
        return pose, a

    def _conv_capsules(self, index: int, pose: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
        """Routes each 3×3 window of a square grid through the ConvCaps layer `index`."""
        batch = len(pose)
        stride = 2 if index == 0 else 1
        cut_pose = windows(pose, stride).flatten(1)
        cut_a = windows(a, stride).flatten(1)
        pose, a = self.conv_layers[index](cut_pose.unflatten(1, (-1, POSE)), cut_a)
        side = math.isqrt(len(cut_a) // batch)
        pose = pose.reshape(batch, side, side, -1)
        a = a.reshape(batch, side, side, -1)
        if self.head != "dynamic":
            pose = self.norm_layers[index](pose.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return pose, a


class CapsNet(nn.Module):
    """Sabour, Frosst and Hinton's network for 28×28 images, without its decoder."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(1, 256, 9)
        self.primary = nn.Conv2d(256, 256, 9, 2)
        self.fc = DynamicRouting(6 * 6 * 32, CLASSES, is_last=True, entries=8)

    def forward(self, x: Tensor) -> Tensor:
        x = self.primary(F.relu(self.conv(x)))
        pose = squash(x.permute(0, 2, 3, 1).reshape(len(x), -1, 8))
        _, scores = self.fc(pose, pose[..., 0])
        return (scores / scores.sum(1, keepdim=True)).log()


class ProjectingBlock(Block):
    """A block of ResNet-18, whose shortcut is a 1×1 convolution where the shape changes."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        projection = [nn.Conv2d(inputs, outputs, 1, 2, bias=False), nn.BatchNorm2d(outputs)]
        self.shortcut = nn.Sequential(*(projection if self.extra else []))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.shortcut(x) + self.residual(x))


def resnet18() -> nn.Module:
    stem = [
        nn.Conv2d(3, 64, 7, 2, 3, bias=False),
        nn.BatchNorm2d(64),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
    ]
    widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
    blocks = [ProjectingBlock(inputs, outputs) for inputs, outputs in itertools.pairwise(widths)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, CLASSES), nn.LogSoftmax(1)]
    return nn.Sequential(*stem, *blocks, *head)


def of_case(case: Case) -> nn.Module:
    if case.backbone == "capsnet":
        return CapsNet()
    if case.backbone == "resnet18":
        return resnet18()
    return Network(case.backbone, case.head, case.depth, case.image_shape)


def channels_last(network: nn.Module) -> nn.Module:
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            module.to(memory_format=torch.channels_last)
    return network


def check(file: Path) -> float:
    """The largest relative error, in float64, against the authors' outputs and training losses."""
    golden = np.load(file)
    meta = json.loads(str(golden["meta"]))
    network = _authors_network(golden, meta)
    standardised = (golden["images"] / 255 - meta["mean"]) / meta["std"]
    images = torch.tensor(standardised).permute(0, 3, 1, 2)
    labels = torch.tensor(golden["labels"]).long()
    log_probs = network.eval()(images).detach().numpy()
    losses = _training_losses(network, images, labels)
    errors = [
        _relative_error(log_probs, golden["eval/log_probs"]),
        _relative_error(losses, golden["train/losses"]),
    ]
    return float(np.max(errors))  # Python's `max` could drop a NaN.


def _authors_network(golden: Any, meta: dict[str, Any]) -> nn.Module:
    """The network that `meta` describes, in float64, with the weights in `golden`."""
    sizes = {key: meta[key] for key in ("capsules", "channels", "classes")}
    image_shape = golden["images"].shape[1:]
    network = Network(meta["backbone"], meta["head"], meta["depth"], image_shape, **sizes).double()
    names = [name for name in network.state_dict() if not name.endswith("num_batches_tracked")]
    state = {name: torch.tensor(golden[f"state/{name}"]) for name in names}
    network.load_state_dict(state, strict=False)
    return network


def _training_losses(network: nn.Module, images: Tensor, labels: Tensor) -> list[float]:
    """The losses of four steps of SGD on one batch."""
    network.train()
    optimizer = torch.optim.SGD(network.parameters(), 0.01, momentum=0.9, weight_decay=0.01)
    losses = []
    for _ in range(4):
        optimizer.zero_grad()
        loss = F.nll_loss(network(images), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def _relative_error(actual: np.ndarray | list[float], expected: np.ndarray) -> float:
    return float(np.abs(actual - expected).max() / np.abs(expected).max())
