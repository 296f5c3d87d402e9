import platform
from concurrent.futures import ThreadPoolExecutor

import pytest

from relay_gym.compilers.backends import Pipeline
from relay_gym.compilers.oracle import check
from relay_gym.compilers.oracle.signatures import without_particulars
from relay_gym.compilers.runtime import cache
from relay_gym.compilers.runtime.calls import counted_calls
from relay_gym.compilers.runtime.tasks import Limits
from relay_gym.core.errors import BudgetSpent, Notice, UsageError
from relay_gym.fuzz.suite import KNOWN_FAULTS
from relay_gym.graph.generators import generate
from relay_gym.graph.text import load, parse
from support import shared
from wrong_passes import wrong_passes

SUBTRACT = parse("def @main(%x: Tensor[(3), float32]) { exp(subtract(sin(%x), %x)) }")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the fault is in x86 code")
def test_the_pooling_fault_needs_the_optimiser():
    graph = load(shared("relay/faults/avg-pool.relay"))
    report = check(graph)
    assert (report.verdict, report.blamed) == ("compile-error", "compile")
    assert "does not dominate" in report.signature
    assert check(graph, Pipeline(opt_level=0)).verdict == "ok"
    assert check(graph, Pipeline(passes=["Normalize"])).signature == report.signature


def test_the_matmul_fault_needs_its_pass():
    graph = load(shared("relay/faults/parallel-matmul-bias.relay"))
    report = check(graph, Pipeline(passes=["Normalize", "CombineParallelMatmul"]))
    assert (report.verdict, report.blamed) == ("compile-error", "pass:CombineParallelMatmul")
    assert (check(graph).verdict, check(graph).signature) == ("ok", "")


@pytest.mark.parametrize("position", range(4))
@wrong_passes()
def test_a_wrong_pass_is_caught_and_blamed(position):
    passes = ["CanonicalizeBindings", "EliminateCommonSubexpr", "DeadCodeElimination"]
    passes.insert(position, "SubtractBackwards")
    report = check(SUBTRACT, Pipeline(passes=passes))
    assert report.signature == "wrong-result in pass:SubtractBackwards: values"


def test_a_wrong_operator_is_blamed_and_not_a_pass_that_ran():
    graph = parse(
        "def @main(%x: Tensor[(2, 3), float32], %w: Tensor[(3), float32]) {"
        " tanh(nn.layer_norm(exp(%x), %w, %w, center=False)) }"
    )
    report = check(graph, Pipeline(passes=["FuseOps"]))
    assert (report.signature, report.operation) == ("wrong-result in nn.layer_norm: values", 1)


@wrong_passes()
def test_a_declared_gap_is_no_fault():
    report = check(SUBTRACT, Pipeline(passes=["Decline"]))
    assert (report.verdict, report.signature) == ("unsupported", "")


def test_an_order_of_passes_that_cannot_work_is_no_fault():
    graph = parse("def @main(%x: Tensor[(1), float32]) { (subtract(exp(%x), %x), exp(%x)) }")
    passes = ["EliminateCommonSubexpr", "DataflowUseInplaceCalls"]
    assert check(graph, Pipeline(passes=passes)).verdict == "ok"
    report = check(graph, Pipeline(passes=passes[::-1]))
    assert (report.verdict, report.signature) == ("unsupported", "")


def test_a_target_that_cannot_run_here_is_no_fault():
    other = "aarch64" if platform.machine() == "x86_64" else "x86_64"
    report = check(SUBTRACT, Pipeline(target=f"llvm -mtriple={other}-linux-gnu"))
    assert (report.verdict, report.ran) == ("ok", False)
    with pytest.raises(UsageError, match="knows no CPU 'pentium9'"):
        check(SUBTRACT, Pipeline(target="llvm -mcpu=pentium9"))


@wrong_passes()
def test_crashes_and_hangs_are_faults_and_kills_are_not():
    crash = check(SUBTRACT, Pipeline(passes=["Abort"]))
    assert (
        crash.signature == "crash in pass:Abort: the worker ended with SIGSEGV, SIGBUS or SIGABRT"
    )
    hang = check(SUBTRACT, Pipeline(passes=["Hang"]), limits=Limits(seconds=1))
    assert (hang.verdict, hang.blamed) == ("timeout", "pass:Hang")
    killed = check(SUBTRACT, Pipeline(passes=["Die"]))
    assert (killed.verdict, killed.signature) == ("crash", "")


def test_generated_graphs_raise_no_false_alarm():
    """These operators have no known fault, so TVM's own rounding must pass."""
    opset = "tan,divide,floor,power,log,less,where,cast,nn.dense,nn.softmax,sum,exp,tanh,erf"
    samples = generate(opset=opset, max_ops=16)
    pipeline = Pipeline(passes=["FastMathTransform", "FuseOps"], opt_level=0)
    verdicts = [check(next(samples).graph, pipeline).verdict for _ in range(12)]
    assert set(verdicts) <= {"ok", "inconclusive"}
    assert verdicts.count("ok") > 8


def test_fast_math_in_float16_is_allowed_its_coarse_polynomial():
    graph = parse("def @main(%x: Tensor[(500), float16]) { erf(add(add(%x, %x), add(%x, %x))) }")
    assert not check(graph, Pipeline(passes=["FastMathTransform"])).verdict.is_fault


def test_a_fast_exponential_may_overflow_a_little_early():
    graph = parse("def @main(%x: Tensor[(50), float32]) { exp(add(multiply(%x, 0.05f), 88.5f)) }")
    assert check(graph, Pipeline(passes=["FastMathTransform"])).verdict == "inconclusive"


def test_a_nan_that_spreads_through_the_holes_of_a_kernel_is_no_fault():
    graph = parse(
        "def @main(%x: Tensor[(1, 1, 40), float32], %w: Tensor[(1, 1, 2), float32]) {"
        " nn.conv1d_transpose(log(sin(exp(%x))), %w, strides=[2], dilation=[2]) }"
    )
    assert not check(graph).verdict.is_fault


def test_a_symptom_leaves_out_what_is_particular_to_the_program():
    first = "ValueError: Check failed: a == b (3 vs. 4) : lv3 has [1, 2] and float16. However, x"
    second = "ValueError: Check failed: a == b (1 vs. 9) : lv has [7] and int32. However, y"
    assert without_particulars(first) == without_particulars(second)
    assert without_particulars(first) != without_particulars(first.replace("has", "lacks"))


@pytest.fixture
def entries(tmp_path, monkeypatch):
    monkeypatch.setenv("RELAY_GYM_CACHE", str(tmp_path))
    return lambda: sorted((tmp_path / cache.FOLDER).glob("*/*"))


def test_a_repeated_job_comes_from_the_cache_and_a_damaged_entry_is_recomputed(entries):
    first = check(SUBTRACT)
    assert check(SUBTRACT) == first  # even to the times
    [entry] = entries()
    whole = entry.read_bytes()
    for damaged in (b"", whole[:-5], whole.replace(b'"ok"', b'"crash"')):
        entry.write_bytes(damaged)
        again = check(SUBTRACT)
        assert again.verdict == "ok"
        assert again.seconds != first.seconds
        assert check(SUBTRACT) == again


def test_a_verdict_costs_the_same_calls_from_the_cache(entries):
    graph, counts = load(KNOWN_FAULTS / "layer-norm-flags.relay"), []
    for use_cache in (False, True, True):
        with counted_calls() as calls:
            check(graph, Pipeline(passes=["FuseOps"]), cache=use_cache)
        counts.append(calls.count)
    assert counts == [3, 3, 3]  # With the pass, without it, and with every value as an output.
    with counted_calls(2), pytest.raises(BudgetSpent):
        check(graph, Pipeline(passes=["FuseOps"]))


def test_each_job_has_its_own_entry_and_a_users_pass_has_none(entries):
    check(SUBTRACT, cache=False)
    with wrong_passes():
        check(SUBTRACT, Pipeline(passes=["SubtractBackwards"]))
    assert not entries()
    check(SUBTRACT)
    check(SUBTRACT, seed=1)
    check(SUBTRACT, Pipeline(opt_level=0))
    assert len(entries()) == 3


def test_the_cache_is_bounded_and_safe_to_share(entries, monkeypatch):
    monkeypatch.setattr(cache, "ENTRIES_PER_SHARD", 2)

    def churn(_):
        for number in range(700):
            cache.store(str(number), [number] * 50)
            assert cache.load(str(number)) in (None, [number] * 50)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(churn, range(3)))
    churn(0)
    assert 256 < len(entries()) <= 512


def test_a_cache_that_cannot_be_written_gives_a_notice(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("RELAY_GYM_CACHE", str(tmp_path / "file"))
    with pytest.warns(Notice, match="verdicts are not cached"):
        assert check(SUBTRACT).verdict == "ok"


def test_dead_code_is_not_blamed_for_a_wrong_result():
    graph = parse("""def @main(%x: Tensor[(2, 2, 3), float32], %w: Tensor[(2), float32]) {
      %0 = nn.layer_norm(%x, %w, %w, axis=1, scale=False);
      nn.instance_norm(%x, %w, %w, center=False)
    }""")
    assert len(graph.nodes) == 2
    assert check(graph, Pipeline(opt_level=0)).blamed == "nn.instance_norm"
