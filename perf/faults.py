"""Finding faults: the oracle's soundness and speed, and whether a campaign's faults are true."""

from __future__ import annotations

import itertools
import shutil
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from peers import median_seconds, report, run_parts

from relay_gym.compilers.backends import Pipeline
from relay_gym.compilers.backends.running import execute
from relay_gym.compilers.oracle import check, expectation
from relay_gym.compilers.oracle.arguments import choose_arguments
from relay_gym.compilers.runtime.pool import current_pool
from relay_gym.core.storage import cache_dir
from relay_gym.fuzz import Case, run_campaign
from relay_gym.fuzz.reproducer import group_folder
from relay_gym.fuzz.store import Summary
from relay_gym.graph.generators import generate_graph

sys.path.append(str(Path(__file__).parents[1] / "tests"))

FAST = Pipeline(opt_level=0)


def torch_disagrees_with_tvm(case: Case) -> bool:
    """Whether PyTorch's result lies within the oracle's bounds, and TVM's is not the same."""
    from torch_reference import torch_evaluate

    expected = expectation(case.graph, case.pipeline, case.report.seed)
    theirs = torch_evaluate(case.graph, expected.arguments)
    theirs = [x.astype(v.dtype) for x, v in zip(theirs, case.graph.outputs, strict=True)]
    compiled = execute(case.graph, expected.arguments, case.pipeline).unwrap()
    same = all(
        (a.shape, a.dtype) == (b.shape, b.dtype) and np.allclose(a, b, 1e-3, 1e-3, equal_nan=True)
        for a, b in zip(compiled, theirs, strict=True)
    )
    return not same and not expected.judge(theirs).verdict.is_fault


def confirm(folder: Path, summary: Summary) -> list[Case]:
    """Print each group, and return those that its script, and PyTorch if it can, bear out."""
    confirmed = []
    for group in summary.groups:
        script = folder / group_folder(group.number) / "reproduce.py"
        result = subprocess.run([sys.executable, script], capture_output=True, text=True)
        verdict, message = group.case.report.verdict, group.case.report.message
        if verdict == "wrong-result":
            true = "AssertionError" in result.stderr and torch_disagrees_with_tvm(group.case)
        elif verdict == "crash":
            true = result.returncode < 0
        else:  # The message's own words, without any "after PASS: " or the error's class.
            true = message.partition("Error: ")[2][:25] in result.stderr and result.returncode > 0
        confirmed += [group.case] * true
        state = "confirmed" if true else "NOT CONFIRMED"
        print(f"  {group.number}. {state}: {group.case.report.signature}", file=sys.stderr)
    return confirmed


def campaign(quick: bool) -> None:
    """5,000 graphs, or an hour if they take longer. It is left in `perf-faults` in the cache."""
    shutil.rmtree(folder := cache_dir() / "perf-faults", ignore_errors=True)
    summary = run_campaign(folder, minutes=0.3 if quick else 60, graphs=5000)
    confirmed = confirm(folder, summary)
    wrong = sum(group.case.report.verdict == "wrong-result" for group in summary.groups)
    true = sum(case.report.verdict == "wrong-result" for case in confirmed)
    effort = f"{summary.seconds / 60:.0f} min, {current_pool().size} cores, {summary.graphs} graphs"
    found = f"{len(confirmed)} of {len(summary.groups)} groups"
    met = len(confirmed) >= 8 and true > 0
    report(f"confirmed faults ({effort})", found, "8 in an hour, with 1 wrong result", met)
    name = "wrong-result groups that script and PyTorch confirm"
    report(name, f"{true} of {wrong}", "all", true == wrong)
    share = summary.verdicts["inconclusive"] / summary.graphs
    report("inconclusive in that campaign", f"{share:.2%}", "under 5%", share < 0.05)


def inconclusive(quick: bool) -> None:
    """Without a campaign's small graphs and its steering."""

    def verdict(index: int) -> str:
        return check(generate_graph("constrained", index), FAST, cache=False).verdict

    with ThreadPoolExecutor(current_pool().size) as threads:
        verdicts = Counter(threads.map(verdict, range(count := 10 if quick else 500)))
    ran = sum(verdicts[name] for name in ("ok", "inconclusive", "wrong-result"))
    share = verdicts["inconclusive"] / max(ran, 1)
    name = f"inconclusive among the {ran} of {count} 32-operator graphs that TVM ran"
    report(name, f"{share:.2%}", "under 5%", share < 0.05)


def speed(quick: bool) -> None:
    """One core, on 32-operator graphs that TVM compiles. The three take turns on each graph."""
    import tvm
    from tvm import relax

    from relay_gym.compilers.backends.relax.worker.lowering import lower

    def plain(graph):
        module, arguments = lower(graph), choose_arguments(graph)
        began = time.perf_counter()
        main = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())["main"]
        main(*map(tvm.runtime.tensor, arguments.values()))
        return time.perf_counter() - began

    def checking(graph, pipeline):
        began = time.perf_counter()
        check(graph, pipeline, cache=False)
        return time.perf_counter() - began

    every = (generate_graph("constrained", index) for index in itertools.count())
    sound = (graph for graph in every if check(graph).verdict in ("ok", "inconclusive"))
    graphs = list(itertools.islice(sound, 3 if quick else 40))
    plain(graphs[0])
    times = [(plain(g), checking(g, FAST), checking(g, Pipeline())) for g in graphs]
    peer, fast, full = len(graphs) / np.sum(times, axis=0)
    loop = f"plain loop {peer:.2f}"
    for mode, rate, target in [("fast", fast, 2), ("full", full, 0.9)]:
        measured, met = f"{rate:.2f} ({rate / peer:.2f}x)", bool(rate >= target * peer)
        report(f"checked graphs a second, {mode} mode", measured, f"{target}x", met, loop)
    check(graphs[0])
    milliseconds = 1000 * median_seconds(lambda: check(graphs[0]), 50)
    report("a repeated job", f"{milliseconds:.2f} ms", "under 10 ms", milliseconds < 10)


if __name__ == "__main__":
    run_parts(__doc__, {part.__name__: part for part in (speed, campaign, inconclusive)})
