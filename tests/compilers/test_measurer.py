"""Plans on real TVM: every schedule keeps the meaning, and kernels are compiled one by one."""

import dataclasses
import math
import pickle

import numpy as np
import optimize_graphs as graphs
import pytest

from relay_gym.compilers.backends.plans import ALL_IMAGES, CHANNELS_LAST, Layout, Plan, Schedule
from relay_gym.compilers.runtime.pool import LocalPool, use_pool
from relay_gym.compilers.runtime.tasks import Limits
from relay_gym.compilers.tuning import loop_space
from relay_gym.compilers.tuning.loop_space import LoopSpace
from relay_gym.compilers.tuning.measurer import Measurer, find_machine, get_measurer
from relay_gym.compilers.tuning.schedules import SCHEDULES
from relay_gym.core.errors import UsageError

FUSED = ("FoldBatchnormToConv2D", "FoldConstant", "FuseOps")


def bench_of(graph):
    passes = LoopSpace.usual_passes("relax")
    return get_measurer(LoopSpace, graph, "relax", find_machine("native", 2), passes, False)


def blocked(channels):
    return Plan(FUSED, ((ALL_IMAGES, channels),))


@pytest.mark.parametrize("layout", [Layout(1, 4, 1), Layout(0, 2, 0), Layout(2, 5, 0)])
def test_packing_puts_each_element_where_the_layout_says(layout):
    array = np.arange(3 * 6 * 5).reshape(3, 6, 5)
    packed = layout.pack(array)
    assert list(packed.shape) == layout.shape(array.shape)
    for index in np.ndindex(array.shape):
        others = list(index)
        piece, inner = divmod(others.pop(layout.axis), layout.block)
        others.insert(layout.lead, piece)
        assert packed[*others, inner] == array[index]


@pytest.mark.parametrize(
    ("graph", "channels"),
    [("convolutions", 0), ("convolutions", 8), ("convolutions", CHANNELS_LAST), ("attention", 0)],
)
@pytest.mark.parametrize("seed", range(2))
def test_random_schedules_give_the_reference_result(graph, channels, seed):
    bench, plan = bench_of(getattr(graphs, graph)()), blocked(channels)
    rng, machine = np.random.default_rng([seed, channels + 1]), bench.space.machine
    schedules = [(k.key, SCHEDULES.at_random(k, machine, rng)) for k in bench.space.kernels(plan)]
    assert len(schedules) >= 3
    result = bench.check(plan._replace(schedules=tuple(schedules)))
    assert result.verdict == "ok", (result.message, schedules)


def test_a_schedule_shows_in_the_loops_and_in_the_weights():
    bench, plan = bench_of(graphs.dense()), Plan(FUSED)
    (kernel,) = bench.space.kernels(plan)
    assert [(loop.extent, loop.reduces) for loop in kernel.loops] == [(13, 0), (40, 0), (32, 1)]
    assert [(read.source, read.contiguous) for read in kernel.reads] == [
        ("tensor", 2),
        ("weight", 1),
    ]
    assert kernel.intensity == pytest.approx(13 * 40 * 65 / 4 / (13 * 32 + 32 * 40 + 13 * 40))
    schedule = Schedule(1, 4, 3, "weights", 0, 4, cache_write=True, parallel=True)
    plan = plan._replace(schedules=((kernel.key, schedule),))
    text = bench.text(plan)
    for sign in ("T.vectorized(4)", "T.unroll(3)", "T.parallel(", 'scope="local"', "(4, 32, 12)"):
        assert sign in text
    assert bench.check(plan).verdict == "ok"


def test_blocked_channels_lie_only_between_kernels():
    first, *_, last = bench_of(graphs.convolutions()).space.kernels(blocked(8))
    assert first.layouts == (None, None, None, Layout(1, 8, 1))
    assert last.layouts == (Layout(1, 8, 1), None)


def test_changing_one_schedule_compiles_one_kernel():
    bench, plan = bench_of(graphs.convolutions()), blocked(4)
    assert bench.check(plan).kernels == 3
    for rows in (2, 3):
        schedule = Schedule(1, 4, row_axis=3, rows=rows)
        changed = plan._replace(schedules=((bench.space.kernels(plan)[0].key, schedule),))
        assert bench.check(changed).compiled == 1


def test_equal_kernels_are_one_kernel_with_two_calls():
    net = graphs.Network()
    net.convolve(net.convolve(net.input("x", (1, 4, 5, 5)), 4, 3), 4, 3)
    assert [kernel.calls for kernel in bench_of(net.build()).space.kernels(Plan())] == [2]


def test_ragged_tiles_keep_large_integers():
    net = graphs.Network()
    large = net.constant(np.full((5, 7), 1 << 40))
    net.call("add", net.input("x", (5, 7), "int64"), large)
    bench = bench_of(net.build())
    (kernel,) = bench.space.kernels(Plan())
    assert bench.check(Plan(schedules=((kernel.key, Schedule(1, 4)),))).verdict == "ok"


@pytest.mark.parametrize("schedule", [Schedule(1, 4, cache_write=True), Schedule(2, 4)])
def test_a_schedule_that_tvm_refuses_is_no_fault(schedule):
    bench, plan = (
        bench_of(graphs.dense()),
        Plan(("FoldConstant", "DataflowUseInplaceCalls", "FuseOps")),
    )
    (kernel,) = bench.space.kernels(plan)
    assert "inplace" in kernel.name
    assert bench.check(plan._replace(schedules=((kernel.key, schedule),))).verdict == "ok"


def test_a_race_times_each_schedule_and_survives_one_that_fails():
    bench = bench_of(graphs.dense())
    (kernel,) = bench.space.kernels(Plan(FUSED))
    plain, impossible, packed = bench.space.time_kernel(
        kernel, [None, Schedule(7), Schedule(1, 4, 2, "weights")]
    )
    assert 0 < plain < 1 and 0 < packed < 1 and impossible == math.inf


def test_a_race_drops_a_schedule_that_is_slow_to_compile(monkeypatch):
    monkeypatch.setattr(loop_space, "_TO_COMPILE", Limits(seconds=0.001))
    bench = bench_of(graphs.dense())
    (kernel,) = bench.space.kernels(Plan(FUSED))
    plain, hurried = bench.space.time_kernel(kernel, [None, Schedule(1, 2, 3, "everything")])
    assert 0 < plain < 1 and hurried == math.inf


def test_a_pass_that_ends_the_worker_does_not_hide_the_others():
    space = bench_of(graphs.convolutions()).space
    effects = {name: space.effect(("FoldBatchnormToConv2D",), name) for name in space.passes}
    assert effects["ConvertLayout"].startswith("crash")  # apache-tvm 0.27 on the folded epsilon
    assert effects["FoldConstant"] is True and effects["AdjustMatmulOrder"] is False


def test_fusing_what_is_fused_has_no_effect():
    net = graphs.Network()
    x = net.input("x", (4, 6))
    halves = net.add("split", net.call("exp", x), indices_or_sections=2, axis=1)
    net.call("multiply", net.call("sigmoid", halves[0]), net.call("tanh", halves[1]))
    assert bench_of(net.build()).space.effect(("FuseOps",), "FuseOps") is False


@pytest.mark.slow
def test_each_machine_of_a_cluster_times_its_own_baseline():
    class TwoMachines(LocalPool):
        timed = ()

        def run(self, task):
            self.timed += (len(task.arguments["plans"]),) if task.exclusive else ()
            return dataclasses.replace(super().run(task), node="a" if len(self.timed) < 3 else "b")

    bench = Measurer(LoopSpace(graphs.dense(), "relax", find_machine("native", 1), ()))
    with use_pool(TwoMachines(1)) as pool:
        speedups = [bench.measure(Plan(FUSED[:count])).speedup for count in range(3)]
    assert pool.timed == (2, 1, 1, 2)
    assert all(speedup > 0 for speedup in speedups)


def test_a_copy_shares_what_is_known():
    bench = bench_of(graphs.dense())
    assert pickle.loads(pickle.dumps(bench)) is bench


def test_the_vector_width_follows_the_target():
    if find_machine("native", 1).registers == 32 and find_machine("native", 1).vector_bytes == 16:
        pytest.skip("these targets are x86")
    cpus = ("x86-64", "haswell", "skylake-avx512")
    assert [find_machine(f"llvm -mcpu={cpu}", 1).vector_bytes for cpu in cpus] == [16, 32, 64]
    with pytest.raises(UsageError, match="refuses the target"):
        find_machine("llvm -nonsense=1", 1)
