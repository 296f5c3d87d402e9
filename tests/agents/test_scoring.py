import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import scipy.stats
from optimize_graphs import dense
from sb3_contrib import MaskablePPO
from stable_baselines3 import DQN, PPO

import relay_gym
from relay_gym.agents import load_agent
from relay_gym.agents.episodes import held_out
from relay_gym.agents.runs import Settings
from relay_gym.agents.scoring import score, table
from relay_gym.agents.tasks import TASKS
from relay_gym.agents.training import train
from relay_gym.benchmarks import SPLITS
from relay_gym.core.errors import Notice
from support import cli, cli_json

SMALL = {"max_ops": 4}
MINE = """
def first(observation, mask):
    print("thinking")
    return mask.argmax()

class Last:
    def __call__(self, observation, mask):
        return mask.nonzero()[0][-1]

def broken(observation, mask):
    return observation["colour"]
"""


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    return tmp_path / "mine.py"


def test_the_command_prints_a_line_for_each_agent(mine):
    agents = ["random", f"{mine}:first", f"{mine}:Last"]
    command = ["score", "--env", "Layout-v0", "--episodes", 6, *(f"--agent={a}" for a in agents)]
    lines = cli_json(*command)
    assert [line["agent"] for line in lines] == agents
    for line in lines:
        assert -1 < line["low"] < line["mean_return"] < line["high"] < 1
        assert (line["success_rate"], line["compiler_calls"]) == (None, 0) and line["seconds"] > 0
    # The two orders are each other's reverse, so only on the same episodes do they cancel.
    assert lines[1]["mean_return"] == pytest.approx(-lines[2]["mean_return"])
    rows = cli(*command).stdout.splitlines()[1:]
    assert [row.split()[1] for row in rows] == [f"{line['mean_return']:.3f}" for line in lines]
    failure = cli("score", "--env", "GraphBuild-v0", "--agent", f"{mine}:broken", status=2).stderr
    assert "KeyError: 'colour'" in failure and "mine.py, line 11" in failure


def test_the_interval_counts_graphs_and_not_repeats_of_them():
    dataset = TASKS["relay_gym/Layout-v0"].dataset
    graphs = len({start.benchmark for start in held_out("test", 100, 0, dataset)})
    returns = {}

    def keep(name, env, episode):
        assert episode.total == env.episode_reward
        returns.setdefault(episode.benchmark, []).append(episode.total)

    agents = {"first": lambda observation, mask: mask.argmax()}
    [found] = score("Layout-v0", agents, 5 * graphs, on_episode=keep)
    means = np.mean(list(returns.values()), axis=1)
    assert len(means) == graphs and found.mean_return == pytest.approx(means.mean())
    assert found.high - found.low == pytest.approx(2 * 1.96 * scipy.stats.sem(means), rel=0.25)
    [single] = score("GraphBuild-v0", "random", 1)
    assert single.low == single.mean_return == single.high
    assert len(set(map(len, table([found, single]).splitlines()))) == 1


@pytest.mark.parametrize("dataset", sorted(filter(None, (t.dataset for t in TASKS.values()))))
def test_the_splits_share_nothing(dataset):
    starts = [held_out(split, 50, 0, dataset) for split in SPLITS]
    for field in (lambda start: start.seed, lambda start: start.benchmark.uri):
        parts = [set(map(field, part)) for part in starts]
        assert len(set().union(*parts)) == sum(map(len, parts))
    seeds = [held_out(split, 1, seed)[0].seed for split in SPLITS for seed in range(4)]
    assert len(set(seeds)) == 12 and min(seeds) > 2**31


def test_baselines_beat_chance_and_repeat():
    random, heuristic, again = score("GraphBuild-v0", ["random", "heuristic", "random"], 10)
    assert heuristic.low > random.high and again[:5] == random[:5]
    random, search = score("GraphBuild-v0", ["random", "search"], 3, options=SMALL)
    assert search.mean_return > random.mean_return
    options = {"benchmark": dense(), "reward": "kernels"}
    assert score("Optimize-v0", ["heuristic"], 1, options=options)[0].mean_return > 0


def test_the_calls_of_forks_are_counted():
    options = {"reward": "passes", "max_ops": 1}
    random, search = score("GraphBuild-v0", ["random", "search"], 1, options=options)
    assert random.compiler_calls == 1 and 32 < search.compiler_calls <= 65


def test_search_plans_again_when_its_advice_is_not_taken():
    env = gymnasium.make("relay_gym/Layout-v0", sample=4)
    agent = load_agent("search", env)
    observation, _ = env.reset(seed=0)
    agent(observation, env.action_masks())
    observation, _ = env.reset(seed=1)
    done = False
    while not done:
        observation, _, done, _, info = env.step(agent(observation, env.action_masks()))
    assert info["kendall_tau"] == 1


def test_a_run_plays_where_its_actions_mean_the_same(tmp_path):
    train(
        Settings.of("GraphBuild-v0", steps=1, n_envs=1, options={"reward": "diversity", **SMALL}),
        tmp_path,
    )
    with pytest.warns(Notice, match="--set max_ops=4"):
        assert score("GraphBuild-v0", [tmp_path], 3)[0].mean_return > 0
    with pytest.raises(relay_gym.Error, match="other actions"):
        score("GraphBuild-v0", [tmp_path], options={"opset": "all"})
    with pytest.raises(relay_gym.Error, match="not for relay_gym/Layout-v0"):
        score("Layout-v0", [tmp_path])


@pytest.mark.parametrize(("algorithm", "flat"), [(MaskablePPO, False), (PPO, True), (DQN, False)])
def test_a_saved_model_takes_its_best_allowed_action(algorithm, flat, tmp_path):
    options = {"max_nodes": 8, "max_configurable": 2, "sample": 5}
    env = gymnasium.make("relay_gym/Layout-v0", **options)
    wrapped = gymnasium.wrappers.FlattenObservation(env) if flat else env
    keywords = {"buffer_size": 10} if algorithm is DQN else {}
    model = algorithm("MlpPolicy" if flat else "MultiInputPolicy", wrapped, seed=0, **keywords)
    model.save(tmp_path / "model.zip")
    agent = load_agent(tmp_path / "model.zip", env)
    best, _ = model.predict(wrapped.reset(seed=0)[0], deterministic=True)
    observation, _ = env.reset(seed=0)
    assert agent(observation, env.action_masks()) == best
    assert agent(observation, np.arange(5) != best) != best
    with pytest.raises(relay_gym.Error, match="other options"):
        score("Layout-v0", [tmp_path / "model.zip"])


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        ("randon", "Did you mean 'random'"),
        ("pretrained", "Layout-v0 has no 'pretrained' agent. It has: random, search"),
        ("mine.py", "mine.py:NAME"),
        ("mine.py:frist", "Did you mean 'first'"),
        ("absent.py:first", "no file absent.py"),
        ("syntax.py:first", "SyntaxError"),
        ("absent.zip", "no file absent.zip"),
        ("text.zip", "holds no model"),
        (".", "not a training run"),
    ],
)
def test_a_bad_agent_is_named_before_any_plays(agent, message, mine, monkeypatch):
    monkeypatch.chdir(mine.parent)
    for name in ("syntax.py", "text.zip"):
        (mine.parent / name).write_text("def (")
    with pytest.raises(relay_gym.Error, match=message):
        score("Layout-v0", {"a": lambda observation, mask: pytest.fail("played"), "b": agent})


def test_bad_settings_are_named():
    for keywords, message in [
        ({"env": "Layout-v9"}, "unknown environment"),
        ({"split": "tests"}, "Did you mean 'test'"),
        ({"episodes": 0}, "episodes must be"),
        ({"options": {"sampel": 3}}, "Did you mean 'sample'"),
    ]:
        with pytest.raises(relay_gym.Error, match=message):
            score(**{"env": "Layout-v0", "agents": ["random"]} | keywords)


@pytest.mark.slow
def test_agents_without_a_network_load_no_pytorch():
    program = (
        "import sys, relay_gym.agents.scoring as s;"
        "s.score('GraphBuild-v0', ['random', 'heuristic', 'search'], 1, options={'max_ops': 1});"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
