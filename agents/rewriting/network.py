"""The network for Rewrite-v0: it scores each move from its node and the parts of its result."""

from __future__ import annotations

import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn.functional import one_hot, pad

from relay_gym.agents.learning.graphs import Edges, GraphLayer, Rows, means, sums
from relay_gym.envs.rewrite.observation import COLUMNS, OPERANDS, OPERATORS, WAYS

_WIDTH, _WIDE, _ROUNDS = 48, 96, 3
_REACH, _PLACES = 5, 256
"""How far down two nodes are searched for what they share, and how many rows are told apart."""
_NEVER = -1e4


class MoveNetwork(nn.Module):
    """A logit for every place among the moves of every row, in one vector, and a value."""

    def __init__(self) -> None:
        super().__init__()
        self.operator = nn.Embedding(len(OPERATORS), _WIDTH)
        self.way, self.latest_way = (nn.Embedding(len(WAYS), _WIDTH) for _ in range(2))
        self.node_in = nn.Linear(len(COLUMNS) + 5, _WIDTH)
        self.gain_in = nn.Linear(3, _WIDTH)
        self.rounds = nn.ModuleList(GraphLayer(_WIDTH) for _ in range(_ROUNDS))
        self.norm = nn.LayerNorm(_WIDTH)
        self.score = nn.Sequential(
            nn.Linear((2 + OPERANDS) * _WIDTH + 2 * OPERANDS, _WIDE),
            *(nn.ReLU(), nn.Linear(_WIDE, _WIDE), nn.ReLU(), nn.Linear(_WIDE, 1)),
        )
        self.critic = nn.Linear(_WIDTH, 1)
        for table in (self.operator, self.way, self.latest_way):
            nn.init.normal_(table.weight, std=0.3)

    def forward(self, seen: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        batch, places, most = seen["moves"].shape
        rows = Rows.where(seen["operators"])
        operators, ways = seen["operators"][rows].long(), seen["moves"][rows].long()
        row, place = ways.nonzero(as_tuple=True)
        owner, count = rows.owner[row], len(operators)
        numbers = pad(rows.numbered(batch, places) + 1, (1, 0))  # Row 0 stands for none.
        operands = numbers[rows.owner[:, None], seen["edges"][rows].long()]
        parts = seen["parts"].reshape(batch, places, most, OPERANDS)[owner, rows.place[row], place]
        parts = numbers[owner[:, None], parts.long()]

        below = _below(rows.place % _PLACES, operands, operators == OPERATORS.index("add"))
        gains = seen["gains"][owner, rows.place[row], place]
        scaled = torch.stack(
            [gains.sign(), gains, gains.sign() * (1e4 * gains.abs()).log1p() / 4], 1
        )
        moves = self.way(ways[row, place]) + self.gain_in(scaled)

        _, latest, latest_way = seen["choice"].long()[rows.owner].unbind(1)
        is_latest, costs = (latest == rows.place + 1)[:, None], seen["costs"][rows][:, None]
        features = [seen["nodes"][rows] / 8, costs.sqrt(), (1e4 * costs).log1p() / 4, is_latest]
        features.append(_shared(below, operands[:, 0], operands[:, 1]))
        hidden = self.node_in(torch.cat(features, 1)) + self.operator(operators)
        hidden = hidden + sums(moves, row, count) + is_latest * self.latest_way(latest_way)
        edges = Edges.of(rows, seen["edges"])
        for layer in self.rounds:
            hidden = layer(hidden, edges)
        hidden = self.norm(hidden)

        about = pad(hidden, (0, 0, 1, 0)).index_select(
            0, torch.cat([row[:, None] + 1, parts], 1).flatten()
        )
        overlaps = _shared(below, parts, parts.roll(1, 1)).flatten(1)
        scores = self.score(
            torch.cat([moves, about.reshape(len(row), (1 + OPERANDS) * _WIDTH), overlaps], 1)
        )[:, 0]
        logits = scores.new_full((batch, places * most), _NEVER)
        logits = logits.index_put((owner, rows.place[row] * most + place), scores)
        return logits, self.critic(means(hidden, rows.owner, batch))[:, 0]


class RewriteNetwork(nn.Module):
    """For the environment's actions. A node is as likely as all its moves together."""

    def __init__(self, observation_space: spaces.Dict, actions: int) -> None:
        super().__init__()
        self.moves = MoveNetwork()
        self.finish, self.next_page = (nn.Parameter(torch.zeros(1, 1)) for _ in range(2))

    def forward(self, seen: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        logits, values = self.moves(seen)
        logits = logits.reshape(seen["moves"].shape)
        picked = seen["choice"][:, :1].long()
        offered = logits[torch.arange(len(logits)), (picked[:, 0] - 1).clamp(min=0)]
        finish = torch.where(picked > 0, _NEVER, self.finish)
        next_page = self.next_page.expand(len(logits), 1)
        return torch.cat([finish, logits.logsumexp(2), offered, next_page], 1), values


def _below(places: Tensor, operands: Tensor, is_sum: Tensor) -> Tensor:
    """Two sets of flags for each row: its terms with their operands, and all that lies below it.

    Messages between neighbours cannot tell that two terms have a factor in common. These can.
    """
    first, second = pad(operands[:, :2], (0, 0, 1, 0)).unbind(1)
    own = pad(one_hot(places, _PLACES).to(torch.uint8), (0, 0, 1, 0))
    own = own | own.index_select(0, first) | own.index_select(0, second)
    descends = pad(torch.stack([is_sum, torch.ones_like(is_sum)], 1), (0, 0, 1, 0))[..., None]
    flags = own = own[:, None].expand(-1, 2, -1)
    for _ in range(_REACH):
        flags = own | (flags.index_select(0, first) | flags.index_select(0, second)) * descends
    return flags


def _shared(below: Tensor, first: Tensor, second: Tensor) -> Tensor:
    return (below[first] & below[second]).sum(-1, dtype=torch.uint8).log1p()
