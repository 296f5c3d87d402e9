"""The rewards of GraphBuild, in rising order of cost. An episode pays only for those it uses."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from relay_gym.compilers.backends import Pipeline, get_backend
from relay_gym.compilers.backends.running import rewriting_passes
from relay_gym.compilers.coverage import blocks_reached
from relay_gym.compilers.runtime.tasks import CompilerError, Limits, Outcome, Verdict
from relay_gym.core.errors import UsageError
from relay_gym.core.registry import Registry
from relay_gym.envs.base import Info
from relay_gym.envs.build.goals import Effect, Goal
from relay_gym.graph.builder import GraphBuilder
from relay_gym.graph.construction import Construction
from relay_gym.graph.diversity import configuration
from relay_gym.graph.ir import Graph, Node

if TYPE_CHECKING:
    from relay_gym.compilers.oracle import Report

RewardFunction = Callable[[Graph], float]
RewardSpec = str | RewardFunction | Mapping[Any, float] | Iterable[tuple[Any, float]]

KNOWN_FAULT_REWARD = 0.05
RECENT_GRAPHS = 8


@dataclasses.dataclass
class RewardContext:
    """The episode as the rewards of one step see it. They may change `info` and `memory`."""

    construction: Construction
    pipeline: Pipeline
    limits: Limits
    known_faults: tuple[str, ...]
    memory: tuple[str, ...]
    """What rewards keep for later episodes."""
    cache: bool
    goal: Goal | None = None
    goal_is_given: bool = False
    """A goal that was drawn has none of its effects in the starting graph."""
    info: Info = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def graph(self) -> Graph:
        return self.construction.graph()

    @functools.cached_property
    def report(self) -> Report:
        """The oracle's report on the graph, which all rewards share."""
        from relay_gym.compilers.oracle import check

        report = check(self.graph, self.pipeline, limits=self.limits, cache=self.cache)
        self.info.update(verdict=str(report.verdict), stage=report.stage, message=report.message)
        return report

    @functools.cached_property
    def effects(self) -> frozenset[Effect]:
        """The goal's that the graph has, among others. None, if a pass crashes or hangs."""
        assert self.goal is not None
        try:
            return self.goal.found_in(self.graph, self.pipeline.backend, self.limits)
        except CompilerError as error:
            self.note_failure(error.outcome)
            return frozenset()

    def note_failure(self, outcome: Outcome) -> None:
        self.info.update(verdict=str(outcome.verdict), stage=outcome.stage, message=outcome.message)


class Reward:
    """One episode's reward. It only ever replaces its fields, so a shallow copy forks it.

    After an ill-typed operation nothing more is paid.
    """

    def __init__(self, start: RewardContext) -> None:
        pass

    def after_operation(self, context: RewardContext, node: Node) -> float:
        return 0.0

    def at_end(self, context: RewardContext) -> float:
        return 0.0


class Validity(Reward):
    """The share of `max_ops` that was built well typed."""

    def __init__(self, start: RewardContext) -> None:
        self._pay = 1 / start.construction.ops_left

    def after_operation(self, context: RewardContext, node: Node) -> float:
        return self._pay


class Novelty(Reward):
    """1 for each operator configuration, and each producer-consumer pair, new to the graph."""

    def __init__(self, start: RewardContext) -> None:
        self._seen: frozenset[Hashable] = frozenset().union(
            *(self._keys(start.construction, node) for node in start.construction.builder.nodes)
        )

    def after_operation(self, context: RewardContext, node: Node) -> float:
        new = self._keys(context.construction, node) - self._seen
        self._seen |= new
        return float(len(new))

    @staticmethod
    def _keys(construction: Construction, node: Node) -> set[Hashable]:
        producers = construction.builder.producers
        pairs = {
            (producers[value.id].op, node.op) for value in node.inputs if value.id in producers
        }
        return {(node.op, configuration(node)), *pairs}


class Passes(Reward):
    """1 for each graph optimisation that rewrites the final graph and not the starting one.

    A pass is paid as soon as it rewrites the graph so far, and taken back at the end if it no
    longer does.
    """

    def __init__(self, start: RewardContext) -> None:
        self._all = get_backend(start.pipeline.backend).rewarded_passes
        self._given = self._rewriting(start, self._all) if start.graph.nodes else frozenset()
        self.triggered = self._given

    def after_operation(self, context: RewardContext, node: Node) -> float:
        if context.construction.choice is None:  # The end is next, and tries every pass.
            return 0.0
        new = self._rewriting(context, [name for name in self._all if name not in self.triggered])
        self.triggered |= new
        return self._worth(new)

    def at_end(self, context: RewardContext) -> float:
        paid = self._worth(self.triggered - self._given)
        self.triggered = self._rewriting(context, self._all)
        context.info["passes"] = sorted(self.triggered)
        return self._worth(self.triggered - self._given) - paid

    def _worth(self, passes: frozenset[str]) -> float:
        return float(len(passes))

    @staticmethod
    def _rewriting(context: RewardContext, names: Iterable[str]) -> frozenset[str]:
        outcome = rewriting_passes(context.graph, context.pipeline.backend, names, context.limits)
        if outcome.verdict is not Verdict.OK:
            context.note_failure(outcome)
        return frozenset(outcome.value or ())


class Coverage(Passes):
    """Pays for a graph's passes, operators and dtypes, the more the fewer recent graphs had them.

    The best policy for `Passes` builds one graph over and over, which finds few faults.
    """

    _NOTE = "covered "
    """How an entry of the memory starts that lists what one graph had."""

    def __init__(self, start: RewardContext) -> None:
        super().__init__(start)
        self._recent = [entry for entry in start.memory if entry.startswith(self._NOTE)]
        self._counts = Counter(name for entry in self._recent for name in entry.split()[1:])
        self._parts: frozenset[str] = frozenset()

    def after_operation(self, context: RewardContext, node: Node) -> float:
        new = {node.op, node.dtype} - self._parts
        self._parts |= new
        return 0.5 * self._rarity(new) + super().after_operation(context, node)

    def at_end(self, context: RewardContext) -> float:
        reward = super().at_end(context)
        others = [entry for entry in context.memory if not entry.startswith(self._NOTE)]
        note = self._NOTE + " ".join(sorted(self._parts | self.triggered))
        context.memory = (*others, *[*self._recent, note][-RECENT_GRAPHS:])
        return reward

    def _worth(self, passes: frozenset[str]) -> float:
        return 4 * self._rarity(passes)

    def _rarity(self, names: Iterable[str]) -> float:
        return math.fsum(1 / (1 + self._counts[name]) for name in names)


class Success(Reward):
    """1 if the final graph meets the goal. TVM is asked once."""

    def at_end(self, context: RewardContext) -> float:
        return self._judge(context, context.effects)

    @staticmethod
    def _judge(context: RewardContext, found: frozenset[Effect]) -> float:
        goal = context.goal
        assert goal is not None
        context.info["success"] = goal.is_met(found)
        context.info["share_met"] = goal.share_met(found)
        context.info["effects"] = [list(e) for e in goal.wanted + goal.avoid if e in found]
        return float(goal.is_met(found))


class Progress(Success):
    """Each operation is paid what it adds to `Goal.progress`, and success tops the return up to 1.

    So a return depends only on the final graph, and every success beats every failure.
    """

    def __init__(self, start: RewardContext) -> None:
        self.effects = start.effects if start.graph.nodes and start.goal_is_given else frozenset()
        self._paid = 0.0

    def after_operation(self, context: RewardContext, node: Node) -> float:
        self.effects = context.effects
        return self._pay(context, 0.0)

    def at_end(self, context: RewardContext) -> float:
        return self._pay(context, self._judge(context, self.effects))

    def _pay(self, context: RewardContext, success: float) -> float:
        assert context.goal is not None
        before, self._paid = self._paid, success or context.goal.progress(self.effects)
        return self._paid - before


class Compile(Reward):
    """1 if TVM compiles and runs the graph, and the result agrees with the reference."""

    def at_end(self, context: RewardContext) -> float:
        return float(context.report.verdict is Verdict.OK)


class CompileTime(Reward):
    """Compile time for the graph's size, in units of 100 ms an operator.

    TVM's fixed cost is about that of four operators. It counts towards the size, or else the
    smallest graph would win.
    """

    def at_end(self, context: RewardContext) -> float:
        stages = context.report.seconds.items()
        seconds = sum(time for stage, time in stages if stage.startswith(("pass:", "compile")))
        context.info["compile_seconds"] = seconds
        return 10 * seconds / (len(context.graph.nodes) + 4)


class Faults(Reward):
    """1 for a kind of fault that this environment has not met, and little for one that it has."""

    def at_end(self, context: RewardContext) -> float:
        if not context.report.verdict.is_fault:
            return 0.0
        kind = context.info["fault"] = context.report.signature
        if kind in context.known_faults + context.memory:
            return KNOWN_FAULT_REWARD
        context.memory += (kind,)
        return 1.0


class Blocks(Reward):
    """1 for each thousand of TVM's basic blocks that the graph reaches and its start does not.

    Each operation is paid the change, so a return depends only on the final graph and pipeline.
    """

    MARGIN = 0.1
    """Between processes a few dozen blocks still differ."""

    def __init__(self, start: RewardContext) -> None:
        self._job = start.graph if start.graph.nodes else _smallest_kernel(), start.pipeline
        self.reached = self._given = blocks_reached(*self._job, start.limits, steady=True)
        self.gained = self.reached[:0]

    def after_operation(self, context: RewardContext, node: Node) -> float:
        return self._pay(context)

    def at_end(self, context: RewardContext) -> float:
        reward = self._pay(context)
        context.info["blocks"] = len(self.gained)
        return reward

    def _pay(self, context: RewardContext) -> float:
        before, job = len(self.gained), (context.graph, context.pipeline)
        if context.graph.nodes and job != self._job:
            self._job, self.reached = job, blocks_reached(*job, context.limits, steady=True)
            self.gained = np.setdiff1d(self.reached, self._given, assume_unique=True)
        return (len(self.gained) - before) / 1000


def _smallest_kernel() -> Graph:
    """It stands in for an empty start, so that what every build reaches is never paid."""
    builder = GraphBuilder()
    builder.call("nn.relu", builder.input("x", (1,)))
    return builder.build()


class Custom(Reward):
    """The user's function of the finished graph."""

    def __init__(self, function: RewardFunction, start: RewardContext) -> None:
        self._function = function

    def at_end(self, context: RewardContext) -> float:
        score = self._function(context.graph)
        with contextlib.suppress(TypeError):
            if math.isfinite(score):
                return float(score)
        raise UsageError(f"a reward function must return a finite number, not {score!r:.80}")


_BUILT_IN: dict[str, Callable[[RewardContext], Reward]] = {
    "validity": Validity,
    "diversity": Novelty,
    "passes": Passes,
    "coverage": Coverage,
    "compile": Compile,
    "compile_time": CompileTime,
    "faults": Faults,
    "progress": Progress,
    "success": Success,
    "blocks": Blocks,
}
REWARDS = Registry(__name__, "reward", _BUILT_IN)
SHOW_PASSES = ("passes", "coverage")
"""The rewards that fill in the observation's triggered passes."""
NEED_TVM = (*SHOW_PASSES, "compile", "compile_time", "faults", "blocks")


def kind_of(term: str | RewardFunction) -> Callable[[RewardContext], Reward]:
    return functools.partial(Custom, term) if callable(term) else REWARDS.look_up(term)


def register_reward(name: str, function: RewardFunction) -> None:
    """Name a function of the finished graph, so that runs and states can store it as a setting."""
    if not name.isidentifier():
        raise UsageError(f"a reward's name must be an identifier, not {name!r}")
    REWARDS.register(name, kind_of(function))
