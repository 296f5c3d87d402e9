import os
import pickle
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence
from hypothesis import given
from hypothesis import strategies as st

import relay_gym
from relay_gym.compilers.backends.running import infer_types
from relay_gym.envs.base import MASKED_ACTION_PENALTY, MAX_MASKED_ACTIONS
from relay_gym.graph.choices import New
from relay_gym.graph.construction import WINDOW
from relay_gym.graph.ir import Value


def make(**options):
    return gymnasium.make("relay_gym/GraphBuild-v0", **options)


def play(env, seed, finish=False, steps=None):
    """Uniform masked play. Returns each step's result."""
    rng, results = np.random.default_rng(seed), []
    while len(results) != steps and not (results and results[-1][2]):
        allowed = np.flatnonzero(env.action_masks())
        wanted = allowed if finish or env.choice != "operator" else allowed[allowed > 0]
        results.append(env.step(int(rng.choice(wanted))))
    return results


def script(env, *options, **answers):
    """Take the named options in turn, and answer other choices by name or with their first option.

    A value is named by its id. Returns the last step's result.
    """
    pending = list(options)
    while pending or env.choice not in ("operator", "pass", ""):
        meanings = {
            option.id if isinstance(option, Value) else getattr(option, "name", option): action
            for action, option in env.action_meanings().items()
        }
        if env.choice in ("operator", "main", "operand", "pass"):
            result = env.step(meanings[pending.pop(0)])
        else:
            result = env.step(meanings[answers.get(env.choice, next(iter(meanings)))])
    return result


def test_both_checkers_pass():
    from stable_baselines3.common.env_checker import check_env as sb3_check_env

    check_env(make())
    with pytest.warns(UserWarning, match="unconventional shape"):
        sb3_check_env(make())


def test_importing_and_playing_load_neither_tvm_nor_torch():
    code = """
import sys, gymnasium, relay_gym
env = gymnasium.make("relay_gym/GraphBuild-v0")
env.reset(seed=0)
while not env.step(int(env.action_masks().nonzero()[0][-1]))[2]: pass
print(env.graph.structural_hash, env.episode_reward, {"tvm", "torch"} & set(sys.modules))
"""
    printed = {
        subprocess.check_output(
            [sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    }
    assert len(printed) == 1
    assert printed.pop().endswith(b"set()\n")


@given(seed=st.integers(0, 1000), opset=st.sampled_from(["common", "all"]), typed=st.booleans())
def test_observations_stay_in_their_space(seed, opset, typed):
    env = make(opset=opset, max_ops=6, type_masks=typed, max_passes=2, reward="validity")
    env.reset(seed=seed)
    for observation, *_ in play(env, seed):
        assert observation in env.observation_space
    assert env.action_masks().tolist().count(True) == 1
    assert env.is_well_typed or not typed


@pytest.mark.parametrize("opset", ["common", "all"])
def test_tvm_accepts_masked_random_graphs(opset):
    env = make(opset=opset)
    for seed in range(40):
        env.reset(seed=seed)
        play(env, seed)
        assert len(env.graph.nodes) == 32
        assert infer_types(env.graph).unwrap() == [value.type for value in env.graph.outputs]


def test_a_masked_action_costs_a_penalty_and_changes_nothing():
    env = make()
    before, _ = env.reset(seed=0)
    for action in (0, -1, 10**6):
        after, reward, terminated, truncated, info = env.step(action)
        assert (reward, terminated, truncated) == (MASKED_ACTION_PENALTY, False, False)
        assert info["masked_action"]
        assert data_equivalence(before, after, exact=True)
    assert env.multistep([0] * MAX_MASKED_ACTIONS)[3]


def test_the_observation_shows_the_graph_and_the_pending_choice():
    env = make()
    env.reset(seed=0)
    observation = script(env, "nn.relu", "add", 1, 0, rank=2, dim=3)[0]
    names = [env.action_names[index] for index in observation["operators"][1:3]]
    assert names == ["nn.relu", "add"]
    assert observation["edges"][2].tolist() == [2, 1, 0, 0, 0]
    assert observation["tensors"].any(1).sum() == 3
    env.step(env.action_names.index("nn.softmax"))
    observation = env.step(env.action_names.index("value 2"))[0]
    assert (env.choice, list(env.action_meanings().values())) == ("axis", [-2, -1, 0, 1])
    assert np.sign(observation["options"][:5, :2]).tolist() == [
        [1, -1],
        [1, -1],
        [1, 0],
        [1, 1],
        [0, 0],
    ]
    assert observation["tensors"][:, -1].nonzero()[0].tolist() == [2]


def test_a_long_graph_keeps_its_edges_true():
    env = make(max_ops=150)
    env.reset(seed=1)
    observation, graph = play(env, 1)[-1][0], env.graph
    oldest = len(graph.values) - WINDOW
    for node in (node for node in graph.nodes if node.outputs[0].id >= oldest):
        expected = [v.id % WINDOW + 1 if v.id >= oldest else 0 for v in node.inputs]
        assert (
            observation["edges"][node.outputs[0].id % WINDOW, : len(expected)].tolist() == expected
        )


@given(seed=st.integers(0, 1000), steps=st.integers(1, 12), pickled=st.booleans())
def test_a_copy_at_any_step_goes_on_alike(seed, steps, pickled):
    env = make(opset="all", max_ops=14)
    env.reset(seed=seed)
    play(env, seed, steps=steps)
    twin = pickle.loads(pickle.dumps(env)) if pickled else relay_gym.fork(env)
    assert data_equivalence(play(twin, 5), play(env, 5), exact=True)
    assert twin.graph == env.graph


def test_a_pickled_environment_can_finish():
    env = make(max_passes=1)
    env.reset(seed=0)
    script(env, "nn.relu")
    for _ in range(2):
        env = pickle.loads(pickle.dumps(env))
        env.step(0)
    assert (env.choice, env.pipeline.passes) == ("opt_level", ())


def test_a_benchmark_is_extended_and_replayed():
    env = make(max_ops=3)
    _, info = env.reset(options={"benchmark": "generator://constrained-v0/7"})
    start = env.graph
    play(env, 0)
    assert info["benchmark"] == "generator://constrained-v0/7"
    assert (env.graph.nodes[:32], len(env.graph.nodes)) == (start.nodes, 35)
    again = make(**env.state.settings)
    assert again.apply(env.state)[1] == env.episode_reward
    assert again.graph == env.graph


def test_a_benchmark_beyond_the_bounds_gets_a_new_input():
    text = "def @main(%x1: Tensor[(100, 100), float32]) { nn.relu(%x1) }"
    env = make(max_ops=2)
    env.reset(benchmark=relay_gym.parse(text))
    play(env, 0)
    assert (len(env.graph.inputs), env.graph.outputs[0].shape) == (2, (100, 100))


def test_diversity_pays_for_what_is_new():
    env = make(reward="diversity")
    env.reset(seed=0)
    rewards = [
        script(env, *options)[1] for options in (["nn.relu"], ["nn.relu", 1], ["nn.relu", 2])
    ]
    assert rewards == [1, 1, 0]


def test_without_type_masks_an_ill_typed_operation_ends_the_episode():
    env = make(type_masks=False, reward="validity", max_ops=4)
    env.reset(seed=0)
    assert script(env, "nn.relu")[1] == 0.25
    _, reward, terminated, _, info = script(env, "nn.conv2d", 1, 0)
    assert (reward, terminated, info["verdict"]) == (0, True, "invalid")
    assert "rank 4" in info["message"]


def test_passes_pays_for_real_rewrites_alone():
    env = make(reward="passes")
    env.reset(seed=0)
    script(env, "nn.relu")
    assert env.fork().step(0)[1:5:3] == (0, {"passes": [], "benchmark": ""})
    info = script(env, "nn.relu", 0, "nn.softmax", 1, "finish")[4]
    assert {"EliminateCommonSubexpr", "FastMathTransform"} <= set(info["passes"])
    assert "ConvertLayout" not in info["passes"]  # It only respells the softmax's axis.
    assert env.episode_reward == len(info["passes"])


def test_a_mix_adds_compile_and_a_users_function():
    env = make(reward={"compile": 2, (lambda graph: len(graph.nodes)): 0.5})
    env.reset(seed=0)
    _, reward, _, _, info = script(env, "nn.relu", "add", 1, New.CONSTANT.name, "finish")
    assert (reward, info["verdict"]) == (3, "ok")


def test_compile_time_is_measured_each_time():
    env, rewards = make(reward="compile_time"), set()
    for _ in range(2):
        env.reset(seed=0)
        rewards.add(script(env, "nn.relu", "finish")[1])
    assert len(rewards) == 2
    assert min(rewards) > 0


def test_the_agent_chooses_the_pipeline_and_a_known_fault_pays_little():
    from relay_gym.compilers.backends.relax import BACKEND, register_pass

    register_pass("Abort", lambda module: os.abort())
    try:
        env, rewards = make(reward="faults", max_passes=3), []
        for seed in (0, None, 0):
            env.reset(seed=seed)
            *_, info = script(env, "nn.relu", "finish", "Abort", "finish", opt_level=0)
            rewards.append(env.episode_reward)
            assert env.fork().apply(env.state)[1] == rewards[-1]
    finally:
        BACKEND.user_passes.clear()
    assert (env.pipeline.passes, env.pipeline.opt_level, info["verdict"]) == (
        ("Abort",),
        0,
        "crash",
    )
    assert rewards == [1, 0.05, 1]


def test_coverage_pays_less_for_what_recent_graphs_had():
    env, rewards = make(reward="coverage"), []
    for seed in 0, None, None, 0:
        env.reset(seed=seed)
        *_, info = script(env, "nn.relu", "nn.relu", 1, "finish", dtype="float32")
        rewards.append(env.episode_reward)
        assert env.fork().apply(env.state)[1] == pytest.approx(rewards[-1])
    first = 0.5 * len({"nn.relu", "float32"}) + 4 * len(info["passes"])
    assert rewards == pytest.approx([first, first / 2, first / 3, first])
    for _ in range(12):
        env.reset()
        script(env, "nn.relu", "finish")
    assert len(env.state.memory) == 8


def test_rendering_and_named_observations():
    text, picture = make(render_mode="ansi"), make(render_mode="rgb_array")
    for env in (text, picture):
        env.reset(seed=0)
        play(env, 0, steps=30)
    assert relay_gym.parse(text.render()) == text.graph
    assert picture.render().shape[2] == 3
    assert "R.function" in text.observe("relax")
    assert len(text.observe("networkx")) == len(text.graph.values)
    assert text.validate() is None


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"opset": "most"}, "Valid: common, all"),
        ({"reward": "speed"}, "Valid: validity, diversity, passes, coverage, compile"),
        ({"reward": {"passes": "much"}}, "weights are finite numbers"),
        ({"reward": None}, "Valid names"),
        ({"max_op": 3}, "Did you mean 'max_ops'"),
        ({"max_ops": 0}, "max_ops must be"),
        ({"bounds": 4}, "bounds must be"),
        ({"backend": "xla"}, "Valid: relax, relay"),
        ({"time_limit": 0}, "above 0"),
    ],
)
def test_bad_options_list_the_valid_ones(options, cause):
    with pytest.raises(relay_gym.Error, match=cause):
        make(**options)
