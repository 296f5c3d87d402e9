"""The held-out half of the short programs. Make no choice on these, nor on their times."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from optimize_programs import Program, attention, chain, plain, qkv, unpadded, weight
from torch import nn, rand, randint, randn


def _causal(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    later = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(1)
    scores = q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1])
    return scores.masked_fill(later, -math.inf).softmax(-1) @ v


def _geglu(x: torch.Tensor, both: nn.Module, down: nn.Module) -> torch.Tensor:
    value, gate = both(x).chunk(2, -1)
    return down(value * F.gelu(gate)) + x


# fmt: off
TEST: dict[str, Callable[[], Program]] = {
    "conv1d-dilated-gelu-add": lambda: Program(
        lambda x, conv: F.gelu(conv(x)) + x, randn(4, 128, 2000),
        nn.Conv1d(128, 128, 3, padding=4, dilation=4)),
    "conv2d-mish-avgpool": lambda: chain(
        randn(32, 24, 48, 48), nn.Conv2d(24, 48, 5, 2, 2), nn.Mish(), nn.AvgPool2d(2)),
    "conv2d-factorised": lambda: chain(
        randn(2, 160, 17, 17), nn.Conv2d(160, 160, (1, 7), padding=(0, 3)), nn.ReLU(),
        nn.Conv2d(160, 192, (7, 1), padding=(3, 0)), nn.BatchNorm2d(192), nn.ReLU()),
    "conv3d-softmax-max": lambda: chain(
        randn(8, 3, 16, 32, 32), nn.Conv3d(3, 24, 3), nn.Softmax(1), lambda x: x.amax(2)),
    "grouped-shuffle": lambda: chain(
        randn(16, 240, 28, 28), nn.Conv2d(240, 120, 1, groups=3), nn.ReLU(),
        lambda x: x.unflatten(1, (3, 40)).transpose(1, 2).flatten(1, 2)),
    "depthwise1d-bn-silu": lambda: chain(
        randn(8, 256, 500), nn.Conv1d(256, 256, 31, padding=15, groups=256), nn.BatchNorm1d(256),
        nn.SiLU()),
    "transposed1d-elu": lambda: chain(
        randn(8, 96, 1000), nn.ConvTranspose1d(96, 48, 8, 4), nn.ELU()),
    "transposed2d-concat": lambda: Program(
        lambda x, skip, up: torch.cat([F.relu(up(x)), skip], 1), randn(1, 256, 48, 48),
        randn(1, 128, 96, 96), nn.ConvTranspose2d(256, 128, 2, 2)),
    "transposed3d-sigmoid-pool": lambda: chain(
        randn(2, 24, 12, 12, 12), nn.ConvTranspose3d(24, 32, 4, 2, 1), nn.Sigmoid(),
        nn.MaxPool3d(2)),
    "avgpool3d": lambda: chain(randn(4, 32, 16, 48, 48), nn.AvgPool3d(3, 2, 1)),
    "einsum-relative-positions": lambda: Program(
        lambda q, table: torch.einsum("bhld,lrd->bhlr", q, table),
        randn(4, 12, 192, 64), weight(192, 192, 64)),
    "linear-sigmoid-sum": lambda: chain(
        randn(64, 3000), nn.Linear(3000, 1500), nn.Sigmoid(), lambda x: x.sum(1, keepdim=True)),
    "matmul-batched-scale": lambda: Program(
        lambda a, b: torch.tanh(a @ b * 0.1), randn(48, 150, 200), randn(48, 200, 90)),
    "argmax-norm-first-axis": lambda: Program(
        lambda x: (x.argmax(0), x.norm(dim=0)), randn(96, 200, 250)),
    "cumsum-reversed-middle-axis": lambda: Program(
        lambda x: x.flip(1).cumsum(1).flip(1), randn(16, 500, 256)),
    "log-softmax-scaled": lambda: chain(randn(64, 32000), lambda x: x / 0.7, nn.LogSoftmax(-1)),
    "kl-divergence": lambda: Program(
        lambda x, y: F.kl_div(x.log_softmax(1), y.softmax(1), reduction="batchmean"),
        randn(128, 8192), randn(128, 8192)),
    "layernorm-channels": lambda: chain(
        randn(8, 96, 56, 56), lambda x: x.permute(0, 2, 3, 1), nn.LayerNorm(96), nn.GELU()),
    "linear-groupnorm-hardtanh": lambda: chain(
        randn(128, 768), nn.Linear(768, 1536), nn.GroupNorm(16, 1536), nn.Hardtanh(-2, 2)),
    "instancenorm3d-leaky": lambda: chain(
        randn(1, 32, 48, 48, 48), nn.InstanceNorm3d(32, affine=True), nn.LeakyReLU()),
    "nearest-conv2d": lambda: chain(
        randn(4, 48, 40, 40), nn.Upsample(scale_factor=2.0), nn.Conv2d(48, 24, 3, padding=1)),
    "gather-neighbours-max": lambda: Program(
        lambda x, index: (x[:, index] - x[:, :, None]).amax(2),
        randn(8, 1024, 64), randint(1024, (1024, 20))),
    "where-masked-mean": lambda: Program(
        lambda x, mask: torch.where(mask, x, 0).sum(1) / mask.sum(1).clamp(min=1),
        randn(32, 256, 384), rand(32, 256, 1) < 0.6),
    "cast-to-int8": lambda: Program(
        lambda x, scale: (x * scale * 20).round().clamp(-128, 127).to(torch.int8),
        randn(8, 256, 1024), weight(1024)),
    "attention-cross-masked": lambda: Program(
        attention, randn(4, 8, 1024, 40), *qkv(4, 8, 77, 40)[1:], unpadded(4, 77)),
    "attention-causal-written-out": lambda: Program(_causal, *qkv(4, 6, 320, 96)),
    "geglu": lambda: Program(
        _geglu, randn(1, 576, 320), nn.Linear(320, 2560), nn.Linear(1280, 320)),
    "float16-conv2d-silu": lambda: chain(
        randn(2, 64, 40, 40), nn.Conv2d(64, 96, 3, padding=1), nn.SiLU()).at("float16"),
    "int8-conv2d-pool": lambda: chain(
        randn(16, 32, 32, 32), nn.Conv2d(32, 64, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(64, 96, 3), nn.ReLU()).at("static int8"),
    "int8-linear-gelu": lambda: chain(
        randn(2, 96, 768), plain(768, 3072), nn.GELU()).at("dynamic int8"),
}
# fmt: on
