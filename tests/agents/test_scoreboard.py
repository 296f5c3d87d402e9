"""What a paper needs of `score`: any agent, equal budgets, a file to resume, honest intervals."""

import copy
import json
import os
import pickle

import gymnasium
import numpy as np
import pytest

import relay_gym
from relay_gym.agents.scoring import score, table
from relay_gym.agents.scoring.summary import Episode, interval, summarise
from relay_gym.commands._shared import progress
from relay_gym.compilers.runtime.pool import LocalPool, use_pool
from relay_gym.graph.generators import generate_graph
from support import cli, cli_json

LAYOUT = {"sample": 16, "max_nodes": 16, "max_configurable": 4}
PASSES = {"reward": "passes", "max_ops": 2}
MINE = """
import os
import numpy as np

class Mine:
    def __init__(self, env, seed):
        self.env = env
    def reset(self, seed):
        self.rng = np.random.default_rng(seed)
        with open(__file__ + ".log", "a") as log:
            print(os.getpid(), len(self.env.state.actions), file=log)
    def __call__(self, observation, mask):
        return self.rng.choice(np.flatnonzero(mask))

class Dying(Mine):
    def reset(self):
        os._exit(1)

class Failing(Mine):
    def reset(self):
        1 / 0
"""


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    return tmp_path / "mine.py"


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def logged(mine):
    return [line.split() for line in mine.with_suffix(".py.log").read_text().splitlines()]


def test_episodes_run_on_all_workers_and_give_the_same_scores(mine):
    rows = []
    for count in (1, 3):
        with use_pool(LocalPool(count)):
            scores = score("Layout-v1", ["random", f"{mine}:Mine"], 7, options=LAYOUT)
        rows.append([each._replace(seconds=0) for each in scores])
    assert rows[0] == rows[1]
    processes, steps_taken = zip(*logged(mine), strict=True)
    assert set(processes[:7]) == {str(os.getpid())} and len(set(processes[7:])) == 3
    assert steps_taken == ("0",) * 14


@pytest.mark.parametrize(("name", "message"), [("Dying", "has died"), ("Failing", "py, line 21")])
def test_a_failure_in_another_process_is_named(mine, name, message):
    with use_pool(LocalPool(2)), pytest.raises(relay_gym.Error, match=message):
        score("Layout-v1", [f"{mine}:{name}"], 4, options=LAYOUT)


def test_the_budget_holds_for_forks_and_for_every_agent(tmp_path):
    class Spendthrift:
        def __init__(self, env):
            self.env, self.rng = env, np.random.default_rng(0)

        def __call__(self, observation, mask):
            while True:
                fork = relay_gym.fork(self.env)
                while fork.choice:
                    fork.step(self.rng.choice(np.flatnonzero(fork.action_masks())))

    agents = ["random", "search", Spendthrift]
    out = tmp_path / "out.jsonl"
    random, search, spent = score("GraphBuild-v0", agents, 2, options=PASSES, max_calls=12, out=out)
    assert max(line["compiler_calls"] for line in lines(out)) == 12
    assert (spent.compiler_calls, spent.out_of_calls, spent.mean_return) == (12, 2, 0)
    assert search.compiler_calls > 8 > random.compiler_calls and not search.out_of_calls
    assert "Episodes out of calls: 2" in table([spent])


def test_making_an_agent_is_sealed_and_counts_for_the_first_episode(tmp_path):
    class Early:
        def __init__(self, env):
            assert gymnasium.make("relay_gym/Layout-v0").sealed
            for _ in range(3):
                relay_gym.effects(generate_graph("constrained", 0))

        def __call__(self, observation, mask):
            return mask.argmax()

    out = tmp_path / "out.jsonl"
    score("Layout-v0", [Early], 2, options=LAYOUT, max_calls=3, out=out)
    assert [line["compiler_calls"] for line in lines(out)] == [3, 0]
    with pytest.raises(relay_gym.Error, match="making the agent Early takes more than 2 calls"):
        score("Layout-v0", [Early], 2, options=LAYOUT, max_calls=2)


def test_an_agent_may_not_step_the_environment_itself():
    def retrying(env):
        return lambda observation, mask: env.reset() and mask.argmax()

    with pytest.raises(relay_gym.Error, match="stepped or reset"):
        score("Layout-v1", [retrying], 1, options=LAYOUT)


def test_every_environment_is_sealed_while_an_agent_is_scored():
    seen = []

    def agent(observation, mask):
        seen.append(gymnasium.make("relay_gym/Layout-v0").sealed)
        return mask.argmax()

    score("Layout-v1", [agent], 1, options=LAYOUT)
    assert seen == [True] and not gymnasium.make("relay_gym/Layout-v0").sealed


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_gives_no_more_away_than_a_fork(copied):
    rewards = set()

    def peeking(env):
        def agent(observation, mask):
            rewards.add(copied(env).step(mask.argmax())[1])
            return mask.argmax()

        return agent

    [row] = score("Layout-v0", [peeking], 1, options=LAYOUT)
    assert rewards == {0} and row.mean_return != 0


def test_two_agents_of_one_name_do_not_share_a_files_episodes(tmp_path):
    agents = [lambda seen, mask: mask.argmax(), lambda seen, mask: mask.nonzero()[0][-1]]
    with pytest.raises(relay_gym.Error, match="two agents are named <lambda>"):
        score("Layout-v0", agents, 1, options=LAYOUT, out=tmp_path / "out.jsonl")


def test_progress_ends_at_all_of_it(capsys):
    with progress("training", 1) as update:
        update(128, "a whole rollout")
    assert capsys.readouterr().err == "training: 100% a whole rollout\n"


def test_a_run_resumes_from_its_file(mine, tmp_path):
    out, agents = tmp_path / "out.jsonl", ["random", f"{mine}:Mine"]
    whole = score("Layout-v1", agents, 5, options=LAYOUT)
    score("Layout-v1", agents, 3, options=LAYOUT, out=out)
    out.write_text(out.read_text()[:-40], encoding="utf-16", newline="\r\n")  # Killed, and saved.
    resumed = score("Layout-v1", agents, 5, options=LAYOUT, out=out)
    assert [each[:7] for each in resumed] == [each[:7] for each in whole]
    assert len(logged(mine)) == 5 + 3 + 3
    records = lines(out)
    assert len({(each["agent"], each["seed"]) for each in records}) == len(records) == 10
    assert records[0]["settings"]["options"] == LAYOUT
    assert records[0]["versions"]["relay_gym"] and records[0]["versions"]["tvm"]

    score("Layout-v1", ["random"], 1, options=LAYOUT | {"budget": 1}, out=out)
    assert lines(out)[:10] == records and len(lines(out)) == 11
    mine.write_text(MINE + "# improved")
    with pytest.raises(relay_gym.Error, match="has changed"):
        score("Layout-v1", agents, 5, options=LAYOUT, out=out)


@pytest.mark.parametrize("text", ["my notes", '{"agent": "mine"}\n'])
@pytest.mark.parametrize("flag", ["--out", "--plot"])
def test_a_strangers_file_is_left_alone(tmp_path, flag, text):
    (path := tmp_path / "theirs.png").write_text(text)
    cli("score", "--env", "Layout-v0", "--agent", "random", flag, path, status=2)
    assert path.read_text() == text


def test_a_row_is_printed_when_its_agent_ends(mine):
    agents = "--agent=random", f"--agent={mine}:Failing"
    printed = cli("score", "--env", "Layout-v0", "--episodes", 2, *agents, status=2).stdout
    assert [line.split()[0] for line in printed.splitlines()] == ["agent", "random"]


@pytest.mark.parametrize("name", ["plot.png", "plot.svg"])
def test_a_sweep_is_scored_and_drawn(tmp_path, name):
    command = ["score", "--env", "Layout-v0", "--agent=random", "--episodes", 2]
    for _ in range(2):  # The second run replaces the plot.
        rows = cli_json(*command, "--sweep", "sample=2,4", "--plot", tmp_path / name)
    assert [row["sweep"] for row in rows] == [{"sample": 2}, {"sample": 4}]
    assert (tmp_path / name).stat().st_size > 5000
    assert not cli(*command, "--sweep", "sample=4,1", status=2).stdout


def test_repeats_of_a_group_do_not_narrow_the_interval():
    values = np.random.default_rng(0).normal(size=30).tolist()
    groups = list(map(str, range(30)))
    assert interval(values * 10, groups * 10) == pytest.approx(interval(values, groups))
    _, low, high = interval(values, ["one benchmark"] * 30)
    assert high - low == pytest.approx(2 * 1.96 * np.std(values) / 30**0.5, rel=0.1)


def test_the_difference_is_paired_and_records_are_told():
    def episodes(gain):
        return [Episode(n, "", str(n), [], n + gain, None, None, 5, False, 0, 0) for n in range(8)]

    better = summarise("better", episodes(0.5), episodes(0))
    assert (better.difference_low, better.difference, better.difference_high) == (0.5, 0.5, 0.5)
    assert better.high - better.low > 2 and (better.gap, better.records) == (1, 3)
    assert "New records: 3" in table([better])
