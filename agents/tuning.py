"""A search for a fast program within a time budget, in `Optimize-v0`.

A guide, which is a trained policy or the rules of thumb, makes a first plan. The search races whole
programs to settle the passes and the layout. It spends the rest of its time on one kernel at a
time, racing the best schedule so far against variations that the guide finds likely.
"""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from relay_gym.compilers.backends.plans import Plan, Schedule
from relay_gym.compilers.runtime.pool import current_pool
from relay_gym.compilers.tuning.state import KEEP, Action, ScheduleState
from relay_gym.envs.optimize import OptimizeEnv

Guide = Callable[[ScheduleState], Sequence[float]]
"""A logit for each of a state's options."""

_SHARE_FOR_PROGRAMS = 0.25
_CLEAR_WIN = 0.98
"""A challenger must take less than this share of the time, or noise would choose."""
_LOYALTY = 2.0
"""By how many logits a variation prefers each choice of the best schedule."""
_TILE = ("lanes", "vectors", "row_axis", "rows")
_DRAWS = 60
_LAYOUTS = 4
_INSISTENCE = 100.0


class _Path(NamedTuple):
    actions: tuple[Action, ...]
    state: ScheduleState

    def then(self, action: Action) -> _Path:
        return _Path((*self.actions, action), self.state.choose(action))


def tune(
    env: OptimizeEnv,
    seconds: float,
    guide: Guide = ScheduleState.heuristic,
    seed: int = 0,
    report: Callable[[str], None] = lambda status: None,
    stop: Callable[[], bool] = lambda: False,
) -> OptimizeEnv:
    """A fork of `env`, which has just been reset, that has played the best episode found.

    The first plan is always made and checked, however long that takes. After it, no race starts
    once `seconds` have passed, or `stop` says so.
    """
    start, rng = time.monotonic(), np.random.default_rng(seed)

    def elapsed() -> float:
        return math.inf if stop() else time.monotonic() - start

    head = _best_head(env, guide, lambda share: elapsed() < share * seconds, report)
    tuners = [_KernelTuner(head.state, i, guide, rng) for i in range(len(head.state.kernels))]
    # Most variations compile within a second, but LLVM needs a minute for a few.
    patience = min(max(seconds / 50, 5), 60)
    while elapsed() < seconds and any(tuner.promise for tuner in tuners):
        max(tuners, key=lambda tuner: tuner.promise).time_schedules(patience)
        report(_status(tuners))
    tuned = head.actions + tuple(action for tuner in tuners for action in tuner.best.actions)
    for actions in (tuned, _follow(head, guide).actions, _follow(head, _keeping).actions):
        if (twin := _played(env, actions)).validate() is None:
            return twin
    return finished(env)


def finished(env: OptimizeEnv) -> OptimizeEnv:
    """A fork whose episode is over: the current schedule is completed, and the rest is kept."""
    return _played(env, _follow(_Path((), env.draft), _keeping).actions)


def _keeping(state: ScheduleState) -> Sequence[float]:
    return state.heuristic() if state.values else [action == KEEP for action in state.options]


def _played(env: OptimizeEnv, actions: Sequence[Action]) -> OptimizeEnv:
    twin = env.fork()
    twin.multistep(twin.action_names.index(str(action)) for action in actions)
    return twin


def _follow(
    path: _Path, guide: Guide, until: Callable[[ScheduleState], object] = lambda _: False
) -> _Path:
    """Take the guide's first choices."""
    while path.state.phase != "done" and not until(path.state):
        path = path.then(path.state.options[int(np.argmax(guide(path.state)))])
    return path


def _favouring(bonuses: Mapping[Action, float], guide: Guide) -> Guide:
    def biased(state: ScheduleState) -> list[float]:
        logits = zip(state.options, guide(state), strict=True)
        return [logit + bonuses.get(action, 0.0) for action, logit in logits]

    return biased


def _best_head(
    env: OptimizeEnv, guide: Guide, within: Callable[[float], bool], report: Callable[[str], None]
) -> _Path:
    """The passes and the layout: the guide's, with each single change that makes them faster."""

    def head_of(bonuses: Mapping[Action, float]) -> _Path:
        return _follow(_Path((), env.draft), _favouring(bonuses, guide), lambda state: state.kernel)

    def passes_check(path: _Path) -> bool:
        result = env.draft.measurer.check(path.state.plan)
        if result.verdict.is_fault:
            _played(env, path.actions)  # The environment saves the fault.
        return result.passed

    bonuses: dict[Action, float] = {}
    head = head_of(bonuses)
    seen, share = {head.state.plan}, _SHARE_FOR_PROGRAMS if head.state.kernels else 1
    for change in _changes(env.draft, head.state.plan, guide):
        whole = _follow(head, guide)
        if not within(share if passes_check(whole) else 1):
            break
        rival = head_of(bonuses | change)
        if rival.state.plan in seen or not passes_check(whole_rival := _follow(rival, guide)):
            continue
        seen.add(rival.state.plan)
        for _ in range(2):  # All later work builds on this choice, so a rival must win twice.
            ours, theirs = env.draft.measurer.time_plans([whole.state.plan, whole_rival.state.plan])
            if theirs >= _CLEAR_WIN**2 * ours:
                break
        else:
            head, bonuses = rival, bonuses | change
        report(f"{len(seen)} programs, the best takes {1e3 * min(ours, theirs):.3g} ms")
    return head


def _changes(start: ScheduleState, plan: Plan, guide: Guide) -> Iterator[dict[Action, float]]:
    """Bonuses that bring in a likely layout, leave out a pass, or put another pass first."""
    state = ScheduleState(start.measurer, Plan(plan.passes), "channels")
    for index in np.argsort(guide(state))[::-1][:_LAYOUTS]:
        others = set(state.options) - {KEEP, state.options[index]}
        yield dict.fromkeys(others, -math.inf) | {state.options[index]: _INSISTENCE * bool(index)}
    for name in dict.fromkeys(plan.passes):
        yield {Action("pass", name): -math.inf}
    for name in start.measurer.passes:
        if name not in plan.passes and start.effect(name) is True:
            yield {Action("pass", name): _INSISTENCE}


class _KernelTuner:
    """The best schedule of one kernel so far, and the means to improve it."""

    def __init__(
        self, head: ScheduleState, position: int, guide: Guide, rng: np.random.Generator
    ) -> None:
        self.kernel, self._guide, self._rng = head.kernels[position], guide, rng
        self._start = _Path((), dataclasses.replace(head, position=position))
        self.best = _follow(self._start, guide, lambda state: state.position > position)
        self.seconds = math.inf
        self.tried = {self._schedule(self.best)}
        self._races_since_gain = 0.0
        self._exhausted = False

    @property
    def promise(self) -> float:
        """The kernel's part of the run time, discounted by the races that have brought nothing."""
        return (
            0.0
            if self._exhausted
            else self.kernel.calls * self.seconds / (1 + self._races_since_gain) ** 1.5
        )

    def time_schedules(self, patience: float) -> None:
        """The first race starts with the unscheduled kernel, against which results are checked."""
        paths = [self.best, *self._variations(min(2 * current_pool().size, 8))]
        if self.seconds == math.inf:
            paths.insert(0, self._start.then(KEEP))
        schedules = [self._schedule(path) for path in paths]
        times = self._start.state.measurer.time_schedules(self.kernel, schedules, patience)
        winner = int(np.argmin([times[0] * _CLEAR_WIN, *times[1:]]))
        self._races_since_gain = (
            self._races_since_gain / 2 if winner else self._races_since_gain + 1
        )
        self._exhausted = len(paths) == 1 or self.seconds == times[winner] == math.inf
        if times[winner] < math.inf:
            self.best, self.seconds = paths[winner], times[winner]

    def _variations(self, count: int) -> list[_Path]:
        """Schedules that have not run yet. Each draw that finds none makes the next one bolder."""
        found = []
        for draw in range(_DRAWS):
            path = self._vary(temperature=1 + draw / 10)
            if (schedule := self._schedule(path)) not in self.tried:
                self.tried.add(schedule)
                found.append(path)
            if len(found) == count:
                break
        return found

    def _vary(self, temperature: float) -> _Path:
        path, kept = self._start, set(self.best.actions) - {KEEP}
        while (state := path.state).position == self._start.state.position:
            logits = np.array(self._guide(state))
            loyal = [action in kept for action in state.options]
            logits[loyal] = logits.max() + _LOYALTY
            choice = int(np.argmax(logits / temperature + self._rng.gumbel(size=len(logits))))
            if not loyal[choice] and state.decision in ("vector_axis", *_TILE):
                # The rest of the tile has to fit this choice, and everything has to fit a new axis.
                kept = {a for a in kept if a.decision not in _TILE} if state.values else set()
            path = path.then(state.options[choice])
        return path

    def _schedule(self, path: _Path) -> Schedule | None:
        return dict(path.state.plan.schedules).get(self.kernel.key)


def _status(tuners: Sequence[_KernelTuner]) -> str:
    total = sum(tuner.kernel.calls * tuner.seconds for tuner in tuners)
    tried = f"{sum(len(tuner.tried) for tuner in tuners)} schedules"
    return tried if total == math.inf else f"{tried}, the best kernels take {1e3 * total:.3g} ms"
