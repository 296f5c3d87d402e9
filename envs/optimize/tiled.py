"""Optimize-v1."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, cast

from relay_gym.compilers.kernels.stages import Tiling
from relay_gym.compilers.tuning.measurer import NATIVE, AnyPlan, Measurement
from relay_gym.compilers.tuning.tiled import state
from relay_gym.compilers.tuning.tiled.measurer import Design, DesignMeasurer
from relay_gym.compilers.tuning.tiled.state import DesignState, by_heuristic
from relay_gym.core.errors import unknown
from relay_gym.core.storage import PathLike
from relay_gym.envs.optimize import tiled_observation
from relay_gym.envs.optimize.env import OptimizeEnv, Version
from relay_gym.graph.ir import Graph

DEFAULT_BENCHMARK = "benchmark://kernels-v1/squeezenet-expand-27"
BASELINES = ("default", "heuristic")

Term = str | Callable[[Measurement], float]


class TiledOptimizeEnv(OptimizeEnv):
    """Choose passes, fusions, a layout for each image and a tiling for each kernel.

    Beside v0 it has kernels of its own: Winograd's method, blocks for the caches, and fusion across
    pools, norms, softmax and attention. The observation holds no score of the rules of thumb.

    `baseline` is what a reward is relative to: TVM's "default" pipeline, or the "heuristic".
    A term of `reward` may be a function, which takes the program's `Measurement`.
    """

    env_id = "relay_gym/Optimize-v1"
    version: ClassVar[Version] = Version(
        state=DesignState,
        measurer=DesignMeasurer,
        passes=lambda backend: state.PASSES,
        actions=state.all_actions,
        observation_space=tiled_observation.observation_space,
        observe=tiled_observation.observe,
        takes_functions=True,
    )

    def __init__(
        self,
        benchmark: object = DEFAULT_BENCHMARK,
        *,
        reward: Term | Mapping[Any, float] = "speedup",
        baseline: str = "default",
        dense: bool = False,
        passes: Iterable[str] | None = None,
        target: str = NATIVE,
        threads: int | None = None,
        fault_dir: PathLike | None = None,
        render_mode: str | None = None,
        **unexpected: Any,
    ) -> None:
        self._refuse(unexpected)
        if baseline not in BASELINES:
            raise unknown("baseline", baseline, BASELINES)
        super().__init__(
            benchmark,
            reward=reward,  # type: ignore[arg-type]
            dense=dense,
            passes=passes,
            target=target,
            threads=threads,
            fault_dir=fault_dir,
            render_mode=render_mode,
        )
        del self.settings["backend"]
        self.settings["baseline"] = baseline
        if not isinstance(reward, str):
            self.settings["reward"] = list(self._weights.items())

    @property
    def draft(self) -> DesignState:  # type: ignore[override]
        return cast("DesignState", super().draft)

    @property
    def graph(self) -> Graph:
        return self.draft.measurer.partition(self.draft.plan).grouping.graph

    def _baseline(self) -> AnyPlan:
        if self.settings["baseline"] == "default":
            return super()._baseline()
        return _heuristic_design(self.draft.measurer)

    def _question(self) -> str:
        if not (job := self.draft.kernel):
            return "Choose what to use, a pass to run, or keep to go on. Start with use:kernels."
        asked = "a layout for its result" if self.draft.phase == "channels" else self.draft.decision
        return f"You are at the kernel {job.name}, with {job.profile.sizes}. Choose {asked}."

    def _kernel_text(self) -> str:
        if not (job := self.draft.kernel):
            return ""
        tiling = dict(self.draft.completed().tilings).get(job.key, Tiling())
        return self.draft.measurer.tiled_text(job.kernel, tiling)


@functools.lru_cache(maxsize=64)
def _heuristic_design(measurer: DesignMeasurer) -> Design:
    return by_heuristic(DesignState(measurer)).plan
