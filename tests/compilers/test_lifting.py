"""From Relax back to a graph: after a lowering, after passes, and from TVMScript."""

import itertools
import os
import subprocess
import sys

import numpy as np
import pytest

import relay_gym
from relay_gym.compilers.backends.running import compiler_text
from relay_gym.compilers.loading import after_passes
from relay_gym.compilers.oracle.comparison import Expectation, choose_arguments
from relay_gym.compilers.runtime.tasks import CompilerError
from relay_gym.core.errors import FormatError, UsageError
from relay_gym.graph.sizes import resized
from relay_gym.graph.text import UnsupportedConstruct
from support import cli, cli_json, shared

NETWORK = relay_gym.parse("""
def @main(%x: Tensor[(1, 2, 5, 5), float32], %w: Tensor[(4, 2, 3, 3), float32]) {
  %0 = nn.conv2d(%x, %w);
  %1 = exp(%0);
  %2 = exp(%0);
  nn.relu(add(%1, %2))
}""")

REPORT = """\
# from tvm.script import ir as I
# from tvm.script import relax as R

@I.ir_module
class Module:
    @R.function
    def main(x: R.Tensor(("n", 4), dtype="float32")):
        with R.dataflow():
            y = {}
            R.output(y)
        return y
"""


def script(folder, text, **options):
    (folder / "report.py").write_text(text, newline="")
    return relay_gym.load(folder / "report.py", run_python=True, **options)


def assert_same_meaning(graph, lifted):
    assert [v[1:5] for v in lifted.inputs] == [v[1:5] for v in graph.inputs]
    arguments = choose_arguments(graph)
    judgement = Expectation(graph, arguments).judge(relay_gym.evaluate(lifted, arguments))
    assert judgement.verdict != "wrong-result", relay_gym.to_relay(graph) + judgement.message
    return judgement.verdict == "ok"


def test_lifting_undoes_lowering():
    seen, judged = set(), 0
    for sample in itertools.islice(relay_gym.generate(opset="all-v1", max_ops=6), 200):
        judged += assert_same_meaning(sample.graph, after_passes(sample.graph))
        seen |= {node.op for node in sample.graph.nodes}
    assert judged > 180
    assert len(seen) > 140


def test_twins_come_back_as_they_were():
    assert after_passes(NETWORK) == NETWORK


def test_the_graph_after_a_pass_shows_what_the_pass_did():
    shorter = after_passes(NETWORK, ["EliminateCommonSubexpr", "CanonicalizeBindings"])
    assert [node.op for node in shorter.nodes] == ["nn.conv2d", "exp", "add", "nn.relu"]
    relaid = after_passes(NETWORK, ["ConvertLayout"])
    assert [n.attrs["data_layout"] for n in relaid.nodes if n.op == "nn.conv2d"] == ["NHWC"]
    assert assert_same_meaning(NETWORK, relaid)
    assert after_passes(NETWORK, ["LambdaLift"]) == NETWORK


def test_weights_stay_with_the_graph_through_passes():
    builder = relay_gym.GraphBuilder()
    weight = builder.parameter("w", (3,), data=[1, 2, 3])
    graph = builder.build([builder.call("add", builder.input("x", (3,)), weight)])
    for passes in ([], ["BindParams"], ["BindParams", "FoldConstant"]):
        [result] = relay_gym.evaluate(after_passes(graph, passes), {"x": [1, 1, 1]})
        assert result.tolist() == [2, 3, 4]


def test_kernels_do_not_come_back():
    with pytest.raises(CompilerError, match=r"unsupported.*TIR function conv2d"):
        after_passes(NETWORK, ["LegalizeOps"])


def test_what_tvm_prints_is_read(tmp_path):
    symbolic = relay_gym.parse("def @main(%x: Tensor[(?, 3), float32]) { tanh(%x) }")
    for graph in (NETWORK, symbolic):
        assert script(tmp_path, compiler_text(graph)) == graph
    older = compiler_text(NETWORK).replace("out_dtype=None", 'out_dtype="void"')
    assert "void" in older
    assert script(tmp_path, older) == NETWORK


def test_the_shared_report_is_read_and_checked():
    path = shared("reports/tvmscript.py")
    graph = relay_gym.load(path, run_python=True)
    assert [node.op for node in graph.nodes] == ["matmul", "nn.gelu", "add", "cumsum"]
    assert cli_json("check", path, "--run-python")[0]["verdict"] == "ok"


def test_check_builds_the_module_as_it_is_written(tmp_path):
    (path := tmp_path / "report.py").write_text("""
@R.function
def main(x: R.Tensor((3,), "float32"), y: R.Tensor((3,), "float32")):
    with R.dataflow():
        pair = (x, y)
        nested = (pair, x)
        same = nested[0]
        z = same[1]
        R.output(z)
    return z
""")
    passes = "LegalizeOps,AnnotateTIROpPattern,FuseOps,FuseTIR"
    [record] = cli_json("check", path, "--run-python", "--passes", passes, status=1)
    assert record["signature"].startswith("compile-error in pass:FuseTIR")


def test_a_script_runs_only_on_request_and_only_in_a_worker(tmp_path):
    path, mark = tmp_path / "report.py", tmp_path / "ran"
    start = f"import os\nopen({str(mark)!r}, 'w').write(str(os.getpid()))\n"
    path.write_text(start + REPORT.format("R.exp(x)"))
    with pytest.raises(UsageError, match="run_python=True"):
        relay_gym.load(path)
    assert "--run-python" in cli("check", path, status=2).stderr
    assert not mark.exists()
    relay_gym.load(path, run_python=True)
    assert int(mark.read_text()) != os.getpid()


@pytest.mark.parametrize(
    "pasted",
    [
        lambda text: text.replace("# from", "from"),
        lambda text: "from tvm.script import tir as T\n" + text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: f"It crashes:\n```python\n{text}```\nwith\n```\nSegfault (core dumped)\n```\n",
        lambda text: "".join("    " + line for line in text.splitlines(True)),
        lambda text: text.replace("class", "\x1b[32;01mclass\x1b[39;00m"),
        lambda text: text + "\nimport os\nos.abort()\n",
    ],
)
def test_a_script_is_read_as_it_is_pasted(tmp_path, pasted):
    graph = script(tmp_path, pasted(REPORT.format("R.exp(x)")))
    assert [node.op for node in graph.nodes] == ["exp"]


def test_named_sizes_stay_unknown_unless_the_graph_bakes_them_in(tmp_path):
    graph = script(tmp_path, REPORT.format("R.reshape(x, (-1, 2, 2))"), dims={"n": 3})
    assert graph.dims == {"n": 3}
    assert resized(graph, {"n": 7}).outputs[0].shape == (7, 2, 2)
    baked = script(tmp_path, REPORT.format("R.shape_to_tensor(R.shape_of(x))"), dims={"n": 3})
    assert baked.dims == {}
    assert relay_gym.evaluate(baked, {"x": np.ones((3, 4))})[0].tolist() == [3, 4]
    with pytest.raises(UsageError, match="unknown dimension 'm'"):
        script(tmp_path, REPORT.format("R.exp(x)"), dims={"m": 3})


WITHOUT_A_TWIN = [
    "R.round(x * R.const(2.0))",
    "R.median(x)",
    "R.flip(R.repeat(x, 2), 0)",
    "R.outer(R.flatten(x), R.sum(x, axis=[0]))",
    "R.index_put(x, (R.const([1, 0], 'int64'), R.const([3, 2], 'int64')), R.const([7.0, 8]))",
    "R.nn.pad(x, [1, 0, 2, 3], 'circular')",
    "R.hamming_window(5, True, 0.54, 0.46, 'float32')",
    "R.nn.cross_entropy_with_logits(x, x)",
    "R.split(R.flatten(x), 3)[2]",
    "R.median(x, axis=[1])[0]",
    "R.median(x, axis=[1], keepdims=True)[1]",
    "R.meshgrid((R.flatten(x), R.sum(x, axis=[0])), indexing='ij')[0]",
]
RUN_DIRECTLY = """
import numpy as np, tvm, report
main = tvm.relax.VirtualMachine(tvm.compile(report.Module, "llvm"), tvm.cpu())["main"]
np.savez("results.npz", *(y.numpy() for y in main(tvm.runtime.tensor(np.load("x.npy")))))
"""


@pytest.mark.slow
def test_an_operator_without_a_twin_means_what_tvm_computes(tmp_path):
    text = REPORT.format(f"({', '.join(WITHOUT_A_TWIN)})").replace('"n"', "2")
    graph = script(tmp_path, text.replace("# from", "from"))
    x = np.array([[0.25, -1.25, 0.75, 2.0], [1.5, 0.5, -0.3, 1.25]], "float32")
    np.save(tmp_path / "x.npy", x)
    subprocess.run([sys.executable, "-c", RUN_DIRECTLY], cwd=tmp_path, check=True)
    theirs = np.load(tmp_path / "results.npz").values()
    for call, *both in zip(
        WITHOUT_A_TWIN, relay_gym.evaluate(graph, {"x": x}), theirs, strict=True
    ):
        np.testing.assert_allclose(*both, rtol=1e-5, strict=True, err_msg=call)


def test_what_no_graph_holds_is_unsupported_by_name(tmp_path):
    with pytest.raises(UnsupportedConstruct, match="Relax's unique"):
        script(tmp_path, REPORT.format("R.unique(x)"))
    branching = """
@R.function
def main(c: R.Tensor((), "bool"), x: R.Tensor((2,), "float32")):
    if c:
        y = R.exp(x)
    else:
        y = R.log(x)
    return y
"""
    with pytest.raises(UnsupportedConstruct, match="control flow"):
        script(tmp_path, branching)
    with pytest.raises(UnsupportedConstruct, match="TIR function"):
        script(tmp_path, compiler_text(NETWORK, passes=["LegalizeOps"]))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "defines no IRModule"),
        ("def main(:", "SyntaxError"),
        ("raise SystemExit", "exits"),
        (REPORT.format("R.matmul(x, R.reshape(x, (1, -1)))"), "[Mm]atmul"),
        (REPORT.format('R.add(x, metadata["relax.expr.Constant"][0])'), "show_meta=True"),
    ],
)
def test_a_bad_script_gets_its_cause(tmp_path, text, cause):
    with pytest.raises(FormatError, match=cause):
        script(tmp_path, text)
