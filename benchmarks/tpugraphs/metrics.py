"""How well scores rank configurations. A lower score predicts a shorter run time."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from relay_gym.core.errors import UsageError, whole_number
from relay_gym.graph.ir import Array


def kendall_tau(scores: ArrayLike, runtimes: ArrayLike) -> float:
    """Kendall's tau-b: NaN if all run times are equal, and 0 if only the scores are."""
    from scipy.stats import kendalltau

    scores, runtimes = _checked(scores, runtimes)
    if not _unequal_pairs(runtimes):
        return math.nan
    return float(kendalltau(scores, runtimes).statistic) if _unequal_pairs(scores) else 0.0


def slowdown(scores: ArrayLike, runtimes: ArrayLike, k: int) -> float:
    """The best run time among the `k` lowest scores over the best of all, minus 1.

    Of equal scores the slowest come first, so that a file's order earns nothing.
    """
    scores, runtimes = _checked(scores, runtimes)
    top = np.lexsort((-runtimes, scores))[: whole_number("k", k, 1)]
    return float(runtimes[top].min() / runtimes.min() - 1)


def ordered_pair_accuracy(scores: ArrayLike, runtimes: ArrayLike) -> float:
    """The share of pairs with different run times that the scores order rightly. A tie is wrong."""
    scores, runtimes = _checked(scores, runtimes)
    by_time, by_score = _unequal_pairs(runtimes), _unequal_pairs(scores)
    if not by_time:
        return math.nan
    # Tau gives the right pairs less the wrong ones in n log n time, and the ties give their sum.
    lead = round(kendall_tau(scores, runtimes) * math.sqrt(by_time * by_score))
    decided = by_time + by_score - _unequal_pairs(scores + 1j * runtimes)
    return (decided + lead) / 2 / by_time


def ranking_metrics(
    scores: ArrayLike, runtimes: ArrayLike, ks: Iterable[int] = (1, 5, 10)
) -> dict[str, float]:
    """`kendall_tau`, `slowdown@K` for each of `ks`, and `ordered_pair_accuracy`."""
    return {
        "kendall_tau": kendall_tau(scores, runtimes),
        **{f"slowdown@{k}": slowdown(scores, runtimes, k) for k in ks},
        "ordered_pair_accuracy": ordered_pair_accuracy(scores, runtimes),
    }


def _unequal_pairs(values: Array) -> int:
    counts = np.unique(values, return_counts=True)[1]
    return int(len(values) ** 2 - counts @ counts) // 2


def _checked(scores: ArrayLike, runtimes: ArrayLike) -> tuple[Array, Array]:
    scores, runtimes = np.asarray(scores, float), np.asarray(runtimes, float)
    if scores.ndim != 1 or scores.shape != runtimes.shape or not len(scores):
        raise UsageError(
            f"expected a score for each run time, not {scores.shape} for {runtimes.shape}"
        )
    if not (np.isfinite(scores).all() and np.isfinite(runtimes).all() and runtimes.min() > 0):
        raise UsageError("scores must be finite and run times positive: is the file unlabelled?")
    return scores, runtimes
