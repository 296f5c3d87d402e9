"""Grow witnesses: random graphs, steered towards what each pass looks for, and judged by TVM."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from relay_gym.compilers.backends import EffectReporter, get_backend
from relay_gym.compilers.backends.relax.backend import WORKER
from relay_gym.compilers.backends.running import effects, run_task
from relay_gym.compilers.runtime.tasks import CompilerError
from relay_gym.envs.build.actions import Actions
from relay_gym.envs.build.goals import Effect, T, pick
from relay_gym.envs.build.witnesses import Witness, split_of
from relay_gym.graph.choices import Choice, New
from relay_gym.graph.construction import FINISH, Construction, Vocabulary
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


class Sprout(NamedTuple):
    """A construction, with the actions of each operation and the graph after it."""

    construction: Construction
    actions: tuple[tuple[int, ...], ...] = ()
    graphs: tuple[Graph, ...] = ()

    @property
    def nodes(self) -> list[Node]:
        return self.construction.builder.nodes


def grow(
    vocabulary: Vocabulary,
    rng: np.random.Generator,
    start: Graph | None = None,
    split: str | None = None,
    backend: str = "relax",
) -> Witness:
    """A witness on top of `start`, or else one of `split`. It is short if TVM fails on the rest."""
    grower = Grower(vocabulary, rng, backend)
    sprout = (
        Sprout(Construction(vocabulary, LENGTH, start)) if start else grower.first(LENGTH, split)
    )
    while sprout.construction.choice is not None:
        [(name, sketch)] = pick(rng, SKETCHES, 1)
        sprout = grower.follow(sprout, name, sketch.split())
    passes = get_backend(backend).effect_passes

    def judged(graph: Graph) -> tuple[frozenset[Effect], frozenset[Effect]]:
        return frozenset(effects(graph, backend)), _touched(graph, backend, passes)

    stages = [judged(start) if start else (frozenset(), frozenset())]
    with contextlib.suppress(CompilerError):
        stages += map(judged, sprout.graphs)
    actions, (found, touched) = sprout.actions[: len(stages) - 1], zip(*stages, strict=True)
    operators = tuple(grower.layout.names[step[0]] for step in actions)
    return Witness(split or split_of(sprout.graphs[0]), operators, actions, found, touched)


def _touched(graph: Graph, backend: str, passes: Sequence[str]) -> frozenset[Effect]:
    """See `Witness.touched`. Only our own worker for Relax tells them from effects."""
    chosen = get_backend(backend)
    task = chosen.request(EffectReporter.rewritten_nodes, chosen.encode(graph), passes)
    if task.function == f"{WORKER}.effects:rewritten_nodes":
        task = dataclasses.replace(task, function=f"{WORKER}.effects:touched_nodes")
    touched = run_task(task).unwrap()
    return frozenset((name, graph.nodes[at].op) for name, nodes in touched.items() for at in nodes)


class Grower:
    def __init__(self, vocabulary: Vocabulary, rng: np.random.Generator, backend: str) -> None:
        self.layout, self._rng, self._backend = Actions(vocabulary.operators, ()), rng, backend
        self._vocabulary, self._constants = vocabulary, 0.3

    def first(self, length: int, split: str | None) -> Sprout:
        """The first operation of a witness, which decides its split."""
        empty = Sprout(Construction(self._vocabulary, length))
        for _ in range(_FREE_TRIES):
            sprout = self.add(empty, self.any_operator(empty))
            if split in (None, split_of(sprout.graphs[0])):
                break
        return sprout

    def follow(self, sprout: Sprout, name: str, sketch: Sequence[str]) -> Sprout:
        """The sprout with operations after the sketch that the pass rewrites, if any are found."""
        asked = 0
        for _ in range(_FREE_TRIES if len(sketch) <= sprout.construction.ops_left else 0):
            if (longer := self.sketched(sprout, sketch)) is None:
                continue
            if not name or self._fires(longer, name):
                return longer
            if (asked := asked + 1) == _TRIES_IN_TVM:
                break
        return sprout

    def any_operator(self, sprout: Sprout) -> str:
        return self._one(self._offered(sprout))

    def add(self, sprout: Sprout, name: str, like: Node | None = None) -> Sprout:
        """One more operation. With `like`, it takes the same operands where it can."""
        construction = sprout.construction.copy()
        actions: list[int] = []
        option, node = construction.vocabulary.operators[construction.vocabulary.index[name]], None
        while node is None:
            choice = construction.choice
            assert choice is not None
            option = self._option(construction, choice, like) if actions else option
            actions.append(self.layout.action(choice, option))
            node = construction.take(option)
        return Sprout(
            construction, (*sprout.actions, tuple(actions)), (*sprout.graphs, construction.graph())
        )

    def sketched(self, sprout: Sprout, sketch: Sequence[str]) -> Sprout | None:
        """One try at operations after the sketch."""
        self._constants = self._one((0.1, 0.3, 1.0))
        first = self._one(sketch[0].lstrip(">&+").split("|"))
        if first not in ("*", "=", *self._offered(sprout)) and self._rng.random() < 0.5:
            sketch = ["|".join(_ADAPTERS), f">{first}", *sketch[1:]]
        for word in sketch:
            if sprout.construction.choice is None:
                return None
            nodes, name = sprout.nodes, self._one(word.lstrip(">&+").split("|"))
            name = {"*": self.any_operator(sprout), "=": nodes[-1].op}.get(name, name)
            if name not in self._offered(sprout):
                return None
            for _ in range(1 if word[0] not in ">&+=" else 8):
                longer = self.add(sprout, name, nodes[-1] if word == "=" else None)
                if _is_linked(word[0], longer.nodes):
                    break
            else:
                return None
            sprout = longer
        return sprout

    def _fires(self, sprout: Sprout, name: str) -> bool:
        graph = sprout.graphs[-1]
        try:
            found = _touched(graph, self._backend, [name])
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

    def _offered(self, sprout: Sprout) -> list[str]:
        options = sprout.construction.choice.options if sprout.construction.choice else ()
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
