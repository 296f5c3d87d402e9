"""Motifs: the few operations of a training witness that give an effect, fitted to another graph."""

from __future__ import annotations

import functools
import random
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from relay_gym.agents.goals.rules import Forecast, replay
from relay_gym.envs.build.actions import Actions
from relay_gym.envs.build.goals import Effect
from relay_gym.envs.build.witnesses import Witness, shipped
from relay_gym.graph.choices import Choice, New
from relay_gym.graph.construction import Construction
from relay_gym.graph.ir import Node, Value

_MOTIFS_PER_EFFECT = 24
_TRIES = 5
_ADAPTERS = ("reshape", "reshape", "cast", "expand_dims")


class Part(NamedTuple):
    """An operation of a motif: its operator, and how a witness used it, if one did."""

    operator: str
    node: Node | None = None
    answers: Sequence[tuple[str, Any]] = ()


Motif = Sequence[Part]


class Draft(NamedTuple):
    """A graph, and the actions of each operation that was added to the starting one.

    An operation whose actions end after the operator's goes on as `repeats` shows.
    """

    construction: Construction
    steps: tuple[tuple[int, ...], ...] = ()
    parent: Draft | None = None
    answers: Sequence[tuple[str, Any]] = ()
    """The choices within its last operation."""

    @property
    def nodes(self) -> list[Node]:
        return self.construction.builder.nodes


def lineage(draft: Draft, start: Draft) -> list[Draft]:
    """The drafts that lead from `start` to this one, which is the last."""
    found = []
    while len(draft.steps) > len(start.steps) and draft.parent:
        found.append(draft)
        draft = draft.parent
    return found[::-1]


def draw_motif(effect: Effect, rng: random.Random) -> Motif:
    """One of the effect. Failing that, or now and then, one of its pass or of its operator."""
    name, operator = effect
    if effect in _places() and rng.random() < 0.85:
        return _motif(effect, rng.randrange(len(_places()[effect])))
    kin = [other for other in _places() if other[0] == name]
    kin = kin or [other for other in _places() if other[1] == operator]
    if not kin:
        return [Part(operator)]
    other = rng.choice(kin)
    motif = _motif(other, rng.randrange(min(len(_places()[other]), 2)))
    return [p._replace(operator=operator) if p.operator == other[1] else p for p in motif]


@functools.cache
def _places() -> dict[Effect, list[tuple[Witness, int]]]:
    """Some of the lengths at which training witnesses gain each effect."""
    places: dict[Effect, list[tuple[Witness, int]]] = defaultdict(list)
    for witness in shipped("train").witnesses:
        for length in range(1, len(witness.effects)):
            for effect in witness.effects[length] - witness.effects[length - 1]:
                if len(places[effect]) < _MOTIFS_PER_EFFECT:
                    places[effect].append((witness, length))
    return dict(sorted(places.items()))


@functools.cache
def _motif(effect: Effect, number: int) -> Motif:
    """A witness, less each operation without which the effect stays about as likely."""
    made = replay(*_places()[effect][number])
    parts = [Part(node.op, node, answers) for node, answers in made]

    def chance(parts: Motif) -> float:
        return Forecast([part.node for part in parts if part.node]).chance(effect)

    enough = 0.8 * chance(parts)
    for part in parts[-2::-1]:
        if chance(fewer := [other for other in parts if other is not part]) > enough:
            parts = fewer
    return parts[-4:]


class Fitter:
    """Adds motifs to drafts, each time with other random choices."""

    def __init__(self, layout: Actions, rng: random.Random) -> None:
        self._layout, self._rng = layout, rng

    def fit(self, draft: Draft, motif: Motif) -> Draft:
        """As much of the motif as fits. The graph's own operations may stand in for its first."""
        ours: dict[int, Value] = {}  # by the ids in the witness
        for index, part in enumerate(motif):
            if not draft.construction.ops_left:
                break
            rest, chance = len(motif) - index - 1, self._rng.random()
            alike = [node for node in draft.nodes if node.op == part.operator]
            alike = [node for node in alike if node.outputs[0] not in ours.values()]
            if rest and alike and chance < 0.6 and _is_linked(alike[-1], part, ours):
                node = self._rng.choice(alike) if not ours else alike[-1]
            elif rest and (chance > 0.8 or rest >= draft.construction.ops_left):
                continue
            else:
                before = (other.node[:3] for other in motif[:index] if other.node)
                is_twin = part.node is not None and part.node[:3] in before
                longer = (
                    self.twin(draft, part.operator) if is_twin else self._link(draft, part, ours)
                )
                if longer is None:
                    break
                draft, node = longer, longer.nodes[-1]
            ours |= _matched(part, node)
        return draft

    def vary(self, draft: Draft, start: Draft) -> Draft:
        """The draft again, with one of its operations made in another way, or at another place."""
        path, rng = [start, *lineage(draft, start)], self._rng
        first = rng.randrange(len(path) - 1)
        draft, parts = path[first], [Part(d.nodes[-1].op, d.nodes[-1], d.answers) for d in path[1:]]
        parts, ours = (
            parts[first:],
            {value.id: value for value in draft.construction.builder.values},
        )
        odd = parts[0]
        if rng.random() < 0.4:  # It comes sooner, or else later.
            odd = parts.pop(rng.randrange(len(parts)) if rng.random() < 0.5 else 0)
            parts.insert(0 if rng.random() < 0.5 else rng.randint(0, len(parts)), odd)
        for part in parts:
            assert part.node is not None
            is_odd, before = part is odd, (node[:3] for node in path[-1].nodes)
            if not is_odd and sum(part.node[:3] == other for other in before) > 1:
                longer = self.twin(draft, part.operator) or self._add(draft, part, ours, 1)
            else:
                kept = {} if is_odd and rng.random() < 0.6 else ours
                longer = self._add(draft, part, kept, rng.choice((1, 0.8, 0.4)) if is_odd else 1)
            if longer is not None:
                draft, node = longer, longer.nodes[-1]
                ours = _matched(part, node) | ours
                if is_odd and node.inputs and rng.random() < 0.5:  # The others go through it.
                    ours[node.inputs[0].id] = node.outputs[0]
        return draft

    def twin(self, draft: Draft, operator: str) -> Draft | None:
        """The latest operation with this operator, once more."""
        old = draft.construction
        node = next((node for node in reversed(draft.nodes) if node.op == operator), None)
        if node is None or not offers(draft, operator):
            return None
        builder = old.builder.copy()
        builder.append(operator, node.inputs, node.attrs, [value.type for value in node.outputs])
        construction = Construction(old.vocabulary, old.ops_left - 1, builder.build())
        return Draft(construction, (*draft.steps, (1 + old.vocabulary.index[operator],)), draft)

    def adapt(self, draft: Draft, operator: str) -> Draft | None:
        """An operation that changes a rank or a dtype, so that `operator` can take its result."""
        vocabulary = draft.construction.vocabulary
        for _ in range(4 * _TRIES if operator in vocabulary.index else 0):
            longer = self._add(draft, Part(self._rng.choice(_ADAPTERS)), {})
            takers = vocabulary.takers(longer.nodes[-1].outputs[0]) if longer else 0
            if takers >> vocabulary.index[operator] & 1:
                return longer
        return None

    def _link(self, draft: Draft, part: Part, ours: dict[int, Value]) -> Draft | None:
        """The part, with the operands that it has in the motif if they can be had."""
        if not offers(draft, part.operator):
            draft = self.adapt(draft, part.operator) or draft
        for _ in range(_TRIES):
            longer = self._add(draft, part, ours)
            if longer is None or _is_linked(longer.nodes[-1], part, ours):
                break
        return longer

    def _add(
        self, draft: Draft, part: Part, ours: dict[int, Value], fidelity: float | None = None
    ) -> Draft | None:
        """Each choice is that of the part with the chance `fidelity`, if it is offered."""
        if not offers(draft, part.operator):
            return None
        construction = draft.construction.copy()
        number = construction.vocabulary.index[part.operator]
        operator, actions = construction.vocabulary.operators[number], [1 + number]
        hints: dict[str, list[Any]] = defaultdict(list)
        fidelity, answers = fidelity or self._rng.choice((1, 1, 0.8, 0.5)), []
        for name, option in part.answers:
            hints[name].append(option if self._rng.random() < fidelity else None)
        if part.node and part.node.inputs:
            kinds = _NEW if self._rng.random() < fidelity else {}
            operands = [ours.get(v.id) or kinds.get(v.kind) for v in part.node.inputs]
            hints["main"] = [operands.pop(min(operator.main, len(operands) - 1))]
            hints["operand"] = operands
        done = construction.take(operator)
        while done is None:
            choice = construction.choice
            assert choice is not None
            option = self._option(choice, hints[choice.name].pop(0) if hints[choice.name] else None)
            actions.append(self._layout.action(choice, option))
            answers.append((choice.name, option))
            done = construction.take(option)
        return Draft(construction, (*draft.steps, tuple(actions)), draft, answers)

    def _option(self, choice: Choice, hint: Any) -> Any:
        options, chance = choice.options, self._rng.random()
        if hint is not None and hint in options:
            return options[options.index(hint)]  # Another operator's True equals this one's 1.
        if choice.name == "main" and chance < 0.6:
            return options[-1] if chance < 0.4 else self._rng.choice(options[-4:])
        if choice.name == "operand" and chance < 0.4:
            return self._rng.choice(options[-3:])
        return "float32" if "float32" in options and chance < 0.5 else self._rng.choice(options)


_NEW = {kind.value: kind for kind in New}


def offers(draft: Draft, operator: str) -> bool:
    construction = draft.construction
    number = construction.vocabulary.index.get(operator)
    return (
        number is not None and construction.ops_left > 0 and construction.possible >> number & 1 > 0
    )


def _matched(part: Part, node: Node) -> dict[int, Value]:
    """The operands and results of `node`, by the ids of those of the part."""
    sides = (
        [(part.node.inputs, node.inputs), (part.node.outputs, node.outputs)] if part.node else []
    )
    return {theirs.id: ours for side in sides for theirs, ours in zip(*side, strict=False)}


def _is_linked(node: Node, part: Part, ours: dict[int, Value]) -> bool:
    pairs = zip(part.node.inputs if part.node else (), node.inputs, strict=False)
    return all(ours.get(theirs.id, value) == value for theirs, value in pairs)
