"""A small masked environment on which wrappers, states and searches are tested."""

import gymnasium
import numpy as np
from gymnasium import spaces

from relay_gym.envs.base import MaskedEnv

URIS = [f"generator://random-v0/{index}" for index in range(5)]


class Digits(MaskedEnv):
    """Choose `length` digits from 0 to 3, never one twice running.

    A digit pays its value, plus `noise` times a random number. A 3 after a 0 pays 10.
    """

    env_id = "tests/Digits-v0"
    views = {"text": lambda env: "".join(map(str, env.digits))}  # noqa: RUF012
    action_names = ("zero", "one", "two", "three")

    def __init__(self, length=4, noise=0.0, benchmark=None, render_mode=None):
        super().__init__({"length": length, "noise": noise}, benchmark, render_mode)
        self.action_space = spaces.Discrete(4)
        self.observation_space = spaces.Dict(digits=spaces.Box(-1, 3, (length,), np.float32))

    def _start(self, seed):
        self.digits = ()
        self.luck = np.random.default_rng(seed).random(self.settings["length"])
        return {}

    def _advance(self, action):
        reward = 10 if (*self.digits[-1:], action) == (0, 3) else action
        reward += self.settings["noise"] * self.luck[len(self.digits)]
        self.digits += (action,)
        return float(reward), len(self.digits) == len(self.luck), {}

    def _observation(self):
        padding = (-1,) * (len(self.luck) - len(self.digits))
        return {"digits": np.array(self.digits + padding, np.float32)}

    def _mask(self):
        return np.arange(4) != (self.digits[-1] if self.digits else -1)


gymnasium.register(Digits.env_id, Digits)


def visit(env, count, **arguments):
    """The URIs of the next episodes."""
    return [env.reset(**arguments)[1]["benchmark"] for _ in range(count)]


def play(env, rng, steps=1000):
    """Take random allowed actions, and return all that they gave but the infos."""
    results = []
    while len(results) < steps and not (results and any(results[-1][-2:])):
        action = int(rng.choice(np.flatnonzero(env.get_wrapper_attr("action_masks")())))
        results.append((action, *env.step(action)[:4]))
    return results
