"""Annealing whose every try is a few moves in one place, and then a descent."""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from typing import TypeVar

from relay_gym.graph.rules.trail import Trail

T = TypeVar("T", bound=Trail)

TEMPERATURE = 0.03
"""At first, a try that raises the cost by this share is kept about one time in three."""
_USUAL_OPERATIONS = 32
"""A longer program is kept colder, or it would get worse in more places than it gets better."""
_MOST_MOVES = 6


def random_try(start: T, rng: random.Random) -> T:
    """Costly nodes are picked more often. No descent may lead straight back."""
    trial = start.copy()
    program, nodes = trial.program, trial.program.operations()
    weights = [math.sqrt(program.nodes[id_].cost) for id_ in nodes]
    near = rng.choices(nodes, weights) if nodes else []
    before, changed = program.cost, []
    for _ in range(rng.randint(1, _MOST_MOVES)):
        if moves := [move for id_ in near for move in program.moves(id_)]:
            before, near = program.cost, trial.take(rng.choice(moves))
            changed += near
    trial.descend(trial.descend(changed, avoid=before))
    return trial


def annealed(
    start: T, tries: int, rng: random.Random, attempt: Callable[[T, random.Random], T] = random_try
) -> T:
    """The cheapest program met. A try that is not kept uses none of the trail's steps."""
    best = current = start
    heat = TEMPERATURE / max(1, len(start.program.operations()) / _USUAL_OPERATIONS)
    for done in range(tries):
        if start.is_late:
            break
        trial = attempt(current, rng)
        rise = math.log(trial.program.cost / current.program.cost)
        if trial.length > trial.steps:
            current = best
        elif rise and rise < heat * (1 - done / tries) * rng.expovariate(1):
            current, best = trial, trial if trial.beats(best) else best
    return best
