"""The oracle of `check`: its false alarms, the wrong outputs that it catches, and its speed."""

from __future__ import annotations

import dataclasses
import itertools
import json
import random
import re
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from peers import median_seconds, report, run_parts

from relay_gym.compilers.backends import Pipeline, get_backend
from relay_gym.compilers.backends.running import execute
from relay_gym.compilers.oracle import Expectation, check, expectation
from relay_gym.compilers.oracle.arguments import choose_arguments
from relay_gym.fuzz import Case
from relay_gym.fuzz.editing import edited
from relay_gym.fuzz.suite import KNOWN_FAULTS
from relay_gym.graph.choices import Bounds
from relay_gym.graph.generators import generate, generate_graph
from relay_gym.graph.ir import DTYPES, Graph

sys.path.append(str(Path(__file__).parents[1] / "tests"))

FAST = Pipeline(opt_level=0)
GRAPHS = 1000
SIZES = (3, 4, 6, 8, 12, 16, 32)
"""A campaign's sizes. In large graphs alone, one known fault would hide most of the rest."""

RECORDS = [json.loads(path.read_text()) for path in KNOWN_FAULTS.glob("*.json")]
KNOWN = {name for record in RECORDS for name in (record["signature"], *record.get("also", ()))}


def trial(index: int) -> tuple[Graph, Pipeline]:
    graph = next(generate(opset="all-v1", seed=index, max_ops=SIZES[index % len(SIZES)])).graph
    backend = get_backend("relax")
    passes = random.Random(index).sample(backend.all_passes, 3 * (index % 5 == 1))
    passes.sort(key=backend.phase)
    return graph, Pipeline(passes=passes, opt_level=3 * (index % 10 == 0))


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


def examine(graph: Graph, pipeline: Pipeline) -> dict[str, Any]:
    found = check(graph, pipeline)
    borne_out = found.verdict != "wrong-result" or torch_disagrees_with_tvm(
        Case(graph, pipeline, 0, found)
    )
    record = dataclasses.asdict(found) | {"borne_out": borne_out}
    if found.verdict == "compile-error" and re.search("TypeError|type mismatch", found.message):
        record["signature"] = wrong_dtype_in(graph) or found.signature
    return record


def wrong_dtype_in(graph: Graph) -> str:
    """The signature of the first float16 operation that, alone, gives a result of another type."""
    positions = set(range(len(graph.nodes)))
    halves = (i for i, node in enumerate(graph.nodes) if node.dtype == "float16")
    signatures = (check(edited(graph, cut=positions - {i}), FAST).signature for i in halves)
    return next((signature for signature in signatures if signature.endswith(": type")), "")


def is_unexplained(record: dict[str, Any]) -> bool:
    alarm = record["signature"]
    return bool(alarm) and not (alarm in KNOWN and record["borne_out"])


def alarms(quick: bool) -> None:
    """Graphs of 3 to 32 operators, a fifth with three random passes and a tenth with LLVM's
    optimiser. A known fault explains an alarm, and PyTorch must confirm a wrong result. The oracle
    and the known faults were developed on these very graphs, so new ones may raise other alarms.
    """
    records = []
    for index in range(20 if quick else GRAPHS):
        records.append(record := examine(*trial(index)))
        if is_unexplained(record):
            print(f"  graph {index} is unexplained: {record['signature']}", file=sys.stderr)
    verdicts = Counter(record["verdict"] for record in records)
    print(f"  {dict(verdicts)}", file=sys.stderr)
    raised, false = sum(bool(r["signature"]) for r in records), sum(map(is_unexplained, records))
    name = f"unexplained alarms in {len(records):,} `all-v1` graphs"
    report(name, f"{false} of {raised}", "none", false == 0)
    ran = sum(verdicts[name] for name in ("ok", "inconclusive", "wrong-result"))
    share = verdicts["inconclusive"] / ran
    report(f"inconclusive among the {ran:,} that TVM ran", f"{share:.2%}", "under 5%", share < 0.05)


def power(quick: bool) -> None:
    """100 graphs of each dtype, with NumPy at the declared precision as the compiler. One output
    at a time is spoilt: zeroed, negated or shuffled, unless that leaves it nearly as it was.
    """
    from spoiling import rounded_at_every_step, spoilt

    right, wrong = Counter[str](), Counter[str]()
    for dtype in DTYPES:
        for index in range(3 if quick else 100):
            size, bounds = SIZES[index % len(SIZES)], Bounds(dtypes=(dtype,))
            graph = next(generate(opset="all-v1", seed=index, max_ops=size, bounds=bounds)).graph
            expected = Expectation(graph, choose_arguments(graph))
            outputs = rounded_at_every_step(graph, expected.arguments)
            right[expected.judge(outputs).verdict] += 1
            wrong.update(expected.judge(bad).verdict for _, _, bad in spoilt(outputs))
    passed, alarms, spoils = wrong["ok"], right["wrong-result"], wrong.total()
    report("spoilt outputs that are `ok`", f"{passed} of {spoils:,}", "none", not passed)
    report("spoilt outputs that are faults", f"{wrong['wrong-result'] / spoils:.1%}", "", None)
    report("right outputs that are faults", f"{alarms} of {right.total()}", "none", not alarms)
    undecided = f"{right['inconclusive'] / right.total():.1%}"
    report("right outputs that are inconclusive", undecided, "", None)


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
    loop = f"a plain loop of `tvm.compile` and run {peer:.2f}"
    for level, rate, target in [(0, fast, 2), (3, full, 0.9)]:
        measured, met = f"{rate:.2f} ({rate / peer:.2f}x)", bool(rate >= target * peer)
        report(f"checked graphs a second at `opt_level={level}`", measured, f"{target}x", met, loop)
    check(graphs[0])
    milliseconds = 1000 * median_seconds(lambda: check(graphs[0]), 50)
    report("a repeated job", f"{milliseconds:.2f} ms", "under 10 ms", milliseconds < 10)


if __name__ == "__main__":
    run_parts(__doc__, {"power": power, "alarms": alarms, "speed": speed})
