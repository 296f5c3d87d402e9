"""A released environment or dataset keeps its actions, observations, rewards and graphs."""

import itertools

import numpy as np
import pytest
from real_relay import require_relay

from relay_gym.benchmarks import get_benchmark, get_dataset
from release import pinning
from release.pinning import FIXTURES, fixture

EPISODES, SWEEPS, GRAPHS = fixture("episodes"), fixture("sweeps"), fixture("graphs")


@pytest.mark.parametrize("name", EPISODES)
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


def test_a_dataset_keeps_its_benchmarks_in_their_order_and_splits():
    for uri, (size, count, digest) in fixture("splits").items():
        dataset = get_dataset(uri)
        uris = list(itertools.islice(dataset.benchmark_uris(), count))
        assert (dataset.size, pinning.digest(uris)) == (size, digest), uri


@pytest.mark.parametrize("dataset", sorted({uri.split("/")[2] for uri in GRAPHS}))
def test_a_dataset_keeps_its_graphs(dataset):
    attributes = fixture("operators")
    for uri, (structure, data) in GRAPHS.items():
        if uri.split("/")[2] == dataset:
            now = pinning.content_digest(get_benchmark(uri).load(), attributes)
            assert now == [structure, pytest.approx(data, abs=1e-4)], uri
