import hashlib
import math

import numpy as np
import optimize_graphs as graphs
import pytest
from gymnasium.utils.env_checker import check_env
from sb3_contrib import MaskablePPO

import relay_gym
from relay_gym.benchmarks import get_dataset
from relay_gym.benchmarks.suites import kernels_v1
from relay_gym.compilers.runtime.calls import counted_calls
from relay_gym.compilers.tuning.tiled import rules
from relay_gym.envs.base import all_sealed
from relay_gym.envs.optimize import TiledOptimizeEnv
from relay_gym.envs.optimize.tiled_observation import observe, read
from relay_gym.graph.builder import GraphBuilder


def started(graph, **options):
    env = TiledOptimizeEnv(graph, **{"threads": 1, **options})
    return env, env.reset(seed=0)[0]


def take(env, *names):
    return [env.step(env.action_names.index(name)) for name in names][-1]


def digest(thing):
    return hashlib.sha256(repr(thing).encode()).hexdigest()[:12]


def test_its_actions_and_kernels_are_pinned():
    env = TiledOptimizeEnv()
    shapes = {name: space.shape for name, space in env.observation_space.items()}
    assert (digest(env.action_names), digest(shapes)) == ("ef40554cf2a9", "55e42f237696")
    assert digest(kernels_v1.specs()) == "dfb0452df1fb"


def test_no_kernel_is_in_two_splits():
    splits = [set(specs.values()) for specs in kernels_v1.specs().values()]
    assert [len(each) for each in splits] == [720, 24, 24]
    assert len(set.union(*splits)) == 768
    models = [
        {benchmark.uri.split("/")[-1].split("-")[0] for benchmark in get_dataset(name)}
        for name in ("kernels-v1/valid", "kernels-v1/test")
    ]
    assert not set.intersection(*models)


def test_gymnasium_and_sb3_accept_it():
    env = TiledOptimizeEnv(graphs.dense(), reward="kernels", threads=1)
    check_env(env, skip_render_check=True)
    model = MaskablePPO("MultiInputPolicy", env, n_steps=16, batch_size=16, n_epochs=1, seed=0)
    assert model.learn(16).num_timesteps == 16


@pytest.mark.parametrize("seed", range(6))
def test_random_episodes_give_right_programs(seed):
    graph = (graphs.convolutions, graphs.attention, graphs.dense)[seed % 3]()
    env, rng = started(graph, reward="kernels", threads=2)[0], np.random.default_rng(seed)
    take(env, "use:kernels")
    _, infos = graphs.play(env, lambda env: rng.choice(np.flatnonzero(env.action_masks())))
    assert infos[-1]["verdict"] == "ok"


def test_a_return_is_relative_to_the_baseline():
    returns = {}
    for baseline in "default", "heuristic":
        for player in graphs.advised, graphs.unchanged:
            env, _ = started(graphs.convolutions(), reward="kernels", baseline=baseline)
            returns[baseline, player] = sum(graphs.play(env, player)[0])
    assert returns["default", graphs.unchanged] == returns["heuristic", graphs.advised] == 0
    gain = returns["default", graphs.advised]
    assert gain > 1 and returns["heuristic", graphs.unchanged] == pytest.approx(-gain)


def test_the_heuristic_is_timed_anew_beside_each_program_and_once_for_each():
    graph = graphs.dense(48, 96, 80)
    players = graphs.advised, graphs.unchanged, graphs.advised
    infos = [graphs.play(started(graph, baseline="heuristic")[0], p)[1][-1] for p in players]
    first, second, third = (info["baseline_ms"] for info in infos)
    assert first == third != second


def test_the_default_return_is_log2_of_the_speedup():
    rewards, infos = graphs.play(started(graphs.dense(64, 128, 128))[0], graphs.advised)
    assert sum(rewards) == pytest.approx(math.log2(infos[-1]["baseline_ms"] / infos[-1]["ms"]))
    assert sum(rewards) > 1


def test_a_scored_episode_pays_for_what_an_earlier_one_has_asked():
    env, counts = TiledOptimizeEnv(graphs.dense(), reward="kernels", threads=1), []
    env.reset()
    for _ in range(2):
        with all_sealed(), counted_calls() as calls:
            env.reset()
            graphs.play(env, graphs.advised)
        counts.append(calls.count)
    assert counts[0] == counts[1] > 0


def test_a_reward_may_be_a_function():
    env, _ = started(graphs.dense(), reward={lambda measured: -measured.kernels: 3})
    assert sum(graphs.play(env, graphs.advised)[0]) == -3
    with pytest.raises(relay_gym.Error, match="finite number"):
        graphs.play(started(graphs.dense(), reward=lambda measured: "fast")[0], graphs.advised)


def test_the_observation_shows_the_graph_after_the_passes():
    net = GraphBuilder()
    x = net.input("x", (4, 4))
    env, before = started(net.build([net.call("add", net.call("exp", x), net.call("exp", x))]))
    after, *_, info = take(env, "pass:EliminateCommonSubexpr")
    assert info["had_effect"]
    assert [np.count_nonzero(each["operators"]) for each in (before, after)] == [3, 2]


def test_the_observation_says_when_it_is_cut_short():
    net = GraphBuilder()
    x = net.input("x", (4,))
    for _ in range(131):
        x = net.call("abs", x)
    assert 2 ** (10 * started(net.build([x]))[1]["nodes_left_out"][0]) - 1 == pytest.approx(3)
    assert started(graphs.dense())[1]["nodes_left_out"] == 0


def test_the_observation_holds_the_cpu_and_nothing_of_the_rules(monkeypatch):
    for name in "by_rules", "cycles":
        monkeypatch.delattr(rules, name)
    env, _ = started(graphs.dense(), target="llvm", threads=3)
    observation = take(env, "use:kernels", "keep", "algorithm:direct")[0]
    profile, values, cpu = read(observation)
    assert (profile, values) == (env.draft.kernel.profile, ("direct",))
    assert (cpu.lanes, cpu.threads) == (4, 3)
    assert observe(env.draft, env._numbers)["candidates"].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"baseline": "best"}, "heuristic"),
        ({"backend": "relay"}, "backend"),
        ({"patience": 1, "reward": "kernels"}, "speedup alone"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(relay_gym.Error, match=message):
        TiledOptimizeEnv(**options)
