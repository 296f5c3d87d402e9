"""A search for a fast program within a time budget, in `Optimize-v1`.

The model makes a first design. Whole programs then race to settle the fusions and the layouts.
The rest of the time goes to one kernel at a time: of many drafts, the few that the ranker likes
race the best so far, and the ranker learns from every race.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from relay_gym.agents.tasks import Agent
from relay_gym.agents.tiles import drafts, memory
from relay_gym.agents.tiles.model import Model, shipped
from relay_gym.compilers.backends.plans import Plan
from relay_gym.compilers.kernels.stages import Tiling
from relay_gym.compilers.tuning.state import KEEP, Action
from relay_gym.compilers.tuning.tiled.measurer import Design, DesignMeasurer, cpu_of
from relay_gym.compilers.tuning.tiled.rewriting import LAYOUTS
from relay_gym.compilers.tuning.tiled.state import USES, DesignState, Job, all_actions, jobs_of
from relay_gym.compilers.tuning.tiled.table import Race
from relay_gym.envs.optimize import TiledOptimizeEnv
from relay_gym.envs.optimize.tiled_observation import observe

_SHARE_FOR_PROGRAMS = 0.25
_CLEAR_WIN = 0.985
"""A challenger must take less than this share of the time in two races, or noise would choose."""
_CHALLENGERS = 4
_OVERRUN = 1.1
_LAST_RACES = 1.5
"""Seconds for the race that is under way at the end, and for that of the last program."""


def tune(
    env: TiledOptimizeEnv,
    seconds: float,
    model: Model | None = None,
    agent: Agent | None = None,
    seed: int = 0,
    report: Callable[[str], None] = lambda status: None,
    stop: Callable[[], bool] = lambda: False,
) -> TiledOptimizeEnv:
    """A fork of `env`, which has just been reset, that has played the best episode found.

    The first design is the `agent`'s, or else the model's with the tilings that earlier searches
    have kept. It is always made and checked, and the `seconds` start after that.
    """
    search = _Search(env.draft.measurer, model or shipped(), np.random.default_rng(seed))
    measurer, began = search.measurer, time.monotonic()
    with ThreadPoolExecutor(1) as thread:
        if env.settings["baseline"] == "default":
            thread.submit(measurer.check, Plan())
        first = design_of(env, agent) if agent else search.usual()
        first = next((d for d in search.fallbacks(first) if _passes_check(env, d)), Design())
    start = time.monotonic()
    another = 0.4 * (start - began)  # A program takes less than the first: the reference is known.
    budget = min(max(_OVERRUN * seconds - another - _LAST_RACES, 0.4 * seconds), seconds)

    def used(more: float = 0) -> float:
        return math.inf if stop() or budget <= 0 else (time.monotonic() - start + more) / budget

    best = search.settle(first, lambda: used(another) < _SHARE_FOR_PROGRAMS, report)
    tuned = search.refine(best, lambda: used() < 1, report)
    if tuned != best and _passes_check(env, tuned):
        before, after = measurer.time_plans([best, tuned])
        if after * _CLEAR_WIN < before:
            best = tuned
            search.keep(best)
    return played(env, best)


def covers(env: TiledOptimizeEnv) -> float:
    """The share of the graph's work that tiled kernels can do."""
    measurer, design = env.draft.measurer, Design((), frozenset(USES))
    ours = sum(job.work for job in jobs_of(measurer, design))
    return ours / max(ours + measurer.partition(design).work_of_rest, 1)


def played(env: TiledOptimizeEnv, design: Design) -> TiledOptimizeEnv:
    """A fork of `env`, which has just been reset, at the end of the episode for a design."""
    actions = [Action("pass", name) for name in design.passes]
    actions += [Action("use", name) for name in USES if name in design.uses]
    state, layouts, tilings = env.draft, dict(design.layouts), dict(design.tilings)
    for action in (actions := [*actions, KEEP]):
        state = state.choose(action)
    while job := state.kernel:
        if state.phase == "channels":
            actions.append(Action("channels", layouts[job.key]) if job.key in layouts else KEEP)
        else:
            actions.append(Action(state.decision, tilings[job.key][len(state.values)]))
        state = state.choose(actions[-1])
    twin = env.fork()
    twin.multistep(map(all_actions(env.passes).__getitem__, actions))
    return twin


def _passes_check(env: TiledOptimizeEnv, design: Design) -> bool:
    result = env.draft.measurer.check(design)
    if result.verdict.is_fault:
        played(env, design)  # The environment saves the fault.
    return result.passed


def design_of(env: TiledOptimizeEnv, agent: Agent) -> Design:
    """What an agent would choose from here on. Nothing is compiled or measured."""
    state: DesignState = env.draft
    numbers = all_actions(env.passes)
    while state.phase != "done":
        mask = np.isin(np.arange(len(numbers)), [numbers[action] for action in state.options])
        state = state.choose(list(numbers)[agent(observe(state, numbers), mask)])
    return state.plan


class _Search:
    def __init__(self, measurer: DesignMeasurer, model: Model, rng: np.random.Generator) -> None:
        self.measurer, self.model, self.rng = measurer, model, rng
        self.cpu, self.ranker = cpu_of(measurer.machine), model.ranker
        self.races: list[Race] = []

    def usual(self, uses: frozenset[str] = frozenset(USES), layout: int = LAYOUTS[0]) -> Design:
        """With one layout for all images that can have it, and else the channels last."""
        images = (job for job in jobs_of(self.measurer, Design((), uses)) if job.layouts)
        layouts = ((job.key, layout if layout in job.layouts else job.layouts[0]) for job in images)
        return self.tiled(Design((), uses, tuple(layouts)))

    def tiled(self, design: Design) -> Design:
        """With a tiling for each kernel: its own, one that was kept, or the model's."""
        own, machine = dict(design.tilings), self.measurer.machine

        def tiling(job: Job) -> Tiling:
            known = own.get(job.key) or memory.recall(job, machine)
            return known or self.model.tiling(job.profile, self.cpu)

        jobs = jobs_of(self.measurer, design)
        return design._replace(tilings=tuple((job.key, tiling(job)) for job in jobs))

    def fallbacks(self, design: Design) -> Iterator[Design]:
        """The design, and then ever more careful ones, in case TVM gets it wrong."""
        yield design
        yield design._replace(uses=design.uses - {"rest"})
        yield self.usual(frozenset(USES) - {"rest", "fast_math"})

    def keep(self, design: Design) -> None:
        raced = {race.benchmark for race in self.races}
        for job in jobs_of(self.measurer, design):
            if job.key in raced:
                memory.remember(job, self.measurer.machine, dict(design.tilings)[job.key])

    def settle(
        self, best: Design, go_on: Callable[[], bool], report: Callable[[str], None]
    ) -> Design:
        """Each single change of the fusions or the layouts that makes the whole program faster."""
        seen = set()
        for change in self._changes(best) if best.tilings and go_on() else ():
            seen.add(frozenset(dict(best.tilings)))
            if not go_on():
                break
            if (kernels := frozenset(dict((rival := change(best)).tilings))) in seen:
                continue
            seen.add(kernels)
            for _ in range(2):
                ours, theirs = self.measurer.time_plans([best, rival])
                if theirs >= _CLEAR_WIN**2 * ours:
                    break
            else:
                best = rival
            report(f"{len(seen)} programs, the best takes {1e3 * min(ours, theirs):.3g} ms")
        return best

    def _changes(self, start: Design) -> Iterator[Callable[[Design], Design]]:
        def laid_out(design: Design, layout: int, key: str | None = None) -> Design:
            """For one kernel's result, or for all."""
            old, plain = dict(design.layouts), design._replace(layouts=())
            wanted = [j for j in jobs_of(self.measurer, plain) if key in (j.key, None)]
            new = old | {job.key: layout for job in wanted if layout in job.layouts}
            ordered = (job.key for job in jobs_of(self.measurer, plain) if job.key in new)
            return self.tiled(design._replace(layouts=tuple((k, new[k]) for k in ordered)))

        def without(design: Design, use: str) -> Design:
            fewer = design._replace(uses=design.uses - {use}, layouts=())
            return laid_out(fewer, design.layouts[0][1] if design.layouts else LAYOUTS[0])

        for use in ("norms", "attention"):
            yield lambda design, use=use: without(design, use)  # type: ignore[misc]
        yield lambda design: laid_out(design, 2 * self.cpu.lanes)
        for use in ("pools", "depthwise"):
            yield lambda design, use=use: without(design, use)  # type: ignore[misc]
        for key, _ in start.layouts:
            for layout in LAYOUTS:
                yield lambda design, key=key, layout=layout: laid_out(design, layout, key)  # type: ignore[misc]

    def refine(
        self, design: Design, go_on: Callable[[], bool], report: Callable[[str], None]
    ) -> Design:
        """Race the tilings of whichever kernel has most to gain."""
        tilings, learned_from = dict(design.tilings), 0
        tuners = [
            KernelTuner(job, tilings[job.key], self) for job in jobs_of(self.measurer, design)
        ]
        while go_on() and any(tuner.promise for tuner in tuners):
            max(tuners, key=lambda tuner: tuner.promise).race()
            if len(self.races) >= 1.2 * learned_from + 1:
                self.ranker, learned_from = self.model.ranker.updated(self.races), len(self.races)
            total = sum(tuner.job.calls * tuner.seconds for tuner in tuners)
            count = sum(len(tuner.tried) for tuner in tuners)
            report(f"{count} tilings, the best kernels take {1e3 * total:.3g} ms")
        return design._replace(tilings=tuple((tuner.job.key, tuner.best) for tuner in tuners))


class KernelTuner:
    """The best tiling of one kernel so far, and the means to improve it."""

    def __init__(self, job: Job, start: Tiling, search: _Search) -> None:
        self.job, self.best, self._search = job, start, search
        self.tried = {start}
        self.seconds = job.profile.operations / (6e9 * search.cpu.lanes * search.cpu.threads / 4)
        """Until the first race, a guess that is on the high side."""
        self._races_since_gain = 0.0
        self._starts: list[Tiling] = []

    @property
    def promise(self) -> float:
        """The kernel's part of the run time, discounted by the races that have brought nothing."""
        return self.job.calls * self.seconds / math.pow(1 + self._races_since_gain, 1.5)

    def race(self) -> None:
        search, profile, cpu = self._search, self.job.profile, self._search.cpu
        self._starts = self._starts or search.model.drafts(profile, cpu) + drafts.by_rules(
            profile, cpu
        )
        scores = drafts.climb(profile, cpu, search.ranker, [self.best, *self._starts], parents=2)
        scores |= drafts.climb(profile, cpu, search.ranker, [self.best], parents=1)
        self._starts = list(dict.fromkeys([*self._starts, *list(scores)[:20]]))
        doubt = 0.015 * (1 + self._races_since_gain)
        challengers = drafts.pick(scores, self.tried, _CHALLENGERS, doubt, search.rng)
        self.tried.update(challengers)
        ratios = self._time(challengers)
        hopeful = [
            tiling for tiling in sorted(ratios, key=ratios.__getitem__)[:2] if ratios[tiling] < 1
        ]
        again = self._time(hopeful) if hopeful else {}
        means = {t: math.sqrt(ratios[t] * ratio) for t, ratio in again.items() if ratio < 1}
        if means and min(means.values()) < _CLEAR_WIN:
            self.best = min(means, key=means.__getitem__)
            self._races_since_gain /= 2
        else:
            self._races_since_gain += 1 if ratios else math.inf

    def _time(self, challengers: list[Tiling]) -> dict[Tiling, float]:
        """The time of each over that of the best."""
        search, tilings = self._search, [self.best, *challengers]
        times = (
            search.measurer.time_tilings(self.job.kernel, tilings) if challengers else [math.inf]
        )
        if math.inf in times:
            return {}
        self.seconds = times[0]
        race = Race(
            self.job.key, "", search.cpu, self.job.profile, dict(zip(tilings, times, strict=True))
        )
        search.races.append(race)
        return {tiling: race.times[tiling] / times[0] for tiling in challengers}
