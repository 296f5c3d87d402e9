"""Small random changes to a graph or a pipeline. Every mutant is well typed."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from relay_gym.compilers.backends import Pipeline, get_backend
from relay_gym.core.errors import TypeCheckError
from relay_gym.fuzz.editing import as_input, edited, with_dtype, with_shape
from relay_gym.graph.builder import GraphBuilder, free_attrs, main_results
from relay_gym.graph.choices import Scope
from relay_gym.graph.construction import WINDOW, Vocabulary
from relay_gym.graph.ir import Graph, Node, Value
from relay_gym.graph.operators import Operator, get_operator
from relay_gym.graph.reference import random_inputs

MOST_OPERATORS = 32
"""A larger graph is first cut down to a stretch of half as many."""
MOST_PASSES = 12

_ATTEMPTS = 40


class Mutator:
    """Its new operations come from `vocabulary`. `donor` gives a graph to take parts from."""

    def __init__(
        self, vocabulary: Vocabulary, rng: random.Random, donor: Callable[[], Graph]
    ) -> None:
        self._vocabulary, self._rng, self._donor = vocabulary, rng, donor
        self.mutations: Mapping[Callable[[Graph], Graph], int] = {
            self.extend: 2,
            self.insert: 3,
            self.exchange: 3,
            self.redraw: 3,
            self.branch: 2,
            self.rewire: 2,
            self.splice: 2,
            self.remove: 3,
            self.retype: 1,
            self.resize: 1,
            self.freeze: 2,
        }
        """Each with its weight. One that finds no place raises `IndexError` or `TypeCheckError`."""

    def graph(self, graph: Graph) -> Graph:
        """The graph after one to three mutations, with all its sizes known."""
        graph, wanted = self._stretch(graph, MOST_OPERATORS), self._rng.choice((1, 1, 2, 3))
        for _ in range(_ATTEMPTS):
            [mutation] = self._rng.choices(list(self.mutations), list(self.mutations.values()))
            with contextlib.suppress(IndexError, TypeCheckError):
                mutant = mutation(graph)
                if mutant.nodes and mutant != graph and self._is_no_larger(mutant, graph):
                    graph, wanted = mutant, wanted - 1
            if not wanted:
                break
        return graph

    def pipeline(self, pipeline: Pipeline) -> Pipeline:
        """It gains a pass, or loses one, or has two in another order."""
        rng, backend, passes = self._rng, get_backend(pipeline.backend), list(pipeline.passes)
        change = rng.choice(("add", "add", "drop", "move")) if passes else "add"
        taken = None
        if change != "add" or len(passes) >= MOST_PASSES:
            taken = passes.pop(rng.randrange(len(passes)))
        if change == "add":
            taken = rng.choice([name for name in backend.all_passes if name not in passes])
        if taken and change != "drop":
            passes.insert(rng.randint(0, len(passes)), taken)
        return replace(pipeline, passes=tuple(sorted(passes, key=backend.phase)))

    def extend(self, graph: Graph) -> Graph:
        """A new operation on some value."""
        main = self._rng.choice(_anchors(graph, len(graph.nodes)))
        return self._grafted(graph, len(graph.nodes), self._operator_for(main), main)

    def insert(self, graph: Graph) -> Graph:
        """A new operation between a value and its later uses."""
        position, node = self._some_node(graph)
        main = self._rng.choice(node.inputs)
        return self._grafted(graph, position, self._operator_for(main), main, main)

    def exchange(self, graph: Graph) -> Graph:
        """Another operator in an operation's place."""
        position, node = self._some_node(graph)
        main = self._rng.choice(node.inputs)
        return self._grafted(graph, position, self._operator_for(main), main, node.outputs[0])

    def redraw(self, graph: Graph) -> Graph:
        """The same operator with other attributes and weights."""
        position, node = self._some_node(graph)
        operator = get_operator(node.op)
        return self._grafted(graph, position, operator, node.inputs[operator.main], node.outputs[0])

    def branch(self, graph: Graph) -> Graph:
        """A second operation like one that is there, on the same value."""
        position, node = self._some_node(graph)
        operator = get_operator(node.op)
        return self._grafted(graph, position, operator, node.inputs[operator.main])

    def rewire(self, graph: Graph) -> Graph:
        """An operation takes another operand."""
        position, node = self._some_node(graph)
        operands, place = list(node.inputs), self._rng.choice(range(len(node.inputs)))
        alike = [v for v in _anchors(graph, position) if v.dtype == operands[place].dtype]
        operands[place] = self._rng.choice(alike)
        nodes = list(graph.nodes)
        nodes[position] = node._replace(inputs=tuple(operands))
        return edited(replace(graph, nodes=tuple(nodes)))

    def splice(self, graph: Graph) -> Graph:
        """What another graph does with one of its values goes on from one here, while it fits."""
        donors, builder = [self._stretch(self._donor(), 8) for _ in range(8)], GraphBuilder(graph)
        donor, joint, anchor = self._rng.choice(
            [
                (donor, theirs, ours)
                for donor in donors
                for ours in _anchors(graph, len(graph.nodes))
                for theirs in _anchors(donor, len(donor.nodes) - 1)
                if (len(theirs.shape), theirs.dtype) == (len(ours.shape), ours.dtype)
            ]
        )
        new = {joint.id: anchor}
        for node in donor.nodes:
            if any(value.id in new for value in node.inputs):
                operands = [
                    new.get(v.id) or builder.adopt(as_input(v) if v.kind == "result" else v)
                    for v in node.inputs
                ]
                with contextlib.suppress(TypeCheckError):
                    results = builder.add(node.op, *operands, **free_attrs(node))
                    new.update(zip((value.id for value in node.outputs), results, strict=False))
        return edited(builder.build())

    def remove(self, graph: Graph) -> Graph:
        """An operation goes, and its uses get its operand or a new input."""
        position, node = self._some_node(graph)
        if self._rng.random() < 0.5:
            return edited(graph, cut={position})
        return edited(graph, bypass={position: self._rng.choice(node.inputs)})

    def retype(self, graph: Graph) -> Graph:
        """Everything of one dtype gets another."""
        old = self._rng.choice(graph.inputs).dtype
        new = self._rng.choice(self._vocabulary.bounds.dtypes)
        return edited(graph, leaf=lambda v: with_dtype(v, new) if v.dtype == old else v)

    def resize(self, graph: Graph) -> Graph:
        """Every dimension of one size gets another."""
        old = self._rng.choice(self._rng.choice(graph.inputs).shape)
        new = self._rng.choice((1, 1, 2, 3, 4, 5, 8, 16))

        def leaf(value: Value) -> Value:
            return with_shape(value, tuple(new if dim == old else dim for dim in value.shape))

        return edited(graph, leaf=leaf)

    def freeze(self, graph: Graph) -> Graph:
        """An input or a weight becomes a constant, which passes may fold."""
        leaves = graph.inputs + graph.parameters
        chosen = self._rng.choice([v for v in leaves if self._vocabulary.admits(v)])
        data = random_inputs(graph, self._rng.getrandbits(20))[chosen.name]
        constant = chosen._replace(kind="constant", name="", data=data)
        return edited(graph, leaf=lambda value: constant if value == chosen else value)

    def _grafted(
        self, graph: Graph, position: int, operator: Operator, main: Value, old: Value | None = None
    ) -> Graph:
        """A new operation on `main` before a position. Its result replaces later uses of `old`."""
        vocabulary = self._vocabulary
        if not operator.choices or not self._can_start(operator, main):
            raise TypeCheckError(f"{operator.name} is not generated for {main.type}")
        usable = [*_anchors(graph, position), *graph.parameters, *graph.constants]
        scope = Scope(vocabulary.bounds, [*filter(vocabulary.admits, usable)], len(graph.values))
        choices = operator.choices(scope, main)
        try:
            choice = next(choices)
            while True:
                choice = choices.send(self._rng.choice(choice.options))
        except StopIteration as stop:
            operands, attrs = stop.value
        builder = GraphBuilder(graph)
        for value in scope.new_values:
            builder.adopt(value)
        result = builder.call(operator.name, *(builder.values[v.id] for v in operands), **attrs)

        def moved(values: Sequence[Value]) -> tuple[Value, ...]:
            return tuple(result if value == old else value for value in values)

        later = [node._replace(inputs=moved(node.inputs)) for node in graph.nodes[position:]]
        if later and later[0].outputs[0] == old and len(later[0].outputs) == 1:
            del later[0]
        nodes = (*graph.nodes[:position], builder.nodes[-1], *later)
        return edited(Graph(tuple(builder.values), nodes, moved(graph.outputs)))

    def _operator_for(self, main: Value) -> Operator:
        return self._rng.choice([o for o in self._vocabulary.operators if self._can_start(o, main)])

    def _can_start(self, operator: Operator, main: Value) -> bool:
        vocabulary = self._vocabulary
        return vocabulary.admits(main) and operator.generates(
            len(main.shape), main.dtype, vocabulary.bounds.rank
        )

    def _some_node(self, graph: Graph) -> tuple[int, Node]:
        return self._rng.choice(list(enumerate(graph.nodes)))

    def _stretch(self, graph: Graph, most: int) -> Graph:
        graph = graph.with_values(value._replace(symbols=()) for value in graph.inputs)
        if (count := len(graph.nodes)) <= most:
            return graph
        first = self._rng.randint(0, count - most // 2)
        return edited(graph, cut={*range(count)} - {*range(first, first + most // 2)})

    def _is_no_larger(self, mutant: Graph, graph: Graph) -> bool:
        """Tensors do not grow past the bounds, or past the largest of a user's program."""
        most = max(self._vocabulary.bounds.size, *(value.size for value in graph.values))
        return all(value.size <= most for value in mutant.values)


def _anchors(graph: Graph, position: int) -> list[Value]:
    """The latest inputs and results that exist before a position."""
    results = [value for node in graph.nodes[:position] for value in main_results(node)]
    return [*graph.inputs, *results][-WINDOW:]
