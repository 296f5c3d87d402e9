import gymnasium
import numpy as np
import pytest

import relay_gym
from relay_gym.agents.search import beam_search, greedy_search, random_search
from relay_gym.wrappers import ActionSubset, CycleOverBenchmarks
from toy_env import URIS, Digits

every_search = pytest.mark.parametrize("search", [beam_search, greedy_search, random_search])


@pytest.fixture
def env():
    env = CycleOverBenchmarks(gymnasium.make(Digits.env_id), URIS)
    env.reset(seed=0)
    return env


def test_a_wide_beam_finds_what_greed_misses(env):
    assert greedy_search(env)[2:] == ((3, 2, 3, 2), 10, True)
    assert beam_search(env, 16)[2:] == ((0, 3, 0, 3), 20, True)
    assert random_search(env, 500, seed=0).reward == 20


@every_search
def test_the_result_replays_and_the_environment_stays(env, search):
    env.step(1)
    result = search(env, seed=0)
    assert env.state.actions == (1,)
    assert env.multistep(result.actions)[1:3] == (result.reward, True)
    assert result.env.state == env.state


@pytest.mark.parametrize(
    ("search", "limit"), [(beam_search, "branching"), (random_search, "episodes")]
)
def test_a_prior_leads_the_way(env, search, limit):
    def prior(observation, mask):
        return [50, 0, -np.inf, 0] if mask[0] else [99, 0, 0, 50]

    result = search(env, prior=prior, observation=env.reset()[0], **{limit: 1})
    assert result.actions == (0, 3, 0, 3)


@every_search
def test_limits_stop_a_search(env, search):
    assert search(env, seconds=0)[2:] == ((), 0, False)
    result = search(env, max_steps=2, seed=0)
    assert (len(result.actions), result.finished) == (2, False)


def test_a_finished_path_beats_a_better_unfinished_one():
    env = gymnasium.wrappers.TransformReward(ActionSubset(Digits(), [1, 2]), lambda reward: -reward)
    env.reset()
    assert beam_search(env)[3:] == (-6, True)


def test_the_beam_beats_chance_on_a_real_environment():
    env = gymnasium.make("relay_gym/GraphBuild-v0", max_ops=4)
    env.reset(seed=0)
    first, second = (beam_search(env, 3, branching=4, seed=0) for _ in range(2))
    assert first[2:] == second[2:]
    assert first.finished
    assert first.reward >= np.mean([random_search(env, 1, seed=seed).reward for seed in range(10)])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"width": 0}, "width"),
        ({"seconds": float("nan")}, "seconds"),
        ({"prior": print}, "observation="),
        ({"prior": lambda *_: [0], "observation": 0}, "4 logits"),
        ({"env": gymnasium.make("Pendulum-v1")}, "Discrete"),
    ],
)
def test_bad_arguments_are_named(env, arguments, message):
    with pytest.raises(relay_gym.Error, match=message):
        beam_search(**{"env": env, **arguments})
