"""Gradient-boosted trees that rank the tilings of a kernel."""

from __future__ import annotations

import functools
import gzip
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np

from relay_gym.compilers.kernels.stages import Tiling
from relay_gym.compilers.tuning.tiled.features import features, vector_work
from relay_gym.compilers.tuning.tiled.profiles import Profile
from relay_gym.compilers.tuning.tiled.rules import cycles
from relay_gym.compilers.tuning.tiled.table import Race
from relay_gym.compilers.tuning.tiled.tilings import Cpu
from relay_gym.core.storage import PathLike, write_file
from relay_gym.graph.ir import Array

_TREES = {"num_leaves": 31, "learning_rate": 0.06, "min_data_in_leaf": 15, "feature_fraction": 0.6}
_CORRECTIONS = {"num_leaves": 6, "learning_rate": 0.08, "min_data_in_leaf": 3, "lambda_l2": 3.0}
_ALWAYS = {"num_threads": 1, "verbosity": -1, "deterministic": True, "min_data_in_bin": 1}
_FOCUS = 1.5
"""A tiling weighs as its speed to this power, since only the order of the fast ones matters."""


class Ranker:
    """A score is the logarithm of a time, up to a constant for each kernel. Lower is faster."""

    def __init__(self, boosters: Sequence[lightgbm.Booster] = ()) -> None:
        """With no trees, it scores by the rules of thumb."""
        self._boosters = tuple(boosters)

    @staticmethod
    def load(path: Path) -> Ranker:
        text = gzip.decompress(path.read_bytes()).decode()
        return Ranker([lightgbm.Booster(model_str=text)])

    @staticmethod
    def fit(races: Sequence[Race], trees: int = 500) -> Ranker:
        return Ranker()._boosted(races, _TREES, trees)

    def updated(self, races: Sequence[Race]) -> Ranker:
        """With a few small trees for what this one gets wrong on those races."""
        return self._boosted(races, _CORRECTIONS, 40)

    def save(self, path: PathLike) -> None:
        """In LightGBM's own text format."""
        (booster,) = self._boosters
        write_file(path, gzip.compress(booster.model_to_string().encode(), mtime=0))

    def scores(self, profile: Profile, tilings: Sequence[Tiling], cpu: Cpu) -> Array:
        return self._predict(np.array([_inputs(profile, tiling, cpu) for tiling in tilings]))

    def _predict(self, inputs: Array) -> Array:
        learned = (booster.predict(inputs, num_threads=1) for booster in self._boosters)
        return np.asarray(sum(learned, inputs[:, 0]))

    def _boosted(self, races: Sequence[Race], settings: dict[str, Any], trees: int) -> Ranker:
        """Least squares on the differences within each race, which is a pairwise ranking loss."""
        inputs = np.array([_inputs(r.profile, t, r.cpu) for r in races for t in r.times])
        times = [np.log(list(race.times.values())) for race in races]
        wanted = np.concatenate([each - each.min() for each in times])
        race_of = np.repeat(np.arange(len(races)), [len(each) for each in times])
        weights, start = np.exp(-_FOCUS * wanted), self._predict(inputs)

        def objective(scores: Array, data: lightgbm.Dataset) -> tuple[Array, Array]:
            errors = start + scores - wanted
            errors -= (np.bincount(race_of, weights * errors) / np.bincount(race_of, weights))[
                race_of
            ]
            return weights * np.clip(errors, -0.5, 0.5), weights

        parameters = _ALWAYS | settings | {"feature_pre_filter": False}
        data = lightgbm.Dataset(inputs, wanted, params=parameters)
        booster = lightgbm.train(parameters | {"objective": objective}, data, trees)
        return Ranker([*self._boosters, booster])


@functools.lru_cache(maxsize=1 << 16)
def _inputs(profile: Profile, tiling: Tiling, cpu: Cpu) -> Array:
    """The trees start from the first, the rules' count of cycles."""
    facts = features(profile, tiling, cpu)
    estimate = math.log(cycles(profile, tiling, cpu, facts) / vector_work(profile, cpu))
    return np.array([estimate + facts.imbalance * math.log(2), *facts], np.float32)
