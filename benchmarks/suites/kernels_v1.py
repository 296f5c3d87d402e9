"""`kernels-v1`: generated kernels to train on, and those of published models to be judged on.

The held-out kernels have the shapes that they have in those models, at batch size 1. Most images
have their channels last, as they do between the kernels of a tuned model.
"""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Sequence
from typing import Any

TRAINING_KERNELS = 720
_MULTIPLY_ADDS = 150_000, 70_000_000
_LARGEST_TENSOR = 2_500_000

Spec = tuple[Any, ...]
"""A method of `layers.Layers`, and its arguments."""


def _last(side: int, channels: int) -> Spec:
    return "NHWC", 1, side, channels


def _first(side: int, channels: int) -> Spec:
    return "NCHW", 1, side, channels


VALID: dict[str, Spec] = {
    "squeezenet-stem": ("stem", _first(223, 3), 64, 3, 2, 3),
    "squeezenet-squeeze-55": ("conv", _last(55, 128), 16, 1, 1, "relu"),
    "squeezenet-expand-55": ("conv", _last(55, 16), 64, 3, 1, "relu"),
    "squeezenet-expand-27": ("conv", _first(27, 32), 128, 3, 1, "relu"),
    "squeezenet-expand-13": ("conv", _last(13, 48), 192, 3, 1, "relu"),
    "squeezenet-classifier": ("conv", _last(13, 512), 1000, 1, 1, "relu"),
    "squeezenet-pool": ("pool", _last(55, 128), "max", 3, 2),
    "mnasnet-expand-56": ("expand", _last(56, 24), 72, 5, 2, "relu"),
    "mnasnet-expand-14": ("expand", _last(14, 80), 480, 3, 1, "relu"),
    "mnasnet-expand-7": ("expand", _last(7, 192), 1152, 5, 1, "relu"),
    "mnasnet-project-28": ("conv", _first(28, 120), 40, 1, 1, ""),
    "mnasnet-depthwise-112": ("depthwise", _last(112, 32), 3, 1, "relu"),
    "densenet-bottleneck-28": ("conv", _last(28, 352), 128, 1, 1, "relu"),
    "densenet-growth-14": ("conv", _last(14, 128), 32, 3, 1, ""),
    "densenet-growth-7": ("conv", _first(7, 128), 32, 3, 1, ""),
    "regnet-grouped-14": ("conv", _last(14, 160), 160, 3, 1, "relu", 10),
    "regnet-strided-28": ("conv", _last(28, 64), 160, 1, 2, ""),
    "distilbert-projection": ("dense", 32, 768, 768, "norm"),
    "distilbert-expand": ("dense", 32, 768, 3072, "gelu"),
    "distilbert-attention": ("attention", 12, 32, 64),
    "swin-attention": ("attention", 48, 49, 32),
    "swin-contract": ("dense", 784, 768, 192, ""),
    "swin-norm": ("rows", 3136, 96, "norm"),
    "dlrm-interaction": ("matmul", 64, 27, 128, 27, True),
}
TEST: dict[str, Spec] = {
    "resnet50-reduce-56": ("conv", _last(56, 256), 64, 1, 1, "relu"),
    "resnet50-widen-28": ("conv", _first(28, 128), 512, 1, 1, "skip"),
    "resnet50-strided-28": ("conv", _last(28, 256), 256, 3, 2, "relu"),
    "resnet50-reduce-7": ("conv", _last(7, 2048), 512, 1, 1, "relu"),
    "inception-5x5-35": ("conv", _last(35, 48), 64, 5, 1, "relu"),
    "inception-3x3-35": ("conv", _first(35, 64), 96, 3, 1, "relu"),
    "inception-3x3-8": ("conv", _last(8, 448), 384, 3, 1, "relu"),
    "inception-pool-17": ("pool", _last(17, 768), "avg", 3, 1),
    "efficientnet-stem": ("conv", _first(224, 3), 32, 3, 2, "silu"),
    "efficientnet-expand-56": ("expand", _last(56, 24), 144, 5, 2, "silu"),
    "efficientnet-expand-14": ("expand", _last(14, 112), 672, 5, 1, "silu"),
    "efficientnet-project-28": ("conv", _last(28, 240), 40, 1, 1, ""),
    "convnext-depthwise-28": ("depthwise", _last(28, 192), 7, 1, ""),
    "convnext-expand-14": ("dense", 196, 384, 1536, "gelu"),
    "resnext-grouped-14": ("conv", _last(14, 512), 512, 3, 1, "relu", 32),
    "yolov5-3x3-40": ("conv", _last(40, 64), 64, 3, 1, "silu"),
    "yolov5-head-20": ("conv", _first(20, 256), 255, 1, 1, ""),
    "gpt2-qkv-token": ("dense", 1, 768, 2304, ""),
    "gpt2-contract-prompt": ("dense", 17, 3072, 768, ""),
    "gpt2-attention": ("attention", 12, 100, 64),
    "whisper-projection": ("dense", 448, 384, 384, "norm"),
    "whisper-cross-scores": ("matmul", 6, 24, 64, 1500, True),
    "clip-attention": ("attention", 8, 77, 64),
    "clip-norm": ("rows", 257, 1024, "norm"),
}

_SIDES = (
    5,
    7,
    7,
    9,
    10,
    12,
    14,
    14,
    15,
    16,
    19,
    23,
    26,
    28,
    28,
    32,
    38,
    45,
    56,
    56,
    64,
    75,
    96,
    112,
)
_CHANNELS = (16, 24, 32, 32, 48, 64, 64, 96, 128, 128, 144, 192, 256, 256, 320, 384, 512, 576, 960)
_AWKWARD = (4, 6, 10, 12, 18, 20, 30, 36, 44, 58, 72, 88, 100, 116, 131, 200, 232, 257, 440, 1000)
_ROWS = (1, 1, 2, 4, 7, 8, 16, 25, 32, 50, 64, 65, 101, 128, 128, 197, 256, 300, 512, 1024, 2708)
_WIDTHS = (*_CHANNELS, 512, 768, 768, 1024, 1024, 1280, 1536, 2048, 3072)
_KINDS = (
    *("conv",) * 9,
    *("dense",) * 5,
    *("expand", "expand", "expand", "depthwise", "depthwise", "attention", "attention"),
    *("grouped", "stem", "pool", "matmul", "rows"),
)


def specs() -> dict[str, dict[str, Spec]]:
    """The kernels of each split, by name."""
    train: dict[Spec, str] = {}
    held_out = {*VALID.values(), *TEST.values()}
    for attempt in itertools.count():
        kind = _KINDS[len(train) % len(_KINDS)]
        spec, work, tensors = _Draws(attempt).kernel(kind)
        fits = _MULTIPLY_ADDS[0] <= work <= _MULTIPLY_ADDS[1] and max(tensors) <= _LARGEST_TENSOR
        if fits and spec not in held_out:
            train.setdefault(spec, f"{kind}-{len(train):03}")
        if len(train) == TRAINING_KERNELS:
            break
    return {"train": {name: spec for spec, name in train.items()}, "valid": VALID, "test": TEST}


class _Draws:
    """Choices by a hash, which no release of a library can change."""

    def __init__(self, seed: int) -> None:
        self._bytes = iter(hashlib.sha256(str(seed).encode()).digest())

    def pick(self, options: Sequence[Any]) -> Any:
        return options[next(self._bytes) % len(options)]

    def size(self, usual: Sequence[int]) -> int:
        return int(self.pick(self.pick([usual, usual, usual, _AWKWARD])))

    def kernel(self, kind: str) -> tuple[Spec, float, list[int]]:
        """A specification, its multiply-adds, and the sizes of its tensors."""
        pick, size = self.pick, self.size
        if kind in ("dense", "matmul", "rows"):
            rows, terms, columns = pick(_ROWS), size(_WIDTHS), size(_WIDTHS)
            batch = pick((1, 1, 2, 4, 12, 32)) if kind == "matmul" else 1
            tensors = [batch * n for n in (rows * terms, terms * columns, rows * columns)]
            if kind == "rows":
                ending = pick(("norm", "softmax", "gelu", "skip"))
                return (kind, rows, columns, ending), 10 * rows * columns, tensors[2:]
            last = pick(
                (True, False) if kind == "matmul" else ("", "", "relu", "gelu", "norm", "norm")
            )
            spec = (kind, *[batch] * (kind == "matmul"), rows, terms, columns, last)
            return spec, batch * rows * terms * columns, tensors
        if kind == "attention":
            heads, tokens, width = (
                pick((1, 2, 3, 4, 6, 8, 12, 16)),
                pick(_ROWS[4:]),
                pick((16, 26, 32, 32, 40, 64, 64, 64, 128)),
            )
            return (kind, heads, tokens, width), 2 * heads * tokens**2 * width, [heads * tokens**2]
        batch, side, inputs, outputs = (
            pick((1, 1, 1, 1, 2, 3)),
            pick(_SIDES),
            size(_CHANNELS),
            size(_CHANNELS),
        )
        stride, window, groups = pick((1, 1, 1, 2)), pick((3, 3, 3, 5, 7)), 1
        ending = pick(("", "relu", "relu", "relu6", "silu"))
        if kind == "stem" or (kind == "conv" and pick(range(12)) == 0):
            side, inputs, outputs = 2 * side, pick((1, 3, 3)), size(_CHANNELS[:7])
        elif kind == "grouped":
            groups = pick((2, 4, 8, 16, 32))
            inputs, outputs = (groups * pick((4, 8, 12, 16, 24, 32)) for _ in range(2))
        elif kind == "conv":
            window, ending = pick((1, 1, 1, 1, 3, 3, 3, 3, 3, 5)), pick((ending, ending, "skip"))
        image = pick(("NHWC", "NHWC", "NCHW")), batch, side, inputs
        pixels = batch * side**2
        taps = pixels * window**2 / stride**2
        if kind == "pool":
            return (
                (kind, image, pick(("max", "avg")), min(window, pick((2, 3, 3))), stride),
                taps * inputs,
                [pixels * inputs],
            )
        if kind == "depthwise":
            return (kind, image, window, stride, ending), taps * inputs, [pixels * inputs]
        if kind == "expand":
            outputs = inputs * pick((2, 3, 4, 6, 6))
            spec = (kind, image, outputs, window, stride, ending)
            return spec, (pixels * inputs + taps) * outputs, [pixels * outputs]
        spec = ("conv", image, outputs, window, stride, ending, *[groups] * (groups > 1))
        if kind == "stem":
            spec = (kind, image, outputs, window, stride, pick((2, 3)))
        weights = inputs * outputs // groups
        return (
            spec,
            taps * weights,
            [pixels * inputs, pixels * outputs // stride**2, weights * window**2],
        )
