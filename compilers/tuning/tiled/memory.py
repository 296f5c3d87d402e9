"""Where the values of a graph lie: in tensors of their own, or in those that they are views of."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from relay_gym.compilers.backends.plans import CHANNELS_LAST
from relay_gym.compilers.kernels.views import View
from relay_gym.graph.ir import Node, Value
from relay_gym.graph.operators.indexing import slice_ranges

RESHAPES = ("reshape", "squeeze", "expand_dims", "nn.batch_flatten")
VIEWS = (*RESHAPES, "transpose", "strided_slice", "split", "broadcast_to")


class Memory(NamedTuple):
    views: Mapping[int, Node]
    """The makers of the values that are only views of another, by id."""
    layouts: Mapping[int, int]
    """The channel blocks of some images, by id, as in `Plan.channels`."""

    def find(self, value: Value) -> tuple[Value, View]:
        """The tensor that holds a value, and where in it."""
        if node := self.views.get(value.id):
            holder, view = self.find(node.inputs[0])
            return holder, viewed(node, value, view)
        if block := self.layouts.get(value.id):
            channels = value.shape[1] if block == CHANNELS_LAST else block
            return value, View.blocked(value.shape, channels)
        return value, View.plain(value.shape)


def viewed(node: Node, result: Value, view: View) -> View:
    """A result of one of `VIEWS`, from the view of its operand."""
    a, shape = node.attrs, node.inputs[0].shape
    if node.op in RESHAPES:
        return view.reshaped(result.shape)
    if node.op == "broadcast_to":
        return view.broadcast(result.shape)
    if node.op == "transpose":
        return view.transposed(a["axes"] or range(len(shape))[::-1])
    if node.op == "split":
        axis = a["axis"] % len(shape)
        start = sum(part.shape[axis] for part in node.outputs[: node.outputs.index(result)])
        return view.sliced(axis, range(start, start + result.shape[axis]))
    for axis, taken in enumerate(slice_ranges(shape, **a)):
        view = view.sliced(axis, taken)
    return view
