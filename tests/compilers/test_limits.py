"""A program's memory and time are worked out first, and a limit of ours is no fault of TVM."""

import tracemalloc

import pytest

import relay_gym
from relay_gym.compilers.oracle import check
from relay_gym.compilers.oracle.comparison import choose_arguments, judge
from relay_gym.compilers.runtime.tasks import Limits
from support import cli_json, shared

SMALL, PADDING = "(1, 1, 4, 4)", "padding=[100000, 100000]"


def program(shape, body):
    return relay_gym.parse(f"def @main(%x: Tensor[{shape}, float32]) {{ {body} }}")


@pytest.mark.parametrize(
    ("shape", "body"),
    [
        (SMALL, f"nn.conv2d(%x, %x, strides=[100000, 100000], {PADDING})"),
        (SMALL, "nn.conv2d_transpose(%x, %x, strides=[66666, 66666], padding=[99999, 99999])"),
        (SMALL, f"nn.avg_pool2d(%x, pool_size=[1, 1], strides=[100000, 100000], {PADDING})"),
        ("(1, 1, 1000000)", "nn.max_pool1d(%x, pool_size=[500000])"),
        ("(1, 1, 1, 100000)", "image.resize2d(%x, size=[100000, 1])"),
        ("(1, 1, 1, 100000)", "nn.adaptive_avg_pool2d(%x, output_size=[100000, 1])"),
        ("(1, 100000, 1, 1)", "nn.attention(%x, %x, %x)"),
        ("(12000, 12000)", "nn.dense(%x, %x)"),
        ("(4000, 4000)", 'einsum((%x, %x), equation="ab,cd->a")'),
        ("(16000, 16000)", f"({', '.join(['exp(%x)'] * 9)})"),
    ],
)
def test_a_program_past_a_limit_is_refused_before_any_work(shape, body):
    graph = program(shape, body)
    report = check(graph)
    assert (report.verdict, "limit" in report.message) == ("unsupported", True)
    with pytest.raises(relay_gym.Error, match="limit"):
        relay_gym.evaluate(graph)


def test_a_workers_memory_limit_is_no_fault_of_tvm():
    report = check(program("(4096, 4096)", "nn.relu(%x)"), limits=Limits(megabytes=50))
    assert (report.verdict, report.signature) == ("unsupported", "")


def test_the_other_files_get_their_verdicts():
    paths = shared("reports/huge-padding.relay"), shared("reports/lost-nan.relay")
    huge, other = cli_json("check", *paths, status=1)
    assert huge["verdict"] == "unsupported" != other["verdict"]


@pytest.mark.parametrize(("body", "most"), [("nn.relu(%x)", 28), ("exp(%x)", 96)])
def test_the_bytes_that_judging_takes_for_each_element(body, most):
    graph = program("(1024, 1024)", body)
    outputs = relay_gym.evaluate(graph, choose_arguments(graph))
    tracemalloc.start()
    verdict = judge(graph, choose_arguments(graph), outputs).verdict
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (verdict, peak >> 20 <= most) == ("ok", True), peak >> 20
