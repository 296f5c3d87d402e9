"""Finding faults: the oracle's soundness and speed, a campaign's harvest, and a policy's worth.

Campaigns are left in the folder `perf-faults` of the cache, where a later run replaces them.
`policy` first trains one, unless FAULTS_RUN names the folder of a run.
"""

from __future__ import annotations

import itertools
import os
import shutil
import statistics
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
from relay_gym.compilers.oracle.comparison import choose_arguments
from relay_gym.compilers.runtime.pool import current_pool
from relay_gym.core.storage import cache_dir
from relay_gym.fuzz import Case, run_campaign
from relay_gym.fuzz.reproducer import group_folder
from relay_gym.fuzz.store import Summary
from relay_gym.graph.generators import GENERATORS, generate_graph

sys.path.append(str(Path(__file__).parents[1] / "tests"))

FAST = Pipeline(opt_level=0)


def new_folder(name: str) -> Path:
    shutil.rmtree(folder := cache_dir() / "perf-faults" / name, ignore_errors=True)
    return folder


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
    """5,000 graphs, or an hour if they take longer."""
    folder = new_folder("campaign")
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


def policy(quick: bool) -> None:
    """Every source gets the same campaign, with its choice of passes and its steering."""
    from relay_gym.agents.runs import Settings, load_checkpoint, load_policy
    from relay_gym.agents.training import train

    if not (run := os.environ.get("FAULTS_RUN")):
        options = {"opset": "all", "reward": "coverage", "max_ops": 12, "bounds": {}}
        settings = Settings.of("build", 256 if quick else 100_000, options=options)
        train(settings, run := new_folder("agent"))
    training = f"trained for {load_checkpoint(run, load_policy(run)).seconds / 60:.1f} min"
    minutes, seeds = (0.03, [0]) if quick else (1.5, [0, 1, 2])
    results = {source: [] for source in ("policy", *GENERATORS)}
    for seed, source in itertools.product(seeds, results):
        chosen = {"policy": run} if source == "policy" else {"generator": source}
        folder = new_folder(f"{source}-{seed}")
        results[source].append(run_campaign(folder, minutes=minutes, seed=seed, **chosen))
    measures = {
        "distinct faults": lambda summary: len(summary.groups),
        "distinct passes triggered": lambda summary: len(summary.triggered),
        "passes triggered, over all graphs": lambda summary: summary.triggered.total(),
    }
    for name, measure in measures.items():
        counts = {source: [*map(measure, summaries)] for source, summaries in results.items()}
        means = {source: statistics.mean(each) for source, each in counts.items()}
        ours, *peers = (f"{source} {means[source]:.1f} {counts[source]}" for source in counts)
        met = means["policy"] > max(means[generator] for generator in GENERATORS)
        title = f"{name} in {minutes} min ({training})"
        report(title, ours, "the policy wins", met, "; ".join(peers))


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


def main() -> None:
    run_parts(__doc__, {part.__name__: part for part in (speed, campaign, inconclusive, policy)})


if __name__ == "__main__":
    main()
