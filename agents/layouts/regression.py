"""A Bayesian linear layer: it corrects a prior by the run times measured on one graph.

Within a graph, run time is nearly a sum of one term for each node's setting. Few of the nodes
and slots matter, so each has a variance of its own, which is fitted to the measurements as well.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from relay_gym.graph.ir import Array

TRUST = 2.0
"""Before any evidence, the prior spreads this many times as far as the measurements do."""

_NOISE, _LEAST_NOISE = 0.01, 1e-9
_LEAST_VARIANCE = 0.03  # Of a weight, over the noise. Small effects decide among near ties.
_SHARED_ROUNDS, _ROUNDS, _DAMPING = 8, 20, 0.3
_DECAY = 5


class Terms(NamedTuple):
    """The columns of the linear layer, for some configurations of one graph."""

    values: Array
    """(configurations, columns)."""
    groups: Array
    """For each column, the node or the slot that it is about."""

    @classmethod
    def of(cls, kind: str, settings: Array) -> Terms:
        """`settings` are (configurations, nodes, width). What changes together counts once."""
        if kind == "tile":
            sizes = _standardised(settings[:, 0])
            blocks = [sizes, _standardised(sizes**2) / 2]
        else:
            slots = settings.reshape(len(settings), -1).T
            varied = (
                each for each in (*settings.swapaxes(0, 1), *slots) if (each != each[0]).any()
            )
            distinct = {codes.tobytes(): codes for codes in map(_codes, varied)}.values()
            blocks = [codes[:, None] == np.unique(codes) for codes in distinct]
        groups = np.repeat(np.arange(len(blocks)), [block.shape[1] for block in blocks])
        return cls(np.hstack([np.zeros((len(settings), 0)), *blocks]), groups)


def posterior(terms: Terms, prior: Array, runtimes: Array) -> Array:
    """A score for each configuration. `runtimes` are NaN where nothing was measured.

    Without two different run times, the scores are those of the prior.
    """
    known = ~np.isnan(runtimes)
    if not known.any() or not np.ptp(runtimes[known]):
        return prior
    guess = _standardised(prior)
    columns = np.column_stack([guess, terms.values])
    groups, variances = np.append(0, 1 + terms.groups), np.ones(columns.shape[1])
    variances[1:] /= terms.values.var(0).sum() or 1
    centred = columns[known] - columns[known].mean(0)
    wanted = _standardised(runtimes[known]) - TRUST * centred[:, 0]

    # One variance for all terms shows the noise. A variance for each could explain that away too.
    _, _, variances, noise = _fit(centred, wanted, groups.clip(max=1), variances, _SHARED_ROUNDS)
    rounds = min(_ROUNDS, 1 + len(wanted) ** 2 // 128)  # A few measurements cannot part them.
    weights, errors, *_ = _fit(centred, wanted, groups, variances, rounds, noise, noise)
    scores: Array = TRUST * guess + columns @ weights + _nearby(terms.values, known, errors)
    return scores


def _fit(
    columns: Array,
    wanted: Array,
    groups: Array,
    variances: Array,
    rounds: int,
    noise: float = _NOISE,
    least_noise: float = _LEAST_NOISE,
) -> tuple[Array, Array, Array, float]:
    """Weights, errors, variances and noise. MacKay's updates are damped, as groups are small."""
    for _ in range(rounds):
        deviations = np.sqrt(variances)
        left, strengths, right = np.linalg.svd(columns * deviations, full_matrices=False)
        scaled = (strengths / (strengths**2 + noise) * (wanted @ left)) @ right
        learnt = np.bincount(groups, strengths**2 / (strengths**2 + noise) @ right**2)
        growth = (np.bincount(groups, scaled**2) + _DAMPING) / (learnt + _DAMPING)
        weights = deviations * scaled
        errors = wanted - columns @ weights
        noise = max((errors @ errors + noise) / (len(wanted) - learnt.sum()), least_noise)
        variances = np.maximum(variances * growth[groups], _LEAST_VARIANCE * noise)
    return weights, errors, variances, noise


def _nearby(values: Array, known: Array, errors: Array) -> Array:
    """What no sum explains, such as a copy between two nodes, recurs in similar configurations."""
    distances = cdist(values, values[known], "sqeuclidean")
    kernel = np.exp(-_DECAY * distances / (distances.mean() or 1))
    recurring: Array = kernel @ np.linalg.solve(kernel[known] + np.eye(len(errors)), errors)
    return recurring


def _standardised(values: Array) -> Array:
    centred = values - values.mean(0, dtype=float)
    scaled: Array = centred / np.where(np.ptp(values, axis=0), centred.std(0), 1)
    return scaled


def _codes(rows: Array) -> Array:
    """For each row, the first that equals it."""
    _, first, inverse = np.unique(rows, axis=0, return_index=True, return_inverse=True)
    return first[inverse.ravel()]
