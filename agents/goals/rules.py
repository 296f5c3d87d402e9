"""Where does a pass rewrite an operation? A decision tree for each pass guesses, without TVM."""

from __future__ import annotations

import functools
import json
import lzma
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from relay_gym.core.storage import write_file
from relay_gym.envs.build.actions import Actions
from relay_gym.envs.build.goals import Effect
from relay_gym.envs.build.witnesses import Witness
from relay_gym.graph.construction import Construction, get_vocabulary
from relay_gym.graph.ir import Attrs, Node, Value

SHIPPED = Path(__file__).with_name("rules.json.xz")
VERSION = 1

Traits = tuple[str | int | None, ...]
"""What a tree may ask about an operation and its neighbours."""
Tree = Any
"""A chance, or [a trait's position, some of its values, the tree for those, that for the rest]."""
Answers = list[tuple[str, Any]]
"""The choices within one operation: the name of each, and the option taken."""

FED = -1
"""In place of a trait's position: whether the pass rewrites an operation that feeds this one."""
UNKNOWN_PASS = 0.2


class Forecast:
    """The chances of effects on some operations. `facts` overrule the trees."""

    def __init__(self, nodes: Sequence[Node], facts: Mapping[object, float] = {}) -> None:
        self.nodes, self._facts = nodes, facts
        self._makers = {value.id: at for at, node in enumerate(nodes) for value in node.outputs}
        self._users: dict[int, list[int]] = defaultdict(list)
        for at, node in enumerate(nodes):
            for value in node.inputs:
                self._users[value.id].append(at)
        self._traits: dict[int, Traits] = {}
        self._details: dict[int, list[object]] = {}

    def chance(self, effect: Effect) -> float:
        return max((self.chance_at(effect[0], at) for at in self.places(effect[1])), default=0.0)

    def places(self, operator: str) -> list[int]:
        return [at for at, node in enumerate(self.nodes) if node.op == operator]

    def chance_at(self, name: str, at: int) -> float:
        alike, same = self.cases(name, at)
        if same in self._facts:
            return self._facts[same]
        guess = self._follow(_trees().get(name, UNKNOWN_PASS), name, at)
        return (guess + 2 * self._facts[alike]) / 3 if alike in self._facts else guess

    def cases(self, name: str, at: int) -> tuple[object, object]:
        """Keys for `facts`: of operations that no tree tells from this one, and of its equals."""
        if at not in self._details:
            node = self.nodes[at]
            around = [node, *(self.nodes[i] for i in (*self.feeders(at), *self._users_of(node)))]
            self._details[at] = [(*n.attrs.values(), *(v.shape for v in n.inputs)) for n in around]
        return (name, self.traits(at)), (name, self.traits(at), *self._details[at])

    def feeders(self, at: int) -> list[int]:
        return [self._makers[v.id] for v in self.nodes[at].inputs if v.id in self._makers]

    def traits(self, at: int) -> Traits:
        if at not in self._traits:
            self._traits[at] = tuple(self._find_traits(at))
        return self._traits[at]

    def _follow(self, tree: Tree, name: str, at: int) -> float:
        while isinstance(tree, list):
            position, values, yes, no = tree
            if position == FED:
                fed = max((self.chance_at(name, i) for i in self.feeders(at)), default=0.0)
                yes, no = (
                    self._follow(t, name, at) for t in ((yes, no) if 1 in values else (no, yes))
                )
                return float(fed * yes + (1 - fed) * no)
            tree = yes if self.traits(at)[position] in values else no
        return float(tree)

    def _users_of(self, node: Node) -> list[int]:
        return [at for value in node.outputs for at in self._users.get(value.id, ())]

    def _find_traits(self, at: int) -> Iterator[str | int | None]:
        node, users = self.nodes[at], self._users_of(self.nodes[at])
        result, operands = node.outputs[0], (*node.inputs, None, None)[:2]
        yield from (node.op, node.dtype, result.dtype, len(result.shape), min(len(users), 2))
        yield from (*_manner(node), _stretch(node))
        for value in operands:
            yield from self._operand_traits(value, at) if value else [None] * 12
        first = node.inputs[0].id if node.inputs else -1
        siblings = [self.nodes[i] for i in self._users.get(first, ()) if i != at]
        yield any(other[:3] == node[:3] for other in siblings)
        rivals = [other for other in siblings if other.inputs[0].id == first]
        yield from (rivals[-1].op, _manner(rivals[-1])[2]) if rivals else (None, None)
        yield self.nodes[users[-1]].op if users[1:] else None
        if not users:
            yield from [None] * 10
            return
        user = self.nodes[users[0]]
        position = next(i for i, value in enumerate(user.inputs) if value in node.outputs)
        yield from (user.op, position, *_manner(user), len(user.inputs[0].shape))
        yield user.outputs[0].shape == result.shape
        yield any(value.type == user.outputs[0].type for value in node.inputs[:1])
        yield user.inputs[0].kind
        yield next((self.nodes[i].op for i in self._users_of(user)), None)

    def _operand_traits(self, value: Value, at: int) -> Iterator[str | int | None]:
        result, users = self.nodes[at].outputs[0], self._users[value.id]
        yield from (
            len(value.shape),
            value.type == result.type,
            len(set(users)) > 1,
            users[-1] > at,
        )
        yield int(np.sign(value.size - result.size))
        if value.id not in self._makers:
            yield from ("input" if value.kind == "result" else value.kind, *[None] * 6)
        else:
            maker = self.nodes[self._makers[value.id]]
            yield from (maker.op, *_manner(maker), self._users_of(maker) != [at])
            yield _stretch(maker)
            yield any(operand.type == result.type for operand in maker.inputs[:1])


def _manner(node: Node) -> tuple[str, str, str]:
    """Its layouts and flags, its axes as counted from the end, and the kinds of its weights."""
    rank = max(len((node.inputs or node.outputs)[0].shape), 1)
    words = [str(value) for value in node.attrs.values() if isinstance(value, str | bool)]
    axes = node.attrs.get("axis", node.attrs.get("axes"))
    axes = axes if isinstance(axes, tuple) else () if axes is None else (axes,)
    moved = [f"{axis % rank - rank}" for i, axis in enumerate(axes) if axis != i or not axes[1:]]
    kinds = sorted({f"{value.kind[0]}{len(value.shape)}" for value in node.inputs[1:]})
    return " ".join([node.op, *words]), " ".join([node.op, *moved]), " ".join(kinds)


def _stretch(node: Node) -> int:
    """The last axis, counted from the end, in which an operand differs from the result; or 0."""
    shape = node.outputs[0].shape
    differing = (
        -axis
        for axis in range(1, len(shape) + 1)
        if any(value.shape[-axis:] != shape[-axis:] for value in node.inputs)
    )
    return max(next(differing, 0), -3)


def save_trees(trees: Mapping[str, Tree]) -> None:
    """Replace the shipped trees."""
    record = {"format": "rules", "version": VERSION, "trees": trees}
    write_file(SHIPPED, lzma.compress(json.dumps(record, separators=(",", ":")).encode()))
    _trees.cache_clear()


@functools.cache
def _trees() -> dict[str, Tree]:
    def with_sets(tree: Tree) -> Tree:
        if not isinstance(tree, list):
            return tree
        return [tree[0], frozenset(tree[1]), *map(with_sets, tree[2:])]

    record = json.loads(lzma.decompress(SHIPPED.read_bytes()))
    assert record["version"] == VERSION
    return {name: with_sets(tree) for name, tree in record["trees"].items()}


def replay(witness: Witness, length: int) -> list[tuple[Node, Answers]]:
    """The first operations of a shipped witness."""
    construction, made = Construction(get_vocabulary("all-v1"), length), []
    for actions in witness.actions[:length]:
        taken = _layout().replay(construction, actions)
        made.append((construction.builder.nodes[-1], [(each[0].name, each[1]) for each in taken]))
    return made


def hiding(count: int, nodes: Sequence[Node]) -> list[Node]:
    """The first and their repeats lose their attributes, which an observation does not show."""
    hidden = [node[:3] for node in nodes[:count]]
    return [node._replace(attrs=Attrs()) if node[:3] in hidden else node for node in nodes]


@functools.cache
def _layout() -> Actions:
    return Actions(get_vocabulary("all-v1").operators, ())
