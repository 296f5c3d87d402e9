import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence
from scipy.stats import kendalltau
from tpugraphs_files import layout_arrays, write

import relay_gym
from relay_gym.benchmarks import get_dataset
from relay_gym.benchmarks.tpugraphs import find_files, read
from relay_gym.benchmarks.tpugraphs.preprocess import signed_log
from relay_gym.envs.layout import LayoutEnv
from relay_gym.envs.state import EnvState
from relay_gym.wrappers import CycleOverBenchmarks
from support import shared


def play(env, seed=0):
    """Random allowed picks to the end. Returns the steps."""
    rng, steps = np.random.default_rng(seed), []
    while not steps or not steps[-1][2]:
        steps.append(env.step(rng.choice(np.flatnonzero(env.unwrapped.action_masks()))))
        assert steps[-1][0] in env.observation_space and env.unwrapped.action_masks().any()
    return steps


@pytest.mark.parametrize("task", ["rank", "search"])
def test_gymnasiums_checker(task):
    check_env(gymnasium.make("relay_gym/Layout-v0", task=task).unwrapped)


def test_it_plays_right_after_installation_without_torch_or_tvm():
    code = """if True:
        import sys, gymnasium, relay_gym
        env = gymnasium.make("relay_gym/Layout-v0")
        uris = {env.reset(seed=seed)[1]["benchmark"] for seed in range(9)}
        assert len(uris) > 1 and all("layout-cpu-shipped/train/" in uri for uri in uris)
        assert env.unwrapped.multistep(range(16))[4]["benchmark"] in uris
        assert not {"torch", "tvm"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", code], check=True)


def test_rank_pays_kendalls_tau_on_every_real_file():
    env = gymnasium.make("relay_gym/Layout-v0")
    for file in find_files(shared("tpugraphs")):
        graph = file.load()
        if not graph.labelled:
            with pytest.raises(relay_gym.Error, match=f"{file.name}.npz is unlabelled"):
                env.reset(options={"benchmark": file.path})
            continue
        env.reset(seed=0, options={"benchmark": file.path})
        steps = play(env)
        times = graph.runtimes[graph.config_of_row[[step[4]["row"] for step in steps]]]
        assert len(steps) == min(16, graph.num_configs)
        tau = kendalltau(range(len(times)), times).statistic if len(times) > 1 else None
        assert sum(step[1] for step in steps) == pytest.approx(tau or 0)
        assert steps[-1][4]["kendall_tau"] == pytest.approx(tau)


def test_tau_with_ties_and_unmeasured_rows(tmp_path):
    runtimes = np.arange(30) % 4
    env = LayoutEnv(write(tmp_path / "g.npz", config_runtime=runtimes), sample=30)
    env.reset(seed=0)
    times = runtimes[[step[4]["row"] for step in play(env)]]
    assert sorted(times) == sorted(runtimes[runtimes > 0])
    assert env.episode_reward == pytest.approx(kendalltau(range(len(times)), times).statistic)


def test_search_pays_for_the_best_found(tmp_path):
    runtimes = np.arange(100, 130)
    path = write(tmp_path / "g.npz", config_runtime=runtimes)
    env = LayoutEnv(path, task="search", sample=30, budget=4, render_mode="ansi")
    env.reset(seed=0)
    observations, rewards, _, _, infos = zip(*play(env), strict=True)
    found = [info["runtime"] for info in infos]
    assert found == runtimes[[info["row"] for info in infos]].tolist()
    assert rewards == (0, 0, 0, 100 / min(found))
    assert infos[-1]["slowdown"] == pytest.approx(min(found) / 100 - 1)
    shown = observations[-1]["runtimes"][list(env.observe("picks"))]
    np.testing.assert_allclose(shown, np.log(np.divide(found, found[0])), atol=1e-6)
    assert f"row {infos[0]['row']}: {found[0]:g}" in env.render()


@pytest.mark.parametrize("task", ["rank", "search"])
def test_no_run_time_shows_before_it_is_paid_for(tmp_path, task):
    def seen(runtimes):
        env = LayoutEnv(write(tmp_path / f"{runtimes[0]}.npz", config_runtime=runtimes), task=task)
        first = env.reset(seed=0)[0]
        steps = [env.step(action) for action in (3, 5)]
        views = [env.observe(name) for name in env.views]
        return [first, *(step[0] for step in steps), *views], [step[4]["row"] for step in steps]

    runtimes = np.arange(100, 130)
    shown, rows = seen(runtimes)
    others = 1000 - runtimes**2 // 20
    if task == "search":
        others[rows] = runtimes[rows]
    assert data_equivalence(tuple(shown), tuple(seen(others)[0]), exact=True)


def test_the_observation_shows_the_graph_and_the_sample(tmp_path):
    path = write(tmp_path / "g.npz", layout_arrays(12, 2), node_config_ids=[2, 9])
    env, graph = LayoutEnv(path), read(path)
    seen, info = env.reset(seed=0)
    nodes = [1, 2, 3, 8, 9, 10]
    assert seen["node_mask"].sum() == 6 and info["hidden_configurable"] == 0
    assert np.array_equal(seen["node_features"][:6], signed_log(graph.node_features[nodes]))
    assert seen["edges"][:5].tolist() == [[1, 0], [2, 1], [4, 3], [5, 4], [-1, -1]]
    assert seen["configurable"][:3].tolist() == [1, 4, -1]
    settings = graph.configs(graph.config_of_row[env.step(7)[4]["row"]])[0]
    assert np.array_equal(seen["configs"][7, :2, :18], signed_log(settings))
    assert not seen["picked"].any()


def test_a_large_graph_shows_the_nodes_that_vary(tmp_path):
    arrays = layout_arrays(300, 100)
    arrays["node_config_feat"][:, :96] = 1
    env = LayoutEnv(write(tmp_path / "g.npz", arrays), max_nodes=6, max_configurable=4)
    seen, info = env.reset(seed=0)
    assert seen in env.observation_space and info["hidden_configurable"] == 96
    assert np.array_equal(seen["configs"][..., :18], signed_log(env.observe("configs")[:, 96:]))
    assert len(env.observe("graph").opcodes) == 300


def test_wider_files(tmp_path):
    path = write(tmp_path / "g.npz", node_feat=np.ones((12, 150)))
    assert LayoutEnv(path).reset()[0]["node_features"].shape[1] == 150
    with pytest.raises(relay_gym.Error, match="node_width=150"):
        LayoutEnv().reset(benchmark=path)


@pytest.mark.parametrize("benchmark", [None, "tpugraphs://layout-cpu-shipped/train/net003"])
@pytest.mark.parametrize("task", ["rank", "search"])
def test_fork_and_replay(task, benchmark):
    env = LayoutEnv(benchmark, task=task)
    env.reset(seed=1)
    env.step(4)
    twin = env.fork()
    assert data_equivalence(tuple(play(twin)), tuple(play(env)), exact=True)
    state = EnvState.from_json(env.state.to_json())
    other = LayoutEnv(task=task)
    other.reset(seed=2)
    assert other.apply(state)[1] == pytest.approx(env.episode_reward)
    assert other.state.benchmark == state.benchmark != ""


def test_wrappers_cycle_over_upstreams_uris(monkeypatch):
    monkeypatch.setenv("RELAY_GYM_TPUGRAPHS", str(shared("tpugraphs")))
    uris = [
        "tpugraphs://layout-xla-default/valid/unet_3d.4x4.bf16",
        get_dataset("tpugraphs://tile-xla/valid")[0].uri,
    ]
    env = CycleOverBenchmarks(gymnasium.make("relay_gym/Layout-v0"), uris)
    for uri in uris * 2:
        assert env.reset()[1]["benchmark"] == play(relay_gym.fork(env))[-1][4]["benchmark"] == uri


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "rnak"}, "Did you mean 'rank'"),
        ({"sample": 1}, "sample must be"),
        ({"node_width": 0}, "node_width must be"),
        ({"samples": 4}, "Did you mean 'sample'"),
        ({"sample": 10**9}, "the limit is"),
        ({"benchmark": "generator://random-v0/0"}, "no recorded run times"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(relay_gym.Error, match=message):
        LayoutEnv(**options)
