"""GraphBuild's goals and choices in words."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from relay_gym.envs.build.goals import Effect, Goal
from relay_gym.envs.scene import Option
from relay_gym.graph.choices import Choice, New
from relay_gym.graph.construction import Construction
from relay_gym.graph.ir import Value
from relay_gym.graph.operators import Operator

_MOST_LINES = 8
"""A longer goal gets a line for each pass, and not for each effect."""
_AIMS = {
    "validity": "well-typed operations",
    "diversity": "each operator configuration and pair of operators that is new to the graph",
    "passes": "each of TVM's passes that rewrites the graph",
    "coverage": "passes, operators and dtypes that recent graphs lacked",
    "compile": "a graph that TVM compiles and runs correctly",
    "compile_time": "a graph that is slow to compile for its size",
    "faults": "a graph on which TVM fails",
    "blocks": "the basic blocks of TVM's own code that compiling the graph reaches",
}
_QUESTIONS = {
    "operator": "the next operator",
    "main": "its main operand",
    "operand": "its next operand",
    "pass": "the next pass to compile it with",
}


def aim(weights: Mapping[Any, float]) -> str:
    """What an episode without a goal pays for."""
    terms = (
        _AIMS.get(term, f"the reward {getattr(term, '__name__', term)}")
        + f" (times {weight:g})" * (weight != 1)
        for term, weight in weights.items()
    )
    return f"Add operations to the program. You are paid for {', and for '.join(terms)}."


def goal_text(goal: Goal, effects: frozenset[Effect] | None = None) -> str:
    """`effects` are the graph's, if they are known."""
    lines = ["Add operations so that TVM's passes, each tried alone, treat the program like this:"]
    for verb, part in ("must", goal.wanted), ("must not", goal.avoid):
        if len(part) > _MOST_LINES:
            lines += _by_pass(verb, part, effects or frozenset())
            continue
        for name, op in part:
            now = "" if effects is None else f" (it does{' not' * ((name, op) not in effects)} now)"
            lines.append(f"- {name} {verb} rewrite an operation {op}{now}")
    return "\n".join(lines)


def _by_pass(verb: str, part: Sequence[Effect], effects: frozenset[Effect]) -> Iterator[str]:
    for name in dict(part):
        ops = (op + " (it does)" * ((name, op) in effects) for other, op in part if other == name)
        yield f"- {name} {verb} rewrite {', '.join(ops)}"


def question(construction: Construction, choice: Choice, names: Mapping[int, str]) -> str:
    asked = f"Choose {_QUESTIONS.get(choice.name, choice.name)}."
    if construction.choice is None:
        return asked
    if construction.operator is not None:
        taken = ", ".join(_word(each, names) for each in construction.taken) or "nothing"
        asked = f"You are adding {construction.operator.name}, and have chosen {taken}. {asked}"
    return f"Operations left: {construction.ops_left}. {asked}"


def option(action: int, meaning: Any, names: Mapping[int, str]) -> Option:
    note = str(meaning.type) if isinstance(meaning, Value) else ""
    return Option(action, _word(meaning, names), note)


def _word(meaning: Any, names: Mapping[int, str]) -> str:
    if isinstance(meaning, Value):
        return names.get(meaning.id, f"constant {meaning.id}")
    if isinstance(meaning, New):
        return f"new {meaning.value}"
    return meaning.name if isinstance(meaning, Operator) else str(meaning) or "default"
