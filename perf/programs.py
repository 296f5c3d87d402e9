"""Optimize-v2: the room above its heuristic, its agents, and its reward `model`.

Every program has one thread. The plans of a program are timed in turns, after any search that
chose them, and the fastest sample counts. A mean of ratios is geometric. `records` and `agents`
rewrite the shipped `records.json`. PROGRAMS_RUN names a run of `train` to play beside the agents.
"""

from __future__ import annotations

import itertools
import json
import os
import time
from collections.abc import Mapping, Sequence
from statistics import fmean
from statistics import geometric_mean as mean

import numpy as np
from peers import report, run_parts
from run_times import strayed
from scipy.stats import spearmanr

from relay_gym.agents import load_agent
from relay_gym.agents.tuning import tune
from relay_gym.agents.tuning.search import guide_of
from relay_gym.agents.tuning.wishes import by_estimate, episode
from relay_gym.benchmarks import get_dataset
from relay_gym.compilers.runtime.pool import cpu_name
from relay_gym.compilers.tuning.state import State
from relay_gym.compilers.tuning.tiled.tilings import TILINGS
from relay_gym.core.storage import read_record, write_record
from relay_gym.envs.optimize import ProgramOptimizeEnv, estimates
from relay_gym.envs.optimize.records import FORMAT, RECORDS, VERSION

SECONDS = float(os.environ.get("PROGRAMS_SECONDS", 15))


def started(split: str, quick: bool) -> list[ProgramOptimizeEnv]:
    programs = list(get_dataset("programs-v0").split(split))[: 1 if quick else None]
    envs = [ProgramOptimizeEnv(each, threads=1, reward="model") for each in programs]
    for env in envs:
        env.reset()
    return envs


def speedups(
    env: ProgramOptimizeEnv, ends: Mapping[str, State], turns: int = 2
) -> dict[str, float]:
    """Over the heuristic."""
    plans, measurer = {name: end.plan for name, end in ends.items()}, env.draft.measurer
    distinct = list(dict.fromkeys([env.baseline, *plans.values()]))
    for plan in distinct:
        assert (result := measurer.check(plan)).verdict == "ok", (env.benchmark, plan, result)
    times = np.min([measurer.time_plans(distinct) for _ in range(turns)], 0)
    found = {name: float(times[0] / times[distinct.index(plan)]) for name, plan in plans.items()}
    figures = ", ".join(f"{name} {ratio:.2f}" for name, ratio in found.items())
    print(f"{env.benchmark}: heuristic {1e3 * times[0]:.3g} ms, {figures}", flush=True)
    return found


def played(env: ProgramOptimizeEnv, name: str) -> State:
    return env.draft.follow(guide_of(load_agent(name, env), env))


def rivals(env: ProgramOptimizeEnv) -> dict[str, State]:
    run = {"the trained policy": played(env, x)} if (x := os.environ.get("PROGRAMS_RUN")) else {}
    return {"`pretrained`": played(env, "pretrained"), **run}


def searched(env: ProgramOptimizeEnv, quick: bool) -> State:
    return tune(env, 1 if quick else SECONDS, agent=load_agent("pretrained", env)).draft


def summarise(what: str, rows: Sequence[Mapping[str, float]], targets: Mapping[str, float]) -> None:
    for name in rows[0]:
        ratios, target = [row[name] for row in rows], targets.get(name)
        said = f"{mean(ratios):.2f}x, from {min(ratios):.2f}x to {max(ratios):.2f}x"
        met = mean(ratios) >= target if target else None
        title = f"Speed of {name}, {len(rows)} {what} programs"
        report(title, said, f"{target}x" if target else "", met, "`heuristic`: 1x")


def room(quick: bool) -> None:
    """`tune` searches each valid program, starting from the plan of `pretrained`."""
    rows = [
        speedups(env, {"a search's best": searched(env, quick), **rivals(env)})
        for env in started("valid", quick)
    ]
    summarise("valid", rows, {"a search's best": 1.2})


def records(quick: bool) -> None:
    """The same on the test programs. A plan replaces the best known one if it is faster."""
    _contest(quick, search=True)


def agents(quick: bool) -> None:
    """The best known plans are timed again, beside the agents."""
    _contest(quick, search=False)


def _contest(quick: bool, search: bool) -> None:
    known, rows = read_record(RECORDS, FORMAT, VERSION)["programs"], []
    for env in started("test", quick):
        uri, ends = str(env.benchmark), rivals(env)
        others = {"stored": _replayed(env, known.get(uri, {}).get("actions", ""))}
        others |= {"searched": searched(env, quick)} if search else {}
        found = speedups(env, plans := ends | others | {"heuristic": played(env, "heuristic")})
        best = max(found, key=found.__getitem__)
        actions = " ".join(map(str, plans[best].actions))
        known[uri] = {"speedup": round(found[best], 3), "actions": actions}
        rows.append({"the best known plan": found[best], **{name: found[name] for name in ends}})
        if not quick:
            target = json.loads(env.draft.space.machine.target)["mcpu"]
            fields = {"processor": cpu_name(), "mcpu": target, "threads": 1, "programs": known}
            write_record(RECORDS.resolve(), FORMAT, VERSION, fields)
    summarise("test", rows, {"the best known plan": 1.2})


def _replayed(env: ProgramOptimizeEnv, actions: str) -> State:
    """The heuristic goes on from the first action that does not apply on this CPU."""
    state = env.draft
    for name in actions.split():
        if name not in (options := {str(action): action for action in state.options}):
            break
        state = state.choose(options[name])
    return state.follow(State.heuristic)


def model(quick: bool) -> None:
    """On valid programs. The plans stray from the heuristic's, at each step, by 5% to 100%.

    The trick takes the edges and then the tilings that the model likes best, by hill climbing.
    """
    rng, correlations, pairs, tricks = np.random.default_rng(0), [], [], []
    for env in started("valid", quick):
        ends = {f"{x:.0%}": strayed(env.draft, x, rng) for x in (0.05, 0.1, 0.2, 0.4, 1)}
        ends["trick"] = _greediest(env.draft)
        measured, usual = speedups(env, ends, 1), estimates.estimate(env.draft.space, env.baseline)
        said = {name: usual / estimates.estimate(x.space, x.plan) for name, x in ends.items()}
        pairs += (own := [*{(1.0, 1.0), *zip(said.values(), measured.values(), strict=True)}])
        correlations.append(spearmanr(own).statistic)
        tricks.append((said["trick"], measured["trick"]))
    figures = (
        f"{fmean(correlations):.2f} within a program, {spearmanr(pairs).statistic:.2f} overall"
    )
    report(f"Rank correlation of `model` with `speedup`, {len(pairs)} plans", figures, "", None)
    promised, kept = map(mean, zip(*tricks, strict=True))
    worst = min(each for _, each in tricks)
    figures = f"{kept:.2f}x, at worst {worst:.2f}x, where the model says {promised:.2f}x"
    report("Speed of the plans that climb the model", figures, "", None, "`heuristic`: 1x")


def _greediest(start: State) -> State:
    wish, cpu, tilings = by_estimate(start), start.space.cpu, []
    for job in episode(start, wish, State.heuristic).kernels:
        best, last = start.space.by_rules(job), None
        while best != last:
            near, last = [best, *TILINGS.neighbours(job.profile, best, cpu)], best
            best = min(near, key=lambda x: estimates.seconds(estimates.case_of(job, x, cpu)))
        tilings.append((job.key, best))
    return episode(start, wish._replace(schedules=tuple(tilings)), State.heuristic)


def steps(quick: bool) -> None:
    """Random actions under `reward="model"`, with resets and observations, in seconds of CPU."""
    env, rng = ProgramOptimizeEnv(threads=1, reward="model"), np.random.default_rng(0)

    def rate(seeds: Sequence[int]) -> float:
        began, count = time.process_time(), 0
        for seed in seeds:
            env.reset(seed=seed)
            count += next(
                n for n in itertools.count(1) if env.step(rng.choice([*env.action_meanings()]))[2]
            )
        return count / (time.process_time() - began)

    seeds = range(1, 3 if quick else 121)
    rate([0])
    cases = {"new programs": seeds, "the same again": seeds, "one program": [0] * len(seeds)}
    for what, each in cases.items():
        found = rate(each)
        report(f"Steps a second, on {what}", f"{found:,.0f}", "1,000", found >= 1000)


if __name__ == "__main__":
    parts = room, records, agents, model, steps
    run_parts(__doc__, {part.__name__: part for part in parts})
