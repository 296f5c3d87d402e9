"""From a graph to a Relax module.

An operator becomes its Relax twin with every attribute spelled out, since the defaults differ.
It is composed from other operators only where the twin is missing or means something else, so
that a fault of the twin stays in sight.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tvm
from tvm import relax
from tvm.relax import op

from relay_gym.compilers.backends.relax.worker.arithmetic import ARITHMETIC_LOWERINGS
from relay_gym.compilers.backends.relax.worker.layers import LAYER_LOWERINGS
from relay_gym.compilers.backends.relax.worker.movement import MOVEMENT_LOWERINGS
from relay_gym.compilers.backends.relax.worker.norms import NORM_LOWERINGS
from relay_gym.compilers.backends.relax.worker.ordering import ORDERING_LOWERINGS
from relay_gym.compilers.backends.relax.worker.quantized import QUANTIZED_LOWERINGS
from relay_gym.compilers.backends.relax.worker.spatial import SPATIAL_LOWERINGS, out_dtype_of
from relay_gym.compilers.runtime.worker.protocol import Unsupported, stage
from relay_gym.graph.ir import Graph, Node, TensorType, Value
from relay_gym.graph.operators.elementwise import clip_bounds
from relay_gym.graph.operators.indexing import slice_ranges
from relay_gym.graph.operators.reduction import reduced_axes
from relay_gym.graph.operators.shaping import decode_newshape

Expr = Any
Lowering = Callable[..., Expr]
"""Takes the node and then its operands as Relax expressions."""
UserLowerings = Mapping[str, Lowering | None]


def lower(graph: Graph, user_lowerings: UserLowerings | None = None) -> tvm.IRModule:
    """A module whose `main` takes the inputs and then the parameters, and returns a tuple.

    Relax infers every type for itself, and each must agree with the graph's. Unknown sizes are
    fixed at their present values: `lower_symbolic` keeps them.
    """
    return module_of(graph, {}, lambda node, xs: lower_node(node, xs, user_lowerings or {}), _check)


def module_of(
    graph: Graph,
    sizes: Mapping[str, Expr],
    translate: Callable[[Node, list[Expr]], Expr],
    check: Callable[[Node, Value, Any], None],
) -> tvm.IRModule:
    """`sizes` stand for the symbols, and `check` sees the type that Relax gives each result."""
    arguments, known = graph.inputs + graph.parameters, {}
    for value in arguments:
        shape = list(map(sizes.get, value.symbols, value.shape) if value.symbols else value.shape)
        known[value.id] = relax.Var(value.name, relax.TensorType(shape, value.dtype))
    known.update((value.id, relax.const(value.data, value.dtype)) for value in graph.constants)
    used = {v.id for node in graph.nodes for v in node.inputs} | {v.id for v in graph.outputs}
    builder = relax.BlockBuilder()
    with builder.function("main", [known[value.id] for value in arguments]):
        with builder.dataflow():
            for node in graph.nodes:
                result = translate(node, [known[value.id] for value in node.inputs])
                result = result if isinstance(result, relax.Var) else builder.emit(result)
                is_tuple = isinstance(result.ty, relax.TupleType)
                for index, value in enumerate(node.outputs):
                    check(node, value, result.ty.fields[index] if is_tuple else result.ty)
                    if value.id in used:
                        known[value.id] = builder.emit(result[index]) if is_tuple else result
            outputs = builder.emit_output(relax.Tuple([known[value.id] for value in graph.outputs]))
        builder.emit_func_output(outputs)
    return builder.get()


def type_of(relax_type: Any) -> TensorType:
    return TensorType(tuple(int(dim) for dim in relax_type.shape.values), str(relax_type.dtype))


def lower_node(node: Node, operands: list[Expr], user_lowerings: UserLowerings) -> Expr:
    if users := user_lowerings.get(node.op):
        return users(op, *operands, **node.attrs)
    if node.op in user_lowerings or node.op not in _LOWERINGS:
        raise Unsupported(f"{node.op} has no lowering to Relax; `register_lowering` adds one")
    return _LOWERINGS[node.op](node, *operands)


def _check(node: Node, value: Value, inferred: Any) -> None:
    """A disagreement is our mistake, unless the twin itself computes the type that we expect."""
    if type_of(inferred) != value.type:
        if node.op == "arange":  # Relax counts descending integers wrongly.
            stage("compile")
        raise TypeError(f"Relax infers {type_of(inferred)} for {node.op}, not {value.type}")


def _direct(function: Lowering, *names: str) -> Lowering:
    """A twin that takes the same operands, and these attributes under the same names."""
    return lambda node, *operands: function(*operands, **{name: node.attrs[name] for name in names})


def _scalar(number: float, like: Value) -> Expr:
    return relax.const(np.array(number, like.dtype), like.dtype)


def _round(node: Node, x: Expr) -> Expr:
    """Relax rounds a tie to even, and Relay away from zero."""
    half = _scalar(0.5, node.inputs[0])
    is_tie = op.equal(op.abs(x - op.trunc(x)), half)
    return op.where(is_tie, x + op.sign(x) * half, op.round(x))


def _where(node: Node, condition: Expr, a: Expr, b: Expr) -> Expr:
    """Relay takes a condition of any dtype, in which all but 0 is true."""
    if node.inputs[0].dtype != "bool":
        condition = op.logical_not(op.equal(condition, _scalar(0, node.inputs[0])))
    return op.where(condition, a, b)


def _clip(node: Node, x: Expr) -> Expr:
    """Integers have no infinity, so their own limits stand for an absent bound."""
    bounds = node.attrs["a_min"], node.attrs["a_max"]
    limits = clip_bounds(node.inputs[0].dtype, -math.inf, math.inf)
    return op.clip(x, *(limits[bound > 0] if math.isinf(bound) else bound for bound in bounds))


def _reshape(node: Node, x: Expr) -> Expr:
    if not (shape := _symbolic_shape(x)):
        return op.reshape(x, node.outputs[0].shape)
    if node.op == "nn.batch_flatten":
        return op.reshape(x, [shape[0], math.prod(shape[1:])])
    return op.reshape(x, list(decode_newshape(shape, *node.attrs.values())))


def _symbolic_shape(x: Expr) -> list[Expr]:
    """An operand's shape if a size in it is unknown, or else nothing."""
    shape = list(x.ty.shape.values)
    return [] if all(isinstance(size, tvm.tirx.IntImm) for size in shape) else shape


def _expand_dims(node: Node, x: Expr) -> Expr:
    first = node.attrs["axis"] % (len(node.inputs[0].shape) + 1)
    return op.expand_dims(x, list(range(first, first + node.attrs["num_newaxis"])))


def _split(node: Node, x: Expr) -> Expr:
    cuts = node.attrs["indices_or_sections"]
    return op.split(x, cuts if isinstance(cuts, int) else list(cuts), node.attrs["axis"])


def _strided_slice(node: Node, x: Expr) -> Expr:
    a, shape = node.attrs, node.inputs[0].shape
    strides = a["strides"] + (1,) * (len(a["begin"]) - len(a["strides"]))
    written = [a["axes"] or range(len(a["begin"])), a["begin"], a["end"], strides]
    if a["begin"] and a["slice_mode"] == "end" and len(set(map(len, written))) == 1:
        return op.strided_slice(x, *map(list, written))
    ranges = slice_ranges(shape, **a)
    ends = [-dim - 1 if r.stop < 0 else r.stop for r, dim in zip(ranges, shape, strict=True)]
    axes = list(range(len(shape)))
    return op.strided_slice(x, axes, [r.start for r in ranges], ends, [r.step for r in ranges])


def _pad(node: Node, x: Expr, fill: Expr) -> Expr:
    """Relax takes the pad value as a float attribute, and no negative widths."""
    data, value = node.inputs
    pairs, mode = node.attrs["pad_width"], node.attrs["pad_mode"]
    begin = [max(-before, 0) for before, _ in pairs]
    end = [dim + min(after, 0) for dim, (_, after) in zip(data.shape, pairs, strict=True)]
    kept = tuple(np.subtract(end, begin).tolist())
    if kept != data.shape:
        x = op.strided_slice(x, list(range(len(pairs))), begin, end)
    widths = [max(width, 0) for pair in pairs for width in pair]
    if mode != "constant":
        return op.nn.pad(x, widths, "replicate" if mode == "edge" else mode)
    if value.kind == "constant":
        with np.errstate(all="ignore"):
            number = np.asarray(value.data).astype(data.dtype).item()
        if float(number) == number or math.isnan(number):
            return op.nn.pad(x, widths, "constant", float(number))
    inside = op.astype(op.nn.pad(op.ones(kept, "int32"), widths), "bool")
    return op.where(inside, op.nn.pad(x, widths), op.astype(fill, data.dtype))


def _reduction(function: Lowering) -> Lowering:
    def lowering(node: Node, x: Expr) -> Expr:
        a = node.attrs
        axes = reduced_axes(len(node.inputs[0].shape), a["axis"], a["exclude"])
        written = a["axis"] if a["axis"] and not a["exclude"] else axes
        return function(x, list(written), a["keepdims"])

    return lowering


def _truth(extreme: Lowering) -> Lowering:
    """Relax has neither `any` nor `all`."""
    return lambda node, x: op.astype(_reduction(extreme)(node, op.astype(x, "int8")), "bool")


def _variance(node: Node, x: Expr, mean: Expr) -> Expr:
    """Relax's own takes no mean."""
    data, result = node.inputs[0], node.outputs[0]
    count = data.size // result.size - node.attrs["unbiased"]
    return _reduction(op.sum)(node, op.square(x - mean)) / _scalar(count, data)


def _product(node: Node, a: Expr, b: Expr) -> Expr:
    def swapped(x: Expr, value: Value) -> Expr:
        rank = len(value.shape)
        return op.permute_dims(x, None if rank == 2 else [*range(rank - 2), rank - 1, rank - 2])

    left = swapped(a, node.inputs[0]) if node.attrs.get("transpose_a") else a
    right = swapped(b, node.inputs[1]) if node.attrs.get("transpose_b", True) else b
    return op.matmul(left, right, out_dtype_of(node))


def _bias_add(node: Node, x: Expr, bias: Expr) -> Expr:
    rank = len(node.inputs[0].shape)
    trailing = rank - 1 - node.attrs["axis"] % rank
    return op.add(x, op.expand_dims(bias, list(range(1, 1 + trailing))) if trailing else bias)


def _take(node: Node, x: Expr, indices: Expr) -> Expr:
    """With no axis, Relay takes from the flattened tensor."""
    axis = node.attrs["axis"]
    return op.take(op.flatten(x) if axis is None else x, indices, axis or 0, node.attrs["mode"])


_SAME_NAME = """
    abs add ceil cos divide equal erf exp floor greater greater_equal less less_equal log
    logical_and logical_not logical_or maximum minimum multiply negative not_equal power rsqrt
    sigmoid sign sin sqrt subtract tan tanh trunc
""".split()  # noqa: SIM905

_LOWERINGS: dict[str, Lowering] = {
    **{name: _direct(getattr(op, name)) for name in _SAME_NAME},
    **{name: _reduction(getattr(op, name)) for name in ("sum", "mean", "max", "min")},
    **ARITHMETIC_LOWERINGS,
    **LAYER_LOWERINGS,
    **MOVEMENT_LOWERINGS,
    **NORM_LOWERINGS,
    **ORDERING_LOWERINGS,
    **QUANTIZED_LOWERINGS,
    **SPATIAL_LOWERINGS,
    "all": _truth(op.min),
    "any": _truth(op.max),
    "prod": _reduction(op.prod),
    "std": _reduction(op.std),
    "broadcast_to": _direct(op.broadcast_to, "shape"),
    "cast": _direct(op.astype, "dtype"),
    "clip": _clip,
    "concatenate": lambda node, *parts: op.concat(list(parts), node.attrs["axis"]),
    "copy": _direct(lambda x: x),
    "expand_dims": _expand_dims,
    "reshape": _reshape,
    "round": _round,
    "scatter_elements": _direct(op.scatter_elements, "axis", "reduction"),
    "split": _split,
    "squeeze": _direct(op.squeeze, "axis"),
    "strided_slice": _strided_slice,
    "take": _take,
    "transpose": _direct(op.permute_dims, "axes"),
    "variance": _variance,
    "where": _where,
    "nn.batch_flatten": _reshape,
    "nn.batch_matmul": _product,
    "nn.bias_add": _bias_add,
    "nn.dense": _product,
    "nn.dropout": _direct(op.nn.dropout, "rate"),
    "nn.leaky_relu": _direct(op.nn.leakyrelu, "alpha"),
    "nn.log_softmax": _direct(op.nn.log_softmax, "axis"),
    "nn.matmul": _product,
    "nn.pad": _pad,
    "nn.prelu": _direct(op.nn.prelu, "axis"),
    "nn.relu": _direct(op.nn.relu),
    "nn.softmax": _direct(op.nn.softmax, "axis"),
}
