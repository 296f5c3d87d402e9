import itertools

import numpy as np
import pytest

import relay_gym
from relay_gym.benchmarks import NumberedDataset, get_dataset, register_dataset, registry
from relay_gym.wrappers import make_vec_env, make_vector_env
from toy_env import URIS, Digits

INFINITE = get_dataset("generator://random-v0")


def evaluated(envs, episodes):
    """The benchmarks that count when SB3 evaluates a policy."""
    from sb3_contrib import MaskablePPO
    from sb3_contrib.common.maskable.evaluation import evaluate_policy

    def note(local, _):
        if local["done"]:
            played.append(local["info"]["benchmark"])

    played = []
    evaluate_policy(MaskablePPO("MultiInputPolicy", envs, seed=0), envs, episodes, callback=note)
    return sorted(played)


@pytest.mark.parametrize("n_envs", [1, 2, 3, 5])
def test_n_episodes_play_n_benchmarks_once_each_time(n_envs):
    envs = make_vec_env(Digits.env_id, n_envs, iter(URIS), env_kwargs={"length": 2})
    assert evaluated(envs, 5) == evaluated(envs, 5) == URIS


def test_registered_datasets_reach_subprocesses(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    register_dataset(NumberedDataset("mine-v0", lambda index: index))
    uris = [f"benchmark://mine-v0/{index}" for index in range(3)]
    envs = make_vec_env(Digits.env_id, 2, uris, subprocess=True, seed=0)
    try:
        assert evaluated(envs, 3) == uris
    finally:
        envs.close()


@pytest.mark.parametrize("subprocess", [False, True])
def test_gymnasium_workers_share_an_infinite_suite(subprocess):
    envs = make_vector_env(
        "relay_gym/GraphBuild-v0", 2, INFINITE, subprocess=subprocess, env_kwargs={"max_ops": 1}
    )
    started = [list(envs.reset(seed=0)[1]["benchmark"])]
    while sum(map(len, started)) < 12:
        masks = envs.action_masks()
        assert masks.shape == (2, envs.single_action_space.n)
        info = envs.step(masks.argmax(axis=1))[4]
        assert "masked_action" not in info
        started.append([uri for uri in info.get("benchmark", ()) if uri])
    envs.close()
    numbers = sorted({int(uri.rpartition("/")[2]) for uri in itertools.chain(*started)})
    for worker in 0, 1:
        share = [number for number in numbers if number % 2 == worker]
        assert share == list(range(worker, share[-1] + 1, 2))


def test_the_stock_policy_is_evaluated_on_a_real_suite():
    envs = make_vec_env("relay_gym/GraphBuild-v0", 2, URIS[:3], env_kwargs={"max_ops": 1})
    assert evaluated(envs, 3) == URIS[:3]


def test_random_order_is_seeded_and_differs_between_workers():
    def drawn(seed):
        envs = make_vec_env(Digits, 3, INFINITE, order="random", seed=seed)
        envs.reset()
        return [benchmark.uri for benchmark in envs.get_attr("benchmark")]

    assert drawn(0) == drawn(0) != drawn(9)
    assert len(set(drawn(0))) == 3


def test_without_a_suite_the_environments_keep_their_benchmark():
    envs = make_vector_env(Digits, 2, env_kwargs={"benchmark": URIS[1]})
    assert np.all(envs.reset()[1]["benchmark"] == URIS[1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n_envs": 6, "benchmarks": URIS}, "5 benchmarks cannot be split among 6"),
        ({"n_envs": 0}, "n_envs"),
        ({"order": "randon"}, "'random'"),
        ({"env": Digits()}, "function that makes"),
        ({"benchmarks": ["generator://random-v0/x"], "subprocess": True}, "no benchmark 'x'"),
    ],
)
def test_mistakes_are_raised_before_any_worker_starts(arguments, message):
    with pytest.raises(relay_gym.Error, match=message):
        make_vector_env(**{"env": Digits, **arguments})
