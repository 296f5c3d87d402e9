"""Mine the witnesses of GraphBuild-v1: `python -m relay_gym.agents.goals.mining FOLDER`.

Each depends only on its number, and a run goes on where the last one stopped.
"""

from __future__ import annotations

import contextlib
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from relay_gym.agents.goals.cases import draw_cases, teach
from relay_gym.agents.goals.predictor import COLUMNS, Outline, Predictor
from relay_gym.agents.learning.weights import load_network, save_weights
from relay_gym.compilers.runtime.tasks import CompilerError
from relay_gym.envs.build.goals import MAX_LEVEL, Effect, effects_of, pick
from relay_gym.envs.build.growing import SKETCHES, Grower, Sprout, grow
from relay_gym.envs.build.witnesses import (
    SHORT,
    TIGHT,
    Witness,
    load_witnesses,
    save_witnesses,
    shipped,
)
from relay_gym.graph.construction import get_vocabulary
from relay_gym.graph.ir import Array

SHORT_COUNT, TIGHT_COUNT = 4000, 180
_SPLITS = ("train", "test", "train", "valid", "train", "test")
_LONGEST, _SPARE_EFFECTS = 24, 7
_CANDIDATES, _LESSONS = 48, 100_000
_MOVES = {">*": 4, "=": 1, **{sketch: 0.5 for name, sketch in SKETCHES if name}}
_MOVES |= {sketch.split()[-1]: 0.7 for name, sketch in SKETCHES if name and " " in sketch}
"""Any operator, a pass's whole pattern, or only its last operation."""


def short_witness(number: int) -> Witness:
    return grow(get_vocabulary("all-v1"), np.random.default_rng(number))


def guide(path: Path) -> Predictor:
    """A predictor that knows only the short training witnesses. No agent plays with it."""
    if not path.exists():
        torch.manual_seed(0)
        predictor, rng = Predictor(), np.random.default_rng(0)
        teach(predictor, draw_cases(shipped("train").witnesses, _LESSONS, rng), rng)
        save_weights(path, predictor.state_dict())
    return load_network(path, Predictor())


def _worths(rng: np.random.Generator) -> dict[str, Array]:
    """For each operator and pass. A pass that looks for a pattern is worth more than one that
    rewrites most operators, and an effect that comes with its operator is worth little.
    """
    known = shipped("train")
    breadth = Counter(name for name, _ in known.counts)
    uses = Counter(name for each in known.witnesses for name in set(each.operators))
    by_pass = np.array([rng.lognormal(0, 0.4) / breadth[name] ** 0.3 for name in COLUMNS])
    return {
        op: by_pass * rng.lognormal(0, 0.3) * [1.1 - known.counts[name, op] / n for name in COLUMNS]
        for op, n in sorted(uses.items())
    }


def tight_witness(number: int, predictor: Predictor) -> Witness:
    """A search for a short graph with enough effects for every level. TVM judges the result.

    Each round predicts the effects of many continuations, and keeps the one that gains most for
    each operation that it adds. Effects have random worths, so that witnesses differ.
    """
    rng, split = np.random.default_rng([number, 1]), _SPLITS[number % len(_SPLITS)]
    grower = Grower(get_vocabulary("all-v1"), rng, "relax")
    sprout, worth = grower.first(_LONGEST, split), _worths(rng)
    outline, value, count = Outline().grown(sprout.nodes), 0.0, 0.0
    while sprout.construction.choice and count < MAX_LEVEL + _SPARE_EFFECTS:
        longer: list[Sprout] = []
        while len(longer) < _CANDIDATES:
            longer += filter(None, [grower.sketched(sprout, pick(rng, _MOVES, 1)[0].split())])
        outlines = [outline.grown(each.nodes) for each in longer]
        totals = []
        for each, odds in zip(longer, predictor(outlines)[:, :, 0].numpy(), strict=True):
            names = np.array([node.op for node in each.nodes])
            chances = {op: 1 - 1 / (1 + odds[: len(names)][names == op].sum(0)) for op in names}
            paid = sum((chance * worth.get(op, 0)).sum() for op, chance in chances.items())
            totals.append((paid, np.sum([*chances.values()])))
        added = [len(each.nodes) - len(sprout.nodes) for each in longer]
        best = np.argmax((np.array(totals)[:, 0] - value) / added)
        sprout, outline, (value, count) = longer[best], outlines[best], totals[best]
    found = [frozenset[Effect]()]
    with contextlib.suppress(CompilerError):
        found += map(effects_of, sprout.graphs)
    operators = tuple(node.op for node in sprout.nodes[: len(found) - 1])
    return Witness(split, operators, sprout.actions[: len(operators)], (*found,), (*found,))


def mine(path: Path, count: int, witness: Callable[[int], Witness]) -> None:
    """Fill a file with the witnesses that have the first `count` numbers."""
    witnesses = load_witnesses(path) if path.exists() else []
    while numbers := range(len(witnesses), count)[: 1 + count // 30]:
        witnesses += map(witness, numbers)
        save_witnesses(path, witnesses)
        print(f"{path}: {len(witnesses)} of {count} witnesses", file=sys.stderr)


if __name__ == "__main__":
    _folder = Path(sys.argv[1])
    _folder.mkdir(parents=True, exist_ok=True)
    mine(_folder / SHORT.name, SHORT_COUNT, short_witness)
    _guide = guide(_folder / "guide.npz")
    mine(_folder / TIGHT.name, TIGHT_COUNT, lambda number: tight_witness(number, _guide))
