import platform
import subprocess
import sys

import pytest

from relay_gym.compilers.backends import Pipeline
from relay_gym.compilers.backends.relay import toolchain
from relay_gym.compilers.backends.running import task_runner
from relay_gym.compilers.oracle import Report, check
from relay_gym.compilers.runtime.pool import current_pool
from relay_gym.compilers.runtime.tasks import Verdict
from relay_gym.core.errors import UsageError
from relay_gym.fuzz import Case, reduce, standalone_script
from relay_gym.fuzz.editing import edited
from relay_gym.fuzz.reduction import Reducer
from relay_gym.fuzz.suite import KNOWN_FAULTS
from relay_gym.graph.builder import GraphBuilder
from relay_gym.graph.generators import generate_graph
from relay_gym.graph.text import load, parse, to_relay
from support import require, shared
from wrong_passes import wrong_passes


def buried(graph):
    """The graph with 15 operators before it and 15 after."""
    builder, new = GraphBuilder(), {}

    def chain(value, length):
        for op in (["tanh", "add", "nn.relu", "sin", "multiply"] * 3)[:length]:
            value = builder.call(op, *[value] * (2 if op in ("add", "multiply") else 1))
        return value

    for value in graph.inputs:
        new[value.id] = chain(builder.adopt(value), 15 if not new else 0)
    for node in graph.nodes:
        new[node.outputs[0].id] = builder.call(
            node.op, *(new[value.id] for value in node.inputs), **node.attrs
        )
    chain(new[graph.outputs[0].id], 15)
    return builder.build()


def run_script(case, folder, python=sys.executable):
    """Run the script where relay-gym and PyTorch cannot be imported."""
    for name in ("relay_gym", "torch"):
        (folder / f"{name}.py").write_text("raise ImportError")
    (folder / "script.py").write_text(standalone_script(case))
    return subprocess.run([python, "script.py"], cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("name", "passes", "needed"),
    [
        ("avg-pool", ["CanonicalizeBindings"], ()),
        (
            "parallel-matmul-bias",
            ["Normalize", "CombineParallelMatmul"],
            ("CombineParallelMatmul",),
        ),
    ],
)
def test_a_buried_fault_reduces_to_at_most_five_operators(name, passes, needed):
    if name == "avg-pool" and platform.machine() != "x86_64":
        pytest.skip("the fault is in x86 code")
    core = load(shared(f"relay/faults/{name}.relay"))
    graph, pipeline = buried(core), Pipeline(passes=passes)
    assert len(graph.nodes) == len(core.nodes) + 30
    case = reduce(graph, pipeline)
    assert len(case.graph.nodes) <= len(core.nodes) <= 5
    assert case.pipeline.passes == needed
    again = check(parse(to_relay(case.graph)), case.pipeline)
    assert again.signature == check(core, pipeline).signature


@wrong_passes()
def test_passes_shapes_dtypes_and_settings_shrink():
    graph = parse(
        "def @main(%x: Tensor[(5, 7), float64], %y: Tensor[(7), float64]) {"
        " sum(subtract(exp(%x), %y), axis=[1]) }"
    )
    passes = ["Normalize", "SubtractBackwards", "FuseOps"]
    case = reduce(graph, Pipeline(passes=passes, opt_level=0), seed=5)
    assert [node.op for node in case.graph.nodes] == ["subtract"]
    assert {value.type for value in case.graph.values} == {((1,), "float32")}
    assert (case.pipeline, case.seed) == (Pipeline(passes=["SubtractBackwards"]), 0)


def test_attributes_shrink_to_those_that_matter():
    graph = parse(
        "def @main(%x: Tensor[(2, 2), float32], %w: Tensor[(2), float32]) {"
        " nn.layer_norm(%x, %w, %w, axis=0, epsilon=0.1f, center=False) }"
    )
    [node] = reduce(graph).graph.nodes
    assert node.attrs == {"axis": -1, "epsilon": 1e-5, "center": False, "scale": True}


def test_an_error_within_a_pass_is_reduced_with_no_build_but_the_last():
    graph = buried(load(KNOWN_FAULTS / "adjust-matmul-vector.relay"))
    pipeline, tasks = Pipeline(passes=["Normalize", "AdjustMatmulOrder", "FuseOps"]), []
    found = Case(graph, pipeline, 0, check(graph, pipeline))
    token = task_runner.set(lambda task: tasks.append(task.function) or current_pool().run(task))
    try:
        case = Reducer(found, 60, cache=False).run(lambda r: r.signature == found.report.signature)
    finally:
        task_runner.reset(token)
    assert [node.op for node in case.graph.nodes] == ["matmul", "matmul"]
    assert case.pipeline.passes == ("AdjustMatmulOrder",)
    assert case.report.message == check(case.graph, case.pipeline).message
    assert sum(name.endswith(":execute") for name in tasks) == 2  # With the pass, and without.


def test_a_program_without_a_fault_is_refused():
    with pytest.raises(UsageError, match="no fault to reduce: the verdict is ok"):
        reduce(parse("def @main(%x: Tensor[(2), float32]) { exp(%x) }"))


@pytest.mark.parametrize("index", range(5))
def test_any_operations_can_be_cut_out(index):
    graph = generate_graph("constrained", index)
    cut = set(range(index, 32, 3))
    rest = [node for position, node in enumerate(graph.nodes) if position not in cut]
    smaller = parse(to_relay(edited(graph, cut=cut)))
    assert sorted((n.op, n.outputs[0].type) for n in smaller.nodes) == sorted(
        (n.op, n.outputs[0].type) for n in rest
    )


@pytest.mark.parametrize("backend", ["relax", pytest.param("relay", marks=pytest.mark.slow)])
def test_a_script_passes_where_tvm_is_right(backend, tmp_path):
    """So a script that fails shows a fault. The name and the signature must stay text."""
    python = sys.executable
    if backend == "relay":
        require(toolchain.relay_installed(), "real Relay is not installed")
        python = toolchain.relay_interpreter()
    builder = GraphBuilder()
    x = builder.input("import", (1, 2, 5, 4), "float16")
    pooled = builder.call("nn.adaptive_max_pool2d", x, output_size=(2, 3))
    scaled = builder.call("multiply", pooled, builder.constant([1.5, -2, 3], "float16"))
    builder.call("less", builder.call("log", scaled), builder.constant(0.1, "float16"))
    graph = builder.build([scaled, *builder.build().outputs])
    pipeline = Pipeline(backend, ("ConvertLayout", "FuseOps"), opt_level=0)
    report = Report(Verdict.WRONG_RESULT, signature="a\nraise SystemExit(3)")
    result = run_script(Case(graph, pipeline, 0, report), tmp_path, python)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_a_script_shows_a_wrong_result(tmp_path):
    graph = parse(
        "def @main(%x: Tensor[(2, 2), float32], %w: Tensor[(2), float32]) {"
        " nn.layer_norm(%x, %w, %w, scale=False) }"
    )
    result = run_script(Case(graph, Pipeline(), 0, check(graph)), tmp_path)
    assert "AssertionError: wrong result" in result.stderr
