import importlib.util
import platform
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

import relay_gym
from relay_gym import wrappers
from relay_gym.agents.search import greedy_search
from relay_gym.wrappers import FromCompilerGym, ToCompilerGym, compilergym
from support import ROOT, require
from toy_env import URIS, Digits

if platform.machine() != "x86_64":
    pytest.skip("CompilerGym has wheels for x86-64 only", allow_module_level=True)
require(importlib.util.find_spec("compiler_gym"), f"run: {compilergym.INSTALL_COMMAND}")

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:compiler_gym")


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compilergym")
    with pytest.MonkeyPatch.context() as patch:
        for name in "CACHE", "SITE_DATA", "TRANSIENT_CACHE":
            patch.setenv(f"COMPILER_GYM_{name}", str(folder / name))
        yield importlib.import_module("compilergym_service")


@pytest.fixture(scope="module")
def make(service, tmp_path_factory):
    """Makes environments that share one service, since each takes seconds to start."""
    with service.make(service.launcher(tmp_path_factory.mktemp("launcher"))) as owner:
        yield lambda **spaces: service.make(service.address(owner), **spaces)


@pytest.fixture
def theirs(service):
    return importlib.import_module("compiler_gym.wrappers")


@pytest.mark.parametrize("observation", ["features", "size"])
def test_the_adapter_passes_gymnasiums_checker(make, observation):
    with FromCompilerGym(make(observation_space=observation)) as env:
        check_env(env, skip_render_check=True)


def test_our_wrappers_and_fork_work_on_it(make, service):
    env = wrappers.CycleOverBenchmarks(FromCompilerGym(make()), service.URIS)
    env = gymnasium.wrappers.RecordEpisodeStatistics(wrappers.ActionSubset(env, ["halve", "keep"]))
    assert env.reset(seed=0)[1] == {"benchmark": service.URIS[0]}
    assert env.step(0)[1] == 20
    twin = relay_gym.fork(env)
    ours = [env.step(action)[1:4] for action in (1, 0, 0, 0)]
    env.close()
    assert [twin.step(action)[1:4] for action in (1, 0, 0, 0)] == ours
    assert ours[-1] == (3, True, False)
    assert list(twin.return_queue) == [38]
    assert twin.reset()[0].tolist() == [50, 0]
    assert twin.get_wrapper_attr("observe")("text") == "return 50"
    original = twin.unwrapped.compiler_env
    del twin
    assert not original.in_episode


def test_undo_validation_and_search_work_on_it(make, service):
    with wrappers.ForkOnStep(
        wrappers.ValidateBenchmarkAfterEveryStep(FromCompilerGym(make()))
    ) as env:
        env.reset(benchmark=service.URIS[2])
        assert env.step(1)[1] == 30
        assert env.undo()
        assert env.observe("size") == 60
        assert greedy_search(env, max_steps=2).actions == (1, 1)
        env.benchmark.add_validation_callback(lambda env: ["miscompiled"])
        _, reward, terminated, _, info = env.step(0)
        assert (reward, terminated, info["error_details"]) == (-1000, True, "miscompiled")


def test_stable_baselines3_trains_and_evaluates_on_it(make, service):
    from stable_baselines3 import PPO
    from stable_baselines3.common.evaluation import evaluate_policy

    envs = wrappers.make_vec_env(lambda: FromCompilerGym(make()), 2, service.URIS, seed=0)
    model = PPO("MlpPolicy", envs, n_steps=10, batch_size=20, n_epochs=1, seed=0).learn(20)
    _, lengths = evaluate_policy(model, envs, 3, return_episode_rewards=True)
    envs.close()
    assert lengths == [service.STEPS] * 3


def test_their_time_limit_and_a_failed_service_truncate(make, service, theirs):
    with FromCompilerGym(theirs.TimeLimit(make(), 1)) as env:
        env.reset()
        assert env.step(0)[2:4] == (False, True)
    with FromCompilerGym(make()) as env:
        env.reset()
        env.compiler_env.service.connection.channel.close()
        observation, _, terminated, truncated, info = env.step(0)
        assert (terminated, truncated, "error_type" in info) == (False, True, True)
        assert observation in env.observation_space
        assert env.reset()[0].tolist() == [40, 0]


def test_mistakes_are_named(make):
    with pytest.raises(relay_gym.Error, match="fixed numeric shape"):
        FromCompilerGym(make(observation_space="text"))
    with pytest.raises(relay_gym.Error, match="reward_space"):
        FromCompilerGym(make(reward_space=None))
    with pytest.raises(relay_gym.Error, match="expected a CompilerGym"):
        FromCompilerGym(Digits())
    with FromCompilerGym(make()) as env:
        with pytest.raises(relay_gym.Error, match="reset"):
            env.step(0)
        with pytest.raises(relay_gym.Error, match="no benchmark"):
            env.reset(benchmark="benchmark://numbers-v0/41")


def test_composite_spaces_convert(service):
    their = importlib.import_module("compiler_gym.spaces")
    count = their.Scalar("count", min=0, max=None, dtype=int)
    row = their.Sequence("row", size_range=(3, 3), dtype=np.float32)
    space = their.Dict(
        {"count": count, "pair": their.Tuple([row, their.Discrete(4, "d")], "t")}, ""
    )
    space = compilergym._convert_space(space)
    assert isinstance(space["pair"][1], spaces.Discrete)
    assert compilergym._convert({"count": 7, "pair": ([1, 2, 3], 2)}, space) in space


@pytest.mark.parametrize(
    "name", ["IterateOverBenchmarks", "CycleOverBenchmarks", "CycleOverBenchmarksIterator"]
)
def test_their_ordered_wrappers_drive_our_environments(theirs, name):
    benchmarks = (lambda: URIS) if name.endswith("Iterator") else URIS
    with getattr(theirs, name)(ToCompilerGym(Digits()), benchmarks) as env:
        for uri in URIS[:2]:
            assert env.reset() in env.observation_space
            assert env.benchmark.uri == uri
        action = int(env.action_masks().argmax())
        twin = env.fork()
        assert env.step(action)[1:] == twin.step(action)[1:]
        assert env.actions == [action]
        assert env.state == twin.state
        assert env.multistep([], observation_spaces=["text"])[0] == [str(action)]


def test_their_random_wrapper_drives_a_real_environment(theirs):
    uris = [f"generator://constrained-v0/{index}" for index in range(3)]
    ours = ToCompilerGym(gymnasium.make("relay_gym/GraphBuild-v0", max_ops=2))
    with theirs.RandomOrderBenchmarks(ours, uris, np.random.default_rng(0)) as env:
        env.reset()
        assert env.benchmark.uri in uris
        while not env.step(np.flatnonzero(env.action_masks())[-1])[2]:
            pass
        assert env.episode_reward == env.state.reward


def test_their_action_observation_and_reward_wrappers_stack(theirs):
    class Mirrored(theirs.ActionWrapper):
        def action(self, action):
            return 3 - action

    class First(theirs.ObservationWrapper):
        def convert_observation(self, observation):
            return observation["digits"][0]

    class Doubled(theirs.RewardWrapper):
        def convert_reward(self, reward):
            return 2 * reward

    env = theirs.TimeLimit(Doubled(First(Mirrored(ToCompilerGym(Digits())))), 2)
    assert not env.in_episode and env.reset() == -1 and env.in_episode
    assert [env.step(action)[:3] for action in (0, 1)] == [(3, 6, False), (3, 4, True)]
    assert (env.episode_reward, env.observation["text"]) == (10, "32")


@pytest.mark.parametrize("benchmark", [None, URIS[0]])
def test_their_validation_asks_our_environment(theirs, benchmark):
    class NoThree(Digits):
        def validate(self):
            return "a three" if 3 in self.digits else None

    env = theirs.ValidateBenchmarkAfterEveryStep(theirs.TimeLimit(ToCompilerGym(NoThree()), 9))
    env.reset(benchmark=benchmark)
    assert env.step(1)[1:3] == (1, False)
    before = env.state
    assert env.step(3)[1:] == (-1000, True, {"error_details": "a three"})
    assert (env.validate(), env.validate(before)) == ("a three", None)


def test_the_adapter_renders_closes_and_takes_a_benchmark(theirs, capsys):
    with ToCompilerGym(gymnasium.make("relay_gym/GraphBuild-v0")) as ours:
        env = theirs.CompilerEnvWrapper(ours)
        env.benchmark = URIS[1]
        for _ in range(2):
            env.reset()
            assert env.benchmark.uri == URIS[1]
        assert env.render("ansi") == env.observation["relay"]
        assert env.render() is None and "def @main" in capsys.readouterr().out


def test_a_missing_install_names_the_documented_command():
    code = (
        "import sys, relay_gym.wrappers as w; sys.modules['compiler_gym'] = None\n"
        "try: w.import_compiler_gym()\n"
        "except ValueError as error: print(error)"
    )
    assert compilergym.INSTALL_COMMAND in subprocess.check_output(
        [sys.executable, "-c", code], text=True
    )
    assert compilergym.INSTALL_COMMAND in (ROOT / "docs/guides/compilergym.md").read_text()
