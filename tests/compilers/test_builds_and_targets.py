import subprocess
import sys
import venv

import pytest
from real_relay import require_relay

import relay_gym
from relay_gym.compilers.backends import Pipeline, use_python
from relay_gym.compilers.backends.running import toolchain_version
from relay_gym.compilers.oracle import check
from relay_gym.compilers.runtime.tasks import CompilerError, ToolchainError
from relay_gym.fuzz import Case, standalone_script
from support import other_build

GRAPH = relay_gym.parse(
    "def @main(%x: Tensor[(2, 3), float32], %w: Tensor[(4, 3), float32]) { exp(nn.dense(%x, %w)) }"
)
TWICE = relay_gym.parse("def @main(%x: Tensor[(2, 2), float32]) { nn.dense(%x, %x) }")


def test_a_report_names_the_passes_that_fired_and_the_cache_keeps_them():
    pipeline = Pipeline(passes=["ConvertLayout", "FastMathTransform", "FuseOps:pairs", "FuseTIR"])
    first = check(GRAPH, pipeline)
    assert (first.verdict, first.ran) == ("ok", True)
    assert first.fired == ("FastMathTransform", "FuseOps:pairs")
    assert check(GRAPH, pipeline) == first


def test_a_failure_keeps_what_fired_before_it_and_names_its_line():
    report = check(TWICE, Pipeline(passes=["EliminateCommonSubexpr", "FuseTransposeMatmul"]))
    assert (report.verdict, report.ran) == ("compile-error", False)
    assert "FuseTransposeMatmul" not in report.fired
    name, line = report.place.split(":")
    assert (name, line.isdigit()) == ("fuse_transpose_matmul.py", True)
    late = check(
        relay_gym.parse("def @main(%x: Tensor[(2), float32]) { divide(exp(%x), 0f) }"),
        Pipeline(passes=["FastMathTransform", "FuseOps"]),
    )
    assert (late.verdict, late.fired) == ("compile-error", ("FastMathTransform",))


@pytest.mark.parametrize("target", ["cuda", "opencl", "webgpu", "llvm -mtriple=riscv64-linux-gnu"])
def test_a_target_that_cannot_run_here_is_compiled(target):
    report = check(GRAPH, Pipeline(target=target))
    assert (report.verdict, report.ran, report.stage) == ("ok", False, "compile")
    assert "nothing ran" in report.message


def test_a_device_still_shows_compile_errors_and_gives_no_results():
    failing = check(TWICE, Pipeline(passes=["FuseTransposeMatmul"], target="cuda"))
    assert failing.verdict == "compile-error"
    assert check(GRAPH, Pipeline(passes=["tir.RemoveNoOp"], target="cuda")).verdict == "unsupported"
    with pytest.raises(CompilerError, match="nothing ran"):
        relay_gym.run(TWICE, {"x": [[1, 2], [3, 4]]}, target="cuda")


@pytest.mark.slow
def test_the_script_for_a_device_compiles_and_stops(tmp_path):
    pipeline = Pipeline(target="webgpu")
    script = standalone_script(Case(GRAPH, pipeline, 0, check(GRAPH, pipeline)))
    assert "VirtualMachine" not in script
    (tmp_path / "script.py").write_text(script)
    subprocess.run([sys.executable, tmp_path / "script.py"], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("options", [["VM"], ["OptLevel:0"], ["OptLevel:3", "VM"]])
def test_relay_has_opt_levels_and_a_vm(options):
    require_relay()
    pipeline = Pipeline("relay", [*options, "FastMath", "DivToMul"])
    report = check(GRAPH, pipeline)
    assert (report.verdict, report.ran, report.fired) == ("ok", True, ("FastMath",))
    script = standalone_script(Case(GRAPH, pipeline, 0, report))
    assert ("relay.vm.compile" in script) == ("VM" in options)
    assert f"opt_level={options[0][-1] if ':' in options[0] else 2}," in script


@pytest.mark.slow
def test_another_build_needs_only_tvm_and_numpy_and_has_its_own_verdicts(tmp_path):
    pipeline, own = Pipeline(passes=["FuseTransposeMatmul"]), toolchain_version()
    assert check(TWICE, pipeline).verdict == "compile-error"
    with use_python(other_build(tmp_path)):
        assert toolchain_version() == f"{own}+mine"
        assert check(TWICE, pipeline).verdict == "ok"
    assert toolchain_version() == own
    assert check(TWICE, pipeline).verdict == "compile-error"


def test_a_python_without_tvm_is_refused_and_never_gets_ours(tmp_path, monkeypatch):
    venv.create(tmp_path)
    monkeypatch.setenv("RELAY_GYM_RELAX_PYTHON", str(tmp_path))
    with pytest.raises(ToolchainError, match="No module named"):
        check(GRAPH)
    monkeypatch.setenv("RELAY_GYM_RELAX_PYTHON", str(tmp_path / "nothing"))
    with pytest.raises(ToolchainError, match=r"RELAY_GYM_RELAX_PYTHON is .*not a program"):
        check(GRAPH)
