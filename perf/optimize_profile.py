"""Each kernel of a model beside ONNX Runtime's, and beside the machine's peak."""

from __future__ import annotations

import collections
import functools
import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path

import optimize_peers as runtimes
from optimize_peers import THREADS
from peers import report, run_parts

from relay_gym.agents.tuning import tune
from relay_gym.benchmarks.suites.layers import graph_of
from relay_gym.compilers.runtime.worker.timing import with_threads
from relay_gym.compilers.tuning.tiled.space import Job
from relay_gym.envs.optimize import TiledOptimizeEnv
from relay_gym.graph.ir import Node

Key = tuple[int, ...]
"""A product's rows, columns, channels and taps. ONNX Runtime rounds channels up."""


def kernels(quick: bool) -> None:
    """The kernels of `pretrained`, each timed alone. Those that ONNX Runtime runs faster are named.

    Its time for a kernel is that of the same convolutions and products in its own profile, without
    the pools, norms and activations that it runs apart. The peak is the speed of our best product
    that fits the caches; Winograd's method can pass it, since operations are counted as if direct.
    """
    [(job, seconds, _)] = _timed(graph_of(("dense", 192, 256, 256, "")))
    peak = job.profile.operations / seconds
    report("Peak", f"{2 * peak / 1e9:.0f} GFLOP/s", "", None)
    for name in runtimes.MODELS[2:3] if quick else runtimes.MODELS:
        theirs, lost = _profile_of(name), []
        rows = _timed(f"benchmark://models-v0/{name}")
        for job, seconds, keys in rows:
            other = sum(theirs.get(key, math.nan) for key in keys) or math.nan
            line = f"{job.name} [{job.profile.sizes}] {1e6 * seconds:.0f} µs to {1e6 * other:.0f}"
            print(f"{line}, {job.profile.operations / seconds / peak:.0%} of peak", file=sys.stderr)
            lost += [line] * (seconds > other)
        share = sum(j.work for j, _, _ in rows) / sum(j.calls * s for j, s, _ in rows) / peak
        measured = f"{share:.0%} of the peak in {len(rows)} distinct kernels"
        report(name, measured, "", None, f"ONNX Runtime wins: {'; '.join(lost) or 'none'}")


def _timed(benchmark: object) -> list[tuple[Job, float, list[Key]]]:
    env = TiledOptimizeEnv(benchmark, baseline="heuristic", threads=THREADS)
    env.reset()
    draft = tune(env, 0).draft
    space, tilings, rows = draft.space, dict(draft.plan.schedules), []
    groups = space.partition(draft.plan).groups
    chains = {call.kernel: groups[id_] for id_, call in space.calls(draft.plan).items()}
    for job in draft.kernels:
        seconds = min(space.time_kernel(job, [tilings[job.key]])[0] for _ in range(20))
        anchors = (chain.anchor for chain in chains[job.kernel] if chain.anchor)
        rows.append((job, seconds, [_our_key(n) for n in anchors if "pool" not in n.op]))
    return rows


def _our_key(node: Node) -> Key:
    left, right = (value.shape for value in node.inputs)
    return _key(node.op == "nn.conv2d", node.outputs[0].shape, left, right)


def _key(is_image: bool, result: Sequence[int], left: Sequence[int], right: Sequence[int]) -> Key:
    if is_image:
        return math.prod(result[2:]), -(-result[1] // 16), -(-right[1] // 16), right[2], left[2]
    return math.prod(result[:-1]), result[-1], left[-1]


def _profile_of(name: str) -> dict[Key, float]:
    """The fastest time of each kind of product."""
    start = functools.cache(runtimes.onnx_runtime(*runtimes.exported(name), profile=True))
    with_threads(THREADS, start, lambda: [start()() for _ in range(100)])
    times: dict[Key, float] = collections.defaultdict(lambda: math.inf)
    for event in json.loads(Path(start().func.__self__.end_profiling()).read_text()):
        facts = event.get("args", {})
        if (op := facts.get("op_name", "")).endswith(("Conv", "Gemm", "MatMul")):
            shapes = facts["output_type_shape"] + facts["input_type_shape"] * 2
            key = _key(op.endswith("Conv"), *(shape["float"] for shape in shapes[:3]))
            times[key] = min(times[key], event["dur"] / 1e6)
    return dict(times)


if __name__ == "__main__":
    run_parts(__doc__, {"kernels": kernels})
