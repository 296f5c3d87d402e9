"""`rewrite`: the heuristic and then annealing, on a user's graph."""

from __future__ import annotations

import math
import numbers
import random
import time

from relay_gym.agents.rewriting.annealing import annealed
from relay_gym.agents.rewriting.heuristic import optimized
from relay_gym.core.errors import UsageError, whole_number
from relay_gym.graph.ir import Graph
from relay_gym.graph.rules.converting import to_graph, to_program
from relay_gym.graph.rules.costs import CALL
from relay_gym.graph.rules.patterns import Move
from relay_gym.graph.rules.trail import Trail

_TRIES_A_SECOND = 20
"""For each move that the program has. So a short program is done well before its time is up."""
_MOST_TRIES_A_SECOND = 1000
_LEAST_GAIN = CALL // 16
"""Less than this comes of a few reshapes, which no compiler pays for."""


def rewrite(graph: Graph, seconds: float = 5, seed: int = 0) -> Graph:
    """An equivalent graph of lower `cost`, with the same inputs, parameters and outputs.

    The search takes at most about `seconds`. If it gains nothing, the result is `graph` itself.
    """
    return rewritten(graph, seconds, seed)[0]


def rewritten(graph: Graph, seconds: float, seed: int) -> tuple[Graph, list[Move]]:
    """The result of `rewrite`, and the moves that led to it."""
    if not isinstance(seconds, numbers.Real) or not 0 <= seconds < math.inf:
        raise UsageError(f"seconds must be a finite number of at least 0, not {seconds!r}")
    rng, deadline = random.Random(whole_number("the seed", seed, 0)), time.monotonic() + seconds
    start = Trail(to_program(graph), deadline=deadline)
    best = optimized(start)
    moves = 0 if best.is_late else len(best.program.all_moves())
    best = annealed(best, int(seconds * min(_TRIES_A_SECOND * moves, _MOST_TRIES_A_SECOND)), rng)
    if start.program.cost - best.program.cost < _LEAST_GAIN:
        return graph, []
    return to_graph(best.program), best.moves()
