"""Optimize for whole answers: a plan, as `State.describe` writes it, is read back into actions."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator, Sequence
from typing import Any

from relay_gym.compilers.tuning.decisions import KEEP, Action
from relay_gym.compilers.tuning.state import State, label
from relay_gym.core.errors import UsageError, unknown
from relay_gym.envs.answers import Grade, TextForm, without_thoughts
from relay_gym.envs.optimize.env import FAULT_REWARD, Optimize
from relay_gym.envs.scene import plain
from relay_gym.envs.written_programs import fenced
from relay_gym.graph.text.printer import listing

_START = re.compile(r"^\s*passes *:", re.MULTILINE | re.IGNORECASE)
_LIST = re.compile(r"(passes|uses|stored) *:(.*)", re.IGNORECASE)
_LAYOUT = re.compile(r"(?:(\d{1,4}) x )?(keep|channels: ?\w+)")
_KERNEL = re.compile(r"(?:\d+ x )?([^\[]+\[[^\]]*\]) *:(.*)")
_KERNELS_TOLD = 16
_FIGURES = "ms", "speedup", "kernels", "model_ms", "model"

_MEANINGS = {
    "algorithm": "direct has vectors along the columns, and transposed along the rows",
    "lanes": "the floats in a vector",
    "vectors": "the width of the tile that is summed in registers",
    "rows": "its height",
    "split": "what the threads share out",
    "block": "the tiles of rows that meet all columns before the next do, or 0 for all",
    "pieces": "the parts into which the sum is cut",
    "unroll": "the turns of the innermost loop that are written out",
    "prefetch": "whether the next weights are fetched early",
    "pack": "whether the right operand is copied into panels",
}
_PROMPT = """{aim} The machine is {machine}.

{program}

Answer with a whole plan in the form of this one, which follows rules of thumb:

```
{plan}
```

- `passes:` names TVM's passes to run first, or none. There are: {passes}.
{uses}- A line such as `2 x channels:{layout}` gives the next two kernels that make images a \
layout with the channels last, or in blocks of that size, and `1 x keep` leaves one as it is. \
There are: {layouts}.
- Each further line schedules one distinct kernel. A kernel that you leave out {left_out}. \
A choice that you leave out follows the rules of thumb.{meanings}

Earlier choices decide the later options. Along the plan above they are:
{options}"""
_USES = """- `uses:` turns on our own kernels (`kernels`), the joining of neighbours into them, \
`fast_math`, and schedules for the `rest`. There are: {}.
"""
_STORED = """- `uses:` may turn on `fast_math`, and schedules for the `rest`, if any is left to TVM.
- `stored:` names the values that go to memory. Any other is computed by each kernel that reads \
it, if it can be. Storing other values makes other kernels: leave out the lines of those.
"""


def actions_of(start: State, text: str) -> list[Action]:
    """The actions from `start` to the last plan in a text, or an error that says why not."""
    lists, layouts, schedules = _read(text)
    state = start
    for name in lists["passes"]:
        is_idle = name in state.tried
        state = state if is_idle else state.choose(_option(state, "pass", name))
    for name in sorted({*lists["uses"]}, key=lambda name: name != "kernels"):
        state = state.choose(_option(state, "use", name))
    state = state.choose(KEEP) if state.phase == "graph" else state
    state = _past_the_edges(state, lists.get("stored"))
    while state.phase == "channels":
        layout = layouts[state.position] if state.position < len(layouts) else str(KEEP)
        state = state.choose(KEEP if layout == str(KEEP) else _option(state, *layout.split(":")))
    labels = [plain(label(kernel)) for kernel in state.kernels]
    for name in schedules.keys() - {*labels}:
        raise unknown("kernel", name, [*map(label, state.kernels)] or ["none"])
    left_out: dict[str, str] | None = {} if state.space.edge_choices else None
    lines = [schedules[name].popleft() if schedules[name] else left_out for name in labels]
    while state.phase != "done":
        state = state.choose(_next_choice(state, lines[state.position]))
    return [*state.actions[len(start.actions) :]]


def _past_the_edges(state: State, stored: list[str] | None) -> State:
    """With no list, by the rules of thumb."""
    names = {f"%{name.removeprefix('%')}" for name in stored or ()}
    count = len(state.space.graph_of(state.plan).nodes)
    for name in sorted(names - {f"%{number}" for number in range(count)}):
        raise UsageError(f"{name:.60} cannot be stored. There are %0 to %{count - 1}")
    while state.phase == "edge":
        wanted = KEEP if state.key in names else state.options[-1]
        state = state.choose(state.first_choice(State.heuristic) if stored is None else wanted)
    return state


def _read(
    text: str,
) -> tuple[dict[str, list[str]], list[str], dict[str, collections.deque[dict[str, str] | None]]]:
    """The lists of names, a layout for each image, and the choices for each kernel."""
    text = without_thoughts(text, _START.search)
    if not (starts := [found.start() for found in _START.finditer(text)]):
        raise UsageError("the reply holds no plan that begins with the line passes:")
    lists: dict[str, list[str]] = collections.defaultdict(list)
    layouts: list[str] = []
    schedules: dict[str, Any] = collections.defaultdict(collections.deque)
    for line in filter(None, map(str.strip, text[starts[-1] :].splitlines())):
        if found := _LIST.fullmatch(line):
            names = re.findall(r"[^\s,]+", found[2])
            lists[found[1].lower()] += [name for name in names if name != "none"]
        elif found := _LAYOUT.fullmatch(line):
            layouts += [found[2]] * int(found[1] or 1)
        elif found := _KERNEL.fullmatch(line):
            choices = dict(re.findall(r"(\w+): ?([^\s,]+)", found[2]))
            schedules[plain(found[1])].append(None if "unscheduled" in found[2] else choices)
        else:
            break
    return lists, layouts, schedules


def _next_choice(state: State, choices: dict[str, str] | None) -> Action:
    names = state.space.decisions.names
    if choices is None:
        return KEEP
    for name in choices.keys() - {*names}:
        raise unknown("choice", name, names)
    plainest = state.space.plainest(state.kernel, state.values) or ()
    if KEEP in state.options and choices and choices == dict(zip(names, map(str, plainest))):  # noqa: B905
        return KEEP
    if state.decision in choices:
        return _option(state, state.decision, choices[state.decision])
    return state.first_choice(State.heuristic)


def _option(state: State, decision: str, value: str) -> Action:
    offered = [action for action in state.options if action.decision == decision]
    for action in offered:
        if plain(str(action)) == plain(f"{decision}:{value}"):
            return action
    place = f" for {label(state.kernel)}" if state.kernel else ""
    raise UsageError(f"{decision}:{value:.60} is not allowed{place}. There are: {_values(offered)}")


def _values(actions: Sequence[Action]) -> str:
    return (
        ", ".join(str(action).partition(":")[2] for action in actions if action != KEEP) or "none"
    )


def _along_the_rules(state: State) -> Iterator[State]:
    while state.phase != "done":
        yield state
        state = state.choose(state.first_choice(State.heuristic))
    yield state


def _prompt(env: Optimize) -> str:
    space, (*states, last) = env.draft.space, _along_the_rules(env.draft)
    options = collections.defaultdict(list)
    for state in states:
        if state.phase == "kernels" and state.position < _KERNELS_TOLD:
            options[state.position].append(f"{state.decision}: {_values(state.options)}")
    layouts = [Action("channels", layout) for layout in space.layouts]
    told = [name for name in space.decisions.names if name in _MEANINGS]
    uses = _USES.format(", ".join(space.uses)) if space.uses else ""
    return _PROMPT.format(
        aim=env.scene().goal,
        machine=f"{space.machine.target}, with {env.settings['threads']} threads",
        program=fenced(listing(env.graph)[0]),
        plan=last.describe(),
        passes=", ".join(env.passes) or "none",
        uses=_STORED if space.edge_choices else uses,
        left_out="follows the rules of thumb" if space.edge_choices else "stays at its plainest",
        layout=_values(layouts[-1:]),
        layouts=_values(layouts),
        meanings="".join(f"\n  - {name}: {_MEANINGS[name]}" for name in told),
        options="\n".join(
            f"- {label(last.kernels[at])}: {'; '.join(x)}" for at, x in options.items()
        ),
    )


def _grade(env: Optimize, reply: str) -> Grade:
    try:
        actions = actions_of(env.draft, reply)
    except UsageError as error:
        return Grade(FAULT_REWARD, f"{error!s:.600}")
    _, reward, _, _, info = env.fork().multistep(env.action_names.index(str(a)) for a in actions)
    figures = (f"{name} {info[name]:.4g}" for name in _FIGURES if name in info)
    verdict = info.get("verdict"), info.get("message")
    return Grade(reward, ", ".join(filter(None, [*verdict, *figures])))


TEXT = TextForm(_prompt, _grade, lambda env: f"```\n{env.draft.describe()}\n```")
