"""From a graph to a program and back.

A program spells each thing in one way: every matrix product is a `matmul`, a bias is a sum, and a
batch norm is a scale and a sum. What rules must not touch is *closed*, and comes back as it was.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from relay_gym.core.errors import TypeCheckError, UsageError
from relay_gym.graph.builder import GraphBuilder, free_attrs
from relay_gym.graph.ir import FLOATS, Graph, Node, Value
from relay_gym.graph.operators import OPERATORS
from relay_gym.graph.operators.indexing import slice_ranges
from relay_gym.graph.operators.reduction import reduced_axes
from relay_gym.graph.operators.windows import spatial
from relay_gym.graph.rules import costs, moving
from relay_gym.graph.rules.patterns import Table
from relay_gym.graph.rules.program import Program
from relay_gym.graph.rules.table import current_table
from relay_gym.graph.rules.terms import (
    AGGREGATE,
    ALONG_ONE_AXIS,
    MATMUL,
    REDUCTIONS,
    Mismatch,
    Op,
    Term,
    Type,
    concatenate,
    constant,
    op,
)
from relay_gym.graph.sizes import both_sizes, resized

HUGE = 1e4
"""A weight this large is a mask or a sentinel, and one as small as its inverse guards a pole.
Rounding is part of what either means, so the operations that use it are closed."""
_BOUNDING = (
    *("exp", "log", "sqrt", "rsqrt", "erf", "tanh", "sigmoid", "sin", "cos", "divide"),
    *("nn.softmax", "nn.layer_norm", "nn.batch_norm", "nn.attention_bias"),
)
"""What these make of a huge operand is ordinary again."""


def cost(graph: Graph) -> float:
    """What one run costs: its arithmetic, the bytes that it moves, and its calls.

    The unit is the time of one multiply-add. What depends on weights alone is free, as is what no
    output needs, and equal operations count once.
    """
    return float(to_program(graph).cost)


def argument(value: Value, other: Value | None = None) -> Term:
    """The term of an input or a parameter. `other` is the same value at other sizes."""
    type_ = Type(value.shape, value.dtype, (other or value).shape)
    return Term(Op(value.kind, (("name", value.name),), closed=0), (), type_, value.kind != "input")


def to_program(graph: Graph, table: Table | None = None) -> Program:
    if not isinstance(graph, Graph):
        raise UsageError(f"expected a Graph, not {graph!r:.80}: relay_gym.load reads a file")
    others = _at_other_sizes(graph).values
    program = Program(table or current_table(), graph.inputs + graph.parameters)
    names: dict[int, Term] = {}
    huge, tiny = set[int](), set[int]()
    for value in graph.values:
        if value.kind == "constant":
            names[value.id] = program.add(constant(np.asarray(value.data)))
        elif value.kind != "result":
            names[value.id] = program.add(argument(value, others[value.id]))
        if value.data is not None and value.dtype in FLOATS and value.kind != "input":
            largest = max(float(value.data.max()), -float(value.data.min()))
            huge |= set() if largest < HUGE else {value.id}
            tiny |= {value.id} if 0 < largest < 1 / HUGE else set()
    for node in graph.nodes:
        src = tuple(names[value.id] for value in node.inputs)
        types = [Type(v.shape, v.dtype, others[v.id].shape) for v in node.outputs]
        operands = {value.id for value in node.inputs[: 1 if node.op == "nn.batch_norm" else None]}
        is_huge = not huge.isdisjoint(operands) or _fills_with_huge(node)
        is_open = not is_huge and tiny.isdisjoint(operands) and _is_ordinary(node)
        terms = (is_open and _spelled(node, src, types, program)) or _closed(node, src, types)
        for value, term in zip(node.outputs, terms, strict=True):
            names[value.id] = program.add(term)
            if is_huge and node.op not in _BOUNDING:
                huge.add(value.id)
    return program.finish(names[value.id] for value in graph.outputs)


def _at_other_sizes(graph: Graph) -> Graph:
    """Far from the present ones and from each other, so that no sizes agree by chance."""
    other = both_sizes(graph)[-1]
    for step in (2, 0) if other.dims else ():
        with contextlib.suppress(TypeCheckError):
            factors = enumerate(other.dims.items())
            return resized(other, {name: size * (7 + step * i) for i, (name, size) in factors})
    return other


def _fills_with_huge(node: Node) -> bool:
    return not abs(node.attrs.get("fill_value", 0)) < HUGE


def _is_ordinary(node: Node) -> bool:
    """Integers round and wrap, and float16 overflows too soon, for any change of order."""
    dtype = node.outputs[0].dtype
    data = [v for i, v in enumerate(node.inputs) if i != 1 or node.op not in _INDEXED]
    hides = node.op in OPERATORS.built_in and not OPERATORS.is_built_in(node.op)
    return dtype in FLOATS[1:] and {value.dtype for value in data} == {dtype} and not hides


def _closed(node: Node, src: tuple[Term, ...], types: Sequence[Type]) -> list[Term]:
    fixed = all(each.fixed for each in src)
    share = 0 if fixed else -(-costs.node_cost(node) // len(types))
    ops = (Op(node.op, tuple(node.attrs.items()), closed=i) for i in range(len(types)))
    return [Term(op, src, type_, fixed, share) for op, type_ in zip(ops, types, strict=True)]


def _spelled(
    node: Node, src: tuple[Term, ...], types: list[Type], program: Program
) -> list[Term] | None:
    """The node's results in the program's spelling, if that gives their types at both sizes."""
    with contextlib.suppress(Mismatch):
        if node.op == "scatter_elements":
            start, indices = (_before_broadcast(x, program) for x in src[:2])
            made = _aggregate(node, start, indices, src[2])
        else:
            spell: Callable[..., Any] = _SPELLINGS.get(node.op, _as_it_is)
            made = spell(node, *src)
        terms = made if isinstance(made, list) else [made]
        if len(terms) == len(types) and made:
            terms = [_shaped(term, type_) for term, type_ in zip(terms, types, strict=True)]
            return terms if [term.type for term in terms] == types else None
    return None


def _shaped(term: Term, type_: Type) -> Term:
    return term if term.type == type_ else term.reshape(*Term(Op(""), (), type_, False).dims)


def _as_it_is(node: Node, *src: Term, axes: Sequence[int] = ()) -> Any:
    attrs = {k: v for k, v in free_attrs(node).items() if not (axes and k == "axis")}
    return Op(node.op, tuple(attrs.items()), tuple(axes))(*src)


def _axis(node: Node) -> int:
    rank = len(node.inputs[0].shape)
    return int(node.attrs["axis"] % rank - rank)


def _along(node: Node, vector: Term) -> Term:
    return vector.reshape(*vector.dims, *[1] * (-1 - _axis(node)))


def _product(node: Node, a: Term, b: Term) -> Term:
    a = a.mT if node.attrs.get("transpose_a") else a
    return a @ (b.mT if node.attrs.get("transpose_b", node.op == "nn.dense" or b.rank == 1) else b)


def _einsum(node: Node, *src: Term) -> Term | None:
    """A product of two operands whose labels are all in the result, or in both."""
    left, arrow, result = node.attrs["equation"].replace(" ", "").partition("->")
    if len(src) != 2 or not arrow or "." in left:
        return _as_it_is(node, *src)  # type: ignore[no-any-return]
    first, second = labels = left.split(",")
    sizes = {
        k: x.dim(i - x.rank) for x, ks in zip(src, labels, strict=True) for i, k in enumerate(ks)
    }
    batch = [k for k in result if k in first and k in second]
    rows, columns = ([k for k in result if k not in other] for other in (second, first))
    inner = [k for k in first if k in second and k not in result]

    def matrices(x: Term, own: str, *groups: list[str]) -> Term:
        order = [*batch, *groups[0], *groups[1]]
        if sorted(order) != sorted(own) or x.dims != tuple(map(sizes.get, own)):
            raise Mismatch
        merged = [int(np.prod([sizes[k] for k in group])) for group in groups]
        return x.transpose(*map(own.index, order)).reshape(*map(sizes.__getitem__, batch), *merged)

    product = matrices(src[0], first, rows, inner) @ matrices(src[1], second, inner, columns)
    made = batch + rows + columns
    return product.reshape(*map(sizes.__getitem__, made)).transpose(*map(made.index, result))


def _batch_norm(node: Node, x: Term, gamma: Term, beta: Term, mean: Term, var: Term) -> Any:
    """The scale and the shift are each one node, and depend on weights alone."""
    if not all(weight.fixed for weight in (gamma, beta, mean, var)):
        return None
    scale = op("rsqrt")(var + var.like(node.attrs["epsilon"]))
    scale = scale * gamma if node.attrs["scale"] else scale
    shift = (beta if node.attrs["center"] else x.like(0)) - mean * scale
    return [x * _along(node, scale) + _along(node, shift), mean, var]


def _reduction(node: Node, x: Term) -> Any:
    axes = reduced_axes(x.rank, node.attrs["axis"], node.attrs["exclude"])
    return Op(node.op, (), tuple(axis - x.rank for axis in axes))(x) if axes else None


def _slice(node: Node, x: Term) -> Term | None:
    if x.type.shape != x.type.other:  # What is whole at two sizes may not be at a third.
        named = node.attrs["axes"] or range(max(len(node.attrs[k]) for k in ("begin", "end")))
        if any(x.dims[axis] < 0 for axis in named):
            return None
    for axis, taken in enumerate(slice_ranges(x.type.shape, **node.attrs), -x.rank):
        if taken.step < 0:
            return None
        x = x if x.dims[axis] < 0 else x.slice(axis, taken)
    return x


def _take(node: Node, x: Term, indices: Term) -> Any:
    if node.attrs["axis"] is None:
        return None
    return _as_it_is(node, x, _flattened(indices), axes=[_axis(node)])


def _flattened(indices: Term) -> Term:
    """Closed, as any operation on integers is."""
    if indices.rank == 1:
        return indices
    flat = indices.reshape(-1)
    attrs = ("newshape", (-1,)), ("allowzero", False)
    return Term(Op("reshape", attrs, closed=0), flat.src, flat.type, flat.fixed, flat.cost)


def _before_broadcast(name: Term, program: Program) -> Term:
    node = program.nodes[name.id]
    return node.src[0] if node.op.name == "broadcast_to" else name


def _aggregate(node: Node, start: Term, indices: Term, rows: Term) -> Any:
    axis, shape = _axis(node), node.outputs[0].shape
    others = [each for each in range(-rows.rank, 0) if each != axis]
    if node.attrs["reduction"] != "add" or not start.is_all(0) or not indices.fixed:
        return None
    if any(rows.dim(each) != shape[each] for each in others):
        return None
    if indices.data is not None:
        first = np.moveaxis(indices.data.reshape(indices.ranked(rows.rank).dims), axis, 0)
        first = first.reshape(len(first), -1)
        indices = constant(first[:, 0].copy()) if (first == first[:, :1]).all() else indices
    elif indices.flat(*others):
        indices = _flattened(indices)
    else:
        return None
    return Op(AGGREGATE, (("count", shape[axis]),), (axis,))(rows, indices)


def _spatial(node: Node, *src: Term) -> Any:
    """A pool or a resize, in any layout."""
    a, layout = node.attrs, node.attrs["layout"]
    axes = [i - len(layout) for i, letter in enumerate(layout) if letter in "DHW"]
    if "global" in node.op or (a.get("output_size") and set(a["output_size"]) == {1}):
        return Op("mean" if "avg" in node.op else "max", (), tuple(axes))(*src)
    crops = a.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if a.get("method", "nearest_neighbor") != "nearest_neighbor" or crops:
        return None
    return _as_it_is(node, *src, axes=axes)


def _convolution(node: Node, x: Term, kernel: Term) -> Any:
    a, letters = node.attrs, spatial(x.rank - 2)
    layouts = a["data_layout"], a["out_layout"] or a["data_layout"], a["kernel_layout"]
    if layouts != (f"NC{letters}", f"NC{letters}", f"OI{letters}") or -1 in kernel.dims:
        return None
    attrs = tuple((name, a[name]) for name in ("strides", "padding", "dilation", "groups"))
    return Op(node.op, attrs, tuple(range(2 - x.rank, 0)))(x, kernel)


_INDEXED = ("take", "scatter_elements")
_SPELLINGS: dict[str, Callable[..., Any]] = {
    **{name: lambda n, *src: _as_it_is(n, *src, axes=[_axis(n)]) for name in ALONG_ONE_AXIS},
    **dict.fromkeys(("reshape", "squeeze", "expand_dims", "nn.batch_flatten"), lambda n, x: x),
    **dict.fromkeys(("matmul", "nn.dense", "nn.matmul", "nn.batch_matmul"), _product),
    **dict.fromkeys(REDUCTIONS, _reduction),
    **{f"nn.conv{n}d": _convolution for n in (1, 2, 3)},
    **{
        f"nn.{form}{kind}_pool{n}d": _spatial
        for form in ("", "global_", "adaptive_")
        for kind in ("avg", "max")
        for n in (1, 2, 3)
    },
    "image.resize2d": _spatial,
    "nn.upsampling": _spatial,
    "concatenate": lambda node, *parts: concatenate(_axis(node), *parts),
    "copy": lambda node, x: x,
    "einsum": _einsum,
    "negative": lambda node, x: x * x.like(-1),
    "nn.batch_norm": _batch_norm,
    "nn.bias_add": lambda node, x, bias: x + _along(node, bias),
    "nn.dropout": lambda node, x: [x, op("broadcast_to", shape=x.type.shape)(x.like(1))],
    "split": lambda n, x: moving.cut(x, _axis(n), [part.shape[_axis(n)] for part in n.outputs]),
    "strided_slice": _slice,
    "take": _take,
    "transpose": lambda node, x: x.transpose(
        *[axis % x.rank for axis in node.attrs["axes"] or range(x.rank)[::-1]]
    ),
}


def to_graph(program: Program) -> Graph:
    """The graph with the program's arguments, in Relay's own operators where it has them."""
    return exported(program)[0]


def exported(program: Program) -> tuple[Graph, dict[int, Value]]:
    """The graph, and the value of each node. A transpose may have become part of a product."""
    builder, nodes = GraphBuilder(), program.nodes
    arguments = {value.name: builder.adopt(value) for value in program.arguments}
    values: dict[int, Value] = {}
    closed: dict[object, tuple[Value, ...]] = {}
    for id_ in program.in_order():
        node = nodes[id_]
        name, attrs, _, result = node.op
        if node.data is not None:
            values[id_] = builder.adopt(Value(0, *node.type[:2], "constant", data=node.data))
        elif name in ("input", "parameter"):
            values[id_] = arguments[node.op.attr("name")]
        elif result is not None:
            if (key := (name, attrs, node.src)) not in closed:
                closed[key] = builder.add(name, *(values[x.id] for x in node.src), **dict(attrs))
            values[id_] = closed[key][result]
        elif name == "matmul":
            flips = [_is_flip(program, each.id) for each in node.src]
            pairs = zip(node.src, flips, strict=True)
            a, b = (values[(nodes[x.id].src[0] if flip else x).id] for x, flip in pairs)
            values[id_] = _write_product(builder, a, b, *flips)
        elif name == AGGREGATE:
            values[id_] = _write_aggregate(builder, node, *(values[x.id] for x in node.src))
        elif not _is_flip(program, id_):
            operands = [values[each.id] for each in node.src]
            values[id_] = builder.call(name, *operands, **node.op.relay_attrs(node.src[0].rank))
    return builder.build(values[name.id] for name in program.outputs), values


def _is_flip(program: Program, id_: int) -> bool:
    """Whether a node transposes matrices, only for products that can do so themselves."""

    def absorbs(user: Term | None) -> bool:
        if user is None or user.op != MATMUL:
            return False
        a, b = user.src
        return a.rank == b.rank <= 3 or (b.rank == 2 and b.id == id_)

    node = program.nodes[id_]
    if node.op.name != "transpose" or node.op.closed is not None or node.op != node.src[0].mT.op:
        return False
    return all(absorbs(program.nodes.get(user)) for user in program.users[id_])


def _write_product(builder: GraphBuilder, a: Value, b: Value, flip_a: bool, flip_b: bool) -> Value:
    flips = {"transpose_a": flip_a, "transpose_b": flip_b}
    if len(b.shape) == 2 and flip_b and not flip_a:
        return builder.call("nn.dense", a, b)
    if len(b.shape) == 2 or len(a.shape) == len(b.shape) == 3:
        return builder.call("nn.matmul" if len(b.shape) == 2 else "nn.batch_matmul", a, b, **flips)
    return builder.call("matmul", a, b)


def _write_aggregate(builder: GraphBuilder, node: Term, rows: Value, indices: Value) -> Value:
    (axis,) = node.op.axes
    column = (-1, *[1] * (-1 - axis))
    if indices.kind == "constant":
        indices = builder.constant(np.reshape(indices.data, column))  # type: ignore[arg-type]
    else:
        indices = builder.call("reshape", indices, newshape=column)
    zero = builder.constant(np.zeros((), rows.dtype))
    start = builder.call("broadcast_to", zero, shape=node.type.shape)
    indices = builder.call("broadcast_to", indices, shape=rows.shape)
    axis += len(rows.shape)
    return builder.call("scatter_elements", start, indices, rows, axis=axis, reduction="add")
