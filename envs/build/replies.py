"""GraphBuild-v1 for whole answers: a goal becomes a prompt, and a reply in Relay text a reward."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, overload

import gymnasium

from relay_gym.compilers.runtime.tasks import CompilerError, Limits
from relay_gym.core.errors import Error, UsageError, whole_number
from relay_gym.envs.answers import Grade as Grade
from relay_gym.envs.answers import TextForm
from relay_gym.envs.build import GoalBuildEnv
from relay_gym.envs.build.goals import Effect, Goal, get_level
from relay_gym.envs.build.passes_explained import EXPLANATIONS, UNKNOWN
from relay_gym.envs.written_programs import fenced, last_program, signature
from relay_gym.graph.construction import get_vocabulary
from relay_gym.graph.continuing import continued
from relay_gym.graph.ir import Graph
from relay_gym.graph.operators import OPERATORS
from relay_gym.graph.text import parse, to_relay
from relay_gym.graph.text.printer import listing

_LIMITS = Limits(seconds=20)
_PROMPT = """Extend this Relay program so that TVM's passes, each run alone, treat it as follows.
{goal}
A pass rewrites an operation if it replaces or removes it, or changes its operands.
{passes}

{program}

Answer with the whole program: its operations as they are, and at most {budget} more. Each new \
one takes an input or a result. Results that nothing uses are outputs. A new argument is a \
weight. A new constant is a number such as 2f, or a tensor with an unused index, such as \
meta[relay.Constant][9] /* ty=Tensor[(2, 3), float32] */.
Operators, with their defaults: {signatures}.
Other operators: {others}."""

Problem = Mapping[str, Any]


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
    problem = {**goal.as_dict(), "start": to_relay(inner.graph), "budget": budget}
    return {"prompt": _prompt(inner), **problem}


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


def _prompt(env: GoalBuildEnv) -> str:
    goal, explained = env.goal, {name: EXPLANATIONS.get(name, UNKNOWN) for name in env.goal.passes}
    needed = {op for _, op in goal.wanted} | {x for e in explained.values() for x in e.operators}
    offered = get_level(env.settings["level"]).operators or OPERATORS.keys() & env.action_names
    return _PROMPT.format(
        goal="\n".join(
            f"- {name} {verb} rewrite an operation {op}."
            for verb, part in (("must", goal.wanted), ("must not", goal.avoid))
            for name, op in part
        ),
        passes="\n".join(f"{name} looks for {e.looks_for}." for name, e in explained.items()),
        program=fenced(listing(env.graph)[0]),
        budget=env.operations_left,
        signatures="; ".join(map(signature, sorted(needed))),
        others=", ".join(sorted({*offered} - needed)),
    )


def _grade(goal: Goal, start: Graph, budget: int, reply: str, opset: Any = "all-v1") -> Grade:
    try:
        graph = continued(start, last_program(reply), budget, get_vocabulary(opset))
    except Error as error:
        return Grade(0.0, f"{error!s:.300}")
    try:
        found = goal.found_in(graph, limits=_LIMITS)
    except CompilerError as error:
        return Grade(0.0, f"TVM failed on the program: {error!s:.300}")
    if goal.is_met(found):
        return Grade(1.0, "the goal is met")
    return Grade(goal.progress(found), "; ".join(_faults(goal, graph, found)))


def _faults(goal: Goal, graph: Graph, found: frozenset[Effect]) -> Iterator[str]:
    """An operation is told with its operands' operators, since the reply has its own names."""

    def operations(op: str) -> list[str]:
        def source(id_: int, kind: str) -> str:
            return graph.producers[id_].op if kind == "result" else kind

        nodes = [node for node in graph.nodes if node.op == op]
        return [f"{op}({', '.join(source(v.id, v.kind) for v in n.inputs)})" for n in nodes]

    for name, op in goal.wanted + goal.avoid:
        hint = f"it looks for {EXPLANATIONS.get(name, UNKNOWN).looks_for}"
        if (name, op) in goal.avoid and (name, op) in found:
            yield f"{name} should not rewrite {' or '.join(operations(op))}: {hint}"
        elif (name, op) in goal.wanted and (name, op) not in found:
            which = " or ".join(operations(op)) or f"{op}, which the program lacks"
            yield f"{name} does not rewrite {which}: {hint}"


def _answer(env: GoalBuildEnv) -> str:
    """Without the types of results, which nobody needs to write."""
    return fenced(to_relay(env.graph).partition("\n")[2].partition("#[metadata]")[0])


def _grade_episode(env: GoalBuildEnv, reply: str) -> Grade:
    if (env.settings["reward"], env.settings["backend"]) != ("progress", "relax"):
        raise UsageError("a whole answer is graded with the default reward and back end")
    return _grade(env.goal, env.graph, env.operations_left, reply, env.settings["opset"])


TEXT = TextForm(_prompt, _grade_episode, _answer, solved=1)
