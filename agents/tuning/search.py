"""A search for a fast program within a time budget, in any version of Optimize.

A guide makes a first plan. Whole programs are then timed against it, to settle the passes, the
fusions and the layouts. The rest of the time goes to one kernel at a time: of many candidates, the
few that look best are timed against the best so far.
"""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from relay_gym.agents.tasks import Agent
from relay_gym.agents.tuning.advisors import Advisor, advisor_for, usual
from relay_gym.agents.tuning.candidates import pick
from relay_gym.agents.tuning.model import Model
from relay_gym.agents.tuning.players import Follower
from relay_gym.agents.tuning.wishes import edge_changes, episode
from relay_gym.compilers.backends.plans import ALL_IMAGES, Plan
from relay_gym.compilers.runtime.tasks import Verdict
from relay_gym.compilers.tuning.decisions import KEEP
from relay_gym.compilers.tuning.heuristic import for_channels
from relay_gym.compilers.tuning.measurer import DEFAULT
from relay_gym.compilers.tuning.space import Space
from relay_gym.compilers.tuning.state import Guide, State
from relay_gym.envs.optimize import Optimize

E = TypeVar("E", bound=Optimize)

_SHARE_FOR_PROGRAMS = 0.25
_CLEAR_WIN = 0.985
"""A challenger must take less than this share of the time twice, or noise would choose."""
_CHALLENGERS = 4
_OVERRUN = 1.1
_LAST_TIMINGS = 1.5
"""Seconds for the timing that is under way at the end, and for that of the last program."""
_DOUBTFUL_USES = ("norms", "attention", "pools", "depthwise")
"""The others always gain."""
_DOUBTFUL_ESTIMATE = 1.1
"""A change to the edges is not timed if the model expects its program to take so much longer."""


def tune(
    env: E,
    seconds: float,
    guide: Guide = usual,
    seed: int = 0,
    report: Callable[[str], None] = lambda status: None,
    stop: Callable[[], bool] = lambda: False,
    *,
    model: Model | None = None,
    agent: Agent | None = None,
    advisor: Advisor | None = None,
    whole_programs: bool = True,
) -> E:
    """A fork of `env`, which has just been reset, that has played the best episode found.

    The first plan is that of `agent`, or else of `guide`, which gives a logit for each of a state's
    options. That plan is always made and checked, and the `seconds` start after that. `model`
    replaces the shipped model of tilings, and `advisor` the usual source of candidates. Without
    `whole_programs`, only the kernels' schedules may differ from the first plan's.
    """
    began = time.monotonic()
    if agent or guide is usual:
        guide = guide_of(agent, env) if agent else functools.partial(usual, model=model)
    search = _Search(env, guide, report)
    start = time.monotonic()
    another = 0.4 * (start - began)  # A program takes less than the first: the reference is known.
    budget = min(max(_OVERRUN * seconds - another - _LAST_TIMINGS, 0.4 * seconds), seconds)

    def used(more: float = 0) -> float:
        return math.inf if stop() or budget <= 0 else (time.monotonic() - start + more) / budget

    share = _SHARE_FOR_PROGRAMS if search.best.kernels else 1
    search.settle(lambda: whole_programs and used(another) < share)
    advisor = advisor or advisor_for(env.draft.space, model)
    search.refine(advisor, np.random.default_rng(seed), lambda: used() < 1)
    return played(env, search.best)


def guide_of(agent: Agent, env: Optimize) -> Guide:
    """It likes only the action that the agent would take."""
    if isinstance(agent, Follower):
        return agent.guide
    numbers = env.draft.space.actions(env.passes)

    def guide(state: State) -> list[bool]:
        offered = [numbers[action] for action in state.options]
        taken = agent(env.version.observe(state, numbers), np.isin(range(len(numbers)), offered))
        return [number == taken for number in offered]

    return guide


def played(env: E, state: State) -> E:
    """A fork of `env` that has gone on to a later state."""
    twin, numbers = env.fork(), state.space.actions(env.passes)
    twin.multistep(numbers[action] for action in state.actions[len(env.draft.actions) :])
    return twin


def finished(env: E) -> E:
    """A fork whose episode is over: the current schedule is completed, and the rest is kept."""
    return played(env, env.draft.follow(_keeping))


def _keeping(state: State) -> Sequence[float]:
    return state.heuristic() if state.values else [action == KEEP for action in state.options]


def _without(names: set[str], wish: Plan) -> Plan:
    passes = tuple(name for name in wish.passes if name not in names)
    return wish._replace(passes=passes, uses=wish.uses - names)


def _with_pass(name: str, wish: Plan) -> Plan:
    return wish._replace(passes=(name, *wish.passes))


def _with_layout(key: str, layout: int, wish: Plan) -> Plan:
    return wish._replace(layouts=(*wish.layouts, (key, layout)))


class _Search:
    """`best` is the episode to beat. `wish` holds those of its choices that are not the guide's."""

    def __init__(self, env: Optimize, guide: Guide, report: Callable[[str], None]) -> None:
        self.env, self.report = env, report
        self.measurer, self.space = env.draft.measurer, env.draft.space
        with ThreadPoolExecutor(1) as thread:
            if env.settings.get("baseline") != "heuristic":
                thread.submit(self.measurer.check, DEFAULT, env.patience)
            tried = []
            for wish, tried_guide in self._first_plans(guide):
                state = episode(env.draft, wish, tried_guide)
                tried.append((self._rank(state), state, wish, tried_guide))
                if tried[-1][0] == 0:
                    break
        self.rank, self.best, self.wish, self.guide = min(tried, key=lambda each: each[0])
        if self.rank == 2:
            _, self.best, self.wish, self.guide = tried[-1]

    def _first_plans(self, guide: Guide) -> Iterator[tuple[Plan, Guide]]:
        """The guide's, and then ever more careful ones, in case TVM gets it wrong."""
        wish = self.env.draft.follow(guide).plan._replace(edges=(), layouts=(), schedules=())
        for names in ((), ("rest",), ("rest", "fast_math")):
            yield _without(set(names), wish), guide
        for name in dict.fromkeys(wish.passes[::-1]):
            yield _without({name}, wish), guide
        yield wish, _keeping
        yield DEFAULT, _keeping

    def _rank(self, state: State) -> int:
        """0 if its program is right, 1 if that cannot be told, and else 2."""
        result = self.measurer.check(state.plan)
        if result.verdict.is_fault:
            played(self.env, state)  # The environment saves the fault.
        return 0 if result.verdict is Verdict.OK else 1 if result.passed else 2

    def _time_ratio(self, rival: State) -> float:
        """A rival's time over that of the best. Speed never makes up for a worse verdict."""
        if self._rank(rival) > min(self.rank, 1):
            return math.inf
        ours, theirs = self.measurer.time_plans([self.best.plan, rival.plan])
        self.report(f"the best program takes {1e3 * min(ours, theirs):.3g} ms")
        return theirs / ours

    def settle(self, go_on: Callable[[], bool]) -> None:
        """Make each single change to the graph or the layouts that makes the program faster."""

        def essence(state: State) -> object:
            return state.plan.passes, frozenset(kernel.key for kernel in state.kernels)

        seen = {essence(self.best)}
        for change in self._changes(go_on):
            if not go_on():
                break
            rival = episode(self.env.draft, wish := change(self.wish), self.guide)
            if essence(rival) not in seen:
                seen.add(essence(rival))
                if all(self._time_ratio(rival) < _CLEAR_WIN**2 for _ in range(2)):
                    self.best, self.wish, self.rank = rival, wish, self._rank(rival)

    def _changes(self, go_on: Callable[[], bool]) -> Iterator[Callable[[Plan], Plan]]:
        space, partial, before = self.space, functools.partial, None
        while space.edge_choices and before is not self.best and go_on():
            before = self.best
            changes = edge_changes(self.env.draft, self.wish, self.guide, go_on)
            yield from (change for ratio, change in changes if ratio < _DOUBTFUL_ESTIMATE)
        yield partial(_with_layout, ALL_IMAGES, max(space.layouts, key=self._score_of_layout))
        for name in dict.fromkeys((*_DOUBTFUL_USES, *self.wish.passes)):
            yield partial(_without, {name})
        for image in space.images(self.best.plan):
            for layout in sorted(space.layouts, key=self._score_of_layout, reverse=True):
                yield partial(_with_layout, image.key if image else ALL_IMAGES, layout)
        yield partial(_with_layout, ALL_IMAGES, 0)
        for name in () if space.uses else space.passes:  # Tiled kernels gain little by passes.
            yield partial(_with_pass, name)

    def _score_of_layout(self, layout: int) -> float:
        return for_channels(layout, self.space.machine)

    def refine(self, advisor: Advisor, rng: np.random.Generator, go_on: Callable[[], bool]) -> None:
        """Time candidates for whichever kernel has most to gain."""
        schedules, kernels = dict(self.best.plan.schedules), self.best.kernels
        tuners = [_Tuner(self.space, kernel, schedules.get(kernel.key)) for kernel in kernels]
        while go_on() and any(tuner.promise for tuner in tuners):
            max(tuners, key=lambda tuner: tuner.promise).challenge(advisor, rng)
            total = sum(tuner.kernel.calls * tuner.seconds for tuner in tuners)
            count = sum(len(tuner.tried) for tuner in tuners)
            self.report(f"{count} schedules; timed alone, the kernels sum to {1e3 * total:.3g} ms")
        found = tuple((tuner.kernel.key, tuner.best) for tuner in tuners)
        rival = episode(self.env.draft, self.wish._replace(schedules=found), self.guide)
        if rival.plan != self.best.plan and self._time_ratio(rival) * _CLEAR_WIN < 1:
            self.best = rival
            for tuner in (tuner for tuner in tuners if len(tuner.tried) > 1):
                advisor.keep(tuner.kernel, tuner.best)


class _Tuner:
    """The best schedule of one kernel so far, and the means to improve it."""

    def __init__(self, space: Space[Any], kernel: Any, start: Any) -> None:
        self.space, self.kernel, self.best, self.tried = space, kernel, start, {start}
        speed = 3.75e8 * space.machine.vector_bytes * space.machine.threads
        self.seconds: float = kernel.work / kernel.calls / speed
        """Until the first timing, a guess that is on the high side."""
        self._rounds_since_gain = 0.0

    @property
    def promise(self) -> float:
        """The kernel's part of the run time, discounted by the rounds that have brought nothing."""
        return float(self.kernel.calls * self.seconds / (1 + self._rounds_since_gain) ** 1.5)

    def challenge(self, advisor: Advisor, rng: np.random.Generator) -> None:
        scores, doubt = (
            advisor.scores(self.kernel, self.best),
            0.015 * (1 + self._rounds_since_gain),
        )
        challengers = pick(scores, self.tried, _CHALLENGERS, doubt, rng)
        self.tried.update(challengers)
        ratios = self._time(challengers, advisor)
        hopeful = [each for each in sorted(ratios, key=ratios.__getitem__)[:2] if ratios[each] < 1]
        again = self._time(hopeful, advisor)
        means = {each: math.sqrt(ratios[each] * r) for each, r in again.items() if r < 1}
        if means and min(means.values()) < _CLEAR_WIN:
            self.best = min(means, key=means.__getitem__)
            self._rounds_since_gain /= 2
        else:
            self._rounds_since_gain += 1 if ratios else math.inf

    def _time(self, challengers: list[Any], advisor: Advisor) -> dict[Any, float]:
        """The time of each over that of the best."""
        schedules = [self.best, *challengers]
        times = self.space.time_kernel(self.kernel, schedules) if challengers else [math.inf]
        if times[0] == math.inf:
            return {}
        self.seconds = times[0]
        advisor.learn(self.kernel, dict(zip(schedules, times, strict=True)))
        return {each: t / times[0] for each, t in zip(challengers, times[1:], strict=True)}
