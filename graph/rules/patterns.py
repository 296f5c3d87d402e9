"""Patterns, the rules that are made of them, and how a node's moves are found."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from relay_gym.core.errors import UsageError
from relay_gym.graph.rules.terms import COMMUTATIVE, Arithmetic, Mismatch, Op, Term

Bindings = dict[str, Any]

MOST_MOVES = 12
"""At one node. Any more are left out, and those of a user's rules come first."""


@dataclass(frozen=True)
class Pattern(Arithmetic):
    """A variable for a tensor, or else one `op`, or any of `operators`, on more patterns."""

    name: str = ""
    fixed: bool = False
    operators: tuple[str, ...] = ()
    op: Op | None = None
    src: tuple[Pattern, ...] = ()
    takes_rest: bool = False

    def applied(self, op: Op, src: tuple[Pattern, ...]) -> Pattern:
        return Pattern(operators=(op.name,), op=op, src=src)

    def __call__(self, *src: Pattern) -> Pattern:
        return replace(self, src=src)

    @property
    def depth(self) -> int:
        return 1 + max(each.depth for each in self.src) if self.src else 0

    @property
    def names(self) -> set[str]:
        return {self.name}.union(*(each.names for each in self.src)) - {""}

    def orders(self) -> Iterator[Pattern]:
        """The pattern with the operands of its sums and scales in each order."""
        for src in itertools.product(*(each.orders() for each in self.src)):
            yield self(*src)
            if self.op and self.op.name in COMMUTATIVE:
                yield self(*src[::-1])

    def bind(self, name: Term, nodes: Mapping[int, Term], bound: Bindings) -> bool:
        """Whether the node of this name fits. If so, `bound` has gained the variables."""
        if not self.operators:
            return (name.fixed or not self.fixed) and bound.setdefault(self.name, name) is name
        node, count = nodes[name.id], len(self.src)
        if self.op is not None:
            if node.op != self.op:
                return False
        elif (
            node.op.name not in self.operators
            or node.op.closed is not None
            or bound.setdefault(self.name, use := Use(node.op, node.src[count:])) != use
        ):
            return False
        if len(node.src) < count or (len(node.src) > count and not self.takes_rest):
            return False
        for pattern, operand in zip(self.src, node.src, strict=False):
            if not pattern.bind(operand, nodes, bound):
                return False
        return True

    def fill(self, bound: Bindings) -> Any:
        if not self.operators:
            return bound[self.name]
        return (self.op or bound[self.name])(*[each.fill(bound) for each in self.src])


def tensor(name: str, fixed: bool = False) -> Pattern:
    """A variable for any tensor, or for one that depends on weights alone."""
    return Pattern(name, fixed)


def operator(name: str, *operators: str, rest: bool = False) -> Pattern:
    """A variable for any of these operators with its attributes, and with its `rest` operands."""
    return Pattern(name, operators=operators, takes_rest=rest)


class Use(NamedTuple):
    """What an operator's variable stands for. Calling it applies that operator again."""

    op: Op
    rest: tuple[Term, ...] = ()

    def __call__(self, *src: Term) -> Term:
        if self.op.name == "transpose":  # On this operand it may be a mere reshape.
            return src[0].transpose(*self.op.attr("axes"))
        return src[0].applied(self.op, src + self.rest)

    @property
    def axes(self) -> tuple[int, ...]:
        return self.op.axes


class Way:
    """One direction of a rule: where `pattern` fits and `when` holds, the node equals `result`.

    `when`, and a `result` that is no pattern, are functions whose parameters name variables, or
    `node` for the matched operation. A `result` that returns None or False does not apply.

    One that names `sibling` also gets the weight of another such operation on the same data, and
    returns a term for each of the two.
    """

    def __init__(
        self,
        pattern: Pattern,
        result: Pattern | Callable[..., Any],
        when: Callable[..., Any] | None = None,
    ) -> None:
        if not isinstance(pattern, Pattern) or not pattern.src:
            raise UsageError("a rule starts from a pattern with an operator, such as a + b")
        self.pattern, self.result, self.when = pattern, result, when
        self._given = [] if isinstance(result, Pattern) else _parameters(result)
        self._asked = _parameters(when) if when else []
        self.takes_sibling = "sibling" in self._given
        needed = {*self._given, *self._asked, *getattr(result, "names", ())}
        if missing := needed - pattern.names - {"node", "sibling"}:
            raise UsageError(f"the rule's pattern lacks the variables {sorted(missing)}")

    def make(self, bound: Bindings) -> Any:
        try:
            if self.when and not self.when(*[bound[name] for name in self._asked]):
                return None
            if isinstance(self.result, Pattern):
                return self.result.fill(bound)
            return self.result(*[bound[name] for name in self._given])
        except Mismatch:
            return None


def _parameters(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


Rule = tuple[Way, ...]
"""An equivalence: its way forwards, and then its ways back."""


def both_ways(left: Pattern, right: Pattern, when: Callable[..., Any] | None = None) -> Rule:
    """A side that is a lone variable, or lacks one of the other's, is only ever a result."""
    returns = right.src and left.names == right.names
    return (Way(left, right, when), *([Way(right, left, when)] if returns else []))


class Move(NamedTuple):
    """A rule that applies at a node, with the term that it would put there."""

    node: int
    place: int
    """Among the moves of its node."""
    rule: str
    way: int
    term: Term
    sibling: tuple[int, Term] | None = None

    def __str__(self) -> str:
        return self.rule + ", backwards" * (self.way > 0)


class Table:
    """Rules, indexed by the operators that a node and its operands must have."""

    def __init__(self, rules: Mapping[str, Rule]) -> None:
        self.rules = dict(rules)
        self._ways = [
            (name, number, way, pattern)
            for name, rule in rules.items()
            for number, way in enumerate(rule)
            for pattern in way.pattern.orders()
        ]
        self.depth = max(pattern.depth for *_, pattern in self._ways)
        self.with_siblings = {
            name
            for *_, way, pattern in self._ways
            if way.takes_sibling
            for name in pattern.operators
        }
        self._candidates: dict[tuple[str, ...], list[tuple[str, int, Way, Pattern]]] = {}

    def moves(self, name: Term, nodes: Mapping[int, Term], users: Iterable[int]) -> list[Move]:
        """All that applies at a node, given the users of its first operand."""
        node, found = nodes[name.id], list[Move]()
        for rule, number, way, pattern in self._fitting(node, nodes):
            bound: Bindings = {"node": node}
            if not pattern.bind(name, nodes, bound):
                continue
            if way.takes_sibling:
                term, sibling = _with_sibling(way, bound, name.id, nodes, users)
            else:
                term, sibling = way.make(bound), None
            if not term or term.type != name.type or term.fixed:
                continue
            if not any(move.rule == rule and is_same(move.term, term) for move in found):
                found.append(Move(name.id, len(found), rule, number, term, sibling))
        return found[:MOST_MOVES]

    def _fitting(
        self, node: Term, nodes: Mapping[int, Term]
    ) -> list[tuple[str, int, Way, Pattern]]:
        key = (node.op.name, *[nodes[each.id].op.name for each in node.src])
        if key not in self._candidates:
            self._candidates[key] = [
                way
                for way in self._ways
                if all(
                    name in (pattern.operators or [name])
                    for name, pattern in zip(key, (way[3], *way[3].src), strict=False)
                )
            ]
        return self._candidates[key]


def _with_sibling(
    way: Way, bound: Bindings, id_: int, nodes: Mapping[int, Term], users: Iterable[int]
) -> tuple[Term | None, tuple[int, Term] | None]:
    node = nodes[id_]
    for user in users:
        other = nodes.get(user)
        if other and user != id_ and other.op == node.op and other.src[1].fixed:
            pair = way.make(bound | {"sibling": other.src[1]})
            if pair and pair[1].type == other.type:
                return pair[0], (user, pair[1])
    return None, None


def is_same(a: Term, b: Term) -> bool:
    """Whether two terms differ at most in the order of the operands of sums and scales."""
    if a.id >= 0 or b.id >= 0:
        return a is b
    if a.op != b.op or len(a.src) != len(b.src):
        return False
    swaps = a.op.name in COMMUTATIVE
    return all(map(is_same, a.src, b.src)) or (swaps and all(map(is_same, a.src, b.src[::-1])))
