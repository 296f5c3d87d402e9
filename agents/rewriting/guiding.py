"""Annealing whose moves come from a network, and not from chance."""

from __future__ import annotations

import random
from collections.abc import Iterable
from typing import Self

import numpy as np
from torch import nn

from relay_gym.agents.learning import rollouts
from relay_gym.agents.learning.networks import sampled_moves
from relay_gym.envs.base import Mask, Observation
from relay_gym.envs.rewrite.observation import Observer
from relay_gym.graph.rules.patterns import MOST_MOVES, Move
from relay_gym.graph.rules.trail import Trail

_PAGE = 128


class Watched(Trail):
    """A trail with the observation of its program, all on one page."""

    def __init__(self, trail: Trail) -> None:
        vars(self).update(vars(trail.copy()))
        rows = _PAGE * (1 + (len(self.program.nodes) + 16) // _PAGE)
        self._observer = Observer(self.program, rows)
        self._unseen: dict[int, None] = {}
        self.chosen: list[rollouts.Move] = []
        """What the network saw and chose in the latest try."""

    def copy(self) -> Self:
        twin = super().copy()
        twin._observer, twin._unseen, twin.chosen = self._observer.copy(), self._unseen.copy(), []
        return twin

    def take(self, move: Move) -> list[int]:
        changed = super().take(move)
        self._unseen |= dict.fromkeys(changed)
        return changed

    def look(self, latest: Move | None = None) -> Observation:
        self._observer.update(self.program, self._unseen, latest)
        self._unseen = {}
        return self._observer.observe(self.program)

    def allowed(self, seen: Observation, nodes: Iterable[int]) -> Mask:
        """The moves at these nodes, by their numbers."""
        slots = (self._observer.slots.get(id_, len(seen["moves"])) for id_ in nodes)
        mask = np.zeros(seen["moves"].shape, bool)
        mask[[slot for slot in slots if slot < len(mask)]] = True
        return np.ravel(mask & (seen["moves"] > 0))

    def number(self, move: Move) -> int:
        return self._observer.slots[move.node] * MOST_MOVES + move.place

    def numbered(self, number: int) -> Move:
        slot, place = divmod(number, MOST_MOVES)
        return self.program.moves(self._observer.ids[slot])[place]


def guided_try(
    network: nn.Module, width: int, longest: int, start: Watched, rng: random.Random
) -> Watched:
    """Sample `width` rollouts side by side, each of at most `longest` moves.

    Each begins anywhere, and goes on among the nodes that it has changed. All stop when one has
    gained. The result is the cheapest after a descent, unless that is back at the start.
    """
    noise, first = np.random.default_rng(rng.getrandbits(32)), start.look()
    changed: dict[Watched, list[int]] = {start.copy(): [] for _ in range(width)}
    views = dict.fromkeys(changed, (first, start.allowed(first, start.program.nodes)))
    for _ in range(longest):
        if not (views := {trial: view for trial, view in views.items() if view[1].any()}):
            break
        observations, masks = zip(*views.values(), strict=True)
        choices = sampled_moves(network, observations, masks, noise)
        for trial, choice in zip(views, choices, strict=True):
            trial.chosen.append(choice)
            changed[trial] += trial.take(move := trial.numbered(choice.action))
            if trial.program.cost < start.program.cost:
                trial.descend(changed[trial])
                return trial
            views[trial] = (seen := trial.look(move)), trial.allowed(seen, changed[trial])
    for trial, nodes in changed.items():
        trial.descend(nodes)
    others = (trial for trial in changed if trial.program.cost != start.program.cost)
    return min(others, key=lambda trial: trial.program.cost, default=start)
