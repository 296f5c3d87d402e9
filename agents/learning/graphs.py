"""The graph encoder: rounds in which each node of a batch of graphs hears from its neighbours."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn

_RELATIONS = 3
"""A neighbour is a node's first operand, another operand, or a user."""


class Rows(NamedTuple):
    """The filled rows of a padded batch. It indexes the batch, so that padding costs nothing."""

    owner: Tensor
    """The observation of each row."""
    place: Tensor

    @classmethod
    def where(cls, filled: Tensor) -> Rows:
        return cls(*filled.nonzero(as_tuple=True))

    def numbered(self, batch: int, places: int) -> Tensor:
        """For each observation and place, the number of its row."""
        numbers = self.owner.new_zeros(batch, places)
        return numbers.index_put(self, torch.arange(len(self.owner), device=numbers.device))


class Edges(NamedTuple):
    """The row `user` takes the row `operand` at this `position` among its operands."""

    user: Tensor
    operand: Tensor
    position: Tensor

    @classmethod
    def of(cls, rows: Rows, operands: Tensor) -> Edges:
        """`operands` is (batch, places, positions): an operand's place plus 1, or 0 for none."""
        listed = operands[rows].long()
        user, position = listed.nonzero(as_tuple=True)
        numbers = rows.numbered(*operands.shape[:2])
        return cls(user, numbers[rows.owner[user], listed[user, position] - 1], position)


class GraphLayer(nn.Linear):
    """One round. A node's vector grows by what it makes of its own and its neighbours'."""

    def __init__(self, width: int) -> None:
        super().__init__((1 + _RELATIONS) * width, width)

    def forward(self, hidden: Tensor, edges: Edges) -> Tensor:  # type: ignore[override]
        user, operand, position = edges
        said = hidden.index_select(0, torch.cat([operand, user]))
        ears = torch.cat([_RELATIONS * user + position.clamp(max=1), _RELATIONS * operand + 2])
        heard = sums(said, ears, _RELATIONS * len(hidden))
        around = heard.reshape(len(hidden), _RELATIONS * hidden.shape[1])
        return hidden + super().forward(torch.cat([hidden, around], 1)).relu()


def sums(rows: Tensor, owner: Tensor, count: int) -> Tensor:
    """For each of `count` owners, the sum of its rows."""
    return rows.new_zeros(count, *rows.shape[1:]).index_add(0, owner, rows)


def means(rows: Tensor, owner: Tensor, count: int) -> Tensor:
    """For each of `count` owners, the mean of its rows, or 0 if it has none."""
    shares = 1 / torch.bincount(owner)[owner]
    return sums(rows * shares.reshape(-1, *[1] * (rows.ndim - 1)), owner, count)
