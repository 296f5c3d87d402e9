"""The wrappers are written once: each real environment goes through the same motions."""

import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence

from relay_gym import wrappers
from relay_gym.benchmarks import get_dataset
from relay_gym.envs.replay import replay
from relay_gym.envs.state import EnvState
from toy_env import play

CASES = {
    "GraphBuild-v0": ("generator://random-v0/1", {"max_ops": 3, "reward": {"diversity": 2}}),
    "Optimize-v0": (
        "benchmark://kernels-v0/resnet18-shortcut-14",
        {"reward": "kernels", "threads": 1},
    ),
    "Layout-v0": (get_dataset("tpugraphs://layout-cpu-shipped/test")[0].uri, {"sample": 6}),
}


@pytest.mark.parametrize("name", CASES)
def test_fork_undo_pickle_and_replay(name):
    uri, settings = CASES[name]
    env = gymnasium.make(f"relay_gym/{name}", **settings)
    env = wrappers.ForkOnStep(wrappers.CycleOverBenchmarks(env, [uri]))
    assert env.reset(seed=0)[1]["benchmark"] == uri
    play(env, np.random.default_rng(0), steps=2)
    assert env.undo()
    copies = [env.fork(), pickle.loads(pickle.dumps(env))]
    steps = tuple(play(env, np.random.default_rng(1)))
    env.close()
    for twin in copies:
        assert data_equivalence(tuple(play(twin, np.random.default_rng(1))), steps)
    assert replay(EnvState.from_json(env.state.to_json())).reproduced
