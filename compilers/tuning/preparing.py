"""A user's program, in a form whose library is right on any data or else raises.

A check sees only seeded data. So what TVM gets wrong on other data is written another way first.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from relay_gym.graph.builder import GraphBuilder
from relay_gym.graph.ir import INTEGERS, Graph, Node, Value
from relay_gym.graph.operators import OPERATORS
from relay_gym.graph.operators.pooling import trimmed_windows
from relay_gym.graph.sizes import static


class Prepared(NamedTuple):
    graph: Graph
    """It takes the same arguments. After the same outputs it has one more for each demand."""
    demands: tuple[str, ...]
    """What is wrong with the data, unless that output is true everywhere."""


def prepared(graph: Graph, centring: bool = True, guarding: bool = True) -> Prepared:
    """The graph itself, if nothing in it needs care.

    Group and instance norms need no `centring` if their kernels subtract the mean first.
    Without `guarding` there are no demands, and a graph that was prepared stays as it is.
    """
    fixed, writer = static(graph), _Writer(centring, guarding)
    known = {value.id: writer.leaf(value) for value in fixed.values if value.kind != "result"}
    for node in fixed.nodes:
        results = writer.write(node, [known[value.id] for value in node.inputs])
        known.update(zip((value.id for value in node.outputs), results, strict=True))
    outputs = [writer.cast(known[value.id], value.dtype) for value in fixed.outputs]
    result = writer.build([*outputs, *(truths for _, truths in writer.demands)])
    demands = tuple(message for message, _ in writer.demands)
    return Prepared(graph if result == fixed else result, demands)


class _Writer(GraphBuilder):
    """TVM sums float16 in float16. Here only arguments, outputs and casts have that type."""

    def __init__(self, centring: bool, guarding: bool) -> None:
        super().__init__()
        self.centring, self.guarding = centring, guarding
        self._casts: dict[tuple[int, str], Value] = {}
        self.demands: list[tuple[str, Value]] = []

    def leaf(self, value: Value) -> Value:
        if value.dtype == "float16" and (data := _fixed(value)) is not None:
            value = value._replace(dtype="float32", data=data.astype("float32"))
        return self.adopt(value)

    def cast(self, value: Value, dtype: str) -> Value:
        if value.dtype != dtype and (value.id, dtype) not in self._casts:
            self._casts[value.id, dtype] = self.call("cast", value, dtype=dtype)
        return self._casts.get((value.id, dtype), value)

    def write(self, node: Node, operands: list[Value]) -> list[Value]:
        types = [value.type for value in node.outputs]
        if node.op == "cast_like":
            return [self.cast(operands[0], types[0].dtype)]
        if node.op == "cast" or not OPERATORS.is_built_in(node.op):
            given = [self.cast(new, old.dtype) for new, old in zip(operands, node.inputs)]  # noqa: B905
            return list(self.append(node.op, given, node.attrs, types))
        operands = [self.cast(value, _wide(value.dtype)) for value in operands]
        attrs = {name: _wide(x) if name.endswith("dtype") else x for name, x in node.attrs.items()}
        if self.centring and node.op in ("nn.group_norm", "nn.instance_norm"):
            operands[0] = self._centred(node, operands[0])
        elif "pool_size" in attrs:
            attrs |= _smaller_pool(node)
        elif self.guarding and OPERATORS[node.op].numerics.hazard:
            self._guard(node, operands)
        types = [each._replace(dtype=_wide(each.dtype)) for each in types]
        return list(self.append(node.op, operands, attrs, types))

    def _centred(self, node: Node, x: Value) -> Value:
        """TVM takes E[x²] - E[x]² for a variance, which has no digits left if the mean is large."""
        axis, shape = node.attrs["axis"] % len(x.shape), x.shape
        if groups := node.attrs.get("num_groups"):
            x = self.call("reshape", x, newshape=(math.prod(shape[:axis]) * groups, -1))
        axes = [1] if groups else [i for i in range(1, len(shape)) if i != axis]
        x = self.call("subtract", x, self.call("mean", x, axis=axes, keepdims=True))
        return self.call("reshape", x, newshape=shape)

    def _guard(self, node: Node, operands: list[Value]) -> None:
        """An operand that could crash the program is made harmless, and must not change by that."""
        for position, size in _index_ranges(node).items():
            data = _fixed(operands[position])
            if data is None or not np.all((data >= 0) & (data < size)):
                index = self.cast(self._unspread(given := operands[position]), "int64")
                zero, last = (self.constant(n, "int64") for n in (0, np.subtract(size, 1)))
                if node.op not in ("take", "reverse_sequence"):  # A negative index counts back.
                    back = self.call("add", index, self.constant(size, "int64"))
                    index = self.call("where", self.call("less", index, zero), back, index)
                safe = self.call("minimum", self.call("maximum", index, zero), last)
                message = f"an index of {node.op} is out of range for {node.inputs[0].type}"
                self._demand(message, self.call("equal", index, safe))
                if safe.shape != given.shape:
                    safe = self.call("broadcast_to", safe, shape=given.shape)
                operands[position] = safe
        divisor = operands[-1]
        divides = "divide" in node.op or "mod" in node.op
        if not (divides and (dtype := divisor.dtype) in INTEGERS):
            return
        if not np.all(data := _fixed(divisor)):
            is_safe = self.call("not_equal", divisor, self.constant(0, dtype))
            operands[-1] = self.call("where", is_safe, divisor, self.constant(1, dtype))
            self._demand(f"{node.op} divides an integer by zero", is_safe)
        if dtype.startswith("int") and (data is None or np.any(data == -1)):
            # The CPU traps on the least integer over -1, so both operands change their sign.
            flips = self.call("equal", divisor, self.constant(-1, dtype))
            operands[:] = [self.call("where", flips, self.call("negative", x), x) for x in operands]

    def _unspread(self, value: Value) -> Value:
        maker = self.producers.get(value.id)
        return maker.inputs[0] if maker and maker.op == "broadcast_to" else value

    def _demand(self, message: str, truths: Value) -> None:
        self.demands.append((message, self.call("reshape", truths, newshape=(-1,))))


def _fixed(value: Value) -> Any:
    """Its numbers, if they are the same in every call, or else None."""
    return None if value.kind == "input" else value.data


def _wide(dtype: str) -> str:
    return "float32" if dtype == "float16" else dtype


def _smaller_pool(node: Node) -> dict[str, Any]:
    """TVM would pad the image to the size of a window that overhangs it."""
    trimmed = trimmed_windows(node.inputs[0].shape, **node.attrs)
    if (sizes := tuple(window.kernel for _, window in trimmed)) == node.attrs["pool_size"]:
        return {}
    shape = node.inputs[0].shape
    overhangs = any(w.count(shape[axis]) != w.count(shape[axis], True) for axis, w in trimmed)
    return {"pool_size": sizes, "ceil_mode": overhangs}


def _index_ranges(node: Node) -> dict[int, Any]:
    """For each operand whose indices nothing checks: the size, or sizes, that they stay below."""
    x, a = node.inputs[0], node.attrs
    match node.op:
        case "take" | "gather" | "scatter_elements" if a.get("mode", "fast") == "fast":
            return {1: x.size if a["axis"] is None else x.shape[a["axis"]]}
        case "gather_nd" | "scatter_nd":
            (count, *rest), first = node.inputs[1].shape, a.get("batch_dims", 0)
            return {1: np.reshape(x.shape[first : first + count], (count, *[1] * len(rest)))}
        case "adv_index":
            return dict(enumerate(x.shape[: len(node.inputs) - 1], 1))
        case "reverse_sequence":
            return {1: x.shape[a["seq_axis"]] + 1}
    return {}
