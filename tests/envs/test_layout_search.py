import itertools

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence
from tpugraphs_files import layout_arrays, write

from relay_gym.envs.layout.env import FINISH
from relay_gym.envs.layout_search import LayoutSearchEnv, search_returns
from support import shared

REAL = (
    "derived/cleaned_alexnet.npz",
    "npz/layout/xla/default/train/unet3d.npz",
    "npz/layout/xla/default/valid/unet_3d.4x4.bf16.npz",
    "derived/tile/fusion.191_4ae805e53b8d2b8a.npz",
    "derived/tile/copy.24_715d6c5d784f9262.npz",
)


def returns_of(env, actions, episodes=400):
    totals = []
    for seed in range(episodes):
        env.reset(seed=seed)
        totals.append(env.multistep(actions)[1])
    return np.array(totals)


def test_it_is_a_gymnasium_environment():
    check_env(gymnasium.make("relay_gym/Layout-v1", sample=32), skip_render_check=True)


@pytest.mark.parametrize("seed", range(12))
def test_all_sets_of_picks_average_zero_and_the_best_earns_one(seed):
    rng = np.random.default_rng(seed)
    picks = int(rng.integers(1, 4))
    runtimes = np.append(0.9, 1 + rng.integers(6, size=11) ** rng.uniform(0.5, 9))
    returns = search_returns(runtimes, picks)
    every = [returns[list(chosen)].max() for chosen in itertools.combinations(range(12), picks)]
    assert np.mean(every) == pytest.approx(0, abs=1e-9)
    assert returns[0] == 1 and returns.min() >= -9


def test_flat_graphs_cannot_dominate():
    rng = np.random.default_rng(0)
    assert abs(search_returns(1 + 1e-4 * rng.random(256), 8)).max() < 0.1
    assert not search_returns(np.ones(256), 8).any()
    for near_best in range(1, 256, 5):  # Beside them, others are a thousand times slower.
        runtimes = np.append(1 + 1e-9 * rng.random(near_best), np.full(256 - near_best, 1000))
        assert search_returns(runtimes, 8).min() >= -9


@pytest.mark.parametrize("name", REAL)
def test_the_best_of_a_real_file_earns_one(name):
    env = LayoutSearchEnv(shared(f"tpugraphs/{name}"))
    seen, _ = env.reset(seed=0)
    size = int(seen["config_mask"].sum())
    best = min(range(1, size + 1), key=lambda action: env.fork().step(action)[4]["runtime"])
    _, total, done, _, info = env.multistep([best, FINISH])
    assert (total, done, info["slowdown"]) == (1, True, 0)


@pytest.mark.parametrize("actions", [[FINISH], [1, 2], [16, 15]])
def test_no_place_earns_anything_in_a_sorted_file_with_duplicates(tmp_path, actions):
    arrays = layout_arrays(configs=16)
    rows = np.append(np.zeros(200, int), np.arange(16))
    settings, runtimes = arrays["node_config_feat"][rows], 100 + rows
    path = write(tmp_path / "g.npz", arrays, node_config_feat=settings, config_runtime=runtimes)
    env = LayoutSearchEnv(path, sample=16, budget=2, max_nodes=16, max_configurable=4)
    totals = returns_of(env, actions)
    assert abs(totals.mean()) < 3 * totals.std() / len(totals) ** 0.5 < 0.15


def test_choosing_when_to_finish_earns_nothing(tmp_path):
    path = write(tmp_path / "g.npz", layout_arrays(configs=16), config_runtime=100 + np.arange(16))
    env, totals = LayoutSearchEnv(path, sample=16, max_nodes=16, max_configurable=4), []
    for seed in range(400):
        env.reset(seed=seed)
        seen, *_ = env.multistep([1, 2])
        totals.append(env.multistep([FINISH] if seen["runtimes"][1] < 0 else [16, 15])[1])
    assert abs(np.mean(totals)) < 3 * np.std(totals) / 20


def test_a_repeated_pick_is_no_measurement():
    env = LayoutSearchEnv()
    env.reset(seed=0)
    seen, total, done, *_ = env.multistep([5] * 8)
    assert (total, done, seen["measurements_left"]) == (pytest.approx(-0.7), False, 7)


def test_unmeasured_times_leave_no_trace(tmp_path):
    arrays = layout_arrays()
    twins = [
        LayoutSearchEnv(write(tmp_path / f"{n}.npz", arrays, config_runtime=times))
        for n, times in enumerate([np.arange(30) + 1, 900 - np.arange(30) ** 2])
    ]
    assert data_equivalence(*(env.reset(seed=1)[0] for env in twins))
    assert data_equivalence(*(env.step(3)[:4] for env in twins))


def test_the_observation_says_what_it_leaves_out(tmp_path):
    path = write(tmp_path / "g.npz", layout_arrays(nodes=12, configurable=4, configs=30))
    seen, _ = LayoutSearchEnv(path, sample=20, max_nodes=3, max_configurable=1).reset(seed=0)
    assert seen["left_out"].tolist() == [9, 9, 3, 10]
    assert (seen["file"].tolist(), seen["measurements_left"]) == ([0, 140, 18], 5)


def test_rank_remains_and_can_be_finished():
    env = LayoutSearchEnv(task="rank", sample=12)
    env.reset(seed=0)
    _, total, done, _, info = env.multistep([4, 2, FINISH])
    assert done and total == pytest.approx(info["kendall_tau"])


@pytest.mark.parametrize("task", ["search", "rank"])
def test_a_fork_gives_nothing_away_while_an_agent_is_scored(task):
    env = LayoutSearchEnv(task=task, sample=8, render_mode="ansi")
    env.sealed = env.is_scored = True
    env.reset(seed=0)
    measured = env.step(1)[0]["runtimes"]
    fork = env.fork()
    seen, reward, done, _, info = fork.multistep(range(2, 9))
    assert (reward, done, info.keys()) == (0, True, {"row", "sealed", "benchmark"})
    assert np.array_equal(seen["runtimes"], measured)
    assert ":" not in fork.render().splitlines()[-1]
    assert fork.scene().program.count("which took") == (task == "search")
    assert env.multistep(range(2, 9))[4].keys() & {"slowdown", "kendall_tau"}
