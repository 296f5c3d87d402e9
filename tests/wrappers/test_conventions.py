"""Our wrappers in other libraries' checkers and vector environments."""

import gymnasium
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence

import relay_gym
from relay_gym import wrappers

URIS = [f"generator://random-v0/{index}" for index in range(3)]


def maker(wrapper):
    """A lambda travels to a subprocess by value, where this module cannot be imported."""
    return lambda: wrapper(gymnasium.make("relay_gym/GraphBuild-v0", max_ops=2))


@pytest.mark.filterwarnings("ignore:.*different from the unwrapped version")
@pytest.mark.parametrize(
    "wrapper",
    [
        wrappers.Wrapper,
        wrappers.TextInterface,
        wrappers.GraphObservation,
        wrappers.ForkOnStep,
        lambda env: wrappers.ActionSubset(env, range(8)),
        lambda env: wrappers.ValidateBenchmarkAfterEveryStep(env, validate=lambda env: None),
        lambda env: wrappers.SynchronousSqliteLogger(env, "log.sqlite"),
        lambda env: wrappers.IterateOverBenchmarks(env, URIS * 100),
        lambda env: wrappers.CycleOverBenchmarks(env, URIS),
        lambda env: wrappers.CycleOverBenchmarksIterator(env, lambda: URIS),
        lambda env: wrappers.RandomOrderBenchmarks(env, URIS),
    ],
)
def test_gymnasiums_checker_accepts_each_wrapper(wrapper, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with maker(wrapper)() as env:
        check_env(env, skip_render_check=True)


def test_only_a_wrapper_whose_order_ignores_the_seed_says_so():
    cycling = maker(lambda env: wrappers.CycleOverBenchmarks(env, URIS))()
    drawing = maker(lambda env: wrappers.RandomOrderBenchmarks(env, URIS))()
    specs = cycling.spec, cycling.unwrapped.spec, drawing.spec
    assert [spec.nondeterministic for spec in specs] == [True, False, False]


def first_steps(envs):
    try:
        first, info = envs.reset(seed=0)
        actions = [each[-1] for each in info["actions"]] if "actions" in info else [1, 1]
        return first, envs.step(actions)[0]
    finally:
        envs.close()


@pytest.mark.parametrize("wrapper", [wrappers.TextInterface, wrappers.GraphObservation])
def test_text_and_graphs_come_whole_from_subprocesses(wrapper):
    make = maker(wrapper)
    here, there = (first_steps(wrappers.make_vector_env(make, 2, subprocess=s)) for s in (0, 1))
    assert data_equivalence(here, there) and not data_equivalence(*there)


def test_so_does_text_in_gymnasiums_own_vector_environment():
    makers = [maker(wrappers.TextInterface)] * 2
    there = first_steps(gymnasium.vector.AsyncVectorEnv(makers, context="forkserver"))
    assert there == first_steps(gymnasium.vector.SyncVectorEnv(makers))


@pytest.mark.parametrize("subprocess", [False, True])
@pytest.mark.parametrize("wrapper", [wrappers.TextInterface, wrappers.GraphObservation])
def test_sb3s_vector_environment_names_what_it_cannot_take(wrapper, subprocess):
    with pytest.raises(relay_gym.Error, match=f"fixed shape.*<{wrapper.__name__}.*make_vector_env"):
        wrappers.make_vec_env(maker(wrapper), 2, subprocess=subprocess)
