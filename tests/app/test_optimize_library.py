"""A library that `optimize` writes is right on any data, or raises."""

import json
import os
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import optimize_graphs as graphs
import pytest

import relay_gym
from relay_gym.compilers.tuning.measurer import usable_threads
from relay_gym.core.storage import cache_dir
from relay_gym.envs.optimize import ProgramOptimizeEnv
from relay_gym.envs.state import load_states
from relay_gym.graph.operators import get_operator
from support import cli, cli_json

RNG = np.random.default_rng(0)
PLAIN_TVM = """
import sys
sys.modules["torch"] = sys.modules["relay_gym"] = None
import numpy, tvm
main = tvm.relax.VirtualMachine(tvm.runtime.load_module("out/library.so"), tvm.cpu())["main"]
"""


@pytest.fixture
def optimize(tmp_path):
    """It writes to `out`, and returns what the command says."""

    def run(program, *options, status=0):
        relay_gym.save(graph_of(program), tmp_path / "a.relay")
        words = "optimize", "a.relay", "--seconds=0", "--threads=1", "--out=out", *options
        return cli_json(*words, cwd=tmp_path, status=status)[0]

    return run


@pytest.fixture
def library(optimize, tmp_path):
    def make(program, *options):
        optimize(program, *options)
        return relay_gym.load_library(tmp_path / "out")

    return make


def graph_of(program):
    return relay_gym.parse(f"def @main{program}") if isinstance(program, str) else program


def in_python(code, folder):
    variables = {name: x for name, x in os.environ.items() if not name.endswith("_NUM_THREADS")}
    words = sys.executable, "-c", code
    return subprocess.run(words, cwd=folder, env=variables, capture_output=True, text=True)


@pytest.mark.slow
def test_plain_tvm_refuses_a_transposed_view_and_runs_the_threads_that_are_reported(
    optimize, tmp_path
):
    said = optimize(graphs.dense(32, 32, 32), "--threads=1000")
    code = "print(tvm.runtime.num_threads()); x = numpy.eye(32, dtype='f'); main(x); print('ran')"
    done = in_python(f"{PLAIN_TVM}{code}; main(x.T)", tmp_path)
    assert "strides" in done.stderr.lower() or "contiguous" in done.stderr.lower()
    assert done.stdout.split() == [str(said["threads"]), "ran"]
    assert said["threads"] == usable_threads()


@pytest.mark.parametrize(
    "env", ["v2", *(pytest.param(x, marks=pytest.mark.slow) for x in ("v0", "v1"))]
)
def test_plain_tvm_may_pass_an_array_at_any_address(optimize, tmp_path, env):
    body = "(add(%x, %x), nn.dense(%x, %x), searchsorted(%n, %x))"
    inputs = "(%x: Tensor[(32, 32), float32], %n: Tensor[(32), float32])"
    optimize(f"{inputs} {{ {body} }}", f"--env=Optimize-{env}")
    code = """
memory = numpy.ones(1040, "f")
for start in range(16):
    results = main(memory[start : start + 1024].reshape(32, 32), numpy.zeros(32, "f"))
    print(*(each.numpy().mean() for each in results))
"""
    assert in_python(PLAIN_TVM + code, tmp_path).stdout == "2.0 32.0 32.0\n" * 16


def test_a_file_of_pytorch_is_refused_with_the_way_to_a_graph(tmp_path):
    (tmp_path / "model.pt").write_bytes(b"PK\0")
    assert "relay_gym.trace" in cli("optimize", tmp_path / "model.pt", status=2).stderr


def test_a_loaded_library_checks_its_inputs_and_serves_several_threads(library):
    model = library(graph := graphs.dense(32, 32, 40))
    data = [RNG.standard_normal((32, 32)).T for _ in range(64)]
    with ThreadPoolExecutor(4) as threads:
        for x, (y,) in zip(data, threads.map(lambda x: model(x=x), data), strict=True):
            np.testing.assert_allclose(y, relay_gym.evaluate(graph, {"x": x})[0], atol=1e-4)
    np.testing.assert_array_equal(model(x)[0], y)
    assert model.record["outputs"] == [{"dtype": "float32", "shapes": [[32, 40]]}]
    for named, message in [
        ({"y": x}, "'y'"),
        ({}, "once: x"),
        ({"x": x[1:]}, r"takes x \(32, 32\). It got x \(31, 32\)"),
        ({"x": [[1], [2, 3]]}, "not an array"),
    ]:
        with pytest.raises(relay_gym.Error, match=message):
            model(**named)


@pytest.mark.slow
def test_a_loaded_library_uses_the_threads_that_it_was_made_for(optimize, tmp_path):
    said = optimize(graphs.dense(32, 32, 32), "--threads=2")
    code = (
        "import sys; sys.modules['torch'] = None; import os, numpy, relay_gym, tvm;"
        "os.environ['TVM_NUM_THREADS'] = '1'; relay_gym.load_library('out')(numpy.eye(32));"
        "print(tvm.runtime.num_threads())"
    )
    assert in_python(code, tmp_path).stdout.split() == [str(said["threads"])]


@pytest.mark.slow
def test_a_forked_child_can_call_a_library_whose_threads_have_run(optimize, tmp_path):
    optimize(graphs.dense(128, 128, 128), "--threads=2")
    code = """
import multiprocessing, numpy, relay_gym
model, x = relay_gym.load_library("out"), numpy.eye(128)
def call(_): return model(x)[0].tobytes()
first = call(0)
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply_async(call, [0]).get(60) == first == call(0))
"""
    assert in_python(code, tmp_path).stdout == "True\n"


def test_a_folder_works_and_replays_after_a_move_and_a_new_library_is_loaded(library, tmp_path):
    x = np.arange(4, dtype="float32")
    first = library("(%x: Tensor[(4), float32]) { add(%x, %x) }")
    second = library("(%x: Tensor[(4), float32]) { multiply(%x, %x) }")
    assert (first(x)[0].tolist(), second(x)[0].tolist()) == ([0, 2, 4, 6], [0, 1, 4, 9])
    (tmp_path / "a.relay").unlink()
    moved = shutil.move(tmp_path / "out", tmp_path / "another place")
    assert relay_gym.load_library(moved)(x)[0].tolist() == [0, 1, 4, 9]
    [state] = load_states(moved / "actions.jsonl")
    env = ProgramOptimizeEnv(**state.settings)
    assert env.apply(state)[2] and env.draft.describe() + "\n" == (moved / "plan.txt").read_text()


def test_a_missing_feature_and_a_damaged_folder_are_named(optimize, tmp_path):
    optimize(graphs.dense())
    record = json.loads((path := tmp_path / "out/library.json").read_text())
    for change, message in [
        (
            {"target": {"kind": "llvm", "mattr": ["+xop", "+avx512f"]}},
            "xop|avx512f",
        ),  # None has both.
        ({"inputs": 7}, "damaged"),
        ({"sha256": ""}, "damaged"),
        ({"version": 2}, "version 2"),
    ]:
        path.write_text(json.dumps(record | change))
        with pytest.raises(relay_gym.Error, match=message):
            relay_gym.load_library(path.parent)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the features are those of x86")
def test_native_goes_by_the_features_that_a_virtual_machine_shows(monkeypatch, tmp_path):
    from relay_gym.compilers.backends.relax.worker.kernels import find_machine
    from relay_gym.compilers.backends.worker import targets

    (info := tmp_path / "cpuinfo").write_text("flags\t: ssse3 sse4_1 sse4_2 avx avx2 fma f16c\n")
    monkeypatch.setattr(targets, "_CPU_INFO", info)
    monkeypatch.setattr(targets, "host_cpu", lambda: "skylake-avx512")
    monkeypatch.setattr("relay_gym.compilers.backends.relax.worker.kernels.stage", str)
    machine = find_machine(None, 1)
    assert machine.vector_bytes == 32 and not targets.missing_features(json.loads(machine.target))
    assert "avx512f" in targets.missing_features({"kind": "llvm", "mcpu": "skylake-avx512"})


@pytest.mark.parametrize("version", ["Optimize-v0", "Optimize-v2"])
def test_a_token_past_the_table_raises(library, version):
    net = graphs.Network()
    table, ids = net.weight(10, 8), net.input("ids", (3,), "int64")
    net.call("take", table, ids, axis=0, mode="fast")
    model = library(net.build(), "--env", version)
    np.testing.assert_array_equal(model(ids=[9, 0, 4])[0], table.data[[9, 0, 4]])
    for bad in 10, -1, 1 << 40:
        with pytest.raises(ValueError, match="out of range"):
            model(ids=[0, bad, 0])


def test_a_traced_embedding_raises_past_its_table(library):
    import torch

    ids = torch.tensor([[1, 9]])
    model = library(relay_gym.trace(table := torch.nn.Embedding(10, 4), ids))
    np.testing.assert_array_equal(model(ids.numpy())[0], table(ids).detach())
    with pytest.raises(ValueError, match="out of range"):
        model([[1, 10]])


def test_other_bad_indices_and_a_zero_divisor_raise(library):
    model = library("""(%x: Tensor[(2, 3), int32], %i: Tensor[(2, 1), int32]) {
        (gather(%x, %i, axis=1), gather_nd(%x, %i), divide(%x, %x)) }""")
    x = np.arange(1, 7).reshape(2, 3)
    assert [y.tolist() for y in model(x, [[1], [-1]])[:2]] == [[[2], [6]], [6]]
    for arguments, message in [
        ((x, [[0], [3]]), "gather is out"),
        ((x, [[2], [0]]), "gather_nd is out"),
        ((x - 1, [[0], [0]]), "by zero"),
    ]:
        with pytest.raises(ValueError, match=message):
            model(*arguments)


def test_the_least_integer_over_minus_one_wraps(library):
    model = library("""(%x: Tensor[(2, 2), int32], %y: Tensor[(2), int32], %z: Tensor[(2), int64]) {
        (divide(%x, %y), floor_mod(%x, %y), floor_divide(%z, cast(%y, dtype="int64"))) }""")
    results = model([[-(2**31), -(2**31)], [5, 7]], [-1, 2], [-(2**63), -7])
    expected = [[-(2**31), -(2**30)], [-5, 3]], [[0, 0], [0, 1]], [-(2**63), -4]
    assert tuple(each.tolist() for each in results) == expected


def test_float16_is_summed_in_float32(library):
    model = library("""(%x: Tensor[(8, 4096), float16], %y: Tensor[(4096, 64), float16]) {
        (nn.matmul(%x, %y), sum(%x, axis=1)) }""")
    for result in model(np.ones((8, 4096)), np.ones((4096, 64))):
        assert result.dtype == "float16" and (result == 4096).all()


@pytest.mark.parametrize(
    "call",
    [
        "nn.group_norm(%x, %g, %g, num_groups=2)",
        "nn.instance_norm(%x, %g, %g)",
        "nn.layer_norm(%x, %g, %g, axis=1)",
        "variance(%x, mean(%x, axis=[2], keepdims=True), axis=[2])",
    ],
)
def test_a_variance_survives_a_large_mean(library, call):
    program = f"(%x: Tensor[(2, 8, 16), float32], %g: Tensor[(8), float32]) {{ {call} }}"
    data = {"x": (3000 + RNG.standard_normal((2, 8, 16))).astype("f"), "g": np.ones(8, "f")}
    [right] = relay_gym.evaluate(graph_of(program), data)
    np.testing.assert_allclose(library(program)(**data)[0], right, atol=5e-3)


def test_extremes_keep_a_nan_and_a_row_of_infinities(library):
    calls = [f"{op}(%x, axis=[{axis}])" for op in ("max", "min") for axis in (1, 3)]
    calls += ["max(%x)", "nn.global_max_pool2d(%x)", "argmax(%x, axis=[3])", "argmin(%x, axis=[1])"]
    calls += ["nn.max_pool2d(%x, pool_size=[3, 3], padding=[1, 1, 1, 1])"]
    calls += ["nn.adaptive_max_pool2d(%x, output_size=[2, 3])"]
    calls += ["nn.max_pool1d(reshape(%x, newshape=[2, 36, 19]), pool_size=[2], strides=[2])"]
    model = library(program := f"(%x: Tensor[(2, 9, 4, 19), float32]) {{ ({', '.join(calls)}) }}")
    for special in np.nan, -np.inf, np.inf:
        for share in 0.02, 0.3, 1:
            x = RNG.standard_normal(shape := (2, 9, 4, 19)).astype("f")
            x[RNG.random(shape) < share] = special
            right = relay_gym.evaluate(graph_of(program), {"x": x})
            for call, got, expected in zip(calls, model(x), right, strict=True):
                np.testing.assert_array_equal(got, expected, f"{call} with {special}")


def test_a_program_that_cannot_be_judged_gets_no_library(optimize, tmp_path):
    program = (
        "(%x: Tensor[(4), float32]) { divide(1f, subtract(multiply(sqrt(%x), sqrt(%x)), %x)) }"
    )
    said = optimize(program, status=1)
    assert said["verdict"] == "inconclusive" and not (tmp_path / "out").exists()


@pytest.mark.parametrize("version", ["Optimize-v0", "Optimize-v2"])
def test_a_chain_that_uses_each_step_twice_compiles(library, version):
    net = graphs.Network()
    y = x = net.input("x", (4, 16))
    for _ in range(24):
        y = net.call("add", net.call("tanh", y), x)
    data = {"x": RNG.standard_normal((4, 16)).astype("f")}
    [right] = relay_gym.evaluate(graph := net.build(), data)
    np.testing.assert_allclose(library(graph, "--env", version)(**data)[0], right, atol=1e-4)


def test_a_window_that_overhangs_its_image_costs_what_the_image_does(library):
    net = graphs.Network()
    attrs = {"pool_size": 1280, "strides": 1280, "ceil_mode": True, "count_include_pad": True}
    net.call("nn.avg_pool2d", net.input("x", (1, 64, 7, 7)), **attrs)
    [node] = (graph := net.build()).nodes
    assert max(get_operator(node.op).effort(node)) <= 64 * 7 * 7
    x = RNG.standard_normal((1, 64, 7, 7))
    np.testing.assert_allclose(library(graph)(x)[0].ravel(), x.mean((2, 3)).ravel(), atol=1e-6)


def test_an_unknown_size_is_asked_for(tmp_path):
    (tmp_path / "a.relay").write_text("def @main(%x: Tensor[(?, 4), float32]) { exp(%x) }")
    [name] = relay_gym.load(tmp_path / "a.relay").dims
    words = "optimize", "a.relay", "--seconds=0", "--threads=1", "--out=out"
    assert f"{name}=N" in cli(*words, cwd=tmp_path, status=2).stderr
    cli(*words, f"--dim={name}=5", cwd=tmp_path)
    assert relay_gym.load_library(tmp_path / "out")(np.ones((5, 4)))[0].shape == (5, 4)


def test_the_users_data_is_checked_on_and_is_not_kept(optimize, tmp_path):
    graph, x = graphs.dense(), 1e6 * RNG.standard_normal((13, 32)).astype("f")
    np.savez(tmp_path / "mine.npz", x=x)
    usual, own = optimize(graph), optimize(graph, "--inputs=mine.npz")
    model = relay_gym.load_library(tmp_path / "out")
    error = abs(model(x)[0] - np.maximum(x @ graph.parameters[0].data.T.astype(float), 0)).max()
    assert usual["largest_error"] < 1e-4 < own["largest_error"] == pytest.approx(error)
    assert not model(0 * x)[0].any() and len(list(tmp_path.glob("out/*.relay"))) == 1


def test_exact_rules_out_winograds_method_and_fast_math(optimize, tmp_path):
    net = graphs.Network()
    net.call("tanh", net.convolve(net.input("x", (1, 64, 28, 28)), 64, 3))
    for options in (), ("--exact",):
        optimize(net.build(), *options)
        plan = (tmp_path / "out/plan.txt").read_text()
        assert ("winograd" in plan) == ("fast_math" in plan) == (not options)


def test_the_guard_of_many_indices_is_one_small_loop(optimize, tmp_path):
    types = "%x: Tensor[(50, 9), float32], %i: Tensor[(50, 400), int64]"
    optimize(relay_gym.parse(f"def @main({types}) {{ gather(%x, %i, axis=1) }}"))
    assert (tmp_path / "out/library.so").stat().st_size < 200_000
    model, indices = relay_gym.load_library(tmp_path / "out"), np.zeros((50, 400), int)
    assert model(np.ones((50, 9)), indices)[0].all()
    indices[31, 7] = 9
    with pytest.raises(relay_gym.Error, match="out of range"):
        model(np.ones((50, 9)), indices)


def test_a_slow_default_program_is_cut_off(tmp_path):
    """Unscheduled, these two billion multiply-adds wait for each other and for memory."""
    types = "%x: Tensor[(512, 4096), float32], %y: Tensor[(4096, 1024), float32]"
    (tmp_path / "a.relay").write_text(f"def @main({types}) {{ nn.matmul(%x, %y) }}")
    said = cli("optimize", "a.relay", "--seconds=0", "--threads=1", cwd=tmp_path)
    assert "before   more than 1000.000 ms" in said.stdout and "notice: TVM" not in said.stderr
    (record,) = cli_json("optimize", "a.relay", "--seconds=0", "--threads=1", cwd=tmp_path)
    assert record["baseline_cut_off"] and record["default_verdict"] == "inconclusive"
    assert not list(cache_dir().glob("faults/timeout-*"))
