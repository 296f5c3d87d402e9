"""The wrappers are written once: each real environment goes through the same motions."""

import contextlib
import json
import pickle
import sqlite3

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence
from stable_baselines3.common.env_util import make_vec_env

from relay_gym import wrappers
from relay_gym.benchmarks import get_dataset
from relay_gym.envs.replay import replay
from relay_gym.envs.state import EnvState
from toy_env import play

CASES = {
    "GraphBuild-v0": ("generator://random-v0/1", {"max_ops": 3, "reward": {"diversity": 2}}),
    "GraphBuild-v1": ("generator://random-v0/1", {"split": "valid"}),
    "Optimize-v0": (
        "benchmark://kernels-v0/resnet18-shortcut-14",
        {"reward": "kernels", "threads": 1},
    ),
    "Optimize-v1": (
        "benchmark://kernels-v1/densenet-growth-7",
        {"reward": "kernels", "threads": 1},
    ),
    "Optimize-v2": ("benchmark://programs-v0/dense-layer-0", {"reward": "model", "threads": 1}),
    "Rewrite-v0": ("rewrite://default-v0/0", {}),
    "Layout-v0": (get_dataset("tpugraphs://layout-cpu-shipped/test")[0].uri, {"sample": 6}),
    "Layout-v1": ("tpugraphs://layout-cpu-families/test/unet000", {"sample": 24}),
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


@pytest.mark.parametrize("name", CASES)
def test_sb3s_own_vector_environment_steps_and_renders(name):
    uri, settings = CASES[name]
    envs = make_vec_env(f"relay_gym/{name}", env_kwargs={"benchmark": uri, **settings}, seed=0)
    envs.reset()
    envs.step(np.argmax(envs.env_method("action_masks"), axis=1))
    picture = envs.render()
    assert (picture.ndim, picture.dtype) == (3, np.uint8) and picture.min() < picture.max()


@pytest.mark.parametrize("name", CASES)
def test_the_log_holds_the_content_of_every_observation(name, tmp_path):
    uri, settings = CASES[name]
    env = gymnasium.make(f"relay_gym/{name}", benchmark=uri, **settings)
    names = env.unwrapped.views.keys() - {"measurement", "ir", "relax", "tir"}
    with wrappers.SynchronousSqliteLogger(env, tmp_path / "log", observations=names) as env:
        env.reset(seed=0)
    with contextlib.closing(sqlite3.connect(tmp_path / "log")) as database:
        [(text,)] = database.execute("SELECT observations FROM episodes")
    logged = json.loads(text)
    assert logged.keys() == names and '"<' not in text
    if name == "GraphBuild-v0":
        assert logged["graph"] == env.observe("relay")
    if "networkx" in names:
        network, edges = env.observe("networkx"), logged["networkx"]["edges"]
        assert [(e["source"], e["target"], e["key"]) for e in edges] == list(network.edges)
        assert {n["id"]: tuple(n["shape"]) for n in logged["networkx"]["nodes"]} == dict(
            network.nodes(data="shape")
        )
