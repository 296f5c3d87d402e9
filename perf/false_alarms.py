"""The oracle on graphs of `all-v1`: how often it raises a false alarm, or cannot decide.

An alarm counts as true if its signature is that of a known fault. A wrong result must
also differ from PyTorch's, which must lie within the oracle's bounds. A type error in the build is
put down to an operation that, alone, returns the wrong dtype.

Verdicts are kept in `perf-false-alarms.jsonl` in the cache. A later run goes on from there, and
checks again only what was left unexplained. Delete the file to start afresh.
"""

from __future__ import annotations

import dataclasses
import json
import random
import re
import sys
from collections import Counter
from typing import Any

from faults import FAST, torch_disagrees_with_tvm
from peers import report, run_parts

from relay_gym.compilers.backends import Pipeline, get_backend
from relay_gym.compilers.oracle import check
from relay_gym.core.storage import cache_dir
from relay_gym.fuzz import Case
from relay_gym.fuzz.editing import edited
from relay_gym.fuzz.suite import KNOWN_FAULTS
from relay_gym.graph.generators import generate
from relay_gym.graph.ir import Graph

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
    """Graphs of 3 to 32 operators, on Relax. A fifth get three random passes, and a tenth LLVM's
    optimiser. The known faults include those that these very graphs brought to light, and the
    oracle was mended on them, so new graphs may raise alarms that are not explained.
    """
    (path := cache_dir() / "perf-false-alarms.jsonl").touch()
    kept = {record["key"]: record for record in map(json.loads, path.read_text().splitlines())}
    records = []
    for index in range(20 if quick else 5000):
        graph, pipeline = trial(index)
        key = f"{graph.content_hash} {pipeline.passes} {pipeline.opt_level}"
        if key not in kept or is_unexplained(kept[key]):
            kept[key] = {"key": key, "index": index, **examine(graph, pipeline)}
            with path.open("a") as file:
                print(json.dumps(kept[key]), file=file)
        records.append(kept[key])
        if is_unexplained(kept[key]):
            print(f"  graph {index} is unexplained: {kept[key]['signature']}", file=sys.stderr)
    verdicts = Counter(record["verdict"] for record in records)
    print(f"  {dict(verdicts)}", file=sys.stderr)
    raised, false = sum(bool(r["signature"]) for r in records), sum(map(is_unexplained, records))
    name = f"unexplained alarms in {len(records):,} `all-v1` graphs"
    report(name, f"{false} of {raised}", "none", false == 0)
    ran = sum(verdicts[name] for name in ("ok", "inconclusive", "wrong-result"))
    share = verdicts["inconclusive"] / ran
    report(f"inconclusive among the {ran:,} that TVM ran", f"{share:.2%}", "under 5%", share < 0.05)


if __name__ == "__main__":
    run_parts(__doc__, {"alarms": alarms})
