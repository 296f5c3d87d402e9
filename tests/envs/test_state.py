import csv
import dataclasses
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import relay_gym
from relay_gym.envs.replay import replay
from relay_gym.envs.state import EnvState, load_states, save_states
from toy_env import URIS, Digits

formats = pytest.mark.parametrize("name", ["states.jsonl", "states.csv"])
texts = st.text("=+-@'\", ;\t\r\n\0aé\u2028") | st.text()
states = st.builds(
    EnvState,
    env_id=texts,
    benchmark=texts,
    settings=st.dictionaries(texts, texts | st.integers() | st.lists(st.booleans())),
    seed=st.integers(min_value=0),
    memory=st.lists(texts),
    actions=st.lists(st.integers()),
    reward=st.floats(allow_nan=False),
    toolchain=texts,
)


@pytest.fixture
def state():
    env = Digits(noise=1.0, benchmark=URIS[0])
    env.reset(seed=0)
    env.multistep([0, 0, 3, 1, 2])
    return env.state


@formats
@given(st.lists(states, max_size=3))
def test_any_state_survives_a_file(tmp_path_factory, name, saved):
    path = tmp_path_factory.getbasetemp() / name
    save_states(path, saved)
    assert load_states(path) == saved


def test_no_cell_is_a_formula(tmp_path):
    EnvState(env_id="=1+1", benchmark=" @SUM(A1)", toolchain="-2+3").save(tmp_path / "s.csv")
    row = next(csv.DictReader((tmp_path / "s.csv").read_text().splitlines()))
    assert [row[name][0] for name in ("env_id", "benchmark", "toolchain")] == ["'"] * 3


def test_a_spreadsheets_csv_reads_the_same(tmp_path, state):
    path = tmp_path / "s.csv"
    state.save(path)
    header, row = csv.reader(path.read_text().splitlines())
    row[header.index("reward")] = str(state.reward).replace(".", ",")
    with path.open("w", encoding="utf-16", newline="") as file:
        rows = [["My runs"], [], [*map(str.title, header), "Note"], [*row, "best"], [""] * 10]
        csv.writer(file, delimiter=";").writerows(rows)
    assert load_states(path) == [state]


def test_reformatted_json_reads_the_same(tmp_path, state):
    text = json.dumps([json.loads(state.to_json())] * 2, indent=2)
    (tmp_path / "s.json").write_text(f"```json\n// My runs\n{text}\n```\n")
    assert load_states(tmp_path / "s.json") == [state] * 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2"),
        ({"actions": [1.5]}, "whole numbers"),
        ({"seed": -1}, "negative"),
        ({"reward": None}, "'reward' cannot be"),
        ({"reward": 10**400}, "too large"),
    ],
)
def test_a_bad_record_is_named_with_its_place(tmp_path, state, change, message):
    bad = json.dumps(json.loads(state.to_json()) | change)
    (tmp_path / "s.jsonl").write_text(f"{state.to_json()}\n{bad}\n")
    with pytest.raises(relay_gym.Error, match=f"s.jsonl, state 2: .*{message}"):
        load_states(tmp_path / "s.jsonl")


def test_settings_compare_as_json_values():
    state = EnvState(env_id="e", settings={"ops": ("a",), "n": np.int64(3), "reward": print})
    EnvState.from_json(state.to_json()).check_fits("e", {"ops": ["a"], "n": 3, "reward": print})
    assert state.python_objects == {"reward": "builtins.print"}
    with pytest.raises(relay_gym.Error, match="n is 3 in the state and 4 here"):
        state.check_fits("e", {"ops": ["a"], "n": 4, "reward": print})
    with pytest.raises(relay_gym.Error, match="comes from e"):
        state.check_fits("f", state.settings)


def test_replay_checks_the_reward_within_the_tolerance(state, monkeypatch):
    assert replay(state) == (True, state.reward, "")
    changed = dataclasses.replace(state, reward=state.reward * 1.01, toolchain="old")
    assert not replay(changed).reproduced
    monkeypatch.setattr(Digits, "reward_tolerance", 0.05, raising=False)
    assert replay(changed) == (True, state.reward, "the toolchain is '', and was 'old'")
    assert not replay(changed, tolerance=0).reproduced
    monkeypatch.setattr(Digits, "reward_margin", 5, raising=False)
    assert replay(dataclasses.replace(state, reward=state.reward - 4)).reproduced
    assert "ended after" in replay(dataclasses.replace(state, actions=state.actions * 2)).message


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"env_id": "this:Digits-v0"}, "unknown environment"),
        ({"env_id": "CartPole-v1"}, "unknown environment"),
        ({"settings": {"colour": 1}}, "do not fit"),
        ({"settings": {"noise": print}}, r"builtins\.print.*env\.apply"),
    ],
)
def test_replay_says_why_it_cannot(state, change, message):
    with pytest.raises(relay_gym.Error, match=message):
        replay(dataclasses.replace(state, **change))
