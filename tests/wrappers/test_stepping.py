import gymnasium
import numpy as np
import pytest

import relay_gym
from relay_gym.wrappers import (
    ActionSubset,
    CycleOverBenchmarks,
    CycleOverBenchmarksIterator,
    ForkOnStep,
    RandomOrderBenchmarks,
    ValidateBenchmarkAfterEveryStep,
    Wrapper,
)
from toy_env import URIS, Digits, play, visit


def test_undo_goes_back_to_the_reset_and_no_further():
    env = ForkOnStep(gymnasium.wrappers.TimeLimit(Digits(noise=1.0), 3))
    env.reset(seed=0)
    states = []
    for action in 0, 3, 1:
        states.append(env.state)
        env.step(action)
    while states:
        assert env.undo()
        assert env.state == states.pop()
    assert not env.undo()
    assert [env.step(action)[3] for action in (1, 2, 1)] == [False, False, True]
    env.reset()
    assert not env.undo()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda env: CycleOverBenchmarks(env, iter(URIS)),
        lambda env: CycleOverBenchmarksIterator(env, lambda: URIS),
        lambda env: RandomOrderBenchmarks(env, URIS, rng=0),
    ],
)
def test_undo_keeps_the_benchmark_order_and_the_monitors_file(wrap, tmp_path):
    from stable_baselines3.common.monitor import Monitor

    with ForkOnStep(Monitor(wrap(Digits(length=2)), str(tmp_path))) as env:
        seen = visit(env, 2)
        env.step(0)
        env.undo()
        env.multistep([3, 2])
        assert seen + visit(env, 10) == visit(wrap(Digits()), 12)
    assert "5.0,2," in (tmp_path / "monitor.csv").read_text()


def test_forks_undo_separately():
    env = ForkOnStep(Digits())
    env.reset()
    env.multistep([1, 2])
    twin = env.fork()
    twin.undo()
    twin.step(3)
    twin.close()
    env.undo()
    assert (env.observe("text"), twin.observe("text")) == ("1", "13")


def test_a_subset_maps_actions_masks_and_names():
    env = ActionSubset(gymnasium.make(Digits.env_id), ["three", 0])
    env.reset()
    assert (env.action_space.n, env.action_names) == (2, ("three", "zero"))
    env.step(np.array(1))
    assert env.action_masks().tolist() == [True, False]
    assert env.step(np.int64(0))[1] == 10
    assert env.state.actions == (0, 3)
    with pytest.raises(relay_gym.Error, match="from 0 to 1"):
        env.step(-1)


def test_a_dead_end_truncates_and_the_mask_is_never_empty():
    env = ActionSubset(Digits(), [2])
    env.reset()
    assert env.step(0)[3:] == (True, {"no_action_left": True})
    assert env.action_masks().any()


@pytest.mark.parametrize(
    ("actions", "message"),
    [
        ([], "at least one"),
        ([1, "one"], "once"),
        ([4], "0 to 3"),
        (["tow"], "'two'"),
        ("one", "list"),
    ],
)
def test_a_bad_subset_is_refused(actions, message):
    with pytest.raises(relay_gym.Error, match=message):
        ActionSubset(Digits(), actions)


def test_validation_sees_every_step_of_a_multistep():
    def no_threes(env):
        return "a three" if "3" in env.observe("text") else None

    env = ValidateBenchmarkAfterEveryStep(Digits(), -50, no_threes)
    env.reset()
    assert env.fork().multistep([1, 2, 1, 2])[1:3] == (6, True)
    assert env.multistep([1, 3, 2])[1:] == (-49, True, False, {"error_details": "a three"})


def test_validation_compiles_a_real_graph():
    env = ValidateBenchmarkAfterEveryStep(gymnasium.make("relay_gym/GraphBuild-v0", max_ops=1))
    env.reset(seed=0)
    assert all(step[2] > env.reward_penalty for step in play(env, np.random.default_rng(0)))


def test_validation_needs_a_validator():
    with pytest.raises(relay_gym.Error, match="validate=function"):
        ValidateBenchmarkAfterEveryStep(gymnasium.make("CartPole-v1"))


def test_apply_replays_through_the_stack_and_uses_up_no_benchmark():
    source = Digits(noise=1.0, benchmark=URIS[4])
    source.reset()
    source.multistep([3, 1])
    env = gymnasium.make(Digits.env_id, noise=1.0, max_episode_steps=3)
    env = CycleOverBenchmarks(ActionSubset(env, [3, 1]), URIS)
    assert env.apply(source.state)[1] == source.episode_reward
    assert env.state == source.state
    assert env.step(0)[3]
    assert visit(env, 1) == URIS[:1]
    source.step(2)
    with pytest.raises(relay_gym.Error, match="not in the subset"):
        env.apply(source.state)


def test_a_wrapper_forwards_only_what_the_environment_has():
    env = Wrapper(gymnasium.make("CartPole-v1"))
    env.reset()
    assert not env.has_wrapper_attr("action_masks")
    env.set_wrapper_attr("state", np.zeros(4))
    assert not env.unwrapped.state.any()
