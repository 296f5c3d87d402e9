"""An optimiser written by hand: descent, normal forms, like terms, chains, and lookahead."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator

from relay_gym.graph.rules.patterns import Move
from relay_gym.graph.rules.program import Program
from relay_gym.graph.rules.terms import ADD, MATMUL, Mismatch, Op, Term
from relay_gym.graph.rules.trail import Trail

Attempt = Callable[[Trail], None]


def _forwards(*rules: str) -> set[tuple[str, int]]:
    return {(rule, 0) for rule in rules}


_INWARDS = _forwards(
    *("merge views", "transpose a product", "transpose operands", "transpose before a function"),
    *("transpose parts", "reshape a product", "reshape operands", "reshape before a function"),
    *("select before a function", "select both operands", "select the left operand"),
    *("select the right operand", "select rows of a product", "select columns of a product"),
    *("reduce each term", "reduce rows of a product", "reduce columns of a product"),
    *("select or pool before a convolution", "bias after an average"),
)
_SCALES_OUT = _forwards(
    *("scale of rows", "scale of columns", "divisor of rows", "divisor of columns"),
    *("scale after a reduction", "divisor after a reduction", "difference as a sum"),
)
_EXPANDED = _forwards(
    *("distribute a scale", "distribute a divisor", "distribute a left factor"),
    *("distribute a right factor", "distribute a kernel", "bias through a convolution"),
    *("product of a concatenation", "product with a concatenation"),
)
NORMAL_FORMS = (_INWARDS, _INWARDS | _SCALES_OUT, _INWARDS | _SCALES_OUT | _EXPANDED)
"""The ways of rules that each form applies for as long as it can, before it descends again."""
_DEEPEST = 12
"""How far a sum or a chain of products is followed."""


def optimized(start: Trail) -> Trail:
    """Keep each attempt that gains, until none does."""
    best = start.copy()
    best.descend(best.program.operations())
    before = math.inf
    while best.program.cost < before:
        before = best.program.cost
        for form in NORMAL_FORMS:
            _normalize(form, trial := best.copy())
            best = trial if trial.beats(best) else best
        for attempts in (_like_terms, _chains, _lookaheads):
            for id_ in best.program.operations():
                for attempt in attempts(best.program, id_):
                    if best.is_late:
                        return best
                    attempt(trial := best.copy())
                    if trial.beats(best):
                        best = trial
                        break
    return best


def _like_terms(program: Program, id_: int) -> Iterator[Attempt]:
    """For each two terms of a sum that share an operand, or of which one is the other's."""
    nodes = program.nodes
    users = [nodes.get(user) for user in program.users.get(id_, ())]
    if len(users) == 1 and users[0] and users[0].op == ADD:
        return
    for pair in itertools.combinations(_operands(program, id_, ADD), 2):
        first, second = ({term, *nodes[term.id].src} for term in pair)
        if first & second or all(term.fixed for term in pair):
            yield functools.partial(_bring_together, id_, {*pair})


def _chains(program: Program, id_: int) -> Iterator[Attempt]:
    if len(_operands(program, id_, MATMUL)) > 3:
        yield functools.partial(_order_chain, id_)


def _lookaheads(program: Program, id_: int) -> Iterator[Attempt]:
    return (functools.partial(_look_ahead, move) for move in program.moves(id_))


def _normalize(form: Collection[tuple[str, int]], trail: Trail) -> None:
    program = trail.program
    pending = program.operations()
    most = trail.length + 2 * len(pending)
    while pending and trail.length < most and not trail.is_late:
        for move in program.moves(pending.pop()):
            if (move.rule, move.way) in form:
                pending += trail.take(move)
                break
    for id_ in program.operations():
        if not trail.is_late and len(_operands(program, id_, MATMUL)) > 2:
            _order_chain(id_, trail)
    trail.descend(program.operations())


def _look_ahead(move: Move, trail: Trail) -> None:
    """Make a move that does not gain, and descend without undoing it."""
    before = trail.program.cost
    trail.descend(trail.take(move), avoid=before)


def _operands(program: Program, id_: int, op: Op, depth: int = 0) -> list[Term]:
    """The terms of the sum, or the factors of the product, at a node. A shared one stays whole."""
    if (node := program.nodes.get(id_)) is None:
        return []
    is_shared = depth and len(program.users[id_]) > 1
    if node.op != op or node.fixed or is_shared or depth == _DEEPEST:
        return [program.names[id_]]
    return [x for each in node.src for x in _operands(program, each.id, op, depth + 1)]


def _bring_together(id_: int, pair: set[Term], trail: Trail) -> None:
    """Rotate the other terms of a sum out, until two are added to each other, and descend."""
    program, changed = trail.program, []

    def held(name: Term) -> set[Term]:
        return pair.intersection(_operands(program, name.id, ADD, 1))

    for _ in range(4 * _DEEPEST):
        moves = [move for move in program.moves(id_) if move.rule == "associate sums"]
        if moves and (inner := [x for x in program.nodes[id_].src if held(x) == pair]):
            id_ = inner[0].id
        elif outwards := [move for move in moves if not held(move.term.src[0])]:
            changed += trail.take(outwards[0])
        else:
            break
    trail.descend(changed)


def _order_chain(root: int, trail: Trail) -> None:
    """Find the cheapest parentheses by dynamic programming, and rotate the products into them."""
    nodes, factors = trail.program.nodes, _operands(trail.program, root, MATMUL)

    @functools.cache
    def cheapest(start: int, end: int) -> tuple[float, int, Term]:
        """The cost of a part of the chain, the place of its last product, and its term."""
        best = (0 if end - start == 1 else math.inf), start + 1, factors[start]
        for at in range(start + 1, end):
            (left, _, a), (right, _, b) = cheapest(start, at), cheapest(at, end)
            with contextlib.suppress(Mismatch):
                if left + right + (product := a @ b).cost < best[0]:
                    best = left + right + product.cost, at, product
        return best

    def count(name: Term) -> int:
        node = nodes[name.id]
        return 1 if name in factors or node.op != MATMUL else sum(map(count, node.src))

    def split_after(id_: int, wanted: int) -> bool:
        if id_ not in nodes or nodes[id_].op != MATMUL:
            return False
        left, right = nodes[id_].src
        if (has := count(left)) == wanted:
            return True
        way = int(has < wanted)
        if split_after((right if way else left).id, wanted - has * way):
            for move in trail.program.moves(id_):
                if (move.rule, move.way) == ("associate products", way):
                    trail.take(move)
                    return id_ in nodes
        return False

    def arrange(id_: int, start: int, end: int) -> None:
        if end - start > 2 and split_after(id_, (at := cheapest(start, end)[1]) - start):
            left, right = nodes[id_].src
            arrange(left.id, start, at)
            arrange(right.id, at, end)

    if len(factors) <= 4 * _DEEPEST:
        arrange(root, 0, len(factors))
