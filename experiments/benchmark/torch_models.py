"""The PyTorch baseline: the paper's networks and two more, channels-last, with each layer's votes
from one einsum.

The parameters of the paper's networks have the names and shapes of the authors' checkpoints,
so that `check` can load their numbers.
"""

import itertools
import json
import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cases import CLASSES, Case

POSE, ITERATIONS, TINY = 16, 3, 1e-12


def he(*shape: int) -> nn.Parameter:
    bound = math.sqrt(6 / math.prod(shape[1:]))
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound))


def conv(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)


def squash(s: Tensor) -> Tensor:
    length = s.norm(dim=-1, keepdim=True)
    return s * (length / (1 + length**2))


class SelfRouting(nn.Module):
    """Like the other two: poses [B, N, C] and activations [B, N] -> [B, M, D] and [B, M]."""

    def __init__(self, n: int, m: int, is_last: bool) -> None:
        super().__init__()
        self.W1 = None if is_last else he(n, m * POSE, POSE)
        self.W2, self.b2 = (
            nn.Parameter(torch.zeros(n, m, POSE)),
            nn.Parameter(torch.zeros(1, 1, n, m)),
        )

    def forward(self, u: Tensor, a: Tensor) -> tuple[Tensor | None, Tensor]:
        w = (torch.einsum("nmc,bnc->bnm", self.W2, u) + self.b2[0]).softmax(2) * a[..., None]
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
        pose, logits = squash(votes.sum(1) / votes.shape[2]), 0  # The first softmax is of zeros.
        for _ in range(ITERATIONS - 1):
            logits = logits + (votes * pose[:, None]).sum(3)
            pose = squash((logits.softmax(2)[..., None] * votes).sum(1))
        return pose, pose.norm(dim=-1)


class EMRouting(nn.Module):
    def __init__(self, n: int, m: int, is_last: bool) -> None:
        super().__init__()
        self.W = he(n, m, 4, 4)
        self.beta_u, self.beta_a = (
            nn.Parameter(torch.zeros(1, 1, m, 1)),
            nn.Parameter(torch.zeros(1, 1, m)),
        )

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
            logit = (
                0.01 * (1 - 0.95**t) * (self.beta_a - mass * (self.beta_u + log_deviation).sum(3))
            )
            if t < ITERATIONS:
                log_density = -log_deviation.sum(3) - (squares * (0.5 / var)).sum(3)
                w = a[..., None] * (F.logsigmoid(logit) + log_density).softmax(2)
        return mu[:, 0], logit[:, 0].sigmoid()


ROUTINGS = {"self": SelfRouting, "dynamic": DynamicRouting, "em": EMRouting}


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.extra = (outputs - inputs) // 2
        self.conv1, self.bn1 = conv(inputs, outputs, outputs // inputs), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = conv(outputs, outputs), nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        shortcut = (
            F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.extra, self.extra)) if self.extra else x
        )
        return F.relu(shortcut + self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))))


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
        self.head, self.is_resnet = head, backbone == "resnet20"
        height, width, colours = image_shape
        if self.is_resnet:
            self.conv1, self.bn1 = conv(colours, channels), nn.BatchNorm2d(channels)
            self.layer1, self.layer2, self.layer3 = (
                nn.Sequential(Block(before, after), Block(after, after), Block(after, after))
                for before, after in (
                    (channels, channels),
                    (channels, 2 * channels),
                    (2 * channels, 4 * channels),
                )
            )
            features, stride = 4 * channels, 4
        else:
            self.layers = nn.Sequential()
            widths = [colours, *(factor * channels for factor in (1, 2, 2, 4, 4, 8))]
            for index, (before, after) in enumerate(itertools.pairwise(widths)):
                self.layers.extend(
                    [conv(before, after, 1 + index % 2), nn.BatchNorm2d(after), nn.ReLU()]
                )
            features, stride = 8 * channels, 8
        if head == "avgpool":
            self.fc = nn.Linear(features, classes)
            return
        self.conv_pose, self.bn_pose = (
            conv(features, capsules * POSE),
            nn.BatchNorm2d(capsules * POSE),
        )
        if head != "dynamic":
            self.conv_a, self.bn_a = conv(features, capsules), nn.BatchNorm2d(capsules)
            self.norm_layers = nn.ModuleList(
                nn.BatchNorm2d(capsules * POSE) for _ in range(depth - 1)
            )
        self.conv_layers = nn.ModuleList(
            ROUTINGS[head](9 * capsules, capsules, False) for _ in range(depth - 1)
        )
        stride *= 1 if depth == 1 else 2
        self.fc = ROUTINGS[head](
            math.ceil(height / stride) * math.ceil(width / stride) * capsules, classes, True
        )

    def forward(self, x: Tensor) -> Tensor:
        x = (
            self.layer3(self.layer2(self.layer1(F.relu(self.bn1(self.conv1(x))))))
            if self.is_resnet
            else self.layers(x)
        )
        if self.head == "avgpool":
            return self.fc(x.mean((2, 3))).log_softmax(1)
        batch, pose = len(x), self.bn_pose(self.conv_pose(x)).permute(0, 2, 3, 1)
        if self.head == "dynamic":
            pose = squash(pose.unflatten(3, (-1, POSE))).flatten(3)
            a = pose[..., ::POSE].detach()  # Unused but for its shape.
        else:
            a = self.bn_a(self.conv_a(x)).sigmoid().permute(0, 2, 3, 1)
        for index, layer in enumerate(self.conv_layers):
            cut_pose, cut_a = (windows(v, 2 if index == 0 else 1).flatten(1) for v in (pose, a))
            side = math.isqrt(len(cut_a) // batch)
            pose, a = (
                v.reshape(batch, side, side, -1)
                for v in layer(cut_pose.unflatten(1, (-1, POSE)), cut_a)
            )
            if self.head != "dynamic":
                pose = self.norm_layers[index](pose.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        _, scores = self.fc(pose.reshape(batch, -1, POSE), a.reshape(batch, -1))
        return (scores / scores.sum(1, keepdim=True)).log()


class CapsNet(nn.Module):
    """Sabour, Frosst and Hinton's network for 28×28 images, without its decoder."""

    def __init__(self) -> None:
        super().__init__()
        self.conv, self.primary = nn.Conv2d(1, 256, 9), nn.Conv2d(256, 256, 9, 2)
        self.fc = DynamicRouting(6 * 6 * 32, CLASSES, True, entries=8)

    def forward(self, x: Tensor) -> Tensor:
        pose = squash(self.primary(F.relu(self.conv(x))).permute(0, 2, 3, 1).reshape(len(x), -1, 8))
        _, scores = self.fc(pose, pose[..., 0])
        return (scores / scores.sum(1, keepdim=True)).log()


class ProjectingBlock(Block):
    """A block of ResNet-18, whose shortcut is a 1×1 convolution where the shape changes."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        projection = [nn.Conv2d(inputs, outputs, 1, 2, bias=False), nn.BatchNorm2d(outputs)]
        self.shortcut = nn.Sequential(*(projection if self.extra else []))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.shortcut(x) + self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))))


def resnet18() -> nn.Module:
    stem = [
        nn.Conv2d(3, 64, 7, 2, 3, bias=False),
        nn.BatchNorm2d(64),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
    ]
    blocks = [
        ProjectingBlock(*widths)
        for widths in itertools.pairwise((64, 64, 64, 128, 128, 256, 256, 512, 512))
    ]
    return nn.Sequential(
        *stem,
        *blocks,
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(512, CLASSES),
        nn.LogSoftmax(1),
    )


def of_case(case: Case) -> nn.Module:
    if case.backbone == "capsnet":
        return CapsNet()
    return (
        resnet18()
        if case.backbone == "resnet18"
        else Network(case.backbone, case.head, case.depth, case.image_shape)
    )


def channels_last(network: nn.Module) -> nn.Module:
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            module.to(memory_format=torch.channels_last)
    return network


def check(file: Path) -> float:
    """The largest relative error, in float64, against the outputs and training losses of the
    authors' code.
    """
    golden = np.load(file)
    meta = json.loads(str(golden["meta"]))
    sizes = {key: meta[key] for key in ("capsules", "channels", "classes")}
    network = Network(
        meta["backbone"], meta["head"], meta["depth"], golden["images"].shape[1:], **sizes
    ).double()
    wanted = [name for name in network.state_dict() if not name.endswith("num_batches_tracked")]
    network.load_state_dict(
        {name: torch.tensor(golden[f"state/{name}"]) for name in wanted}, strict=False
    )
    images = torch.tensor((golden["images"] / 255 - meta["mean"]) / meta["std"]).permute(0, 3, 1, 2)
    log_probs, losses = network.eval()(images).detach().numpy(), []
    optimizer = torch.optim.SGD(network.train().parameters(), 0.01, momentum=0.9, weight_decay=0.01)
    for _ in range(4):
        optimizer.zero_grad()
        loss = F.nll_loss(network(images), torch.tensor(golden["labels"]).long())
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    pairs = ((log_probs, golden["eval/log_probs"]), (losses, golden["train/losses"]))
    return max(float(np.abs(ours - theirs).max() / np.abs(theirs).max()) for ours, theirs in pairs)
