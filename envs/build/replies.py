"""GraphBuild-v1 for whole answers: a goal becomes a prompt, and a reply in Relay text a reward."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, overload

import gymnasium

from relay_gym.compilers.backends.running import effects
from relay_gym.compilers.runtime.tasks import CompilerError, Limits
from relay_gym.core.errors import Error, Notice, UsageError, whole_number
from relay_gym.envs.build.goal_env import GoalBuildEnv
from relay_gym.envs.build.goals import Effect, Goal
from relay_gym.envs.build.wording import goal_text
from relay_gym.graph.construction import get_vocabulary
from relay_gym.graph.continuing import continued
from relay_gym.graph.ir import Graph
from relay_gym.graph.text import parse, to_relay
from relay_gym.graph.text.printer import listing
from relay_gym.graph.text.reader import read_graph

MAX_REPLY = 100_000
"""Characters."""

_MAX_STEPS = 20_000
_LIMITS = Limits(seconds=20)
_FENCE = re.compile(r"```|~~~")
_PROGRAM = re.compile(r"\bdef\s+@|\bfn\s*\(")

_PROMPT = """{goal}

```relay
{program}
```

Answer with the whole Relay program: all of its operations as they are, and at most {budget} more.
Each new operation takes an input or a result. A new argument is a weight. A new constant is a
number such as 2f, or a tensor with an unused index, such as
meta[relay.Constant][9] /* ty=Tensor[(2, 3), float32] */."""

Problem = Mapping[str, Any]


class Grade(NamedTuple):
    reward: float
    reason: str


def pose(env: gymnasium.Env[Any, Any]) -> dict[str, Any]:
    """The goal of an episode that has just been reset, as JSON values.

    It has `wanted` and `avoid`, the program to `start` from, the `budget`, and a `prompt`.
    """
    inner = env.unwrapped
    if not isinstance(inner, GoalBuildEnv):
        raise UsageError(f"only relay_gym/GraphBuild-v1 has goals to pose, not {inner}")
    if inner.state.actions:
        raise UsageError("a goal is posed before the episode's first step")
    goal, budget = inner.goal, inner.operations_left
    prompt = _PROMPT.format(goal=goal_text(goal), program=listing(inner.graph)[0], budget=budget)
    return {"prompt": prompt, **goal.as_dict(), "start": to_relay(inner.graph), "budget": budget}


@overload
def grade(goal: Problem, reply: str) -> Grade: ...
@overload
def grade(goal: Problem | Sequence[Problem], reply: list[str] | tuple[str, ...]) -> list[Grade]: ...
def grade(goal: Any, reply: Any) -> Grade | list[Grade]:
    """What an episode that built the reply's program would return, and why.

    `goal` comes from `pose`. A list of replies takes one goal, or a list with one for each.
    A reply is only ever parsed. One that is unreadable or breaks a rule gets 0.
    """
    if isinstance(reply, str):
        return _grade(*_unpack(goal), reply)
    if not isinstance(reply, list | tuple) or not all(isinstance(each, str) for each in reply):
        raise UsageError(f"a reply is text, and a batch a list of texts, not {reply!r:.80}")
    goals = goal if isinstance(goal, list | tuple) else [goal] * len(reply)
    if len(goals) != len(reply):
        raise UsageError(f"there are {len(goals)} goals and {len(reply)} replies")
    return list(map(grade, goals, reply))


def _unpack(problem: Any) -> tuple[Goal, Graph, int]:
    if not (isinstance(problem, Mapping) and {"wanted", "start", "budget"} <= problem.keys()):
        raise UsageError(
            f"a goal needs its wanted effects, start and budget, as pose(env) gives them:"
            f" not {problem!r:.80}"
        )
    goal = Goal.of({"wanted": problem["wanted"], "avoid": problem.get("avoid", ())})
    return goal, parse(problem["start"]), whole_number("the budget", problem["budget"], 1)


def _grade(goal: Goal, start: Graph, budget: int, reply: str) -> Grade:
    try:
        graph = continued(start, _read(reply), budget, get_vocabulary("all-v1"))
    except Error as error:
        return Grade(0.0, f"{error!s:.300}")
    operators = {node.op for node in graph.nodes}
    passes = sorted({name for name, op in goal.wanted + goal.avoid if op in operators})
    try:
        found = frozenset(effects(graph, "relax", passes, _LIMITS) if passes else ())
    except CompilerError as error:
        return Grade(0.0, f"TVM failed on the program: {error!s:.300}")
    if goal.is_met(found):
        return Grade(1.0, "the goal is met")
    faults = _clauses("does not rewrite", [e for e in goal.wanted if e not in found])
    faults += _clauses("should not rewrite", [e for e in goal.avoid if e in found])
    return Grade(goal.progress(found), "; ".join(faults))


def _read(reply: str) -> Graph:
    """The last program in a reply, without the words around it."""
    if len(reply) > MAX_REPLY:
        raise UsageError(f"the reply has {len(reply):,} characters, and the limit is {MAX_REPLY:,}")
    parts = _FENCE.split(reply)
    found = [part for part in parts[1::2] if _PROGRAM.search(part)] or parts[::2]
    for part in reversed(found):
        if begin := _PROGRAM.search(part):
            with warnings.catch_warnings(action="ignore", category=Notice):
                text = part[begin.start() : part.rfind("}") + 1 or None]
                return read_graph(text, max_steps=_MAX_STEPS)
    raise UsageError("the reply holds no program that begins with def @main")


def _clauses(verb: str, some: Sequence[Effect]) -> list[str]:
    return [f"{name} {verb} {op}" for name, op in some]
