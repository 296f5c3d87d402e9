import itertools
import subprocess
import sys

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


@pytest.mark.slow
def test_registered_datasets_reach_subprocesses(request):
    request.addfinalizer(registry.DATASETS.clear)
    register_dataset(NumberedDataset("mine-v0", lambda index: index))
    uris = [f"benchmark://mine-v0/{index}" for index in range(3)]
    envs = make_vec_env(Digits.env_id, 2, uris, subprocess=True, seed=0)
    try:
        assert evaluated(envs, 3) == uris
    finally:
        envs.close()


OWN_PARTS = """
import relay_gym
from relay_gym.compilers.backends import register_backend
from relay_gym.compilers.backends.relax import RelaxBackend, register_lowering, register_pass
from relay_gym.envs.build import register_reward
from relay_gym.graph.operators import Operator, register_operator
from relay_gym.wrappers import make_vector_env

class Mine(RelaxBackend):
    name = "mine"

register_backend(Mine())
register_operator(Operator("twice", reference=lambda x: 2 * x, dtypes=["float32"]))
register_lowering("twice", lambda op, x: x + x)
register_pass("Nothing", lambda module: module)
register_reward("ten", lambda graph: 10)
options = {"opset": "twice", "reward": "ten,compile", "max_ops": 1, "max_passes": 1}
options["backend"] = "mine"
envs = make_vector_env("relay_gym/GraphBuild-v0", 1, subprocess=True, env_kwargs=options)
envs.reset(seed=0)
over = False
while not over:
    _, [reward], [over], *_ = envs.step([envs.action_masks()[0].nonzero()[0][-1]])
print(reward, *envs.call("pipeline")[0].passes)
envs.close()
"""


@pytest.mark.slow
def test_all_that_a_notebook_registers_reaches_subprocesses():
    output = subprocess.check_output([sys.executable, "-c", OWN_PARTS], text=True)
    assert output.split() == ["11.0", "Nothing"]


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
