"""A network that predicts the effects of a draft. It sees more of a graph than the rules do."""

from __future__ import annotations

import itertools
import math
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from relay_gym.agents.goals.rules import UNKNOWN_PASS, Forecast
from relay_gym.compilers.backends.relax.passes import EFFECT_PASSES
from relay_gym.envs.build.goals import Effect, Goal
from relay_gym.graph.ir import Array, Node, Value

_BUCKETS, _WORDS = 6144, 104
"""Words are hashed into so many rows of a table, and an operation has at most so many words."""
_READS_FIRST, _READS, _FEEDS_FIRST, _FEEDS, _SIBLING, _SAME_OPERATOR = range(6)
_NARROW, _WIDE, _ROUNDS = 64, 96, 3
_DROPOUT = 0.1
_CERTAIN, _LEAST = 4, 1e-3
"""The logit of what TVM has confirmed, and the least chance: half a goal beats none."""


class Question(NamedTuple):
    """A draft's operations. The first are `played`, and of the goal's effects they have `known`."""

    nodes: Sequence[Node]
    goal: Goal
    played: int
    known: Collection[Effect] | None


class Sketches(NamedTuple):
    """Questions as arrays, padded with zeros to the same number of operations."""

    words: Array
    """(questions, operations, words)"""
    relations: Array
    """(questions, operations, operations), a bit for each relation."""

    @classmethod
    def of(cls, questions: Sequence[Question], least: int = 1) -> Sketches:
        size = max(least, *(len(question.nodes) for question in questions))
        words = np.zeros((len(questions), size, _WORDS), np.int16)
        relations = np.zeros((len(questions), size, size), np.uint8)
        for row, question in enumerate(questions):
            forecast, nodes = Forecast(question.nodes), question.nodes
            relations[row, : len(nodes), : len(nodes)] = _relations(nodes)
            for at in range(len(nodes)):
                said = [*_words(question, at, forecast)][:_WORDS]
                words[row, at, : len(said)] = [
                    1 + zlib.crc32(word.encode()) % (_BUCKETS - 1) for word in said
                ]
        return cls(words, relations)


class Predictor(nn.Module):
    """An operation is a bag of words. It hears from its neighbours, and from the whole graph."""

    def __init__(self) -> None:
        super().__init__()
        self.words = nn.EmbeddingBag(_BUCKETS, _NARROW, mode="sum", padding_idx=0)
        nn.init.normal_(self.words.weight[1:], std=0.02)
        self.first = nn.Linear(_NARROW, _WIDE)
        self.norms = nn.ModuleList(nn.LayerNorm(_WIDE) for _ in range(_ROUNDS))
        self.rounds = nn.ModuleList(
            nn.Sequential(
                nn.Linear((_SAME_OPERATOR + 2) * _WIDE, _WIDE), nn.ReLU(), nn.Linear(_WIDE, _WIDE)
            )
            for _ in range(_ROUNDS)
        )
        self.last = nn.Linear(_WIDE, len(EFFECT_PASSES))
        nn.init.zeros_(self.last.weight)
        nn.init.zeros_(self.last.bias)

    def forward(self, sketches: Sketches) -> Tensor:
        """For each operation and pass, the logit that the pass rewrites one with its operator."""
        alike = torch.from_numpy(sketches.relations >> _SAME_OPERATOR).float()
        return (alike @ self._logits(sketches).exp() + 1e-9).log()

    @torch.no_grad()
    def chances(self, questions: Sequence[Question]) -> list[float]:
        """That each draft meets its goal. They differ only in what is not yet played."""
        now = questions[0]._replace(nodes=questions[0].nodes[: questions[0].played])
        before, *after = self._logits(Sketches.of([now, *questions])).numpy()
        shifts = np.zeros_like(before) if now.known is None else _corrections(now, before)
        pairs = zip(questions, after, strict=True)
        return [_chance(question, logits + shifts) for question, logits in pairs]

    def _logits(self, sketches: Sketches) -> Tensor:
        words, bits = torch.from_numpy(sketches.words).int(), torch.from_numpy(sketches.relations)
        related = (bits[:, None] >> torch.arange(_SAME_OPERATOR)[:, None, None] & 1).float()
        padding = -1e4 * (words[..., :1] == 0)
        if self.training:
            words = words * (torch.rand(words.shape) > _DROPOUT)
        bags = self.words(words.flatten(0, 1)).unflatten(0, words.shape[:2])
        hidden = self.first((bags * (1 if self.training else 1 - _DROPOUT)).relu())
        for norm, layer in zip(self.norms, self.rounds, strict=True):
            own = norm(hidden)
            heard = (related.flatten(1, 2) @ own).chunk(_SAME_OPERATOR, 1)
            whole = (own + padding).amax(1, keepdim=True).expand_as(own)
            hidden = hidden + layer(torch.cat([own, *heard, whole], -1))
        logits: Tensor = self.last(hidden)
        return logits.clamp(-20, 20)


def _places(nodes: Sequence[Node], effect: Effect) -> tuple[list[int], int | None]:
    """The rows and the column of an effect's logits. A pass that is not known has no column."""
    name, operator = effect
    column = EFFECT_PASSES.index(name) if name in EFFECT_PASSES else None
    return [at for at, node in enumerate(nodes) if node.op == operator], column


def _corrections(now: Question, logits: Array) -> Array:
    """What brings the logits of the played operations in line with what TVM has said of them."""
    shifts = np.zeros_like(logits)
    for effect in now.goal.wanted + now.goal.avoid:
        rows, column = _places(now.nodes, effect)
        if rows and column is not None and effect in (now.known or ()):
            row = rows[logits[rows, column].argmax()]
            shifts[row, column] = max(_CERTAIN - logits[row, column], 0)
        elif column is not None:
            shifts[rows, column] = np.minimum(-_CERTAIN - logits[rows, column], 0)
    return shifts


def _chance(question: Question, logits: Array) -> float:
    nodes, goal, *_ = question

    def of(effect: Effect) -> float:
        rows, column = _places(nodes, effect)
        if column is None:
            return UNKNOWN_PASS * bool(rows)
        return 1 - 1 / (1 + float(np.exp(logits[rows, column]).sum()))

    chances = [*map(of, goal.wanted), *(1 - of(effect) for effect in goal.avoid)]
    return math.prod(max(chance, _LEAST) for chance in chances)


def _words(question: Question, at: int, forecast: Forecast) -> Iterator[str]:
    node = question.nodes[at]
    result, rank = node.outputs[0], max(len((node.inputs or node.outputs)[0].shape), 1)
    yield from (f"{position} {trait}" for position, trait in enumerate(forecast.traits(at)))
    if at < question.played:
        yield "played"
        for kind, effects in question.goal._asdict().items():
            for effect in (effect for effect in effects if effect[1] == node.op):
                state = None if question.known is None else effect in question.known
                yield f"{kind} {effect[0]} {state}"
    yield from _about("result", result)
    for position, value in enumerate(node.inputs[:3]):
        yield from _about(f"operand {position}", value) if position < 2 else [f"third {value.kind}"]
        yield f"sizes {position} {_sizes(value) == _sizes(result)} {value.size == result.size}"
    yield f"operands {len(node.inputs)} {len({value.id for value in node.inputs})}"
    yield f"hidden {not node.attrs} {node.op}"
    for name, setting in node.attrs.items():
        yield f"{name} {setting}"
        if name in ("axis", "axes") and isinstance(setting, int | tuple):
            yield f"{name} {[axis % rank - rank for axis in np.atleast_1d(setting).tolist()]}"


def _about(role: str, value: Value) -> Iterator[str]:
    yield f"{role} {value.kind} {len(value.shape)}"
    yield f"{role} {value.dtype}"
    yield f"{role} wide {len(_sizes(value))}"
    yield f"{role} size {value.size.bit_length()}"
    yield from (f"{role} {axis} {min(size, 9)}" for axis, size in enumerate(value.shape[:-6:-1]))


def _sizes(value: Value) -> list[int]:
    return [size for size in value.shape if size != 1]


def _relations(nodes: Sequence[Node]) -> Array:
    operators = np.array([node.op for node in nodes], str)
    bits: Array = (operators[:, None] == operators).astype(np.uint8) << _SAME_OPERATOR
    makers = {value.id: at for at, node in enumerate(nodes) for value in node.outputs}
    users: dict[int, set[int]] = defaultdict(set)
    for at, node in enumerate(nodes):
        for position, value in enumerate(node.inputs):
            users[value.id].add(at)
            if value.id in makers:
                bits[at, makers[value.id]] |= 1 << (_READS if position else _READS_FIRST)
                bits[makers[value.id], at] |= 1 << (_FEEDS if position else _FEEDS_FIRST)
    for siblings in users.values():
        for pair in itertools.permutations(siblings, 2):
            bits[pair] |= 1 << _SIBLING
    return bits
