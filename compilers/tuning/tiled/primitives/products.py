"""Matrix products and `einsum`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from relay_gym.compilers.tuning.tiled.expressions import MATRIX_PRODUCTS, transposes
from relay_gym.compilers.tuning.tiled.memory import VIEWS
from relay_gym.compilers.tuning.tiled.primitives.elements import over
from relay_gym.compilers.tuning.tiled.primitives.movements import picked, spread
from relay_gym.compilers.tuning.tiled.primitives.writing import Rule, Writer, spelled
from relay_gym.graph.ir import Node, Value
from relay_gym.graph.operators.contraction import einsum_labels
from relay_gym.graph.tracing.shapes import reshape
from relay_gym.graph.tracing.terms import Term, call, cast

SIGNED = ("int16", "int32", "int64")
"""The types that hold any byte, and the difference of two."""

_FEWEST_COLUMNS = 4


def bound(writer: Writer, value: Value) -> float:
    """No element of an integer tensor lies further from 0."""
    maker = writer.producers.get(value.id)
    if value.kind == "constant":
        return float(np.abs(np.asarray(value.data, float)).max())
    if value.dtype not in SIGNED or not maker:
        return 2.0 ** (8 * np.dtype(value.dtype).itemsize)
    if maker.op == "subtract" and maker.inputs[1].size < max(value.size, 2):  # A zero point.
        return sum(bound(writer, x) for x in maker.inputs)
    return bound(writer, maker.inputs[0]) if maker.op in (*VIEWS, "cast") else math.inf


def operand_type(writer: Writer, node: Node) -> str:
    """That of a product's sums, or int16 where both operands are sure to fit in it."""
    dtype = node.outputs[0].dtype
    fit = (x.dtype == "int16" or bound(writer, x) < 2**15 for x in node.inputs)
    return "int16" if dtype == "int32" and all(fit) else dtype


def _matrix_product(writer: Writer, node: Node, x: Value, y: Value) -> Any:
    """A kernel's own has two matrices of one type. A thin one is a sum of products instead."""
    (result,), flips, dtype = node.outputs, transposes(node), operand_type(writer, node)
    columns = result.shape[-1] if len(y.shape) > 1 else 1
    is_row = result.size == columns * math.prod(y.shape[:-2])
    is_thin = columns < _FEWEST_COLUMNS or (is_row and y.kind != "constant")
    pairs = dtype == "int16" and len(y.shape) == 2  # For which the terms must lie side by side.
    if x.dtype == y.dtype == dtype and len(x.shape) > 1 and not is_thin and (flips[1] or not pairs):
        return None

    def rewritten(node: Node, *operands: Term) -> Term:
        x, y = (swapped(t) if flip else t for t, flip in zip(operands, flips, strict=True))
        x = x if x.rank > 1 else reshape(x, (1, x.size))
        y = y if y.rank > 1 else reshape(y, (y.size, 1))
        if is_thin:
            x, y = call("expand_dims", x, axis=-1), call("expand_dims", y, axis=-3)
            product = over("sum", cast(x, result.dtype) * cast(y, result.dtype), (-2,))
        elif pairs:
            x = reshape(cast(x, dtype), (x.size // x.shape[-1], x.shape[-1]))
            product = call("nn.dense", x, cast(swapped(y), dtype), out_dtype=result.dtype)
        else:
            product = call("matmul", cast(x, dtype), cast(y, dtype), out_dtype=result.dtype)
        return reshape(product, result.shape)

    return spelled(rewritten)(writer, node, x, y)


def swapped(x: Term) -> Term:
    return call("transpose", x, axes=(*range(x.rank - 2), x.rank - 1, x.rank - 2))


def _diagonal(x: Term, labels: Sequence[str]) -> tuple[Term, Sequence[str]]:
    """The operand with one axis for each label."""
    for pair in itertools.combinations(range(x.rank), 2):
        if labels[pair[0]] == labels[pair[1]]:
            order, side = [*(i for i in range(x.rank) if i not in pair), *pair], x.shape[pair[0]]
            x = call("transpose", x, axes=order)
            x = picked(
                reshape(x, (*x.shape[:-2], side**2)), x.rank - 2, np.arange(side) * (side + 1)
            )
            return _diagonal(x, [labels[i] for i in order[:-1]])
    return x, labels


def _einsum(node: Node, *operands: Term) -> Term:
    """Two operands at a time, those with the smallest result first."""
    given, wanted, sizes = einsum_labels([x.shape for x in operands], node.attrs["equation"])

    def size(labels: Sequence[str]) -> int:
        return math.prod(sizes[label] for label in labels)

    def arranged(x: Term, labels: Sequence[str], *groups: Sequence[str]) -> Term:
        """With an axis for each group, and summed over the labels that are in none."""
        kept = [labels.index(label) for group in groups for label in group]
        summed = tuple(i for i in range(x.rank) if i not in kept)
        x = over("sum", spread(x, [sizes[label] for label in labels]), summed)
        return reshape(
            call("transpose", x, axes=(*kept, *summed)) if x.rank else x, list(map(size, groups))
        )

    def needed(*pair: int) -> set[str]:
        later = {
            *wanted,
            *(label for i, (_, labels) in enumerate(left) if i not in pair for label in labels),
        }
        return {label for i in pair for label in left[i][1]} & later

    left = list(map(_diagonal, operands, given))
    while len(left) > 1:
        i, j = min(
            itertools.combinations(range(len(left)), 2), key=lambda pair: size([*needed(*pair)])
        )
        kept, (y, second), (x, first) = needed(i, j), left.pop(j), left.pop(i)
        batch, terms = (
            [k for k in first if k in second and (k in kept) == stays] for stays in (True, False)
        )
        rows, columns = (
            [k for k in a if k in kept and k not in b]
            for a, b in ((first, second), (second, first))
        )
        x, y = arranged(x, first, batch, rows, terms), arranged(y, second, batch, terms, columns)
        labels = [*batch, *rows, *columns]
        product = call("matmul", x, y) if size(terms) > 1 else x * y
        left.append((reshape(product, [sizes[label] for label in labels]), labels))
    return arranged(*left[0], *([label] for label in wanted))


RULES: dict[str, Rule] = {
    **dict.fromkeys(MATRIX_PRODUCTS, _matrix_product),
    "einsum": spelled(_einsum),
}
