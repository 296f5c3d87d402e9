"""Rewrite-v0: its speed, its agents and their rivals, and how its cost agrees with run times."""

from __future__ import annotations

import contextlib
import functools
import itertools
import random
import time
from collections.abc import Callable, Mapping
from statistics import fmean, geometric_mean

import numpy as np
from peers import report, run_parts
from scipy.stats import spearmanr

import relay_gym
from relay_gym.agents.rewriting import pretrained
from relay_gym.agents.rewriting.annealing import annealed
from relay_gym.agents.rewriting.heuristic import optimized
from relay_gym.agents.rewriting.players import Method, searched
from relay_gym.benchmarks import Benchmark, get_dataset
from relay_gym.benchmarks.rewriting import RECORDS, RECORDS_FORMAT, best_costs
from relay_gym.benchmarks.rewriting.generated import scramble
from relay_gym.compilers.loading import after_passes
from relay_gym.compilers.runtime.tasks import CompilerError
from relay_gym.core.storage import write_record
from relay_gym.envs.rewrite import RewriteEnv, timing
from relay_gym.envs.rewrite.env import TEST_PROGRAMS
from relay_gym.graph.rules.converting import to_graph, to_program
from relay_gym.graph.rules.program import Program
from relay_gym.graph.rules.trail import Trail

TVM_PASSES = (
    *("FoldBatchnormToConv2D", "EliminateCommonSubexpr", "RemoveRedundantReshape"),
    *("ReorderTakeAfterMatmul", "ExpandMatmulOfSum", "AdjustMatmulOrder", "CombineParallelMatmul"),
    *("ReorderPermuteDimsAfterConcat", "FoldConstant"),
)


def programs(level: str, split: str, count: int) -> list[Benchmark]:
    return list(itertools.islice(get_dataset(f"rewrite://{level}-v0/{split}"), count))


def start_of(benchmark: Benchmark) -> Trail:
    """With the budget of an episode."""
    (env := RewriteEnv(benchmark)).reset(seed=0)
    return Trail(env.program, env.moves_left)


def greedy(start: Trail, rng: random.Random) -> Trail:
    (trail := start.copy()).descend(trail.program.operations())
    return trail


def heuristic(start: Trail, rng: random.Random) -> Trail:
    return optimized(start)


def with_hindsight(benchmark: Benchmark, tries: int) -> int:
    """The cost that a search reaches from the program before its scramble, if it had one."""
    level, _, name = benchmark.uri.removeprefix("rewrite://").partition("-v0/")
    first = (
        to_program(benchmark.graph) if level == "natural" else next(scramble(level, int(name)))[0]
    )
    return annealed(optimized(Trail(first, 300)), tries, random.Random(1)).program.cost


def keep_records(found: Mapping[str, int]) -> None:
    known = best_costs()
    costs = {**known, **{uri: min(cost, known.get(uri, cost)) for uri, cost in found.items()}}
    write_record(RECORDS.resolve(), RECORDS_FORMAT, 1, {"costs": dict(sorted(costs.items()))})
    best_costs.cache_clear()


def records(quick: bool) -> None:
    """Searches from each test program as it was before its scramble. Only a lower cost is kept."""
    for level in ("natural", "default", "hard"):
        tests = programs(level, "test", 1 if quick else TEST_PROGRAMS)
        found = {each.uri: with_hindsight(each, 400) for each in tests}
        if not quick:
            keep_records(found)


def contest(
    benchmarks: list[Benchmark], methods: Mapping[str, Method], best: Mapping[str, int]
) -> dict[str, tuple[float, float]]:
    """Each method's cost over the best known, and its seconds. A record that falls is stored."""
    costs, seconds = {name: [] for name in methods}, {name: [] for name in methods}
    for start in map(start_of, benchmarks):
        for name, method in methods.items():
            began = time.process_time()
            costs[name].append(method(start.copy(), random.Random(0)).program.cost)
            seconds[name].append(time.process_time() - began)
    lowest = np.min([*costs.values(), [best[each.uri] for each in benchmarks]], 0).tolist()
    if best is best_costs():
        keep_records({each.uri: cost for each, cost in zip(benchmarks, lowest, strict=True)})
    return {
        name: (geometric_mean(np.divide(costs[name], lowest)), fmean(seconds[name]))
        for name in methods
    }


def agents(level: str, count: int, quick: bool) -> None:
    methods: dict[str, Method] = {
        "no move": lambda start, rng: start,
        "greedy descent": greedy,
        "`heuristic`": heuristic,
        "`search`": searched,
        "`pretrained`": functools.partial(pretrained.guided, pretrained.network()),
    }
    tests = programs(level, "test", 1 if quick else count)
    found = contest(tests, methods, {**best_costs()} if quick else best_costs())
    for name, (gap, taken) in found.items():
        report(name, f"{gap:.3f} in {taken:.2f} s", "", None)


def default(quick: bool) -> None:
    """The cost over the best known, as a geometric mean of 50 test programs, and the CPU seconds in
    which an agent plans an episode.
    """
    agents("default", TEST_PROGRAMS, quick)


def hard(quick: bool) -> None:
    """The same for 12 programs. `pretrained` was trained on `default` alone."""
    agents("hard", 12, quick)


def natural(quick: bool) -> None:
    """The same for 42 programs. `pretrained` saw no natural program in training."""
    agents("natural", TEST_PROGRAMS, quick)


def by_egglog(start: Trail, rng: random.Random) -> Trail:
    from rewrite_egglog import saturated

    return Trail(min(start.program, saturated(start.program), key=lambda program: program.cost))


def by_tvm(start: Trail, rng: random.Random) -> Trail:
    """Each pass in turn, kept if it lowers the cost."""
    graph = to_graph(start.program)
    for name in TVM_PASSES:
        with contextlib.suppress(CompilerError):
            graph = min(graph, after_passes(graph, [name]), key=relay_gym.cost)
    return Trail(to_program(graph))


def rivals(quick: bool) -> None:
    """The cost over the best known. egglog (equality saturation) has the same rules except those
    for slices and gathers, plays the first test programs that have none, and stops at 100,000
    facts. Each of nine passes of TVM's is kept if it lowers the cost.
    """
    from rewrite_egglog import can_read

    tests = programs("default", "test", TEST_PROGRAMS)
    plain = (each for each in tests if can_read(to_program(each.graph)))
    ours: dict[str, Method] = {"no move": lambda start, rng: start, "`heuristic`": heuristic}
    for level, chosen, theirs in (
        ("default", plain, {"egglog": by_egglog, "TVM's passes": by_tvm}),
        ("natural", programs("natural", "test", 7), {"TVM's passes": by_tvm}),
    ):
        chosen = list(itertools.islice(chosen, 1 if quick else 7))
        found = contest(chosen, ours | theirs, {**best_costs()})
        beside = ", ".join(f"{name}: {found[name][0]:.2f}" for name in ours)
        for name in theirs:
            what = f"{name}, on {len(chosen)} `{level}` programs"
            seconds = f" in {found[name][1]:.1f} s" * (name == "egglog")
            report(what, f"{found[name][0]:.2f}{seconds}", "", None, beside)


def times(quick: bool) -> None:
    """Two sizes of each natural test family, before and after `relay_gym.rewrite`, compiled by the
    `heuristic` of Optimize-v1 and timed on one thread. The cost was not fitted to these families.
    """
    tests = programs("natural", "test", 2 if quick else 14)
    pairs = [(each.graph, relay_gym.rewrite(each.graph, 1)) for each in tests]
    costs, seconds = (
        np.array([[*map(f, pair)] for pair in pairs]) for f in (relay_gym.cost, timing.seconds)
    )
    predicted, measured = costs[:, 0] / costs[:, 1], seconds[:, 0] / seconds[:, 1]
    for what, rank in (
        (f"cost and time, {costs.size} graphs", spearmanr(costs.ravel(), seconds.ravel())[0]),
        ("predicted and measured speed-up", spearmanr(predicted, measured)[0]),
    ):
        report(f"Rank correlation of {what}", f"{rank:.2f}", "0.8", rank >= 0.8)
    mean, worst = geometric_mean(measured), tests[measured.argmin()].uri.rpartition("/")[2]
    predicted_mean = f"predicted: {geometric_mean(predicted):.2f}x"
    report("Measured speed-up, geometric mean", f"{mean:.2f}x", "2x", mean >= 2, predicted_mean)
    report("Least measured speed-up", f"{min(measured):.2f}x, {worst}", "1x", min(measured) >= 1)


def rate(benchmark: object, steps: int, rng: np.random.Generator) -> float:
    (env := RewriteEnv(benchmark)).reset(seed=0)
    began = time.process_time()
    for _ in range(steps):
        env.step(rng.choice(np.flatnonzero(env.action_masks()[:-1])[1:]))
    return steps / (time.process_time() - began)


def side_by_side(parts: list[Program]) -> relay_gym.Graph:
    builder, outputs = relay_gym.GraphBuilder(), []
    for graph in map(to_graph, parts):
        known = {value.id: builder.adopt(value) for value in graph.values if value.kind != "result"}
        for node in graph.nodes:
            operands = (known[value.id] for value in node.inputs)
            known[node.outputs[0].id] = builder.call(node.op, *operands, **node.attrs)
        outputs.append(known[graph.outputs[0].id])
    return builder.build(outputs)


def speed(quick: bool) -> None:
    """Random allowed actions with observations and masks, in CPU time and without `reset`. The
    programs are scrambles stopped at 32 operations, and then 32 of those side by side.
    """
    rng = np.random.default_rng(0)
    parts = [
        next((p for p, _ in scramble("default", n) if len(p.operations()) >= 32), None)
        for n in range(40)
    ]
    parts = [*filter(None, parts)][:32]
    large = side_by_side(parts)
    small = geometric_mean(rate(to_graph(each), 60, rng) for each in parts)
    report("Steps a second at 32 operations", f"{small:,.0f}", "3,000", small >= 3000)
    report(f"The same at {len(large.nodes):,}", f"{rate(large, 400, rng):,.0f}", "", None)
    began = time.perf_counter()
    gain = relay_gym.cost(large) / relay_gym.cost(relay_gym.rewrite(large, 1 if quick else 5))
    taken = time.perf_counter() - began
    measured = f"{taken:.1f} s, for {gain:.1f} times less cost"
    report("`relay_gym.rewrite` on that graph", measured, "under 10 s", taken < 10)


if __name__ == "__main__":
    parts: tuple[Callable[[bool], None], ...]
    parts = speed, records, default, hard, natural, rivals, times
    run_parts(__doc__, {part.__name__: part for part in parts})
