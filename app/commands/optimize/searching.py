"""From a program at each size to its winner: rewrite it, search, and measure the result."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from relay_gym.agents import search as searches
from relay_gym.agents.tuning.advisors import advisor_for, usual
from relay_gym.agents.tuning.search import finished, guide_of, tune
from relay_gym.commands._shared import progress, say
from relay_gym.commands.optimize.methods import Method
from relay_gym.commands.optimize.programs import Program, cheaper
from relay_gym.commands.optimize.sharing import Sharing, packings
from relay_gym.compilers.backends.plans import Plan
from relay_gym.compilers.tuning.decisions import Values
from relay_gym.compilers.tuning.libraries import Size, export
from relay_gym.compilers.tuning.measurer import DEFAULT, Borrowed, Measurement, usable_threads
from relay_gym.compilers.tuning.state import Guide, State
from relay_gym.envs.optimize import Optimize, OptimizeEnv

_SECONDS_TO_REWRITE = 0.4
_SHARE_TO_REWRITE = 0.03
_SECONDS_TO_CONFIRM = 2.0
_CLEAR_WIN = 0.95


class Winner(NamedTuple):
    program: Program
    env: Optimize
    """It has played the best episode on that program."""
    result: Measurement
    default: Measurement
    """Both are by the user's own graph, even if the program is rewritten."""


@dataclasses.dataclass
class Searcher:
    method: Method
    target: str
    wanted_threads: int | None
    exact: bool
    seed: int
    stop: Callable[[], bool]
    exports: bool
    sharing: dict[Hashable, Values] | None = None
    """With several sizes, the packings of the weights so far."""

    def winners(self, programs: Sequence[Program], seconds: float) -> list[Winner]:
        """One for each size, or only that of the first size that fails its check.

        The largest size goes first, and settles the form of the weights for the others.
        """
        self.sharing = {} if len(programs) > 1 else None
        found, rewrites = {}, not self.exact and self.method.kind is not OptimizeEnv
        for program in sorted(programs, key=lambda p: -sum(v.size for v in p.graph.inputs)):
            winner = found[program.size] = self._winner(program, seconds / len(programs), rewrites)
            if winner.result.verdict != "ok":
                return [winner]
            rewrites = bool(winner.program.rewrites)
            if self.sharing is not None:
                self.sharing = packings(winner.env.draft) | self.sharing
        return [found[program.size] for program in programs]

    def _winner(self, program: Program, seconds: float, rewrites: bool) -> Winner:
        env, title = self._environment(program), f"searching {program.size}".rstrip()
        aside = _SHARE_TO_REWRITE * seconds * rewrites
        left = seconds - aside
        with ThreadPoolExecutor(2) as threads:
            threads.submit(env.draft.measurer.check, DEFAULT, env.patience)  # It takes longest.
            other = cheaper(program, _SECONDS_TO_REWRITE + aside, self.seed) if rewrites else None
            if other and self._is_faster(rival := self._environment(other), env):
                best, left = self._search(rival, left, title), 0
                plan = Borrowed(best.draft.space, best.draft.plan)
                result, default = self._measured(env, plan, seconds)
                if result.verdict == "ok":
                    return Winner(other, best, result, default)
            if self.exports and not left and self.sharing is None:
                first = env.draft.follow(self._advice(env)["guide"])
                threads.submit(_export_early, program, first)
            best = self._search(env, left, title)
        result, default = self._measured(env, best.draft.plan, left)
        if result.speedup < 1 and default.verdict == "ok" and self.method.starts_from_tvm:
            taken = result.baseline_seconds
            best, result = finished(env), default._replace(seconds=taken, baseline_seconds=taken)
        return Winner(program, best, result, default)

    @functools.cached_property
    def _threads(self) -> int:
        most = usable_threads()
        if self.wanted_threads and self.wanted_threads > most:
            say(f"notice: TVM can run only {most} threads here, so the program is made for those")
        return min(self.wanted_threads or most, most)

    def _environment(self, program: Program) -> Optimize:
        own: dict[str, Any] = {"target": self.target, "exact": self.exact, "threads": self._threads}
        env = self.method.kind(program.benchmark or program.graph, **self.method.options, **own)
        env.reset(seed=self.seed)
        return env

    def _is_faster(self, rival: Optimize, env: Optimize) -> bool:
        """Whether the first plan for a rewritten program passes the original's check, and wins."""
        measurer = env.draft.measurer
        ours, theirs = (e.draft.follow(self._advice(e)["guide"]).plan for e in (env, rival))
        if measurer.check(borrowed := Borrowed(rival.draft.space, theirs)).verdict != "ok":
            return False
        before, after = measurer.time_plans([ours, borrowed])
        return after < _CLEAR_WIN * before

    def _advice(self, env: Optimize) -> dict[str, Any]:
        """The arguments of `tune` that say which choices to try."""
        model, policy = self.method.model, self.method.policy
        guide: Guide = functools.partial(usual, model=model)
        if policy:
            from relay_gym.agents.learning.networks import NetworkAgent

            guide = guide_of(NetworkAgent(policy.network), env)
        if self.sharing is None:
            return {"guide": guide, "model": model}
        advisor = Sharing(
            env.draft.follow(guide), self.sharing, advisor_for(env.draft.space, model)
        )
        return {"guide": advisor.guide(guide), "advisor": advisor, "whole_programs": False}

    def _search(self, env: Optimize, seconds: float, title: str) -> Optimize:
        search, policy, start = self.method.search, self.method.policy, time.monotonic()
        with progress(title, seconds or None) as update:

            def report(status: str) -> None:
                update(time.monotonic() - start, status)

            def report_and_stop() -> bool:
                report(f"{search} search")
                return self.stop()

            limits: dict[str, Any] = {"seconds": seconds, "seed": self.seed}
            if search == "guided":
                return tune(env, report=report, stop=self.stop, **limits, **self._advice(env))
            if policy:
                limits["prior"] = lambda observation, mask: policy.logits([observation])[0]
            limits["observation"], _ = env.reset(seed=self.seed)
            method = getattr(searches, f"{search}_search")
            best: Optimize = method(env, stop=report_and_stop, **limits).env
            return finished(best)

    def _measured(
        self, env: Optimize, plan: Plan | Borrowed, seconds: float
    ) -> tuple[Measurement, Measurement]:
        """The plan and the default. A search of some `seconds` favours lucky timings."""
        measurer = env.draft.measurer
        if seconds and not self.stop():
            say("Measuring the winner again.")
            seconds = min(_SECONDS_TO_CONFIRM, 0.5 + seconds / 40)
            result = measurer.measure_again(plan, seconds, env.patience)
        else:
            result = measurer.measure(plan, DEFAULT, env.patience)
        return result, measurer.check(DEFAULT, env.patience)


def _export_early(program: Program, first: State) -> None:
    """With no time to search, the first plan wins. It is exported while it is checked."""
    first.space.build(first.plan)
    export([Size(program.dims, first, program.demands)])
