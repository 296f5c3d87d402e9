import gymnasium
import numpy as np
import pytest

import relay_gym
from relay_gym.benchmarks import get_dataset
from relay_gym.core.errors import UsageError
from relay_gym.envs.replay import replay
from relay_gym.envs.scene import Option, distinct
from relay_gym.wrappers import ActionSubset, TextInterface

CASES = {
    "GraphBuild-v0": {"max_ops": 6, "opset": "all-v1", "max_passes": 2},
    "GraphBuild-v1": {},
    "Optimize-v0": {
        "benchmark": "benchmark://kernels-v0/resnet18-shortcut-14",
        "reward": "kernels",
        "threads": 1,
    },
    "Layout-v0": {"task": "search"},
    "Layout-v1": {"sample": 16},
}


@pytest.mark.parametrize("name", CASES)
def test_text_plays_the_same_episode_as_numbers(name):
    numbers, inner = (gymnasium.make(f"relay_gym/{name}", **CASES[name]) for _ in range(2))
    env, rng = TextInterface(inner), np.random.default_rng(0)
    numbers.reset(seed=3)
    (text, info), over = env.reset(seed=3), False
    while not over:
        allowed = list(numbers.action_meanings())
        assert sorted(allowed) == np.flatnonzero(numbers.action_masks()).tolist()
        assert text in env.observation_space and text.startswith("Goal: ")
        assert len(info["actions"]) == len(allowed) and all(a in text for a in info["actions"])
        at = 0 if "pass:" in text else rng.integers(len(allowed))
        text, reward, over, _, info = env.step(f"  {info['actions'][at].swapcase()}\n")
        assert (reward, over) == numbers.step(allowed[at])[1:3]
    assert env.state == numbers.state
    assert info["actions"] == [] and text.endswith("The episode is over.")
    assert env.fork().apply(env.state)[0] == env.multistep([])[0] == text


def test_an_unknown_action_is_masked_out_and_told_the_nearest():
    env = TextInterface(gymnasium.make("relay_gym/GraphBuild-v0"))
    before = env.reset(seed=0)[1]["actions"]
    text, reward, *_, info = env.step("nn.rellu")
    assert text.startswith("'nn.rellu' is not an allowed action. The nearest is 'nn.relu'.")
    assert (reward, info["masked_action"], info["actions"]) == (-0.1, True, before)
    for odd in "", "é\0" * 100_000:
        assert env.step(odd)[0] in env.observation_space
    assert env.multistep(["?"] * 200)[3]
    assert replay(env.state).reproduced


def test_long_programs_and_menus_are_cut_to_fit():
    builder = relay_gym.GraphBuilder()
    value = builder.input("größe", (2, 3))
    for _ in range(500):
        value = builder.call("exp", value)
    env = TextInterface(gymnasium.make("relay_gym/GraphBuild-v0", benchmark=builder.build()))
    env.reset(seed=0)
    text = env.step("tanh")[0]
    assert 7_000 < len(text) < 8_000 and text in env.observation_space
    assert "left out" in text and "%499 = exp(%498)" in text
    uri = get_dataset("tpugraphs://layout-cpu-shipped/test")[0].uri
    env = TextInterface(gymnasium.make("relay_gym/Layout-v0", benchmark=uri, sample=200))
    text, info = env.reset(seed=0)
    assert len(text) < 8_000 and len(info["actions"]) == info["sample"] > 16


def test_options_that_read_the_same_are_told_apart():
    options = distinct([Option(4, "1f"), Option(5, "1F"), Option(6, "2f")])
    assert [option.text for option in options] == ["1f", "1F #2", "2f"]


def test_a_subset_has_its_own_meanings_and_no_text():
    env = ActionSubset(gymnasium.make("relay_gym/Layout-v0"), [5, 2])
    env.reset(seed=0)
    assert env.action_meanings() == {0: "config 5", 1: "config 2"}
    with pytest.raises(UsageError, match="changes the actions"):
        TextInterface(env)
