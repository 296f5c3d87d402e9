"""Where does a pass rewrite an operation? A decision tree for each pass guesses, without TVM.

`python -m relay_gym.agents.goals.rules` counts the trees anew from the training witnesses.
"""

from __future__ import annotations

import functools
import json
import lzma
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from relay_gym.core.storage import write_file
from relay_gym.envs.build.actions import Actions
from relay_gym.envs.build.goals import Effect
from relay_gym.envs.build.witnesses import Witness, shipped
from relay_gym.graph.construction import Construction, get_vocabulary
from relay_gym.graph.ir import Array, Attrs, Node, Value

SHIPPED = Path(__file__).with_name("rules.json.xz")
VERSION = 1

Traits = tuple[str | int | None, ...]
"""What a tree may ask about an operation and its neighbours."""
Tree = Any
"""A chance, or [a trait's position, some of its values, the tree for those, that for the rest]."""
Answers = list[tuple[str, Any]]
"""The choices within one operation: the name of each, and the option taken."""

_FED = -1
"""In place of a trait's position: whether the pass rewrites an operation that feeds this one."""
_UNKNOWN_PASS = 0.2
_LEAST_GAIN, _LEAST_CASES = 2.0, 4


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

    def chance(self, effect: Effect) -> float:
        return max((self.chance_at(effect[0], at) for at in self.places(effect[1])), default=0.0)

    def places(self, operator: str) -> list[int]:
        return [at for at, node in enumerate(self.nodes) if node.op == operator]

    def chance_at(self, name: str, at: int) -> float:
        alike, same = self.cases(name, at)
        if same in self._facts:
            return self._facts[same]
        guess = self._follow(_trees().get(name, _UNKNOWN_PASS), name, at)
        return (guess + 2 * self._facts[alike]) / 3 if alike in self._facts else guess

    def cases(self, name: str, at: int) -> tuple[object, object]:
        """Keys for `facts`: of operations that no tree tells from this one, and of its equals."""
        node, traits = self.nodes[at], self.traits(at)
        around = [node, *(self.nodes[i] for i in (*self.feeders(at), *self._users_of(node)))]
        details = [(*n.attrs.values(), *(v.shape for v in n.inputs)) for n in around]
        return (name, traits), (name, traits, *details)

    def feeders(self, at: int) -> list[int]:
        return [self._makers[v.id] for v in self.nodes[at].inputs if v.id in self._makers]

    def traits(self, at: int) -> Traits:
        if at not in self._traits:
            self._traits[at] = tuple(self._find_traits(at))
        return self._traits[at]

    def _follow(self, tree: Tree, name: str, at: int) -> float:
        while isinstance(tree, list):
            position, values, yes, no = tree
            if position == _FED:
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
        yield from _manner(node)
        for value in operands:
            yield from self._operand_traits(value, at) if value else [None] * 9
        first = node.inputs[0].id if node.inputs else -1
        siblings = [self.nodes[i] for i in self._users.get(first, ()) if i != at]
        yield any(other[:3] == node[:3] for other in siblings)
        rivals = [other for other in siblings if other.inputs[0].id == first]
        yield from (rivals[-1].op, _manner(rivals[-1])[2]) if rivals else (None, None)
        yield self.nodes[users[-1]].op if users[1:] else None
        if not users:
            yield from [None] * 8
            return
        user = self.nodes[users[0]]
        position = next(i for i, value in enumerate(user.inputs) if value in node.outputs)
        yield from (user.op, position, *_manner(user), len(user.inputs[0].shape))
        yield user.outputs[0].shape == result.shape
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
            yield from ("input" if value.kind == "result" else value.kind, None, None, None)
        else:
            maker = self.nodes[self._makers[value.id]]
            yield from (maker.op, *_manner(maker)[:2], self._users_of(maker) != [at])


def _manner(node: Node) -> tuple[str, str, str]:
    """Its layouts and flags, its axes as counted from the end, and the kinds of its weights."""
    rank = max(len((node.inputs or node.outputs)[0].shape), 1)
    words = [str(value) for value in node.attrs.values() if isinstance(value, str | bool)]
    axes = node.attrs.get("axis", node.attrs.get("axes"))
    axes = axes if isinstance(axes, tuple) else () if axes is None else (axes,)
    moved = [f"{axis % rank - rank}" for i, axis in enumerate(axes) if axis != i or not axes[1:]]
    kinds = sorted({f"{value.kind[0]}{len(value.shape)}" for value in node.inputs[1:]})
    return " ".join([node.op, *words]), " ".join([node.op, *moved]), " ".join(kinds)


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
        answers = []
        for action in actions:
            choice = construction.choice
            assert choice is not None
            answers.append((choice.name, _layout().option(choice, action)))
            construction.take(answers[-1][1])
        made.append((construction.builder.nodes[-1], answers))
    return made


@functools.cache
def _layout() -> Actions:
    return Actions(get_vocabulary("all-v1").operators, ())


def count_trees(witnesses: Iterable[Witness]) -> dict[str, Tree]:
    """Each operation of each prefix is a case. Some hide their attributes, as a start does."""
    cases: list[tuple[Traits, frozenset[str], frozenset[str]]] = []
    rng = random.Random(0)
    for witness in witnesses:
        hidden, own = rng.randrange(4), {}
        nodes = [node for node, _ in replay(witness, len(witness.actions))]
        nodes[:hidden] = [node._replace(attrs=Attrs()) for node in nodes[:hidden]]
        for length, effects in enumerate(witness.effects):
            forecast = Forecast(nodes[:length])
            passes = [frozenset(p for p, op in effects if op == node.op) for node in nodes[:length]]
            for at in range(length):
                fed = frozenset[str]().union(*(passes[i] for i in forecast.feeders(at)))
                own[at, forecast.traits(at), passes[at]] = fed
        cases += [(traits, fed, passes) for (_, traits, passes), fed in own.items()]
    traits, feds, rewriters = zip(*cases, strict=True)
    values, columns = [], []
    for column in zip(*traits, strict=True):
        numbers: dict[object, int] = {}
        columns.append([numbers.setdefault(value, len(numbers)) for value in column])
        values.append(list(numbers))
    table, trees = np.array([*columns, columns[0]], np.int16), {}
    for name in sorted(frozenset[str]().union(*rewriters)):
        table[_FED] = [name in fed for fed in feds]
        labels = np.array([name in passes for passes in rewriters], float)
        trees[name] = _grow(table, labels, [*values, [0, 1]], float(labels.mean()))
    return trees


def _grow(table: Array, labels: Array, values: Sequence[Sequence[object]], prior: float) -> Tree:
    """Split by the trait that explains most, with its values in the order of their rates."""
    count, total = len(labels), labels.sum()
    chance, best, split = float((total + 2 * prior) / (count + 2)), _LEAST_GAIN, None
    for position, column in enumerate(table if 0 < total < count else ()):
        sizes, hits = np.bincount(column), np.bincount(column, labels)
        seen = np.flatnonzero(sizes)
        order = seen[np.argsort((hits[seen] + 3 * chance) / (sizes[seen] + 3), kind="stable")]
        left, left_hits = sizes[order].cumsum()[:-1], hits[order].cumsum()[:-1]
        gains = left_hits**2 / left + (total - left_hits) ** 2 / (count - left) - total**2 / count
        gains -= 0.7 * len(seen) * chance * (1 - chance)  # What so many values explain by luck.
        gains[np.minimum(left, count - left) < _LEAST_CASES] = 0
        if len(gains) and gains.max() > best:
            best, cut = gains.max(), gains.argmax() + 1
            split = position, order[:cut] if 2 * left[cut - 1] < count else order[cut:]
    if split is None:
        return round(chance, 3)
    position, chosen = split
    yes = np.isin(table[position], chosen)
    branches = [_grow(table[:, part], labels[part], values, chance) for part in (yes, ~yes)]
    named = [values[position][number] for number in chosen]
    return [_FED if position == len(table) - 1 else position, named, *branches]


if __name__ == "__main__":
    _record = {
        "format": "rules",
        "version": VERSION,
        "trees": count_trees(shipped("train").witnesses),
    }
    write_file(SHIPPED, lzma.compress(json.dumps(_record, separators=(",", ":")).encode()))
