import subprocess
import sys
import threading

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers as gym_wrappers
from gymnasium.utils.env_checker import data_equivalence

import relay_gym
from relay_gym import fork
from relay_gym.wrappers import CycleOverBenchmarks, ForkOnStep, Wrapper
from relay_gym.wrappers.forking import layers
from toy_env import URIS, Digits, play

STACKS = {
    "TimeLimit": lambda env: gym_wrappers.TimeLimit(env, 6),
    "Autoreset": gym_wrappers.Autoreset,
    "statistics": gym_wrappers.RecordEpisodeStatistics,
    "NormalizeReward": gym_wrappers.NormalizeReward,
    "NormalizeObservation": gym_wrappers.NormalizeObservation,
    "frames": lambda env: gym_wrappers.FrameStackObservation(env, 3),
    "delay": lambda env: gym_wrappers.DelayObservation(env, 2),
    "time": gym_wrappers.TimeAwareObservation,
    "sticky": lambda env: gym_wrappers.StickyAction(env, 0.5),
    "TransformReward": lambda env: gym_wrappers.TransformReward(env, lambda reward: 2 * reward),
    "undo": ForkOnStep,
}


def same(first, second):
    return data_equivalence(tuple(first), tuple(second), exact=True)


@pytest.mark.parametrize("name", STACKS)
def test_gymnasiums_wrappers_fork_with_their_state(name):
    env = gymnasium.make(Digits.env_id, max_episode_steps=20, length=12, noise=1.0)
    env = STACKS[name](CycleOverBenchmarks(gym_wrappers.FlattenObservation(env), URIS))
    env.reset(seed=0)
    play(env, np.random.default_rng(0), steps=3)
    twin = fork(env)
    assert list(map(type, layers(twin))) == list(map(type, layers(env)))
    assert same(play(twin, np.random.default_rng(1)), play(env, np.random.default_rng(1)))
    twin.reset(), env.reset()
    assert same(play(twin, np.random.default_rng(2)), play(env, np.random.default_rng(2)))


@pytest.mark.parametrize("env_id", ["CartPole-v1", "FrozenLake-v1", "Pendulum-v1"])
def test_other_environments_fork_with_their_random_state(env_id):
    def go_on(env):
        return [env.step(env.action_space.sample())[:4], env.reset()[0]]

    env = gymnasium.make(env_id)
    env.reset(seed=0)
    env.action_space.seed(0)
    env.step(env.action_space.sample())
    assert same(go_on(fork(env)), go_on(env))


def test_a_real_episode_forks_at_every_step():
    env = CycleOverBenchmarks(gymnasium.make("relay_gym/GraphBuild-v0", max_ops=3), URIS)
    env.reset(seed=0)
    rng, forks, steps = np.random.default_rng(0), [], []
    while not (steps and steps[-1][3]):
        forks.append(env.fork())
        steps += play(env, rng, steps=1)
    env.close()
    assert len(forks) > 3  # Some are in the middle of an operator.
    for start, twin in enumerate(forks):
        assert same([(step[0], *twin.step(step[0])[:4]) for step in steps[start:]], steps[start:])
        assert twin.state == env.state


def test_a_forked_monitor_leaves_the_file_to_its_parent(tmp_path):
    from stable_baselines3.common.monitor import Monitor

    env = Monitor(Digits(), str(tmp_path))
    env.reset()
    env.step(1)
    twin = fork(env)
    assert Wrapper(twin).multistep([0, 3, 2])[4]["episode"]["r"] == 13
    twin.close()
    Wrapper(env).multistep([0, 1, 0])
    env.close()
    assert (env.get_episode_rewards(), twin.get_episode_rewards()) == ([2], [13])
    assert [line[:5] for line in (tmp_path / "monitor.csv").read_text().split("\n")[2:-1]] == [
        "2.0,4"
    ]


@pytest.mark.parametrize("style", ["argument", "closure", "method in a closure"])
def test_a_forked_action_masker_asks_the_fork(style):
    from sb3_contrib.common.wrappers import ActionMasker

    inner = Digits()
    method = inner.action_masks
    functions = {
        "argument": lambda env: env.action_masks(),
        "closure": lambda _: inner.action_masks(),
        "method in a closure": lambda _: method(),
    }
    env = ActionMasker(inner, functions[style])
    env.reset()
    twin = fork(env)
    twin.step(2)
    assert twin.action_masks().tolist() == [True, True, False, True]
    assert env.action_masks().all()


def test_a_users_wrapper_is_copied_deeply_and_may_choose(tmp_path):
    class Notes(gymnasium.Wrapper):
        def __init__(self, env, file):
            super().__init__(env)
            self.file, self.lock, self.seen = file, threading.Lock(), {"actions": [[1]]}

    with (tmp_path / "notes").open("w") as file:
        env = Notes(Digits(), file)
        with pytest.raises(relay_gym.Error, match=r"Notes: its 'file'.*fork_attributes"):
            fork(env)
        Notes.fork_attributes = lambda self: {"file": None}
        twin = fork(env)
    twin.seen["actions"][0].append(2)
    assert (twin.file, env.seen) == (None, {"actions": [[1]]})
    assert twin.lock is not env.lock


def test_a_fork_that_raises_leaves_its_parent_working():
    env = gym_wrappers.TransformReward(Digits(), lambda reward: 1 / reward)
    env.reset()
    with pytest.raises(ZeroDivisionError):
        fork(env).step(0)
    assert env.step(2)[1] == 0.5
    assert env.unwrapped.state.actions == (2,)


def test_only_one_environment_forks():
    with pytest.raises(relay_gym.Error, match="one Gymnasium environment"):
        fork(gymnasium.make_vec("CartPole-v1", 2))


def test_the_wrappers_load_no_heavy_library():
    code = (
        "import sys, relay_gym.wrappers, relay_gym.agents.search, relay_gym.benchmarks as b\n"
        "b.list_datasets(), b.get_benchmark('benchmark://models-v0/resnet18')\n"
        "print(sorted({'torch', 'tvm', 'compiler_gym', 'gym'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
