"""The network for GraphBuild-v1: a graph network that reads the goal and points at actions."""

from __future__ import annotations

from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn.functional import one_hot, pad

from relay_gym.agents.goals.predictor import Predictor
from relay_gym.agents.learning.graphs import Edges, GraphLayer, Rows, sums
from relay_gym.envs.build.goal_observation import AVOID, PRESENT, SCALE, WANTED, WHOLE
from relay_gym.envs.build.observation import CHOICES, DIMS, KINDS, OPTION_FEATURES, VALUE_FEATURES
from relay_gym.graph.choices import MAX_OPTIONS, New
from relay_gym.graph.construction import WINDOW

_RANK = VALUE_FEATURES - DIMS - 4
_SIZES, _NUMBERS = 7, 14
"""So many dimensions, and so many numbers of an option, are told apart exactly."""
_MOST_LEFT = 8
_ROUNDS = 2


class GoalNetwork(nn.Module):
    """Values hear from their neighbours, and a value and an effect meet if they share an operator.

    An effect raises or lowers the logit of its own operator. So what the network learns about a
    pass carries over to operators with which it has never seen that pass.
    """

    def __init__(self, observation_space: spaces.Dict, actions: int) -> None:
        super().__init__()
        highs: Any = observation_space["goal"].high[0] * SCALE  # type: ignore[attr-defined]
        passes, self.operators = round(highs[1]) + 1, round(highs[2]) - 1
        narrow, middle, wide = 64, 128, 256
        self.operator = nn.Embedding(self.operators + 2, narrow)
        self.demand = nn.Embedding(passes * AVOID * (PRESENT + 1), narrow)
        self.value_in = nn.Linear(VALUE_FEATURES + DIMS * _SIZES + 9, narrow)
        self.rounds = nn.ModuleList(GraphLayer(narrow) for _ in range(_ROUNDS))
        self.effect_in = nn.Linear(4 * narrow + 4, middle)
        self.effect_block = _Block(middle)
        self.pending = nn.Embedding(self.operators + 1, middle)
        self.question = nn.Embedding(len(CHOICES), middle)
        self.position = nn.Embedding(64, middle)
        self.left = nn.Embedding(_MOST_LEFT + 1, middle)
        self.context_in = nn.Linear(4 * middle + 3 * narrow + 1, wide)
        self.context_blocks = nn.Sequential(_Block(wide), _Block(wide), nn.LayerNorm(wide))
        self.by_number = nn.Linear(wide, actions)
        self.value_head, self.effect_head = _Pointer(narrow, wide), _Pointer(middle, wide)
        self.option_head = nn.Linear(wide, OPTION_FEATURES + _NUMBERS)
        self.repeat_head, self.critic = nn.Linear(wide, 1), nn.Linear(wide, 1)
        for module in self.modules():
            if isinstance(module, nn.Embedding):
                nn.init.normal_(module.weight, std=0.3)

    def forward(self, seen: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        seen = seen | {name: (seen[name] * SCALE).round().long() for name in WHOLE}
        batch = len(seen["goal"])
        values = Rows.where(seen["tensors"][..., : len(KINDS)].any(-1))
        effects = Rows.where(seen["goal"][..., 0])
        features, producers = seen["tensors"][values], seen["operators"][values]
        kind, name, operator, state, offered = seen["goal"][effects].unbind(1)
        pending, question, position, ops_left = seen["choice"].unbind(1)

        demand = self.demand((name * AVOID + kind - 1) * (PRESENT + 1) + state)
        same = (seen["operators"][effects.owner] == operator[:, None]).nonzero(as_tuple=True)
        numbers = values.numbered(batch, WINDOW)
        effect, value = same[0], numbers[effects.owner[same[0]], same[1]]

        hidden = self.value_in(_spelled_out(features)) + self.operator(producers)
        hidden = hidden.index_add(0, value, demand.index_select(0, effect)).relu()
        edges = Edges.of(values, seen["edges"])
        for layer in self.rounds:
            hidden = layer(hidden, edges)
        is_latest, is_taken = features[:, -2:-1], features[:, -1:]
        latest = sums(hidden * is_latest, values.owner, batch)

        made = torch.cat([hidden, is_latest, torch.ones_like(is_latest)], 1).index_select(0, value)
        is_pending = (operator == pending[effects.owner])[:, None]
        about = [demand, self.operator(operator), latest.index_select(0, effects.owner)]
        about += [sums(made, effect, len(demand)), is_pending, offered[:, None]]
        goal = self.effect_block(self.effect_in(torch.cat(about, 1)).relu())

        is_open = ((kind == WANTED) & (state != PRESENT))[:, None]
        asked = self.pending(pending) + self.question(question) + self.position(position)
        parts = [
            asked + self.left(ops_left.clamp(max=_MOST_LEFT)),
            *(sums(goal * flag, effects.owner, batch) for flag in (is_open, ~is_open, is_pending)),
            *(sums(hidden * weight, values.owner, batch) for weight in (0.1, is_taken)),
            latest,
            seen["repeats"].amax(1, keepdim=True),
        ]
        context = self.context_blocks(self.context_in(torch.cat(parts, 1)))

        first_value = 1 + self.operators
        logits = self.by_number(context) + 4 * self.repeat_head(context) * seen["repeats"]
        scores = self.value_head(hidden, context, values.owner)
        logits = logits.index_put((values.owner, first_value + values.place), scores, True)
        scores = self.effect_head(goal, context, effects.owner) * (operator < first_value)
        logits = logits.index_put((effects.owner, operator), scores, True)
        options = _with_numbers(seen["options"]) @ self.option_head(context)[..., None]
        first_option = first_value + WINDOW + len(New)
        margins = first_option, logits.shape[1] - first_option - MAX_OPTIONS
        return logits + pad(options[..., 0], margins), self.critic(context)[:, 0]


class PlanningNetwork(GoalNetwork):
    """The policy, and beside it the predictor with which the agent plans."""

    optional = "predictor"
    """The first runs were stored without it."""

    def __init__(self, observation_space: spaces.Dict, actions: int) -> None:
        super().__init__(observation_space, actions)
        self.predictor = Predictor()


class _Block(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(
            nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)  # type: ignore[no-any-return,no-untyped-call]


class _Pointer(nn.Module):
    """Scores rows by how they fit the context of their observation."""

    def __init__(self, width: int, wide: int) -> None:
        super().__init__()
        self.key, self.query = nn.Linear(width, width), nn.Linear(wide, width)
        self.score = nn.Linear(width, 1)

    def forward(self, rows: Tensor, context: Tensor, owner: Tensor) -> Tensor:
        match = self.key(rows) + self.query(context).index_select(0, owner)
        return 4 * self.score(match.relu())[:, 0]  # type: ignore[no-any-return]


def _unsquashed(numbers: Tensor) -> Tensor:
    """The whole numbers that an observation shows between -1 and 1."""
    size = numbers.abs().clamp(max=0.8)
    return ((torch.exp2(2 * size / (1 - size)) - 1) * numbers.sign()).round().long()


def _spelled_out(features: Tensor) -> Tensor:
    """A value's features, with a flag for its rank and for each small dimension."""
    dims = _unsquashed(features[:, _RANK + 1 : _RANK + 1 + DIMS]).clamp(max=_SIZES - 1)
    rank = (8 * features[:, _RANK]).round().long()
    return torch.cat([features, one_hot(dims, _SIZES).flatten(1), one_hot(rank, 9)], 1)


def _with_numbers(options: Tensor) -> Tensor:
    numbers = (_unsquashed(options[..., 1]) + _NUMBERS // 2).clamp(0, _NUMBERS - 1)
    return torch.cat([options, one_hot(numbers, _NUMBERS)], -1)
