"""The rounding error that Winograd's method may add to a convolution."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from relay_gym.compilers.kernels.winograd import transforms
from relay_gym.graph.ir import Array, Node
from relay_gym.graph.operators.numerics import NOISE, UNIT
from relay_gym.graph.operators.windows import transposed


def takes_winograd(node: Node) -> bool:
    a = node.attrs
    form = node.op, a.get("kernel_size"), a.get("strides"), a.get("dilation"), a.get("groups")
    return form == ("nn.conv2d", (3, 3), (1, 1), (1, 1), 1) and sorted(a["data_layout"]) == [
        *"CHNW"
    ]


def winograd_noise(node: Node, operands: Sequence[Array], tile: int) -> Any:
    """Its standard deviation for each image and channel, or 0 where the method does not apply.

    A result errs by the size of all that its tile reads, and not just of its own terms. The largest
    number of each input channel stands for that. Each product is summed over the channels, and the
    transforms then amplify its error.
    """
    if not takes_winograd(node):
        return 0.0
    a = node.attrs
    peaks = np.abs(transposed(operands[0], a["data_layout"], "NCHW")).max((2, 3))
    filters = transposed(operands[1], a["kernel_layout"], "OIHW")
    sizes = np.sqrt(peaks**2 @ np.einsum("oihw,oihw->io", filters, filters))
    level = NOISE * UNIT["float32"] * math.sqrt(peaks.shape[1]) * transforms(tile).amplification
    return transposed(level * sizes[..., None, None], "NCHW", a["out_layout"] or a["data_layout"])
