"""The targets of `Optimize-v0`. Each part also runs by itself: python perf/optimize.py resnet

In full, `kernels` takes about 30 minutes, `policy` 25, `resnet` 13 and `noise` 1. `policy`
first trains one, unless OPTIMIZE_RUN names the folder of a run. Every program gets all cores.
The MetaSchedule peer needs the packages xgboost-cpu, psutil and tornado.
"""

from __future__ import annotations

import functools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from peers import report, run_parts

from relay_gym.agents.search import random_search
from relay_gym.agents.tuning import tune
from relay_gym.benchmarks import get_benchmark, get_dataset
from relay_gym.compilers.backends import PlanRunner
from relay_gym.compilers.backends.plans import Plan
from relay_gym.compilers.backends.relay.backend import BACKEND as RELAY
from relay_gym.compilers.backends.relay.toolchain import relay_installed
from relay_gym.compilers.runtime.pool import current_pool, usable_cores
from relay_gym.compilers.runtime.tasks import Limits, Task
from relay_gym.compilers.runtime.worker.timing import time_calls, with_threads
from relay_gym.compilers.tuning.measurer import get_measurer
from relay_gym.envs.optimize import OptimizeEnv

THREADS = usable_cores()
_SECONDS_TO_TIME = 2.0


def test_split(quick: bool) -> list:
    found = list(get_dataset("benchmark://kernels-v0").split("test").benchmarks())
    return found[1:2] if quick else found


def mean(ratios) -> float:
    return statistics.geometric_mean(ratios) if not any(map(math.isnan, ratios)) else math.nan


def eager(graph, arrays):
    """The graph as PyTorch calls, one for each operator."""
    import torch
    from torch.nn import functional as F

    def flip(x, wanted):
        return x.mT if wanted else x

    calls = {
        "nn.conv2d": lambda a, x, w: F.conv2d(
            x, w, None, a["strides"], a["padding"][:2], a["dilation"], a["groups"]
        ),
        "nn.batch_norm": lambda a, x, gamma, beta, mu, var: F.batch_norm(
            x, mu, var, gamma, beta, eps=a["epsilon"]
        ),
        "nn.layer_norm": lambda a, x, gamma, beta: F.layer_norm(
            x, gamma.shape, gamma, beta, a["epsilon"]
        ),
        "nn.max_pool2d": lambda a, x: F.max_pool2d(
            x, a["pool_size"], a["strides"], a["padding"][:2]
        ),
        "nn.batch_matmul": lambda a, x, y: flip(x, a["transpose_a"]) @ flip(y, a["transpose_b"]),
        "nn.softmax": lambda a, x: x.softmax(a["axis"]),
        "clip": lambda a, x: x.clamp(a["a_min"], a["a_max"]),
        "transpose": lambda a, x: x.permute(a["axes"]),
    }
    plain = {"nn.dense": F.linear, "nn.bias_add": torch.add, "nn.relu": torch.relu}
    given = {v.id: torch.tensor(v.data) for v in graph.values if v.data is not None}
    given |= {v.id: torch.tensor(array) for v, array in zip(graph.inputs, arrays, strict=True)}
    steps = [
        (
            functools.partial(calls[n.op], n.attrs)
            if n.op in calls
            else plain.get(n.op) or getattr(torch, n.op),
            [value.id for value in n.inputs],
            n.outputs[0].id,
        )
        for n in graph.nodes
    ]

    def run():
        known = dict(given)
        for function, operands, result in steps:
            known[result] = function(*[known[operand] for operand in operands])

    return run


def time_torch(call, threads: int) -> float:
    """The better of two: as the system places the threads, and placed as TVM's are.

    The system sometimes leaves them on one core, where they take 50 times as long.
    """
    import torch

    def start_pool():
        torch.set_num_threads(threads)
        torch.ones(1 << 20).exp()

    with mock.patch.dict(os.environ):  # The settings for TVM must not reach MetaSchedule.
        timed = torch.inference_mode()(lambda: time_calls([call], _SECONDS_TO_TIME * 2))
        placed = with_threads(threads, start_pool, timed)
    start_pool()
    return min(placed[0].seconds, timed()[0].seconds)


def time_relay(measurer) -> float:
    """`relay.build` at opt level 3, with the same weights, target and threads."""
    if not relay_installed():
        return math.nan
    source = get_measurer(measurer.graph, "relay", measurer.machine).source
    arguments = {"source": source, "plans": [tuple(Plan())], "arguments": measurer.arguments}
    arguments |= {"seconds": _SECONDS_TO_TIME, "level": 3}
    task = Task(RELAY, f"{RELAY.require(PlanRunner)}:time", arguments, Limits(600), exclusive=True)
    return current_pool().run(task).unwrap()[0].seconds


def time_tvm(benchmark, draft, seconds: float) -> dict:
    """Plain `tvm.compile`, and MetaSchedule after `seconds`."""
    machine, script = draft.measurer.machine, Path(__file__).with_name("optimize_metaschedule.py")
    arguments = [
        benchmark.uri,
        seconds,
        machine.threads,
        machine.target,
        ",".join(draft.plan.passes),
    ]
    output = subprocess.run(
        [sys.executable, script, *map(str, arguments)], stdout=subprocess.PIPE, check=True
    )
    return json.loads(output.stdout.splitlines()[-1])


def search(benchmark, seconds: float, peer: bool, call=None) -> dict[str, float]:
    """One row: the seconds of each program. MetaSchedule gets the wall time that we took."""
    env = OptimizeEnv("benchmark://kernels-v0/mlp-second", threads=THREADS)
    env.reset()  # TVM is imported before either clock starts.
    start = time.monotonic()
    env.reset(benchmark=benchmark)
    draft = tune(env, seconds).draft
    spent, measurer = time.monotonic() - start, draft.measurer
    ours = measurer.measure_again(draft.plan, _SECONDS_TO_TIME, baseline=False)
    assert ours.verdict == "ok", ours
    row = {"ours": ours.seconds, **time_tvm(benchmark, draft, spent * peer)}
    row |= {"pytorch": time_torch(call or eager(measurer.graph, measurer.arguments), THREADS)}
    row |= {"relay": time_relay(measurer)}
    peers = [
        f"{name} {1e3 * row[name]:.3f} ms"
        for name in ("default", "metaschedule", "pytorch", "relay")
        if name in row
    ]
    notes = (
        f" ({spent:.0f} s each; {row['trials']} MetaSchedule trials)"
        if peer
        else f" ({spent:.0f} s)"
    )
    report(
        benchmark.uri.rsplit("/")[-1],
        f"{1e3 * ours.seconds:.3f} ms",
        "",
        None,
        ", ".join(peers) + notes,
    )
    return row


def kernels(quick: bool) -> None:
    seconds = 5 if quick else 30
    rows = [search(each, seconds, peer=True) for each in test_split(quick)]
    for name, least in {"default": 10, "metaschedule": 1, "pytorch": None, "relay": None}.items():
        gain = mean([row[name] / row["ours"] for row in rows])
        target, met = (f"at least {least}", gain >= least) if least else ("", None)
        report(f"kernels-v0 test: speed over {name}", f"{gain:.2f}x", target, met)


def resnet(quick: bool) -> None:
    from relay_gym.benchmarks.suites import models

    name, seconds = ("mlp", 5) if quick else ("resnet18", 600)
    module, examples = models.build(name)
    benchmark = get_benchmark(f"benchmark://models-v0/{name}")
    row = search(benchmark, seconds, False, lambda: module(*examples))
    gain, lag = row["default"] / row["ours"], row["ours"] / row["pytorch"]
    report(f"{name}: speed over default", f"{gain:.1f}x", "at least 15", gain >= 15)
    report(f"{name}: time over PyTorch eager's", f"{lag:.2f}x", "at most 1.5", lag <= 1.5)


def best_random(env, seeds):
    """The best of one uniform rollout for each seed. They compile side by side."""
    with ThreadPoolExecutor(current_pool().size) as threads:
        rollouts = threads.map(lambda seed: random_search(env, 1, seed=seed), seeds)
        return max(rollouts, key=lambda rollout: rollout.reward).env


def policy(quick: bool) -> None:
    from relay_gym.agents.evaluation import play
    from relay_gym.agents.runs import Settings, load_checkpoint, load_policy
    from relay_gym.agents.training import train

    folder = os.environ.get("OPTIMIZE_RUN")
    if not folder:
        folder = Path(os.environ["RELAY_GYM_CACHE"], "run")
        steps, n_envs = (256, 1) if quick else (None, None)
        train(
            Settings.of("optimize", steps, options={"threads": THREADS}, n_envs=n_envs),
            folder,
        )
    settings, agent = Settings.load(folder), load_policy(folder)
    progress, rollouts, rows = load_checkpoint(folder, agent), 2 if quick else 16, []
    for benchmark in test_split(quick):
        (ours,) = play(settings, agent, [(0, benchmark)], temperature=0)
        env, measurer = settings.make_env(), ours.draft.measurer
        env.reset(benchmark=benchmark)
        theirs = best_random(env, range(len(rows) * rollouts, (len(rows) + 1) * rollouts))
        times = [
            measurer.measure_again(each.draft.plan, _SECONDS_TO_TIME / 2, baseline=False).seconds
            for each in (ours, theirs, tune(env, seconds=0))
        ]
        default = measurer.measure(Plan()).baseline_seconds
        times = [default if math.isnan(seconds) else seconds for seconds in times]
        rows.append([seconds / times[0] for seconds in (default, *times[1:])])
        peers = {
            f"best of {rollouts} random": times[1],
            "rules of thumb": times[2],
            "default": default,
            "relay": time_relay(measurer),
        }
        peers["pytorch"] = time_torch(
            eager(measurer.graph, measurer.arguments), measurer.machine.threads
        )
        text = ", ".join(f"{name} {1e3 * seconds:.3f} ms" for name, seconds in peers.items())
        report(benchmark.uri.rsplit("/")[-1], f"{1e3 * times[0]:.3f} ms", "", None, text)
    over_default, over_random, over_rules = (mean(column) for column in zip(*rows, strict=True))
    training = f"after {len(progress.curve)} episodes in {progress.seconds:.0f} s"
    report(f"policy {training}: speed over default", f"{over_default:.1f}x", "", None)
    report("policy: speed over the rules of thumb alone", f"{over_rules:.2f}x", "", None)
    report(
        f"policy: speed over the best of {rollouts} random rollouts",
        f"{over_random:.2f}x",
        "above 1",
        over_random > 1,
    )


def noise(quick: bool) -> None:
    """What the policy that changes nothing earns, timed anew each time as an episode is."""
    speedups = []
    for benchmark in test_split(quick):
        env = OptimizeEnv(benchmark, threads=THREADS)
        env.reset()
        measurer = env.draft.measurer
        speedups += [
            measurer.measure_again(Plan(), 0.25, baseline=False).speedup for _ in range(20)
        ]
    low, *_, high = statistics.quantiles(speedups, n=20)
    deviation = statistics.stdev(map(math.log2, speedups))
    spread = f"{low:.3f} to {high:.3f} (90%), median {statistics.median(speedups):.3f}"
    report(
        f"do-nothing speed-up, {len(speedups)} episodes",
        f"{spread}; reward deviation {deviation:.3f}",
        "",
        None,
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["RELAY_GYM_CACHE"] = cache  # No earlier run has compiled anything for us.
        run_parts(__doc__, {part.__name__: part for part in (kernels, policy, resnet, noise)})


if __name__ == "__main__":
    main()
