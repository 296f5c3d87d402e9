"""What the predictor learns from: the prefixes of witnesses, as an observation shows them."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import torch

from relay_gym.agents.goals.predictor import Case, Outline, Predictor
from relay_gym.agents.goals.rules import hiding, replay
from relay_gym.envs.build.witnesses import TIGHT, Witness, shipped

BATCH, RATE = 64, 4e-3
_AHEAD = 3
"""An effect that comes within so many operations counts as one that comes later."""


@functools.cache
def _cases(witness: Witness, hidden: int) -> list[Case]:
    nodes = hiding(hidden, [node for node, _ in replay(witness, len(witness.actions))])
    whole, effects = Outline().grown(nodes), witness.effects
    return [
        Case(whole.first(n), effects[n], frozenset().union(*effects[n : n + 1 + _AHEAD]))
        for n in range(1, len(effects))
    ]


def training_witnesses() -> list[Witness]:
    """The tight ones are few and long, so they count several times."""
    return shipped("train").witnesses + 6 * shipped("train", TIGHT).witnesses


def draw_cases(witnesses: Sequence[Witness], count: int, rng: np.random.Generator) -> list[Case]:
    """Long prefixes teach more, so they come more often."""
    found = []
    for index in rng.integers(len(witnesses), size=count).tolist():
        cases = _cases(witnesses[index], index % 4)
        found.append(cases[int(rng.random() ** 0.5 * len(cases))])
    return found


def teach(
    predictor: Predictor,
    cases: Sequence[Case],
    rng: np.random.Generator,
    optimizer: torch.optim.Optimizer | None = None,
    span: Sequence[float] = (0, 1),
) -> None:
    """Show each case once, graphs of about one length together.

    `span` is this part of all training, over which the learning rate rises quickly and then falls.
    """
    optimizer = optimizer or torch.optim.AdamW(
        predictor.parameters(), weight_decay=0.05, fused=True
    )
    order = np.argsort([len(case.outline.nodes) + 2 * rng.random() for case in cases])
    batches = np.array_split(order, 1 + len(cases) // BATCH)
    for at, done in zip(
        rng.permutation(len(batches)), np.linspace(span[0], span[1], len(batches)), strict=True
    ):
        rate = RATE * max(min(0.05 + 20 * done, 1 - done), 0.01)
        predictor.learn([cases[index] for index in batches[at]], optimizer, rate)
