import dataclasses

import gymnasium
import numpy as np
import pytest

from relay_gym.envs.state import save_states
from support import cli, cli_json
from toy_env import play


@pytest.mark.slow
def test_benchmarks_lists_datasets_and_their_members(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(
        "from relay_gym.benchmarks import NamedDataset, get_dataset, register_dataset\n"
        "first = get_dataset('generator://random-v0')[0]\n"
        "register_dataset(NamedDataset('mine-v0', {'first': first.load}))\n"
    )
    monkeypatch.setenv("RELAY_GYM_PLUGINS", str(tmp_path / "mine.py"))
    assert cli("benchmarks", "mine-v0").stdout == "benchmark://mine-v0/first\n"
    datasets = {record["dataset"]: record for record in cli_json("benchmarks")}
    assert datasets["generator://constrained-v0"]["size"] is None
    assert datasets["benchmark://mine-v0"]["size"] == 1
    members = cli_json("benchmarks", "models-v0/test")
    assert len(members) == datasets["benchmark://models-v0"]["test"] > 0
    assert len(cli("benchmarks", "generator://random-v0").stdout.split()) == 20
    assert "Did you mean" in cli("benchmarks", "model-v0", status=2).stderr
    (tmp_path / "mine.py").write_text("1 / 0")
    assert "ZeroDivisionError" in cli("benchmarks", status=2).stderr


def test_a_plugin_runs_as_a_script_does(tmp_path, monkeypatch):
    (tmp_path / "beside.py").write_text("NAME = 'mine-v0'")
    (tmp_path / "mine.py").write_text(
        "from __future__ import annotations\n"
        "import beside, dataclasses\n"
        "from relay_gym.benchmarks import NumberedDataset, register_dataset\n"
        "@dataclasses.dataclass\nclass Maker:\n    size: int\n"
        "register_dataset(NumberedDataset(beside.NAME, Maker))\n"
    )
    monkeypatch.setenv("RELAY_GYM_PLUGINS", str(tmp_path / "mine.py"))
    assert cli("benchmarks", "mine-v0", "-n", 1).stdout == "benchmark://mine-v0/0\n"


@pytest.fixture(scope="module")
def states():
    env, states = gymnasium.make("relay_gym/GraphBuild-v0", max_ops=3), []
    for seed, benchmark in (0, None), (None, "generator://constrained-v0/1"):
        env.reset(seed=seed, options={"benchmark": benchmark})
        play(env, np.random.default_rng(0))
        states.append(env.unwrapped.state)
    return states


@pytest.mark.parametrize("name", ["states.jsonl", "states.csv"])
def test_replay_reproduces_in_another_process(tmp_path, states, name):
    save_states(tmp_path / name, states)
    records = cli_json("replay", tmp_path / name)
    assert [(r["reproduced"], r["reward"]) for r in records] == [(True, s.reward) for s in states]


def test_replay_exits_with_1_for_a_difference_and_2_for_what_it_cannot_read(tmp_path, states):
    path, wrong = tmp_path / "states.jsonl", dataclasses.replace(states[0], reward=123)
    wrong.save(path)
    assert "was 123" in cli("replay", path, status=1).stdout
    save_states(path, [dataclasses.replace(wrong, settings={"reward": play}), states[0]])
    result = cli("replay", path, status=2)
    assert "toy_env.play" in result.stderr
    assert "2  reproduced" in result.stdout
    path.write_text("")
    assert "no states" in cli("replay", path, status=2).stderr
