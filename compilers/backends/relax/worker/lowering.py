"""From a graph to a Relax module.

An operator becomes its Relax twin with every attribute spelled out, since the defaults differ.
It is composed from other operators only where the twin is missing or means something else, so
that a fault of the twin stays in sight.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tvm
from tvm import relax
from tvm.relax import op

from relay_gym.compilers.backends.relax.worker.movement import MOVEMENT_LOWERINGS
from relay_gym.compilers.backends.relax.worker.norms import NORM_LOWERINGS
from relay_gym.compilers.backends.relax.worker.ordering import ORDERING_LOWERINGS
from relay_gym.compilers.backends.relax.worker.quantized import QUANTIZED_LOWERINGS
from relay_gym.compilers.backends.relax.worker.spatial import SPATIAL_LOWERINGS, out_dtype_of
from relay_gym.compilers.runtime.worker.protocol import Unsupported, stage
from relay_gym.graph.ir import Graph, Node, TensorType, Value
from relay_gym.graph.operators.creation import arange_bounds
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


def _twin(name: str) -> Lowering:
    """An operator of Relax that takes the same operands, and the same attributes by name."""
    return lambda node, *operands: operator.attrgetter(name)(op)(*operands, **node.attrs)


def _round(node: Node, x: Expr) -> Expr:
    """Relax rounds a tie to even, and Relay away from zero."""
    half = relax.const(0.5, node.dtype)
    is_tie = op.equal(op.abs(x - op.trunc(x)), half)
    return op.where(is_tie, x + op.sign(x) * half, op.round(x))


def _where(node: Node, condition: Expr, a: Expr, b: Expr) -> Expr:
    """Relay takes a condition of any dtype, in which all but 0 is true."""
    if node.inputs[0].dtype != "bool":
        condition = op.logical_not(op.equal(condition, relax.const(0, node.dtype)))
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
    return _reduction(op.sum)(node, op.square(x - mean)) / relax.const(count, node.dtype)


def _product(node: Node, a: Expr, b: Expr) -> Expr:
    def swapped(x: Expr, value: Value) -> Expr:
        rank = len(value.shape)
        return op.permute_dims(x, None if rank == 2 else [*range(rank - 2), rank - 1, rank - 2])

    left = swapped(a, node.inputs[0]) if node.attrs.get("transpose_a") else a
    right = swapped(b, node.inputs[1]) if node.attrs.get("transpose_b", True) else b
    return op.matmul(left, right, out_dtype_of(node))


def _attention(node: Node, *operands: Expr) -> Expr:
    scale = node.attrs["scale"]
    twin = op.nn.attention_bias if len(operands) == 4 else op.nn.attention
    return twin(
        *operands,
        scale=None if scale is None else tvm.tirx.FloatImm("float32", scale),
        causal_mask=node.attrs["causal_mask"] or None,
    )


def _bias_add(node: Node, x: Expr, bias: Expr) -> Expr:
    rank = len(node.inputs[0].shape)
    trailing = rank - 1 - node.attrs["axis"] % rank
    return op.add(x, op.expand_dims(bias, list(range(1, 1 + trailing))) if trailing else bias)


def _take(node: Node, x: Expr, indices: Expr) -> Expr:
    """With no axis, Relay takes from the flattened tensor."""
    axis = node.attrs["axis"]
    return op.take(op.flatten(x) if axis is None else x, indices, axis or 0, node.attrs["mode"])


_SAME_NAME = """
    abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or bitwise_xor
    ceil collapse_sum_like cos cosh divide equal erf exp eye floor floor_divide floor_mod full_like
    greater greater_equal isfinite isinf isnan left_shift less less_equal log log_add_exp
    logical_and logical_not logical_or logical_xor maximum minimum mod multiply negative not_equal
    ones ones_like power repeat reverse_sequence right_shift rsqrt scatter_elements sigmoid sign sin
    sinh slice_scatter sqrt square squeeze subtract tan tanh trunc zeros zeros_like
    nn.dropout nn.gelu nn.gelu_tanh nn.log_softmax nn.prelu nn.relu nn.relu6 nn.selu nn.silu
    nn.softmax nn.softplus
"""

_LOWERINGS: dict[str, Lowering] = {
    **{name: _twin(name) for name in _SAME_NAME.split()},
    **{
        name: _reduction(getattr(op, name)) for name in ("sum", "mean", "max", "min", "prod", "std")
    },
    **MOVEMENT_LOWERINGS,
    **NORM_LOWERINGS,
    **ORDERING_LOWERINGS,
    **QUANTIZED_LOWERINGS,
    **SPATIAL_LOWERINGS,
    "all": _truth(op.min),
    "any": _truth(op.max),
    "arange": lambda node: op.arange(*arange_bounds(**node.attrs), node.dtype),
    "broadcast_to": lambda node, x: op.broadcast_to(x, node.outputs[0].shape),
    "broadcast_to_like": lambda node, x, like: op.broadcast_to(x, node.outputs[0].shape),
    "cast": _twin("astype"),
    "cast_like": lambda node, x, like: op.astype(x, node.outputs[0].dtype),
    "clip": _clip,
    "concatenate": lambda node, *parts: op.concat(list(parts), node.attrs["axis"]),
    "copy": lambda node, x: x,
    "einsum": lambda node, *operands: op.einsum(list(operands), node.attrs["equation"]),
    "expand_dims": _expand_dims,
    "full": lambda node, fill: op.full(node.outputs[0].shape, fill, node.outputs[0].dtype),
    "log10": lambda node, x: op.log(x) / relax.const(math.log(10), node.dtype),
    "log2": lambda node, x: op.log(x) / relax.const(math.log(2), node.dtype),
    "matmul": lambda node, a, b: op.matmul(a, b, node.attrs["out_dtype"] or None),
    "reshape": _reshape,
    "reshape_like": lambda node, x, like: op.reshape(x, node.outputs[0].shape),
    "round": _round,
    "split": _split,
    "strided_slice": _strided_slice,
    "take": _take,
    "transpose": _twin("permute_dims"),
    "variance": _variance,
    "where": _where,
    "nn.attention": _attention,
    "nn.attention_bias": _attention,
    "nn.batch_flatten": _reshape,
    "nn.batch_matmul": _product,
    "nn.bias_add": _bias_add,
    "nn.dense": _product,
    "nn.leaky_relu": _twin("nn.leakyrelu"),
    "nn.matmul": _product,
    "nn.pad": _pad,
}
