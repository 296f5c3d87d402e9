"""The rounding error that Winograd's method may add to a convolution."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from relay_gym.compilers.kernels.winograd import transforms
from relay_gym.graph.ir import Array, Node
from relay_gym.graph.operators.numerics import NOISE, UNIT
from relay_gym.graph.operators.windows import spatial, transposed


def takes_winograd(node: Node) -> bool:
    """Whether its last two axes have the form. The taps along a third count as more channels."""
    a = node.attrs
    if node.op not in ("nn.conv2d", "nn.conv3d", "nn.conv2d_transpose") or a["groups"] > 1:
        return False
    form = [a[name][-2:] for name in ("kernel_size", "strides", "dilation")]
    return form == [(3, 3), (1, 1), (1, 1)]


def winograd_noise(node: Node, operands: Sequence[Array], tile: int) -> Any:
    """Its standard deviation for each image and channel, or 0 where the method does not apply.

    A result errs by the size of all that its tile reads, and not just of its own terms. The largest
    number of each input channel stands for that. Each product is summed over the channels, and the
    transforms then amplify its error.
    """
    if not takes_winograd(node):
        return 0.0
    a = node.attrs
    space = spatial(len(a["kernel_size"]))
    axes = tuple(range(-len(space), 0))
    peaks = np.abs(transposed(operands[0], a["data_layout"], f"NC{space}")).max(axes)
    filters = transposed(operands[1], a["kernel_layout"], f"IO{space}")
    sizes = np.expand_dims(np.sqrt(peaks**2 @ (filters**2).sum(axes)), axes)
    terms = filters[:, 0, ..., 0, 0].size
    level = NOISE * UNIT["float32"] * math.sqrt(terms) * transforms(tile).amplification
    return transposed(level * sizes, f"NC{space}", a["out_layout"] or a["data_layout"])
