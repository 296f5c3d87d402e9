"""A program and its moves as text."""

from __future__ import annotations

from relay_gym.graph.rules.patterns import Move
from relay_gym.graph.rules.program import Program
from relay_gym.graph.rules.terms import Term, taken_by

GOAL = (
    "Lower the cost of the program by rewriting it. The return is log2 of its first cost over its"
    " last. A move may raise the cost. What depends on weights alone is free."
)

_SIGNS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "matmul": "@"}


def listing(program: Program) -> str:
    """A line for each node."""
    lines = []
    for id_ in program.in_order():
        node = program.nodes[id_]
        price = f", cost {node.cost:,}" if node.cost else ", weights" * node.fixed
        lines.append(f"%{id_} = {expression(node)}  // {list(node.type.shape)}{price}")
    return "\n".join([*lines, f"return {', '.join(map(expression, program.outputs))}"])


def expression(term: Term, is_operand: bool = False) -> str:
    name = term.op.name
    if term.id >= 0:
        return f"%{term.id}"
    if name in ("input", "parameter"):
        return f"{name} {term.op.attr('name')}"
    if term.data is not None:
        return f"{term.data.item():.6g}" if term.data.size == 1 else name
    if name in _SIGNS:
        text = f" {_SIGNS[name]} ".join(expression(each, True) for each in term.src)
        return f"({text})" if is_operand else text
    details = [f"axes={list(term.op.axes)}"] if term.op.axes else []
    if name == "strided_slice" and details:
        details.append(str(taken_by(term.op)))
    elif name in ("transpose", "reshape"):
        details.append(str(term.op.attrs[0][1]))
    return f"{name}({', '.join([*map(expression, term.src), *details])})"


def effect(program: Program, move: Move) -> str:
    return f"gives {expression(program.tidy(move.term))}, cost {-program.gain(move):+,}"


def prospects(program: Program, id_: int) -> str:
    """The best move at a node."""
    best = max(program.moves(id_), key=program.gain)
    return f"{best}: cost {-program.gain(best):+,}"
