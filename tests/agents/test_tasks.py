"""Names of tasks, and an environment that knows nothing of relay-gym."""

import gymnasium
import minari
import numpy as np
import pytest
from gymnasium import spaces

import relay_gym
from relay_gym.agents.collecting import collect
from relay_gym.agents.evaluation import evaluate_run
from relay_gym.agents.recipe import PPO, Recipe
from relay_gym.agents.runs import Settings
from relay_gym.agents.scoring import score
from relay_gym.agents.tasks import TASKS, get_task
from relay_gym.agents.training import train
from support import cli_json

SPACES = {
    "box": (spaces.Box(0, 1, (3,)), lambda flags: flags),
    "discrete": (spaces.Discrete(3), lambda flags: int(flags.argmax())),
    "dict": (spaces.Dict(lit=spaces.Box(0, 1, (3,))), lambda flags: {"lit": flags}),
    "tuple": (
        spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (3,))]),
        lambda flags: (int(flags.argmax()), flags),
    ),
}


class Lamps(gymnasium.Env):
    """Press the lamp that is lit. It has no end of its own, and it reuses its observation."""

    action_space = spaces.Discrete(4)

    def __init__(self, kind="box"):
        self.kind, self.observation_space = kind, SPACES[kind][0]
        self.flags = np.zeros(3, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._light(), {}

    def step(self, action):
        reward = self.flags[action]
        return self._light(), reward, False, False, {}

    def action_masks(self):
        return [1, 1, 1, 0]

    def _light(self):
        self.flags[:] = np.arange(3) == self.np_random.integers(3)
        return SPACES[self.kind][1](self.flags)


@pytest.fixture(autouse=True)
def lamps():
    gymnasium.register("lab/Lamps-v0", Lamps, max_episode_steps=4, disable_env_checker=True)
    yield
    del gymnasium.registry["lab/Lamps-v0"]
    for name in TASKS.users:
        TASKS.unregister(name)


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("Optimize-v0", "relay_gym/Optimize-v0"),
        ("relay_gym/Layout", "relay_gym/Layout-v1"),
        ("GraphBuild", "relay_gym/GraphBuild-v1"),
        ("build", "relay_gym/GraphBuild-v1"),
        ("layout", "relay_gym/Layout-v1"),
        ("lab/Lamps", "lab/Lamps-v0"),
    ],
)
def test_a_name_without_a_version_means_the_newest(name, meant):
    assert get_task(name).env_id == Settings.of(name).env_id == meant
    assert Settings.of().env_id == "relay_gym/GraphBuild-v1"


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.slow] * (kind != "box")) for kind in SPACES]
)
def test_a_users_environment_is_scored_trained_and_collected(kind, tmp_path):
    options = {"kind": kind}
    random, search = score("lab/Lamps-v0", ["random", "search"], 4, options=options)
    assert random.mean_return < search.mean_return

    ppo = PPO(n_steps=32, batch_size=64, learning_rate=1e-2, gamma=0.5)
    relay_gym.register_task("lab/Lamps-v0", recipe=Recipe(steps=1024, n_envs=4, ppo=ppo))
    train(Settings.of("lab/Lamps-v0", options=options), tmp_path / "run")
    results = evaluate_run(tmp_path / "run", 20, write=True)
    assert results["mean_return"] > 3 > 2 > results["baseline_return"]

    collected = collect("lab/Lamps-v0", tmp_path / "run", 3, tmp_path / "set", options=options)
    assert collected.steps == 12
    for episode in minari.MinariDataset(tmp_path / "set/data"):
        assert episode.truncations.tolist() == [False, False, False, True]
        if kind == "box":
            lit = episode.observations[range(4), episode.actions]
            assert np.array_equal(lit, episode.rewards)


def test_the_commands_need_no_more_said(tmp_path):
    common = "--env", "lab/Lamps-v0", "--episodes", 2
    [results] = cli_json("train", *common, "--steps", 1, "--envs", 1, "--out", tmp_path)
    [row] = cli_json("score", *common, "--agent", tmp_path)
    assert row["mean_return"] == results["mean_return"]


def test_register_task_adds_agents():
    class Peeking:
        def __init__(self, env):
            self.env = env

        def __call__(self, observation, mask):
            return self.env.unwrapped.flags.argmax()

    relay_gym.register_task("lab/Lamps-v0", {"heuristic": lambda seen, mask: seen.argmax()})
    relay_gym.register_task("lab/Lamps-v0", {"peeking": Peeking})
    assert [s.mean_return for s in score("lab/Lamps", ["heuristic", "peeking"], 3)] == [4, 4]
    with pytest.raises(relay_gym.Error, match="must be a function or a class"):
        relay_gym.register_task("lab/Lamps-v0", {"mine": 3})


def test_an_environment_that_cannot_be_played_is_named():
    with pytest.raises(relay_gym.Error, match="not Discrete"):
        score("Pendulum-v1", ["random"])
    with pytest.raises(relay_gym.Error, match="unexpected keyword argument 'colour'"):
        score("lab/Lamps-v0", ["random"], options={"colour": 1})
    with pytest.raises(relay_gym.Error, match="Did you mean 'lab/Lamps-v0'"):
        score("lab/Lamp-v0", ["random"])
