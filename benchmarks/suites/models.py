"""`models-v0` in PyTorch, with seeded weights."""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from relay_gym.core.errors import look_up
from relay_gym.graph.ir import Shape
from relay_gym.graph.tracing import EdgeList


def _convolution(
    inputs: int,
    outputs: int,
    kernel: int,
    stride: int = 1,
    activation: Callable[[], nn.Module] = nn.ReLU,
    groups: int = 1,
) -> nn.Module:
    convolve = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolve, nn.BatchNorm2d(outputs), activation())


def _classifier(channels: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000)]


class _Residual(nn.Module):
    def __init__(self, body: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.body, self.shortcut = body, shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Any:
        return self.body(x) + self.shortcut(x)


def _mlp() -> nn.Module:
    layers = nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10)
    return nn.Sequential(*layers)


def _resnet18() -> nn.Module:
    layers = [_convolution(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)]
    for inputs, outputs in itertools.pairwise((64, 64, 64, 128, 128, 256, 256, 512, 512)):
        stride = outputs // inputs
        body = nn.Sequential(
            _convolution(inputs, outputs, 3, stride),
            _convolution(outputs, outputs, 3, 1, nn.Identity),
        )
        shortcut = _convolution(inputs, outputs, 1, stride, nn.Identity) if stride > 1 else None
        layers += [_Residual(body, shortcut), nn.ReLU()]
    return nn.Sequential(*layers, *_classifier(512))


def _mobilenet_v2() -> nn.Module:
    def separable(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
        depthwise = _convolution(inputs, inputs, 3, stride, nn.ReLU6, groups=inputs)
        return [depthwise, _convolution(inputs, outputs, 1, 1, nn.Identity)]

    layers, inputs = [_convolution(3, 32, 3, 2, nn.ReLU6), *separable(32, 16, 1)], 16
    stages = (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
    for outputs, blocks, first_stride in stages:
        for stride in [first_stride] + [1] * (blocks - 1):
            expand = _convolution(inputs, 6 * inputs, 1, 1, nn.ReLU6)
            body = nn.Sequential(expand, *separable(6 * inputs, outputs, stride))
            layers.append(_Residual(body) if inputs == outputs else body)
            inputs = outputs
    return nn.Sequential(*layers, _convolution(320, 1280, 1, 1, nn.ReLU6), *_classifier(1280))


class _GELU(nn.Module):
    """The operators that the transformers have in v0. `nn.GELU` is traced into one."""

    def forward(self, x: Tensor) -> Tensor:
        return x * 0.5 * (x.new_ones(()) + (x * math.sqrt(0.5)).erf())


class _Encoder(nn.Module):
    """A transformer layer with heads of width 64. BERT normalises last, and ViT first."""

    def __init__(self, width: int, norm_first: bool) -> None:
        super().__init__()
        self.norm_first = norm_first
        self.qkv, self.projection = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), _GELU(), nn.Linear(4 * width, width))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))

    def attend(self, x: Tensor) -> Any:
        query, key, value = self.qkv(x).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        heads = nn.functional.scaled_dot_product_attention(query, key, value)
        return self.projection(heads.transpose(1, 2).flatten(2))

    def forward(self, x: Tensor) -> Tensor:
        layers: list[Callable[[Tensor], Any]] = [self.attend, self.mlp]
        for layer, norm in zip(layers, self.norms, strict=True):
            x = x + layer(norm(x)) if self.norm_first else norm(x + layer(x))
        return x


class _LSTMCell(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.step = nn.LSTMCell(256, 512)

    def forward(self, x: Tensor, hidden: Tensor, cell: Tensor) -> Any:
        return self.step(x, (hidden, cell))


def _twice(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(_convolution(inputs, outputs, 3), _convolution(outputs, outputs, 3))


class _Level(nn.Module):
    """One level of a U-Net: down, through the levels below, up, and merged with its input."""

    def __init__(self, width: int, *below: nn.Module) -> None:
        super().__init__()
        up = nn.ConvTranspose2d(2 * width, width, 2, 2)
        self.inner = nn.Sequential(nn.MaxPool2d(2), _twice(width, 2 * width), *below, up)
        self.merge = _twice(2 * width, width)

    def forward(self, x: Tensor) -> Any:
        return self.merge(torch.cat([x, self.inner(x)], 1))


def _unet() -> nn.Module:
    return nn.Sequential(_twice(3, 16), _Level(16, _Level(32)), nn.Conv2d(16, 2, 1))


class _GraphConvolution(nn.Module):
    def __init__(self, edges: EdgeList, inputs: int, outputs: int) -> None:
        super().__init__()
        self.edges, self.linear = edges, nn.Linear(inputs, outputs)

    def forward(self, x: Tensor) -> Any:
        edges = self.edges
        norm = x.new_tensor(edges.in_degrees.clip(1) ** -0.5)
        messages = edges.source(self.linear(x)) * edges.source(norm)
        return (edges.sum(messages) * edges.destination(norm)).array


class _GraphAttention(nn.Module):
    def __init__(self, edges: EdgeList, inputs: int, heads: int, width: int) -> None:
        super().__init__()
        self.edges, self.linear = edges, nn.Linear(inputs, heads * width, bias=False)
        self.activation = nn.LeakyReLU(0.2)
        self.left, self.right = (nn.Parameter(torch.empty(heads, width)) for _ in range(2))

    def forward(self, x: Tensor) -> Any:
        edges, features = self.edges, self.linear(x).unflatten(1, self.left.shape)
        source, destination = edges.source(features), edges.destination(features)
        scores = (source * self.left).sum(-1) + (destination * self.right).sum(-1)
        weights = edges.softmax(self.activation(scores))
        return edges.sum(weights * source).array.flatten(1)


def _edges() -> EdgeList:
    """A random graph of Cora's size. Some of its vertices have no incoming edge."""
    sources, destinations = np.random.default_rng(0).integers(2708, size=(2, 10556))
    return EdgeList(sources, destinations, 2708)


class _ELU(nn.Module):
    """The operators that `gat` has in v0. `nn.ELU` is traced into more, to be precise near 0."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.where(x > 0, x * 1, ((x.clamp_max(0) * 1).exp() - 1) * 1)


def _gcn() -> nn.Module:
    edges = _edges()
    return nn.Sequential(
        _GraphConvolution(edges, 128, 64), nn.ReLU(), _GraphConvolution(edges, 64, 7)
    )


def _gat() -> nn.Module:
    edges = _edges()
    return nn.Sequential(
        _GraphAttention(edges, 128, 8, 8), _ELU(), _GraphAttention(edges, 64, 1, 7)
    )


_MODELS: dict[str, tuple[Callable[[], nn.Module], list[Shape]]] = {
    "mlp": (_mlp, [(64, 784)]),
    "resnet18": (_resnet18, [(1, 3, 224, 224)]),
    "mobilenet-v2": (_mobilenet_v2, [(1, 3, 224, 224)]),
    "bert-layer": (lambda: _Encoder(256, norm_first=False), [(1, 128, 256)]),
    "vit-block": (lambda: _Encoder(192, norm_first=True), [(1, 197, 192)]),
    "lstm-cell": (_LSTMCell, [(16, 256), (16, 512), (16, 512)]),
    "unet": (_unet, [(1, 3, 64, 64)]),
    "gcn": (_gcn, [(2708, 128)]),
    "gat": (_gat, [(2708, 128)]),
}


def build(name: str) -> tuple[nn.Module, list[Tensor]]:
    """A model of the suite, in eval mode, and example inputs. Both are the same at every call."""
    make, shapes = look_up("model", name, _MODELS)
    with torch.random.fork_rng(devices=[]):  # PyTorch's own initialisation must leave no trace.
        module = make().eval()
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    for key, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(torch.from_numpy(_weight(rng, key, tuple(tensor.shape))))
    return module, [torch.from_numpy(rng.standard_normal(shape, np.float32)) for shape in shapes]


def _weight(rng: np.random.Generator, key: str, shape: Shape) -> Any:
    """Values that keep a deep network's activations near 1, with no norm left as the identity."""
    if len(shape) > 1:
        return rng.standard_normal(shape, np.float32) / math.sqrt(math.prod(shape[1:]))
    if key.endswith(("weight", "running_var")):
        return 0.5 + rng.random(shape, np.float32)
    return 0.1 * rng.standard_normal(shape, np.float32)
