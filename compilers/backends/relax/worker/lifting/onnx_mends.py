"""Other spellings of the ONNX nodes that TVM's importer misreads or fails on.

A mend takes a case and its node's attributes, and gives the nodes to read in its place, if any.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import helper

from relay_gym.compilers.backends.relax.worker.lifting.onnx_cases import Case
from relay_gym.compilers.runtime.worker.protocol import Unsupported
from relay_gym.graph.ir import Value

Nodes = list[onnx.NodeProto]


def mended(case: Case) -> onnx.ModelProto | None:
    """The case in other nodes, or None if the importer gets it as it is."""
    attrs = {a.name: helper.get_attribute_value(a) for a in case.node.attribute}
    if case.op not in _MENDS or not (nodes := _MENDS[case.op](case, attrs)):
        return None
    model = copy.deepcopy(case.model)
    model.graph.node.pop()
    model.graph.node.extend(nodes)
    return model


def _constant(name: str, data: Any) -> onnx.NodeProto:
    tensor = onnx.numpy_helper.from_array(np.asarray(data))
    return helper.make_node("Constant", [], [name], value=tensor)


def _explicit_pads(case: Case, attrs: dict[str, Any]) -> Nodes:
    """`auto_pad` and `output_shape`, as `pads`."""
    is_dilated = max(attrs.get("dilations", [1])) > 1
    if is_dilated and attrs.get("ceil_mode") and attrs.get("count_include_pad"):
        raise Unsupported("ONNX and ONNX Runtime disagree on the divisor of its last window")
    mode, wanted = attrs.pop("auto_pad", b"NOTSET"), attrs.pop("output_shape", None)
    if mode == b"NOTSET" and wanted is None:
        return []
    sizes = np.array(case.operands[0].shape[2:])
    kernel = np.array(attrs.get("kernel_shape") or case.operands[1].shape[2:])
    strides, span = np.array(attrs.get("strides", 1)), (kernel - 1) * attrs.get("dilations", 1) + 1
    if case.op == "ConvTranspose":
        extra = np.array(attrs.get("output_padding", 0))
        whole = (sizes - 1) * strides + span + extra
        total = whole - (wanted[-len(sizes) :] if wanted else np.minimum(sizes * strides, whole))
        attrs["output_padding"] = (extra + np.maximum(-total, 0)).tolist()
    else:
        total = (-(-sizes // strides) - 1) * strides + span - sizes
    total = np.maximum(total, 0) * (mode != b"VALID" or wanted is not None)
    before = total // 2 if mode == b"SAME_UPPER" else total - total // 2
    attrs["pads"] = [*before.tolist(), *(total - before).tolist()]
    return [helper.make_node(case.op, case.node.input, case.node.output, **attrs)]


def _dropout(case: Case, attrs: dict[str, Any]) -> Nodes:
    ratio, training = [*case.operands, None, None][1:3]
    drops = ratio is None or isinstance(ratio, Value) or ratio.any()
    if drops and (isinstance(training, Value) or training):
        raise Unsupported("it may be in training mode, and a graph draws no random numbers")
    mask = [_constant("y1", np.ones(case.operands[0].shape, bool))] if case.node.output[1:] else []
    return [helper.make_node("Identity", ["x0"], ["y0"]), *mask]


def _concat(case: Case, attrs: dict[str, Any]) -> Nodes:
    """A graph holds no tensor without elements."""
    parts = [f"x{i}" for i, operand in enumerate(case.operands) if operand.size]
    is_whole = len(parts) == len(case.operands)
    return [] if is_whole else [helper.make_node("Concat", parts, ["y0"], **attrs)]


def _pow(case: Case, attrs: dict[str, Any]) -> Nodes:
    """Relax wants the exponent in the type of the base."""
    base, exponent = (np.dtype(operand.dtype) for operand in case.operands)
    if base == exponent or base.kind != "f":
        return []
    cast = helper.make_node("Cast", ["x1"], ["e"], to=helper.np_dtype_to_tensor_dtype(base))
    return [cast, helper.make_node("Pow", ["x0", "e"], ["y0"])]


def _standardized(case: Case, attrs: dict[str, Any]) -> Nodes:
    """ONNX adds a little to the deviation, so that equal values give zeros."""
    axes = list(attrs.get("axes", [0, 2, 3]))
    mean = "ReduceMean({}, axes)" if case.opset >= 18 else f"ReduceMean <axes = {axes}> ({{}})"
    steps = f"""m = {mean.format("x0")}; c = Sub(x0, m); q = Mul(c, c); v = {mean.format("q")};
        s = Sqrt(v); d = Add(s, tiny); y0 = Div(c, d)"""
    nodes = map(onnx.parser.parse_node, steps.split(";"))
    tiny = np.array(attrs.get("epsilon", 1e-9), case.operands[0].dtype)
    return [_constant("axes", axes), _constant("tiny", tiny), *nodes]


_MENDS: dict[str, Callable[[Case, dict[str, Any]], Nodes]] = {
    **dict.fromkeys(("AveragePool", "Conv", "ConvTranspose", "MaxPool"), _explicit_pads),
    "Concat": _concat,
    "Dropout": _dropout,
    "MeanVarianceNormalization": _standardized,
    "Pow": _pow,
}
