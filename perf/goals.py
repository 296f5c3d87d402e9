"""GraphBuild-v1: its agents and their training, `generate --trigger`, and the cost of a step."""

from __future__ import annotations

import contextlib
import itertools
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import psutil
from peers import report, run_parts
from sb3_contrib import MaskablePPO

import relay_gym
from relay_gym.agents.goals.triggering import trigger
from relay_gym.agents.learning.networks import one_torch_thread
from relay_gym.agents.learning.rollouts import side_by_side
from relay_gym.agents.scoring import Score, score
from relay_gym.benchmarks import get_dataset
from relay_gym.compilers.runtime.tasks import CompilerError
from relay_gym.graph.ir import Graph
from relay_gym.wrappers import make_vec_env

ROOT = Path(__file__).resolve().parents[1]
ID = "relay_gym/GraphBuild-v1"
LEVELS, AGENTS, EPISODES = (4, 8, 16, 32), ("heuristic", "search", "pretrained"), 24


def told(each: Score) -> str:
    solved = f"{each.success_rate:.0%} solved ({each.success_low:.0%} to {each.success_high:.0%})"
    cost = f"{each.compiler_calls:.1f} calls; {each.seconds:.2f} s"
    return f"{solved}; {each.share_met:.0%} of effects; {cost}"


def run_command(*arguments: object) -> list[Any]:
    command = [sys.executable, "-m", "relay_gym.cli", *map(str, arguments), "--json"]
    return [*map(json.loads, subprocess.check_output(command).splitlines())]


def agents(quick: bool) -> None:
    """The same 100 test goals at the default level. Brackets hold 95% intervals. The calls of TVM
    and the seconds are means for an episode. `search` and `pretrained` ask TVM about their plans,
    while `heuristic` and `policy` must guess.
    """
    for each in score(
        ID, ["random", "heuristic", "policy", "pretrained", "search"], 10 if quick else 100
    ):
        report(each.agent, told(each), "", None)


def levels(quick: bool) -> None:
    """24 test goals at each level, with at most 64 calls of TVM in an episode."""
    flags = ["--env", ID, "--max-calls", 64, "--episodes", 2 if quick else EPISODES]
    flags += ["--sweep", f"level={','.join(map(str, LEVELS))}"]
    flags += [] if quick else ["--plot", ROOT / "docs/images/levels.png"]
    rows = run_command("score", *flags, *(f"--agent={name}" for name in AGENTS))
    for (level, name), row in zip(itertools.product(LEVELS, AGENTS), rows, strict=True):
        each = Score(**{field: row[field] for field in Score._fields})
        target: tuple[str, bool | None] = "", None
        if level == 32 or (level == 16 and name != "pretrained"):
            most = 0.3 if level == 32 else 0.4
            target = f"at most {most:.0%}", each.success_rate <= most
        elif level == 16:
            target = "50%, in under 2 s", each.success_rate >= 0.5 and each.seconds < 2
        report(f"Level {level}, `{name}`", told(each), *target)


def training(quick: bool) -> None:
    """The command of `make train`, and the share of test goals that its agent meets."""
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        [run] = run_command("train", "--env", ID, "--out", folder, *["--steps", 20_000] * quick)
        minutes = (time.perf_counter() - began) / 60
    ours, theirs = run["success_rate"], run["scores"][1]["success_rate"]
    target = "ahead of `heuristic` in 10 min", ours > theirs and minutes <= 10
    report("`make train`", f"{ours:.0%} in {minutes:.1f} min", *target, f"heuristic {theirs:.0%}")


def stock(quick: bool) -> None:
    """SB3's MaskablePPO and policy as they come, on 8 environments with 256 steps each.

    PyTorch has one thread. The share solved is of 200 test goals.
    """
    envs = make_vec_env(ID, 8, seed=0, env_kwargs={"level": "easy"})
    model, began = MaskablePPO("MultiInputPolicy", envs, n_steps=256, seed=0), time.perf_counter()
    with one_torch_thread():
        while (seconds := time.perf_counter() - began) < (10 if quick else 80):
            model.learn(2048, reset_num_timesteps=False)
    rate = model.num_timesteps / seconds
    report("Stock MaskablePPO on `easy`", f"{rate:.0f} steps a second", "500", rate >= 500)
    players = {
        "random": "random",
        "stock": lambda seen, mask: model.predict(seen, action_masks=mask, deterministic=True)[0],
    }
    random, ours = score(ID, players, 20 if quick else 200, options={"level": "easy"})
    name, peer = f"After {model.num_timesteps} steps", f"random {random.success_rate:.1%}"
    report(name, f"{ours.success_rate:.1%} solved", "it learns", ours.low > random.high, peer)


def triggering(quick: bool) -> None:
    """The peer draws `constrained-v1` graphs, and keeps those on which the pass fires. Both use all
    cores. The peer's share of such graphs comes from one larger sample, and counts at least one.
    """
    count, dataset = 40 if quick else 400, get_dataset("generator://constrained-v1")

    def fired(graph: Graph, passes: list[str] | None = None) -> set[str]:
        try:
            return {name for name, _ in relay_gym.effects(graph, passes=passes)}
        except CompilerError:
            return set()

    graphs = [dataset[index].graph for index in range(count)]
    counts = Counter(itertools.chain(*side_by_side(fired, graphs)))
    next(trigger(["FuseOps"]))  # It loads the weights and the witnesses.
    for name in gymnasium.make(ID).goal_passes:
        if counts[name] < 0.05 * count:
            began, sample = time.perf_counter(), range(count, count + 40)
            side_by_side(lambda index, name=name: fired(dataset[index].graph, [name]), sample)
            theirs = max(counts[name], 1) / count * len(sample) / (time.perf_counter() - began)
            began = time.perf_counter()
            found = list(itertools.islice(trigger([name]), count // 2))
            ours = len(found) / (time.perf_counter() - began)
            measured = f"{ours:.0f} a second, {ours / theirs:.0f} times"
            peer = f"{theirs:.2f} a second; {counts[name]} of {count} fire"
            report(f"`--trigger {name}`", measured, "10 times", ours >= 10 * theirs, peer)


def step(quick: bool) -> None:
    """Uniform play with the default level and reward. Resets and TVM's workers count."""

    def cpu_seconds() -> float:
        total = 0.0
        for process in (own := psutil.Process(), *own.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                total += sum(process.cpu_times()[:4])
        return total

    def play(seeds: range) -> int:
        steps = 0
        for seed in seeds:
            env.reset(seed=seed)
            while env.choice:
                env.step(rng.choice(np.flatnonzero(env.action_masks())))
                steps += 1
        return steps

    env: Any = gymnasium.make(ID)
    rng = np.random.default_rng(0)
    play(range(60))
    began = cpu_seconds()
    rate = play(range(60, 160 if quick else 1060)) / (cpu_seconds() - began)
    report("Steps for a second of CPU", f"{rate:,.0f}", "2,000", rate >= 2000)


if __name__ == "__main__":
    parts = (levels, agents, training, stock, triggering, step)
    run_parts(__doc__, {part.__name__: part for part in parts})
