import json
import math
from pathlib import Path

import gymnasium
import numpy as np
import optimize_graphs as graphs
import pytest
from gymnasium.utils.env_checker import check_env
from optimize_graphs import advised, play, unchanged
from stable_baselines3.common.env_checker import check_env as sb3_check_env

import relay_gym
from relay_gym.compilers.backends.relax import BACKEND, register_pass
from relay_gym.compilers.backends.relay.toolchain import relay_installed
from relay_gym.envs.optimize import OptimizeEnv
from relay_gym.envs.optimize.env import FAULT_REWARD
from relay_gym.envs.replay import replay
from relay_gym.envs.state import load_states
from relay_gym.graph.builder import GraphBuilder
from relay_gym.graph.generators import generate
from support import require, shared


def started(graph, **settings):
    env = OptimizeEnv(graph, **{"threads": 2} | settings)
    env.reset(seed=0)
    return env


def take(env, *names):
    return [env.step(env.action_names.index(name))[4] for name in names]


@pytest.mark.filterwarnings("ignore")
def test_both_checkers_pass():
    env = gymnasium.make("relay_gym/Optimize-v0", benchmark=graphs.dense(), reward="kernels")
    check_env(env.unwrapped)
    sb3_check_env(env)


def test_the_default_benchmark_is_a_training_kernel():
    train = relay_gym.benchmarks.get_dataset("benchmark://kernels-v0").split("train")
    assert OptimizeEnv().benchmark.uri in train.benchmark_uris()


def test_info_says_whether_a_pass_had_an_effect():
    env = started(graphs.convolutions())
    infos = take(env, "pass:FoldConstant", "pass:FoldBatchnormToConv2D", "pass:FoldConstant")
    assert [info["had_effect"] for info in infos] == [False, True, True]
    assert env.observe("plan").passes == ("FoldBatchnormToConv2D", "FoldConstant")
    assert "batch_norm" in env.observe("relay") and "batch_norm" not in env.observe("relax")
    take(env, "pass:FoldConstant")
    assert not env.action_masks()[env.action_names.index("pass:FoldConstant")]


def test_the_speed_up_is_measured_checked_and_paid_at_the_end():
    rewards, infos = play(started(graphs.dense(64, 256, 256), threads=1), advised)
    last = infos[-1]
    assert last["verdict"] == "ok" and not any(rewards[:-1])
    assert last["speedup"] == pytest.approx(last["baseline_ms"] / last["ms"])
    assert rewards[-1] == pytest.approx(math.log2(last["speedup"]))
    assert last["speedup"] > 2  # It is some tens, so even a busy machine shows it.


@pytest.mark.parametrize("name", ["kernels", "memory", "code_size"])
def test_deterministic_rewards_are_ratios_to_the_default(name):
    rewards, infos = play(started(graphs.convolutions(), reward=name), unchanged)
    default = infos[-1][name]
    assert sum(rewards) == 0 and "ms" not in infos[-1]
    env = started(graphs.convolutions(), reward=f"{name}=2")
    take(env, "pass:FoldBatchnormToConv2D", "pass:FoldConstant", "pass:FuseOps")
    rewards, infos = play(env, unchanged)
    assert infos[-1][name] < default
    assert sum(rewards) == pytest.approx(2 * math.log2(default / infos[-1][name]))


def test_calls_in_place_save_planned_memory():
    env = started(graphs.dense(), reward="memory")
    take(env, "pass:DataflowUseInplaceCalls")
    assert play(env, unchanged)[0][-1] > 0


def test_dense_rewards_come_early_and_add_up_to_the_same():
    dense, sparse = (
        play(started(graphs.dense(), reward="kernels", dense=flag), advised)[0] for flag in (1, 0)
    )
    assert dense[0] > 0 and sum(dense) == pytest.approx(sum(sparse))


def test_the_observation_shows_the_kernel_and_the_choices():
    env = started(graphs.dense(), target="llvm", render_mode="ansi")  # Lanes depend on the CPU.
    take(env, "pass:FoldConstant", "pass:FuseOps", "keep", "vector_axis:1")
    observation, *_ = env.step(env.action_names.index("lanes:4"))
    chosen = {env.action_names[i] for i in np.flatnonzero(observation["chosen"])}
    assert chosen == {"pass:FoldConstant", "pass:FuseOps", "vector_axis:1", "lanes:4"}
    extents = 2 ** (10 * observation["loops"][:3, 0]) / 2
    assert extents == pytest.approx([13, 40, 32], rel=1e-4)
    assert 2 ** (10 * observation["kernel"][0]) == pytest.approx(env.observe("kernel").intensity)
    assert observation["edges"][1, 0] == 1 and np.count_nonzero(observation["operators"]) == 2
    assert (observation["candidates"][:, 0] == env.action_masks()).all()
    assert "T.vectorized(4)" in env.observe("tir")
    assert env.render().endswith("vector_axis:1 lanes:4")


def test_a_fork_and_a_replay_agree_with_the_original(tmp_path):
    relay_gym.save(graphs.dense(), tmp_path / "dense.relay")
    env = started(tmp_path / "dense.relay", reward="code_size")
    take(env, "pass:FoldConstant", "pass:FuseOps", "keep", "vector_axis:1")
    twin, other = env.fork(), env.fork()
    take(other, "lanes:1")
    assert play(twin, advised) == play(env, advised)
    assert replay(env.state).reproduced


@pytest.mark.parametrize("number", range(3))
def test_generated_graphs_play_to_the_end(number):
    graph = next(generate(max_ops=6, seed=number)).graph
    env, rng = started(graph, reward="kernels"), np.random.default_rng(number)
    _, infos = play(env, lambda env: rng.choice(np.flatnonzero(env.action_masks())))
    assert not infos[-1]["verdict"].is_fault or "default_verdict" in infos[-1], infos[-1]


def test_a_graph_with_no_work_earns_nothing():
    builder = GraphBuilder()
    env = started(builder.build([builder.input("x", (2,))]), reward="kernels,memory,code_size")
    assert play(env, unchanged)[0] == [0]


@pytest.fixture
def wrong_pass():
    def without_relu(module):
        from tvm import relax
        from tvm.relax import dpl

        operand = dpl.wildcard()
        pattern = dpl.is_op("relax.nn.relu")(operand)
        main = dpl.rewrite_call(
            pattern, lambda _, found: relax.op.abs(found[operand]), module["main"]
        )
        module = module.clone()
        module["main"] = main
        return module

    register_pass("WithoutRelu", without_relu)
    yield "pass:WithoutRelu"
    del BACKEND.user_passes["WithoutRelu"]


def test_a_wrong_program_is_penalised_and_saved(wrong_pass, tmp_path):
    env = started(graphs.dense(), fault_dir=tmp_path)
    take(env, wrong_pass)
    assert env.validate().startswith("wrong-result")
    rewards, infos = play(env, unchanged)
    assert rewards[-1] == FAULT_REWARD and "speedup" not in infos[-1]
    folder = Path(infos[-1]["fault"])
    assert folder.parent == tmp_path
    assert json.loads((folder / "fault.json").read_text())["verdict"] == "wrong-result"
    assert replay(*load_states(folder / "actions.jsonl")).reproduced


def test_nothing_is_paid_where_the_default_fails(tmp_path):
    env = started(shared("relay/faults/avg-pool.relay"), target="llvm", fault_dir=tmp_path)
    rewards, infos = play(env, unchanged)
    assert sum(rewards) == 0 and infos[-1]["default_verdict"].is_fault


@pytest.mark.slow
def test_on_relay_the_actions_are_its_passes():
    require(relay_installed(), "real Relay is not installed")
    env = started(graphs.convolutions(), backend="relay", reward="speedup,kernels")
    infos = take(env, "pass:CombineParallelDense", "pass:SimplifyInference")
    assert [info["had_effect"] for info in infos] == [False, True]
    assert "batch_norm" not in env.observe("ir")
    (_,), (info,) = play(env, unchanged)
    assert info["verdict"] == "ok"
    assert min(info[name] for name in ("speedup", "kernels", "memory", "code_size")) > 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reward": "sped"}, "speedup, kernels, memory, code_size"),
        ({"reward": {"memory": math.nan}}, "finite numbers"),
        ({"reward": "memory=much"}, "finite numbers"),
        ({"threads": 0}, "threads must be a whole number"),
        ({"backend": "xla"}, "relax, relay"),
        ({"target": "cuda"}, "unknown target kind"),
        ({"thread": 1}, "Did you mean 'threads'"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(relay_gym.Error, match=message):
        OptimizeEnv(**settings)
