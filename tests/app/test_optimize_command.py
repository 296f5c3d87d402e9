import json
import subprocess
import sys

import gymnasium
import numpy as np
import optimize_graphs as graphs
import pytest

import relay_gym
from relay_gym.envs.state import load_states
from support import cli, cli_json, shared

PLAIN_TVM = """
import sys
sys.modules["torch"] = sys.modules["relay_gym"] = None
import numpy, tvm
machine = tvm.relax.VirtualMachine(tvm.runtime.load_module("out/library.so"), tvm.cpu())
numpy.save("y.npy", machine["main"](tvm.runtime.tensor(numpy.load("x.npy")))[0].numpy())
"""


@pytest.mark.parametrize(("options", "name"), [([], "v2"), (["--env", "Optimize-v0"], "v0")])
def test_it_writes_a_library_that_plain_tvm_runs_and_actions_that_replay(options, name, tmp_path):
    graph = graphs.convolutions()
    relay_gym.save(graph, tmp_path / "net.relay")
    arguments = "net.relay", "--seconds", 1, "--threads", 1, "--out", "out", *options
    (record,) = cli_json("optimize", *arguments, cwd=tmp_path)
    assert (record["verdict"], record["env"]) == ("ok", f"relay_gym/Optimize-{name}")
    assert record["speedup"] == pytest.approx(record["baseline_ms"] / record["best_ms"])
    x = np.random.default_rng(5).standard_normal(graph.inputs[0].shape, np.float32)
    np.save(tmp_path / "x.npy", x)
    subprocess.run([sys.executable, "-c", PLAIN_TVM], cwd=tmp_path, check=True)
    expected = relay_gym.evaluate(graph, {"x": x})[0]
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), expected, rtol=1e-4, atol=1e-4)
    (state,) = load_states(tmp_path / "out/actions.jsonl")
    env = gymnasium.make(state.env_id, **state.settings)
    assert env.apply(state)[2]
    assert env.draft.describe() + "\n" == (tmp_path / "out/plan.txt").read_text()


def test_weights_without_values_stay_arguments(tmp_path):
    text = "def @main(%x: Tensor[(8, 6), float32], %w: Tensor[(9, 6), float32])"
    (tmp_path / "dense.relay").write_text(text + " { nn.dense(%x, %w) }")
    result = cli("optimize", tmp_path / "dense.relay", "--seconds", 0.5, "--search", "random")
    assert "%w have no values" in result.stderr
    assert "before" in result.stdout and "after" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.relay"], "missing.relay"),
        (["benchmark://kernels-v0/mlp-frist"], "mlp-first"),
        (["benchmark://kernels-v0/mlp-first", "--seconds", "inf"], "finite"),
        (["benchmark://kernels-v0/mlp-first", "--env", "Layout-v1"], "Optimize-v1"),
        (["benchmark://kernels-v0/mlp-first", "--policy=pretrained", "--backend=relay"], "relax"),
    ],
)
def test_bad_input_is_named(arguments, message):
    assert message in cli("optimize", *arguments, status=2).stderr


@pytest.mark.parametrize(("name", "status"), [("Optimize-v0", 1), ("Optimize-v2", 0)])
def test_a_fault_of_the_default_pipeline_is_named(name, status, tmp_path):
    """v2 has a kernel of its own for the operator that TVM gets wrong."""
    program = "def @main(%x: Tensor[(2), float32]) { nn.layer_norm(%x, %x, %x, scale=False) }"
    (tmp_path / "a.relay").write_text(program)
    result = cli("optimize", tmp_path / "a.relay", "--seconds", 0, "--env", name, status=status)
    assert "default pipeline gives wrong-result" in result.stderr


def test_a_winner_without_a_baseline_is_written_and_the_status_is_1(tmp_path):
    """TVM cannot compile this pool, for which there is a tiled kernel."""
    words = shared("relay/faults/avg-pool.relay"), "--target=llvm", "--seconds=0", "--out=o"
    result = cli("optimize", *words, "--json", status=1, cwd=tmp_path)
    record = json.loads(result.stdout)
    assert (record["verdict"], record["default_verdict"]) == ("ok", "compile-error")
    assert record["baseline_ms"] is None and "has no baseline" in result.stderr
    assert (tmp_path / record["library"]).exists()
