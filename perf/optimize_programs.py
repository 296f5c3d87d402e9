"""Short PyTorch programs in the style of public kernel benchmarks: the half to make choices on.

Each row has a counterpart of its kind in `optimize_held_out.py`. A row makes its program when it
is called, so that the caller sets the seed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn, rand, randint, randn


class Program(nn.Module):
    """A function, and its arguments. Modules and parameters are weights, and tensors are inputs."""

    precision = "float32"

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        super().__init__()
        self.function, self.inputs, self.weights = function, [], []
        for index, each in enumerate(arguments):
            if isinstance(each, nn.Module | nn.Parameter):
                setattr(self, f"w{index}", each)
                self.weights.append(f"w{index}")
            else:
                self.inputs.append(each)
        for name, tensor in self.state_dict().items():  # Norms start as the identity.
            if tensor.ndim == 1 and name.endswith(("weight", "running_var")):
                tensor.uniform_(0.5, 1.5)
            elif name.endswith(("bias", "running_mean")):
                tensor.uniform_(-0.2, 0.2)
        self.eval().requires_grad_(False)

    def forward(self, *x: torch.Tensor) -> Any:
        return self.function(*x, *[getattr(self, name) for name in self.weights])

    def at(self, precision: str) -> Program:
        """In "float16", or for a quantiser to make "static int8" or "dynamic int8" of."""
        self.precision = precision
        if precision == "float16":
            self.inputs = [x.half() for x in self.half().inputs]
        return self


def chain(x: torch.Tensor, *steps: Callable[..., Any]) -> Program:
    """The steps, one after another."""
    layers = [step if isinstance(step, nn.Module) else _Step(step) for step in steps]
    return Program(lambda x, layers: layers(x), x, nn.Sequential(*layers))


class _Step(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


def weight(*shape: int) -> nn.Parameter:
    return nn.Parameter(randn(shape))


def unpadded(batch: int, length: int) -> torch.Tensor:
    """A mask of attention for sequences that fill a quarter to all of the length."""
    return torch.arange(length) < randint(length // 4, length + 1, (batch, 1, 1, 1))


def qkv(*shape: int) -> list[torch.Tensor]:
    return [randn(shape) for _ in range(3)]


plain = functools.partial(nn.Linear, bias=False)
attention = F.scaled_dot_product_attention

# fmt: off
VALID: dict[str, Callable[[], Program]] = {
    "conv1d-bn-relu-pool": lambda: chain(
        randn(16, 64, 1024), nn.Conv1d(64, 128, 5, padding=2), nn.BatchNorm1d(128), nn.ReLU(),
        nn.MaxPool1d(2)),
    "conv2d-hardswish-scale": lambda: chain(
        randn(128, 3, 32, 32), nn.Conv2d(3, 16, 3), nn.Hardswish(), lambda x: x * 0.5 - 0.2),
    "conv2d-residual": lambda: Program(
        lambda x, a, m, b, n: F.relu(n(b(F.relu(m(a(x))))) + x), randn(1, 128, 28, 28),
        nn.Conv2d(128, 128, 3, padding=1), nn.BatchNorm2d(128),
        nn.Conv2d(128, 128, 3, padding=1), nn.BatchNorm2d(128)),
    "conv3d-leaky-pool": lambda: chain(
        randn(2, 16, 16, 32, 32), nn.Conv3d(16, 32, 3, padding=1), nn.LeakyReLU(0.2),
        nn.MaxPool3d(2)),
    "grouped-bn-relu": lambda: chain(
        randn(4, 256, 28, 28), nn.Conv2d(256, 256, 3, padding=1, groups=32), nn.BatchNorm2d(256),
        nn.ReLU()),
    "depthwise-pointwise": lambda: chain(
        randn(8, 96, 56, 56), nn.Conv2d(96, 96, 5, 2, 2, groups=96), nn.ReLU6(),
        nn.Conv2d(96, 40, 1)),
    "transposed1d-leaky": lambda: chain(
        randn(1, 256, 400), nn.LeakyReLU(0.1), nn.ConvTranspose1d(256, 128, 16, 8, 4)),
    "transposed2d-bn-tanh": lambda: chain(
        randn(16, 128, 16, 16), nn.ConvTranspose2d(128, 64, 4, 2, 1), nn.BatchNorm2d(64),
        nn.Tanh()),
    "transposed3d-clamp-mean": lambda: chain(
        randn(4, 32, 8, 16, 16), nn.ConvTranspose3d(32, 16, 3, 2, 1, 1),
        lambda x: x.clamp(-0.5, 1).mean(2)),
    "maxpool2d": lambda: chain(randn(8, 64, 112, 112), nn.MaxPool2d(3, 2, 1)),
    "einsum-bilinear": lambda: Program(
        lambda a, b, w: torch.einsum("bni,oij,bmj->bonm", a, w, b),
        randn(8, 100, 128), randn(8, 100, 128), weight(12, 128, 128)),
    "linear-gelu-logsumexp": lambda: chain(
        randn(128, 1024), nn.Linear(1024, 2048), nn.GELU(), lambda x: x.logsumexp(1)),
    "matmul-odd-sizes": lambda: Program(lambda a, b: a.T @ b, randn(1031, 509), randn(1031, 767)),
    "variance-middle-axis": lambda: Program(
        lambda x: x.var(1) + x.amax(1), randn(32, 384, 512)),
    "cumsum-masked": lambda: Program(
        lambda x, mask: (x * mask).cumsum(1), randn(128, 8192), rand(128, 8192) < 0.7),
    "softmax-channels": lambda: chain(randn(4, 21, 128, 128), nn.Softmax(1)),
    "cross-entropy": lambda: Program(F.cross_entropy, randn(128, 16000), randint(16000, (128,))),
    "add-layernorm": lambda: Program(
        lambda x, y, norm: norm(x + y), randn(16, 197, 768), randn(16, 197, 768),
        nn.LayerNorm(768)),
    "groupnorm-silu": lambda: chain(randn(2, 320, 64, 64), nn.GroupNorm(32, 320), nn.SiLU()),
    "conv2d-instancenorm-relu": lambda: chain(
        randn(1, 32, 128, 128), nn.ReflectionPad2d(1), nn.Conv2d(32, 64, 3),
        nn.InstanceNorm2d(64, affine=True), nn.ReLU()),
    "bilinear-add": lambda: Program(
        lambda x, y: F.interpolate(x, scale_factor=2.0, mode="bilinear") + y,
        randn(2, 128, 40, 40), randn(2, 128, 80, 80)),
    "embedding-mean": lambda: chain(
        randint(30000, (64, 200)), nn.Embedding(30000, 256), lambda x: x.mean(1)),
    "where-huber": lambda: Program(
        lambda x, y: torch.where((d := (x - y).abs()) < 1, 0.5 * d * d, d - 0.5),
        randn(64, 32768), randn(64, 32768)),
    "cast-normalise-image": lambda: Program(
        lambda x, mean, scale: (x.permute(0, 3, 1, 2).float() / 255 - mean) * scale,
        randint(256, (16, 224, 224, 3), dtype=torch.uint8), weight(3, 1, 1), weight(3, 1, 1)),
    "attention-masked": lambda: Program(attention, *qkv(8, 12, 128, 64), unpadded(8, 128)),
    "attention-causal": lambda: Program(
        lambda q, k, v: attention(q, k, v, is_causal=True), *qkv(1, 8, 768, 64)),
    "swiglu": lambda: Program(
        lambda x, gate, up, down: down(F.silu(gate(x)) * up(x)), randn(2, 64, 768),
        plain(768, 2048), plain(768, 2048), plain(2048, 768)),
    "float16-mlp": lambda: chain(
        randn(32, 1024), nn.Linear(1024, 2048), nn.GELU(), nn.Linear(2048, 1024)).at("float16"),
    "int8-conv2d-relu": lambda: chain(
        randn(4, 64, 56, 56), nn.Conv2d(64, 64, 3, padding=1), nn.ReLU()).at("static int8"),
    "int8-mlp-one-row": lambda: chain(
        randn(1, 2048), nn.Linear(2048, 5632), nn.ReLU(), nn.Linear(5632, 2048)
    ).at("dynamic int8"),
    "einsum-triangle": lambda: Program(
        lambda a, b: torch.einsum("bikc,bjkc->bijc", a, b),
        randn(1, 128, 128, 64), randn(1, 128, 128, 64)),
    "gather-weighted-sum": lambda: Program(
        lambda x, index, share: (x.gather(2, index) * share).sum(1),
        randn(32, 64, 2048), randint(2048, (32, 64, 512)), rand(32, 64, 1)),
    "int8-bottleneck": lambda: chain(
        randn(8, 256, 28, 28), nn.Conv2d(256, 64, 1), nn.ReLU(), nn.Conv2d(64, 128, 3, 2, 1),
        nn.ReLU()).at("static int8"),
}
# fmt: on
