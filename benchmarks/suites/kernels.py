"""`kernels-v0`: pieces of the networks in `models-v0`, with the shapes that they have there.

Each should take tens of milliseconds unoptimised. So the lightest run on a batch, and ResNet-18's
heavy convolutions, named `-quarter`, compute a quarter of the output channels.
"""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np

from relay_gym.graph.ir import Graph

# A kernel is its split, its batch size, a function of `blocks`, and that function's sizes.
KERNELS: dict[str, tuple[Any, ...]] = {
    "resnet18-stem-quarter": ("train", 1, "convolution", 224, 3, 16, 7, 2),
    "resnet18-stem-pool": ("test", 8, "norm_and_pool", 112, 64),
    "resnet18-conv-56-quarter": ("train", 1, "convolution", 56, 64, 16, 3),
    "resnet18-conv-28-quarter": ("test", 1, "convolution", 28, 128, 32, 3),
    "resnet18-conv-14-quarter": ("train", 1, "convolution", 14, 256, 64, 3),
    "resnet18-conv-7-quarter": ("train", 1, "convolution", 7, 512, 128, 3),
    "resnet18-strided-56-quarter": ("train", 1, "convolution", 56, 64, 32, 3, 2),
    "resnet18-strided-28-quarter": ("valid", 1, "convolution", 28, 128, 64, 3, 2),
    "resnet18-strided-14-quarter": ("test", 1, "convolution", 14, 256, 128, 3, 2),
    "resnet18-residual-56-quarter": ("train", 1, "residual", 56, 64, 16),
    "resnet18-residual-14-quarter": ("train", 1, "residual", 14, 256, 64),
    "resnet18-residual-7-quarter": ("train", 1, "residual", 7, 512, 128),
    "resnet18-shortcut-56": ("train", 4, "convolution", 56, 64, 128, 1, 2, ""),
    "resnet18-shortcut-28": ("test", 2, "convolution", 28, 128, 256, 1, 2, ""),
    "resnet18-shortcut-14": ("train", 2, "convolution", 14, 256, 512, 1, 2, ""),
    "mobilenet-stem": ("train", 4, "convolution", 224, 3, 32, 3, 2, "relu6"),
    "mobilenet-expand-112x16": ("train", 4, "pointwise", 112, 16, 96),
    "mobilenet-expand-56x24": ("test", 8, "pointwise", 56, 24, 144),
    "mobilenet-expand-28x32": ("train", 8, "pointwise", 28, 32, 192),
    "mobilenet-expand-14x64": ("train", 8, "pointwise", 14, 64, 384),
    "mobilenet-expand-14x96": ("train", 2, "pointwise", 14, 96, 576),
    "mobilenet-expand-7x160": ("train", 4, "pointwise", 7, 160, 960),
    "mobilenet-project-112x32": ("train", 8, "pointwise", 112, 32, 16),
    "mobilenet-project-56x96": ("train", 4, "pointwise", 56, 96, 24),
    "mobilenet-project-56x144": ("train", 1, "pointwise", 56, 144, 24),
    "mobilenet-project-28x192": ("train", 4, "pointwise", 28, 192, 32),
    "mobilenet-project-14x384": ("valid", 2, "pointwise", 14, 384, 96),
    "mobilenet-project-14x576": ("train", 1, "pointwise", 14, 576, 96),
    "mobilenet-project-7x960": ("test", 1, "pointwise", 7, 960, 320),
    "mobilenet-depthwise-112x32": ("train", 8, "depthwise", 112, 32, 1),
    "mobilenet-depthwise-112x96": ("train", 8, "depthwise", 112, 96, 2),
    "mobilenet-depthwise-56x144": ("test", 8, "depthwise", 56, 144, 1),
    "mobilenet-separable-112x32": ("train", 8, "separable", 112, 32, 16, 1),
    "mobilenet-separable-112x96": ("train", 2, "separable", 112, 96, 24, 2),
    "mobilenet-separable-56x144": ("valid", 4, "separable", 56, 144, 32, 2),
    "mobilenet-separable-28x192": ("test", 8, "separable", 28, 192, 64, 2),
    "mobilenet-separable-14x576": ("valid", 4, "separable", 14, 576, 160, 2),
    "mobilenet-separable-7x960": ("train", 2, "separable", 7, 960, 160, 1),
    "mobilenet-block-28x32": ("train", 2, "inverted_residual", 28, 32),
    "mobilenet-block-14x64": ("train", 2, "inverted_residual", 14, 64),
    "mobilenet-block-14x96": ("train", 1, "inverted_residual", 14, 96),
    "mobilenet-block-7x160": ("train", 1, "inverted_residual", 7, 160),
    "mobilenet-classifier": ("train", 1, "classifier", 7, 320, 1280),
    "unet-conv-64x16": ("train", 2, "convolution", 64, 16, 16, 3),
    "unet-conv-32x32": ("test", 2, "convolution", 32, 32, 32, 3),
    "unet-conv-16x64": ("valid", 2, "convolution", 16, 64, 64, 3),
    "unet-down-64x16": ("train", 4, "pool_and_convolve", 64, 16, 32),
    "unet-down-32x32": ("valid", 4, "pool_and_convolve", 32, 32, 64),
    "unet-merge-32x64": ("train", 1, "convolution", 32, 64, 32, 3),
    "unet-merge-64x32": ("train", 1, "convolution", 64, 32, 16, 3),
    "bert-qkv": ("train", 1, "dense", 128, 256, 768),
    "bert-attention-weights": ("train", 8, "attention_weights", 4, 128, 64),
    "bert-attention-values": ("valid", 4, "attention_values", 4, 128, 64),
    "bert-attention": ("train", 4, "attention", 4, 128, 64),
    "bert-projection-norm": ("test", 1, "dense_then_norm", 128, 256, 256),
    "bert-expand": ("valid", 1, "dense", 128, 256, 1024, "gelu"),
    "bert-contract-norm": ("train", 1, "dense_then_norm", 128, 1024, 256),
    "vit-norm-qkv": ("train", 1, "norm_then_dense", 197, 192, 576),
    "vit-attention": ("test", 1, "attention", 3, 197, 64),
    "vit-projection": ("valid", 2, "dense", 197, 192, 192),
    "vit-norm-expand": ("test", 1, "norm_then_dense", 197, 192, 768, "gelu"),
    "vit-contract": ("train", 1, "dense", 197, 768, 192),
    "mlp-first": ("test", 1, "dense", 64, 784, 512, "relu"),
    "mlp-second": ("train", 1, "dense", 64, 512, 256, "relu"),
    "lstm-cell": ("train", 1, "lstm_cell", 16, 256, 512),
    "gcn-features": ("train", 1, "dense", 2708, 128, 64),
}


def load(name: str) -> Graph:
    """Trace a kernel."""
    from relay_gym.benchmarks.suites import blocks
    from relay_gym.graph.tracing import trace_unchecked

    _, batch, block, *sizes = KERNELS[name]
    program, shapes = getattr(blocks, block)(blocks.Weights(zlib.crc32(name.encode())), *sizes)
    examples = [np.zeros((batch * n, *rest), np.float32) for n, *rest in shapes]
    return trace_unchecked(program, *examples)
