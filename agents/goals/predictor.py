"""A network that predicts the effects of a graph, a hundred times faster than TVM finds them."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from relay_gym.compilers.backends.relax.passes import EFFECT_PASSES
from relay_gym.envs.build.goals import Effect
from relay_gym.graph.ir import Array, Node, Value

COLUMNS = {name: column for column, name in enumerate(EFFECT_PASSES)}

_BUCKETS, _WORDS = 4096, 48
"""Words are hashed into so many rows of a table, and an operation has at most so many words."""
_LINKS = _READS_FIRST, _READS, _SHARES_FIRST, _SHARES = range(4)
_WIDTH, _ROUNDS, _DROPOUT = 64, 2, 0.05


class Outline(NamedTuple):
    """A graph as the predictor reads it. An operation's part depends on earlier ones alone."""

    nodes: tuple[Node, ...] = ()
    words: tuple[Array, ...] = ()
    links: tuple[tuple[int, int, int], ...] = ()
    """Each is a kind, an operation, and an earlier one."""

    def grown(self, nodes: Sequence[Node]) -> Outline:
        """That of `nodes`, which begin with its own."""
        words, links = [*self.words], [*self.links]
        for at in range(len(words), len(nodes)):
            links += (own := sorted({*_links(nodes, at)}))
            said = [*map(_bucket, _words(nodes[at], [(kind, nodes[to]) for kind, _, to in own]))]
            words.append(np.array([*said, *[0] * _WORDS][:_WORDS], np.int32))
        return Outline(tuple(nodes), tuple(words), tuple(links))

    def first(self, count: int) -> Outline:
        links = tuple(link for link in self.links if link[1] < count)
        return Outline(self.nodes[:count], self.words[:count], links)


class Case(NamedTuple):
    """A graph and its effects. `later` are those that it has within a few more operations."""

    outline: Outline
    now: Collection[Effect]
    later: Collection[Effect]


class Predictor(nn.Module):
    """An operation is a bag of words. It hears from its operands, and then from all neighbours.

    Layouts and dtypes flow down a graph however long it is, so the first sweep goes in order.
    """

    lessons: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.words = nn.EmbeddingBag(_BUCKETS, _WIDTH, mode="sum", padding_idx=0)
        nn.init.normal_(self.words.weight[1:], std=0.05)
        self.sweep = _layer(3)
        self.rounds = nn.ModuleList(_layer(2 * len(_LINKS) + 2) for _ in range(_ROUNDS))
        self.last = nn.Linear(_WIDTH, 2 * len(COLUMNS))
        nn.init.constant_(self.last.bias, -3)
        self.register_buffer("lessons", torch.tensor(0))  # How many cases it has been shown

    def forward(self, outlines: Sequence[Outline], dropout: float = 0) -> Tensor:
        """The odds of a rewrite, as (graphs, operations, now or later, passes)."""
        size = max(len(each.nodes) for each in outlines)
        words = np.zeros((len(outlines), size, _WORDS), np.int32)
        links = np.zeros((len(outlines), len(_LINKS), size, size), np.float32)
        for row, each in enumerate(outlines):
            words[row, : len(each.nodes)] = each.words or 0
        places = [(row, *link) for row, each in enumerate(outlines) for link in each.links]
        links[tuple(np.array(places, int).reshape(-1, 4).T)] = 1
        bags, linked = torch.from_numpy(words), torch.from_numpy(links)
        padding = -1e4 * (bags[..., :1] == 0)
        if dropout:
            bags = bags * (torch.rand(bags.shape) > dropout)
        said = bags != 0
        counts = said.sum(-1, dtype=torch.int32).flatten()
        own = self.words(bags[said], (counts.cumsum(0) - counts).int()).unflatten(0, bags.shape[:2])
        hidden = own[:, :0]
        for at, alone in enumerate(own.unbind(1)):
            heard = (linked[:, : _READS + 1, at, :at] @ hidden).flatten(1)
            hidden = torch.cat([hidden, self.sweep(torch.cat([alone, heard], 1))[:, None]], 1)
        linked = torch.cat([linked, linked.transpose(2, 3)], 1).transpose(1, 2).flatten(1, 2)
        for layer in self.rounds:
            heard = (linked @ hidden).reshape(*own.shape[:2], -1)
            whole = (hidden + padding).amax(1, keepdim=True).expand_as(hidden)
            hidden = hidden + layer(torch.cat([hidden, heard, whole], -1))
        odds: Tensor = self.last(hidden).clamp(-20, 20).exp() * (padding == 0)
        return odds.reshape(len(outlines), size, 2, len(COLUMNS))

    def learn(self, cases: Sequence[Case], optimizer: torch.optim.Optimizer, rate: float) -> None:
        """An effect does not say which operation with its operator was rewritten: odds add up."""
        odds = self([case.outline for case in cases], _DROPOUT)
        alike = np.zeros((*odds.shape[:2], odds.shape[1]), "f")
        truth, weights = np.zeros(odds.shape, "f"), torch.tensor([[1], [0.2]])
        for row, (outline, now, later) in enumerate(cases):
            first: dict[str, int] = {}
            for at, node in enumerate(outline.nodes):
                alike[row, first.setdefault(node.op, at), at] = 1
            for time, effects in enumerate((now, later)):
                for name, operator in (effect for effect in effects if effect[1] in first):
                    truth[row, first[operator], time, COLUMNS[name]] = 1
        logits = (torch.from_numpy(alike) @ odds.flatten(2) + 1e-9).log().view_as(odds)
        loss = binary_cross_entropy_with_logits(
            logits, torch.from_numpy(truth), weights, reduction="sum"
        )
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        torch.autograd.backward(loss / len(cases))
        nn.utils.clip_grad_norm_(self.parameters(), 2.0)
        optimizer.step()
        self.lessons += len(cases)


def _layer(inputs: int) -> nn.Module:
    wide = nn.Linear(inputs * _WIDTH, 2 * _WIDTH)
    return nn.Sequential(wide, nn.ReLU(), nn.Linear(2 * _WIDTH, _WIDTH), nn.LayerNorm(_WIDTH))


@functools.lru_cache(maxsize=1 << 16)
def _bucket(word: tuple[object, ...]) -> int:
    """True and 1 are one word, as they are one key of the cache."""
    spelled = repr([int(part) if isinstance(part, bool) else part for part in word])
    return 1 + zlib.crc32(spelled.encode()) % (_BUCKETS - 1)


def _links(nodes: Sequence[Node], at: int) -> Iterator[tuple[int, int, int]]:
    for position, operand in enumerate(nodes[at].inputs):
        for to, other in enumerate(nodes[:at]):
            if other.outputs[0].id <= operand.id <= other.outputs[-1].id:
                yield _READS if position else _READS_FIRST, at, to
            for place, value in enumerate(other.inputs):
                if value.id == operand.id:
                    yield _SHARES if position or place else _SHARES_FIRST, at, to


def _words(node: Node, linked: Sequence[tuple[int, Node]]) -> Iterator[tuple[object, ...]]:
    op, result = node.op, node.outputs[0]
    rank = max(len((node.inputs or node.outputs)[0].shape), 1)
    yield from ((op,), ("gives", result.dtype), ("rank", len(result.shape)))
    yield op, "rank", rank, not node.attrs
    yield "operands", len(node.inputs), len({value.id for value in node.inputs})
    yield "weights", *sorted({value.kind for value in node.inputs[1:]})
    for position, value in enumerate(node.inputs[:2]):
        yield position, value.kind, len(value.shape)
        yield position, value.dtype
        yield position, "ends", *(min(size, 5) for size in value.shape[-2:])
        yield position, "wide", len(_sizes(value)), value.size.bit_length() // 2
        likeness = value.shape == result.shape, _sizes(value) == _sizes(result)
        yield op, position, *likeness, value.size == result.size, value.dtype == result.dtype
        yield position, "stretch", *likeness, value.shape[-2:] == result.shape[-2:]
    for kind, other in linked[:4]:
        if kind >= _SHARES_FIRST:
            yield "sibling", other.op == op, other.inputs == node.inputs, other.attrs == node.attrs
            pairs = zip(other.inputs[:2], node.inputs, strict=False)
            yield "beside", kind, *(a.shape == b.shape for a, b in pairs)
        elif other.inputs:
            origin, sizes = other.inputs[0], (other.outputs[0].size, node.inputs[-1].size)
            yield "undoes", kind, origin.shape == result.shape, other.op == op
            yield "cheaper", kind, *(_sign(v.size - s) for v in other.inputs[:2] for s in sizes)
    if any(other[:3] == node[:3] for _, other in linked):
        yield ("twin",)
    for name, setting in node.attrs.items():
        if name in ("axis", "axes") and isinstance(setting, int | tuple):
            yield op, name, *(axis % rank - rank for axis in np.atleast_1d(setting).tolist())
        elif isinstance(setting, str | bool | None):
            yield op, name, setting
        elif isinstance(setting, int):
            yield op, name, str(min(setting, 3))


def _sizes(value: Value) -> list[int]:
    return [size for size in value.shape if size != 1]


def _sign(number: int) -> int:
    return (number > 0) - (number < 0)
