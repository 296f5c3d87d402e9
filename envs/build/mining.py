"""Grow witnesses: random graphs, steered towards what each pass looks for, and judged by TVM."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from relay_gym.compilers.backends.running import effects
from relay_gym.compilers.runtime.pool import current_pool
from relay_gym.compilers.runtime.tasks import CompilerError
from relay_gym.core.storage import PathLike
from relay_gym.envs.build.actions import Actions
from relay_gym.envs.build.goals import Effect, T, pick
from relay_gym.envs.build.witnesses import Witness, load_witnesses, save_witnesses, split_of
from relay_gym.graph.choices import Choice, New
from relay_gym.graph.construction import FINISH, Construction, Vocabulary, get_vocabulary
from relay_gym.graph.ir import Graph, Node, Value

LENGTH = 7
"""The operations of a witness."""

_PRODUCT = "matmul|matmul|nn.matmul|nn.dense|nn.batch_matmul"
_CONVOLUTION = "nn.conv2d|nn.conv2d|nn.conv1d|nn.conv3d"
SKETCHES: dict[tuple[str, str], float] = {
    ("", "*"): 6,
    ("AdjustMatmulOrder", f"{_PRODUCT} >{_PRODUCT}"): 1,
    ("CombineParallelMatmul", f"{_PRODUCT} &{_PRODUCT}"): 1,
    ("ConvertLayout", f"{_CONVOLUTION} >*"): 2,
    ("DataflowUseInplaceCalls", "* >add|subtract|multiply|divide|nn.relu|nn.silu|nn.bias_add"): 1,
    ("DecomposeOpsForInference", "nn.batch_norm|nn.layer_norm"): 0.5,
    ("DispatchSortScan", "sort|argsort|topk|cumsum|cumprod"): 0.5,
    ("EliminateCommonSubexpr", "* ="): 2,
    ("ExpandMatmulOfSum", "add|add|nn.bias_add >matmul|matmul|nn.matmul|nn.batch_matmul"): 1,
    ("FastMathTransform", "exp|erf|tanh|nn.softmax"): 0.5,
    ("FoldBatchnormToConv2D", "nn.conv2d >nn.batch_norm"): 1,
    ("FuseOps", "* >*"): 3,
    ("FuseOpsByPattern", f"{_PRODUCT}|nn.conv2d >add|nn.relu|nn.bias_add"): 0.7,
    ("FuseTransposeMatmul", "transpose >matmul|nn.matmul"): 0.7,
    ("OptimizeLayoutTransform", "layout_transform >layout_transform"): 1,
    ("RemoveRedundantReshape", "reshape|nn.batch_flatten >reshape|nn.batch_flatten"): 0.7,
    ("ReorderPermuteDimsAfterConcat", "transpose transpose +concatenate"): 1,
    ("ReorderTakeAfterMatmul", "take >matmul|nn.matmul"): 2,
    ("RewriteDataflowReshape", "reshape|expand_dims|squeeze|nn.batch_flatten >*"): 0.5,
    ("ToMixedPrecision", f"{_PRODUCT}|nn.conv2d >*"): 1,
}
"""Runs of operators on which a pass may fire, and how often each is tried. TVM has the last word.

`*` is any operator and `=` the previous operation again. After `>` an operation uses the previous
result, after `+` the previous two, and after `&` it shares the previous one's first operand.
"""

_ADAPTERS = ("reshape", "reshape", "expand_dims", "cast")
_FREE_TRIES, _TRIES_IN_TVM = 400, 12


class _Draft(NamedTuple):
    """A construction, with the actions of each operation and the graph after it."""

    construction: Construction
    actions: tuple[tuple[int, ...], ...] = ()
    graphs: tuple[Graph, ...] = ()


def grow(
    vocabulary: Vocabulary,
    rng: np.random.Generator,
    start: Graph | None = None,
    split: str | None = None,
    backend: str = "relax",
) -> Witness:
    """A witness on top of `start`, or else one of `split`. It is short if TVM fails on the rest."""
    miner = _Miner(vocabulary, rng, backend)
    draft = empty = _Draft(Construction(vocabulary, LENGTH, start))
    for _ in range(_FREE_TRIES if start is None else 0):
        draft = miner.add(empty, miner.any_operator(empty))
        if split in (None, split_of(draft.graphs[0])):
            break
    while draft.construction.choice is not None:
        [(name, sketch)] = pick(rng, SKETCHES, 1)
        draft = miner.follow(draft, name, sketch.split())
    found: list[frozenset[Effect]] = [frozenset(effects(start, backend) if start else ())]
    try:
        found += (frozenset(effects(graph, backend)) for graph in draft.graphs)
    except CompilerError:
        draft = draft._replace(actions=draft.actions[: len(found) - 1])
    operators = tuple(miner.layout.names[actions[0]] for actions in draft.actions)
    return Witness(split or split_of(draft.graphs[0]), operators, draft.actions, tuple(found))


class _Miner:
    def __init__(self, vocabulary: Vocabulary, rng: np.random.Generator, backend: str) -> None:
        self.layout, self._rng, self._backend = Actions(vocabulary.operators, ()), rng, backend
        self._constants = 0.3

    def follow(self, draft: _Draft, name: str, sketch: Sequence[str]) -> _Draft:
        """The draft with operations after the sketch that the pass rewrites, if any are found."""
        asked = 0
        for _ in range(_FREE_TRIES if len(sketch) <= draft.construction.ops_left else 0):
            self._constants = self._one((0.1, 0.3, 1.0))
            if (longer := self._try(draft, sketch)) is None:
                continue
            if not name or self._fires(longer, name):
                return longer
            if (asked := asked + 1) == _TRIES_IN_TVM:
                break
        return draft

    def any_operator(self, draft: _Draft) -> str:
        return self._one(self._offered(draft))

    def add(self, draft: _Draft, name: str, like: Node | None = None) -> _Draft:
        """One more operation. With `like`, it takes the same operands where it can."""
        construction = draft.construction.copy()
        actions: list[int] = []
        option, node = construction.vocabulary.operators[construction.vocabulary.index[name]], None
        while node is None:
            choice = construction.choice
            assert choice is not None
            option = self._option(construction, choice, like) if actions else option
            actions.append(self.layout.action(choice, option))
            node = construction.take(option)
        return _Draft(
            construction, (*draft.actions, tuple(actions)), (*draft.graphs, construction.graph())
        )

    def _try(self, draft: _Draft, sketch: Sequence[str]) -> _Draft | None:
        first = self._one(sketch[0].split("|"))
        if first not in ("*", *self._offered(draft)) and self._rng.random() < 0.5:
            sketch = ["|".join(_ADAPTERS), f">{first}", *sketch[1:]]
        for word in sketch:
            if draft.construction.choice is None:
                return None
            nodes, name = draft.construction.builder.nodes, self._one(word.lstrip(">&+").split("|"))
            name = {"*": self.any_operator(draft), "=": nodes[-1].op}.get(name, name)
            if name not in self._offered(draft):
                return None
            for _ in range(1 if word[0] not in ">&+=" else 8):
                longer = self.add(draft, name, nodes[-1] if word == "=" else None)
                if _is_linked(word[0], longer.construction.builder.nodes):
                    break
            else:
                return None
            draft = longer
        return draft

    def _fires(self, draft: _Draft, name: str) -> bool:
        graph = draft.graphs[-1]
        try:
            found = effects(graph, self._backend, [name])
        except CompilerError:
            return False
        return any((name, node.op) in found for node in graph.nodes[-2:])

    def _option(self, construction: Construction, choice: Choice, like: Node | None) -> Any:
        options, chance = choice.options, self._rng.random()
        if choice.name == "dtype" and "float32" in options and chance < 0.8:
            return "float32"
        if choice.name == "rank" and not construction.builder.nodes and chance < 0.7:
            return self._one([rank for rank in options if 2 <= rank <= 4] or options)
        if choice.name not in ("main", "operand"):
            return self._one(options)
        values = [option for option in options if isinstance(option, Value)]
        fresh = [value for value in values if value not in construction.taken]
        if like and (same := [value for value in like.inputs if value in fresh]):
            return same[0]
        results = [value for value in fresh if value.kind == "result"]
        if results and chance < 0.55 and self._constants < 1 + (choice.name == "main"):
            return results[-1]
        if len(values) == len(options) or (values and chance > 0.85 and self._constants < 1):
            return self._one(values)
        return New.CONSTANT if self._rng.random() < self._constants else New.PARAMETER

    def _offered(self, draft: _Draft) -> list[str]:
        options = draft.construction.choice.options if draft.construction.choice else ()
        return [option.name for option in options if option != FINISH]

    def _one(self, options: Sequence[T]) -> T:
        return options[int(self._rng.random() * len(options))]


def _is_linked(mark: str, nodes: Sequence[Node]) -> bool:
    last, before = nodes[-1], nodes[-3:-1]
    if mark in ">+":
        return all(node.outputs[0] in last.inputs for node in before[-1 if mark == ">" else -2 :])
    if mark == "&":
        return last.inputs[:1] == before[-1].inputs[:1]
    return mark != "=" or last[:3] == before[-1][:3]


def mine(path: PathLike, count: int) -> None:
    """Fill a file with `count` witnesses over `all-v1`. Each depends only on its number."""
    vocabulary = get_vocabulary("all-v1")
    witnesses = load_witnesses(path) if os.path.exists(path) else []
    with ThreadPoolExecutor(current_pool().size + 1) as threads:
        while numbers := range(len(witnesses), count)[:200]:
            witnesses += threads.map(lambda n: grow(vocabulary, np.random.default_rng(n)), numbers)
            save_witnesses(path, witnesses)
            print(f"{len(witnesses)} of {count} witnesses", file=sys.stderr)
