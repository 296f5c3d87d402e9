"""Each v0 keeps its actions, observations and rewards."""

import numpy as np
import pytest
from real_relay import require_relay

from release import pinning
from release.pinning import FIXTURES, fixture

EPISODES, SWEEPS = fixture("episodes"), fixture("sweeps")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * ("relay" in name)) for name in EPISODES]
)
def test_a_seeded_episode_is_the_same(name, stored):
    case = EPISODES[name]
    if case["options"].get("backend") == "relay":
        require_relay()
    env = pinning.make(case)
    named = {} if case["spaces"]["action_names"] else {"action_names": ""}  # Names may be added.
    assert pinning.spaces(env) | named == case["spaces"]
    played = pinning.play(env, case["seed"], case["steps"])
    with np.load(FIXTURES / "episodes.npz") as arrays:
        for key, now in played.items():
            then = arrays[f"{name}/{key}"].T
            np.testing.assert_allclose(now, then, 1e-5, 1e-6, err_msg=key, strict=True)
    assert env.episode_reward == pytest.approx(case["return"])


@pytest.mark.parametrize("name", SWEEPS)
def test_many_more_episodes_have_the_same_masks_and_whole_numbers(name):
    env, then = pinning.make(SWEEPS[name]), SWEEPS[name]["digests"]
    assert [pinning.episode_digest(env, seed) for seed in range(len(then))] == then
