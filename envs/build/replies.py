"""GraphBuild-v1 for whole answers: a goal becomes a prompt, and a reply in Relay text a reward."""

from __future__ import annotations

import contextlib
import json
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, overload

import gymnasium

from relay_gym.compilers.backends.running import effects
from relay_gym.compilers.runtime.tasks import CompilerError, Limits
from relay_gym.core.errors import Error, Notice, UsageError, whole_number
from relay_gym.envs.build import GoalBuildEnv
from relay_gym.envs.build.goals import Effect, Goal
from relay_gym.envs.build.wording import goal_text
from relay_gym.graph.construction import get_vocabulary
from relay_gym.graph.continuing import continued
from relay_gym.graph.ir import Graph
from relay_gym.graph.text import parse, to_relay
from relay_gym.graph.text.printer import listing
from relay_gym.graph.text.reader import read_graph

MAX_REPLY = 100_000
"""Characters, apart from a `<think>` block before the answer."""

_MAX_STEPS = 20_000
_LIMITS = Limits(seconds=20)
_HEAD = re.compile(
    r"\b(?:def\s+(?P<name>@[\w.]+)|fn)\s*\((?P<signature>(?>(?!def\s+@)[^{}`])*+)(?P<body>\{)?"
)
_IN_BODY = re.compile(r"//.*|/\*.*?(?:\*/|$)|[{}]|(?P<cut>```|~~~|\bdef\s+@|\Z)", re.MULTILINE)
_BLANK = re.compile(r"(?>\s|//.*)*+")
_METADATA = re.compile(r"\s*#\[metadata\]\s*")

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
    answer = reply.rpartition("</think>")[2]
    if any(_functions(answer[:MAX_REPLY])):
        reply = answer
    if len(reply) > MAX_REPLY:
        raise UsageError(f"the reply has {len(reply):,} characters, and the limit is {MAX_REPLY:,}")
    functions = list(_functions(reply))
    if not (functions := [each for each in functions if each.name] or functions):
        raise UsageError("the reply holds no program that begins with def @main")
    name, start, end = functions.pop()
    names = {name}
    for earlier in reversed(functions):  # Those that stand right before it belong to its module.
        if earlier.name in names or not _BLANK.fullmatch(reply, earlier.end, start):
            break
        names.add(earlier.name)
        start = earlier.start
    if metadata := _METADATA.match(reply, end):
        with contextlib.suppress(ValueError, RecursionError):
            end = json.JSONDecoder().raw_decode(reply, metadata.end())[1]
    with warnings.catch_warnings(action="ignore", category=Notice):
        return read_graph(reply[start:end], max_steps=_MAX_STEPS)


class _Function(NamedTuple):
    name: str | None
    start: int
    end: int


def _functions(text: str) -> Iterator[_Function]:
    """The outermost ones, whole or cut short. A mention in a sentence has no body."""
    end = 0
    while head := _HEAD.search(text, end):
        end, depth = head.end(), 1
        if head["body"] and _is_signature(head["signature"]):
            for token in _IN_BODY.finditer(text, end):
                depth += (token[0] == "{") - (token[0] == "}")
                end = token.end() if token["cut"] is None else token.start()
                if not depth or token["cut"] is not None:
                    break
            yield _Function(head["name"], head.start(), end)


def _is_signature(text: str) -> bool:
    """Whether only a type or a comment follows the bracket that closes the arguments."""
    depth = 1
    for bracket in re.finditer(r"[()]", text):
        depth += 1 if bracket[0] == "(" else -1
        if not depth:
            return text[bracket.end() :].lstrip()[:2] in ("", "->", "/*", "//")
    return False


def _clauses(verb: str, some: Sequence[Effect]) -> list[str]:
    return [f"{name} {verb} {op}" for name, op in some]
