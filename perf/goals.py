"""GraphBuild-v1: its agents on held-out goals, `generate --trigger`, and the cost of a step."""

from __future__ import annotations

import functools
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
import zlib
from collections import Counter
from typing import Any

import gymnasium
import numpy as np
from peers import report, run_parts
from sb3_contrib import MaskablePPO

import relay_gym
from relay_gym.agents import load_agent
from relay_gym.agents.goals import pretrained
from relay_gym.agents.goals.rivals import rivals
from relay_gym.agents.goals.rollouts import best_action
from relay_gym.agents.goals.triggering import trigger
from relay_gym.agents.policy import one_torch_thread
from relay_gym.agents.scoring import Score, held_out, score
from relay_gym.agents.threaded import ThreadedVecEnv, Threads
from relay_gym.benchmarks import get_dataset
from relay_gym.compilers.runtime.tasks import CompilerError
from relay_gym.envs.build.witnesses import shipped
from relay_gym.graph.ir import Graph

ID = "relay_gym/GraphBuild-v1"
CEILINGS = {"random": 0.05, "best fixed script": 0.1, "every motif": 0.1, "blind heuristic": 0.1}


def told(each: Score) -> str:
    returns = f"return {each.mean_return:.3f} ({each.low:.3f} to {each.high:.3f})"
    return f"{each.success_rate:.1%} solved; {returns}; {each.compiler_calls:.1f} calls of TVM"


def agents(quick: bool) -> None:
    """All play the same 500 test goals at the default level, once, with 95% intervals.

    The goals come from 384 witnesses, so the intervals are somewhat too narrow. `heuristic` and
    `pretrained` must guess what TVM will do, and cannot take an operation back. `search` tries its
    guesses on forks. Training the shipped agent took 58 min for the policy, on a Zen 5, and 29 min
    for the predictor, on a Zen 3. Four times the thinking gives `heuristic` nothing on valid goals.
    """
    episodes = 10 if quick else 500
    named = {name: name for name in ("heuristic", "pretrained", "search")}
    for each in score(ID, {"random": "random", **rivals(lessons=4 * episodes), **named}, episodes):
        most = CEILINGS.get(each.agent)
        target = (f"at most {most:.0%}", each.success_rate <= most) if most else ("", None)
        report(each.agent, told(each), *target)


def unseen(quick: bool) -> None:
    """A combination is unseen if no training witness ever has all of its wanted effects."""
    env: Any = gymnasium.make(ID, split="test")
    agent, solved = load_agent("pretrained", env), {False: [], True: []}
    known = [effects for witness in shipped("train").witnesses for effects in witness.effects]
    for start in held_out("test", 20 if quick else 500):
        observation, info = env.reset(seed=start.seed)
        while env.choice:
            observation, *_, info = env.step(agent(observation, env.action_masks()))
        wanted = frozenset(env.goal.wanted)
        solved[any(wanted <= effects for effects in known)].append(info["success"])
    for was_seen, results in solved.items():
        name = f"`pretrained` on the {len(results)} test goals that training"
        name += " could draw" if was_seen else " could not draw"
        report(name, f"{statistics.fmean(results):.1%}", "", None)


def network(quick: bool) -> None:
    """The shipped policy without its lookahead, and then blind: shown a training goal instead.

    The goals are those of `agents`. Alone it loses to `heuristic`, whose rules are learned too.
    """
    other: Any = gymnasium.make(ID)
    alone = functools.partial(best_action, pretrained.network())

    def blind(seen: Any, mask: Any) -> int:
        shown, _ = other.reset(seed=zlib.crc32(seen["goal"][:, :3].tobytes()))
        return alone(seen | {"goal": shown["goal"]}, mask)

    for ours in score(ID, {"alone": alone, "blind": blind}, 20 if quick else 500):
        report(f"The network, {ours.agent}", told(ours), "", None)


def levels(quick: bool) -> None:
    """The share solved of 100 test goals. A witness has too few operations for a harder level."""
    cases = {"at the level `hard`": {"level": "hard"}, "sparse reward": {"reward": "success"}}
    for said, options in cases.items():
        [ours] = score(ID, ["pretrained"], 20 if quick else 100, options=options)
        is_hard = options.get("level") == "hard"
        met = ours.success_rate <= 0.5 if is_hard else None
        report(f"`pretrained`, {said}", f"{ours.success_rate:.1%}", "50% at most" * is_hard, met)


def training(quick: bool) -> None:
    """The command of `make train`. The share solved is from its own table, of 100 test goals."""
    for seed in range(1 if quick else 3):
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "relay_gym.cli", "train", "--env", ID, "--json"]
            command += ["--out", folder, "--seed", str(seed), *["--steps", "20000"] * quick]
            began = time.perf_counter()
            run = json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))
            minutes = (time.perf_counter() - began) / 60
        met = run["success_rate"] >= 0.3 and minutes <= 10
        measured = f"{run['success_rate']:.0%} in {minutes:.1f} min"
        report(f"`make train`, seed {seed}", measured, "30% in 10 min", met)


def stock(quick: bool) -> None:
    """SB3's MaskablePPO and policy as they come, on 8 environments with 256 steps each.

    The share solved is of 200 test goals.
    """
    envs = ThreadedVecEnv([lambda: gymnasium.make(ID, level="easy")] * 8)
    model, began = MaskablePPO("MultiInputPolicy", envs, n_steps=256, seed=0), time.perf_counter()
    with one_torch_thread():
        while time.perf_counter() - began < (10 if quick else 300):
            model.learn(2048, reset_num_timesteps=False)
    players = {
        "random": "random",
        "stock": lambda seen, mask: model.predict(seen, action_masks=mask, deterministic=True)[0],
    }
    random, ours = score(ID, players, 20 if quick else 200, options={"level": "easy"})
    name = f"Stock MaskablePPO on `easy`, {model.num_timesteps} steps in 5 min"
    peer = f"random {random.success_rate:.1%}"
    report(name, f"{ours.success_rate:.1%}", "it learns", ours.low > random.high, peer)


def triggering(quick: bool) -> None:
    """The peer draws `constrained-v1` graphs, and asks TVM about the pass. Both use all cores.

    Its share of firing graphs comes from one larger sample, and counts at least one.
    """
    count, dataset, threads = (
        40 if quick else 400,
        get_dataset("generator://constrained-v1"),
        Threads(),
    )

    def fired(graph: Graph, passes: list[str] | None = None) -> set[str]:
        try:
            return {name for name, _ in relay_gym.effects(graph, passes=passes)}
        except CompilerError:
            return set()

    graphs = [dataset[index].graph for index in range(count)]
    counts = Counter(itertools.chain(*threads.map(fired, graphs)))
    next(trigger(["FuseOps"]))  # It loads the weights and the witnesses.
    for name in gymnasium.make(ID).goal_passes:
        if counts[name] < 0.05 * count:
            began, sample = time.perf_counter(), range(count, count + 40)
            threads.map(lambda index, name=name: fired(dataset[index].graph, [name]), sample)
            theirs = max(counts[name], 1) / count * len(sample) / (time.perf_counter() - began)
            began = time.perf_counter()
            found = list(itertools.islice(trigger([name]), count // 2))
            ours = len(found) / (time.perf_counter() - began)
            measured = f"{ours:.0f} a second, {ours / theirs:.0f} times"
            peer = f"{theirs:.2f} a second; {counts[name]} of {count} fire"
            report(f"`--trigger {name}`", measured, "10 times", ours >= 10 * theirs, peer)


def step(quick: bool) -> None:
    """CPU time of `step` and `action_masks` in uniform play, where the reward asks TVM nothing."""
    envs = [
        gymnasium.make(f"relay_gym/GraphBuild-{version}", reward="diversity", max_ops=8)
        for version in ("v0", "v1")
    ]
    seconds, steps = Counter[Any](), Counter[Any]()
    for seed, env in itertools.product(range(50 if quick else 1000), envs):
        env.reset(seed=seed)
        rng, mask = np.random.default_rng(seed), env.action_masks()
        while env.choice:
            action = 1 + int(rng.choice(np.flatnonzero(mask[1:])))
            began = time.thread_time()
            env.step(action)
            mask = env.action_masks()
            seconds[env] += time.thread_time() - began
            steps[env] += 1
    old, new = (1e6 * seconds[env] / steps[env] for env in envs)
    measured = f"{new:.0f} µs, {new / old:.2f} times"
    report("A step of v1", measured, "1.5 times", new <= 1.5 * old, f"v0 {old:.0f} µs")


if __name__ == "__main__":
    parts = (agents, unseen, network, levels, training, stock, triggering, step)
    run_parts(__doc__, {part.__name__: part for part in parts})
