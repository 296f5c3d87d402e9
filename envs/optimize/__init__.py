"""`relay_gym/Optimize-v0` to `-v2`: the agent decides how TVM compiles a graph."""

from relay_gym.compilers.tuning.loop_space import LoopSpace
from relay_gym.compilers.tuning.measurer import NATIVE
from relay_gym.compilers.tuning.tiled.program_space import ProgramSpace
from relay_gym.compilers.tuning.tiled.space import TiledSpace
from relay_gym.envs.optimize import observation, program_observation, tiled_observation
from relay_gym.envs.optimize.env import Optimize, OptimizeVersion

__all__ = ["Optimize", "OptimizeEnv", "ProgramOptimizeEnv", "TiledOptimizeEnv"]

_DEFAULTS = {"reward": "speedup", "dense": False, "target": NATIVE, "exact": False, "patience": 0}
_DEFAULTS |= dict.fromkeys(["passes", "threads", "fault_dir"])


class OptimizeEnv(Optimize):
    """Choose graph passes, one layout, and a loop schedule for each of TVM's own kernels."""

    version = OptimizeVersion(
        "relay_gym/Optimize-v0",
        {"benchmark": "benchmark://kernels-v0/unet-down-64x16", **_DEFAULTS, "backend": "relax"},
        LoopSpace,
        observation.observation_space,
        observation.observe,
    )


class TiledOptimizeEnv(Optimize):
    """Choose passes, fusions, a layout for each image, and a tiling for each tiled kernel."""

    version = OptimizeVersion(
        "relay_gym/Optimize-v1",
        {
            "benchmark": "benchmark://kernels-v1/squeezenet-expand-27",
            **_DEFAULTS,
            "baseline": "default",
        },
        TiledSpace,
        tiled_observation.observation_space,
        tiled_observation.observe,
        takes_functions=True,
    )


class ProgramOptimizeEnv(Optimize):
    """For a whole program, choose which values are stored, and then layouts and tilings."""

    version = OptimizeVersion(
        "relay_gym/Optimize-v2",
        {"benchmark": None, **_DEFAULTS, "baseline": "heuristic", "split": "train"},
        ProgramSpace,
        program_observation.observation_space,
        program_observation.observe,
        takes_functions=True,
        programs="benchmark://programs-v0",
    )
