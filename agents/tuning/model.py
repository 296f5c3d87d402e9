"""A policy and a ranker that together choose a tiling with no measurement. It needs no PyTorch."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from lightgbm.basic import LightGBMError

from relay_gym.agents.learning.weights import Weights, save_weights
from relay_gym.agents.tasks import Agent
from relay_gym.agents.tuning import candidates
from relay_gym.agents.tuning.players import Follower, player
from relay_gym.agents.tuning.ranker import Ranker
from relay_gym.agents.tuning.wishes import by_estimate, obedient
from relay_gym.compilers.kernels.stages import Tiling
from relay_gym.compilers.tuning.state import State
from relay_gym.compilers.tuning.tiled import rules
from relay_gym.compilers.tuning.tiled.profiles import Form, Profile
from relay_gym.compilers.tuning.tiled.space import TiledSpace
from relay_gym.compilers.tuning.tiled.tilings import TILINGS, Cpu, cpu_of
from relay_gym.core.errors import FormatError
from relay_gym.core.storage import PathLike, read_record, storage_errors, write_record
from relay_gym.envs.optimize.tiled_observation import as_logs, candidate_rows
from relay_gym.graph.ir import Array
from relay_gym.wrappers.forking import Env

SHIPPED = Path(__file__).with_name("shipped")
TABLE = SHIPPED / "tilings.csv.gz"
"""What the shipped model was fitted to."""
FORMAT, VERSION = "relay-gym tiling model", 1
RECORD, RANKER, POLICY = FILES = "model.json", "ranker.txt.gz", "policy.npz"
LAYERS = 3

_MOST_DOUBT = 1.25
_SAMPLES = 16
_TIE = 1e-4
"""Options that look alike differ in the last bits of their logits, and on each CPU in others."""


class Model:
    def __init__(self, ranker: Ranker, weights: Mapping[str, Array]) -> None:
        """`weights` are those of the layers of `learning.TileScorer`."""
        self.ranker, self.weights = ranker, weights
        self._best = functools.lru_cache(maxsize=4096)(self._choose)

    @staticmethod
    def load(folder: PathLike) -> Model:
        read_record(Path(folder, RECORD), FORMAT, VERSION)
        try:
            with storage_errors("read", folder):
                ranker = Ranker.load(Path(folder, RANKER))
        except (zlib.error, EOFError, ValueError, LightGBMError) as error:
            raise FormatError(f"the model in {folder} is damaged: {error}") from None
        saved = Weights(Path(folder, POLICY))
        names = (f"{i}.{kind}" for i in range(LAYERS) for kind in ("weight", "bias"))
        return Model(ranker, {name: saved[name].astype(np.float32) for name in names})

    def save(self, folder: PathLike, **facts: Any) -> None:
        write_record(Path(folder, RECORD), FORMAT, VERSION, facts)
        self.ranker.save(Path(folder, RANKER))
        save_weights(Path(folder, POLICY), self.weights, small=True)

    def logits(self, x: Array) -> Array:
        """The policy's, for rows of `policy_inputs`."""
        for i in range(LAYERS):
            x = (np.maximum(x, 0) if i else x) @ self.weights[f"{i}.weight"].T
            x += self.weights[f"{i}.bias"]
        return x[:, 0]

    def tiling(self, profile: Profile, cpu: Cpu, values: tuple[Any, ...] = ()) -> Tiling:
        """The policy samples candidates, and the ranker picks among them and their neighbours."""
        best = self._best(profile, cpu)
        return best if best[: len(values)] == values else self.sample(profile, cpu, values)

    def wary_tiling(self, profile: Profile, cpu: Cpu, values: tuple[Any, ...] = ()) -> Tiling:
        """For Optimize-v2, whose kernels may be unlike any in the table. The rules decide those."""
        if _is_familiar(profile) and (own := self._best(profile, cpu)).algorithm != "transposed":
            least = rules.cycles(profile, rules.by_rules(profile, cpu), cpu)
            if rules.cycles(profile, own, cpu) < _MOST_DOUBT * least:
                return self.tiling(profile, cpu, values)
        return rules.by_rules(profile, cpu, values)

    def sample(
        self,
        profile: Profile,
        cpu: Cpu,
        values: tuple[Any, ...] = (),
        rng: np.random.Generator | None = None,
    ) -> Tiling:
        """What the policy does alone. Without `rng` it takes its best actions."""

        def choose(values: tuple[Any, ...], offered: list[Any]) -> Any:
            logits = self.logits(policy_inputs(profile, values, cpu))
            logits += rng.gumbel(size=len(offered)) if rng else 0
            return offered[int(np.argmax(logits > logits.max() - _TIE))]

        return TILINGS.completed(profile, values, cpu, choose)

    def candidates(self, profile: Profile, cpu: Cpu) -> list[Tiling]:
        """With one for each algorithm, however unlikely."""
        rng = np.random.default_rng(0)
        found = [self.sample(profile, cpu, (name,)) for name in TILINGS.options(profile, (), cpu)]
        return found + [self.sample(profile, cpu, (), rng) for _ in range(_SAMPLES)]

    def _choose(self, profile: Profile, cpu: Cpu) -> Tiling:
        starts = self.candidates(profile, cpu)
        return next(iter(candidates.climb(profile, cpu, self.ranker, starts, parents=1)))


def _is_familiar(p: Profile) -> bool:
    is_small = p.left_size + p.batch * p.rows * p.columns <= 1 << 22 and p.terms <= 1 << 13
    return is_small and p.form in (Form.SWEEP, Form.PRODUCT, Form.PRODUCT_SWEEP)


def policy_inputs(profile: Profile, values: tuple[Any, ...], cpu: Cpu) -> Array:
    """A row for each option: its `candidates` in the observation, the `decision` and the CPU."""
    rows = candidate_rows(profile, values, cpu)
    context = _context(len(values), cpu)
    return np.hstack([rows, np.broadcast_to(context, (len(rows), len(context)))])


@functools.lru_cache(maxsize=256)
def _context(field: int, cpu: Cpu) -> Array:
    decision = [name == Tiling._fields[field] for name in TiledSpace.questions()]
    return np.array([*decision, *as_logs(cpu)], np.float32)


@functools.cache
def shipped() -> Model:
    return Model.load(SHIPPED)


def pretrained(env: Env, seed: int, folder: Path | None = None) -> Agent:
    return player((Model.load(folder) if folder else shipped()).tiling)


def for_programs(env: Env, seed: int, folder: Path | None = None) -> Agent:
    """For Optimize-v2: these tilings, and the edges for which the estimate of the time is least."""
    model = Model.load(folder) if folder else shipped()

    def guide(state: State) -> Sequence[float]:
        space, start = state.space, State(state.measurer)
        if state.phase != "kernels":
            wish = space.remembered("wish", lambda: by_estimate(start))
            return obedient(wish, State.heuristic)(state)
        tiling = model.wary_tiling(state.kernel.profile, cpu_of(space.machine), state.values)
        return [action == (state.decision, tiling[len(state.values)]) for action in state.options]

    return Follower(env, guide)
