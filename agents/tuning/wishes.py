"""A wish is a plan that holds only some choices. A guide makes the others."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Sequence

from relay_gym.compilers.backends.plans import ALL_IMAGES, Plan
from relay_gym.compilers.tuning.decisions import KEEP, Action
from relay_gym.compilers.tuning.state import Guide, State
from relay_gym.envs.optimize.estimates import estimate

Change = Callable[[Plan], Plan]

_MOST_CHANGES = 48
_CLEAR_GAIN = 0.97


def obedient(wish: Plan, guide: Guide) -> Guide:
    """With the edges, layouts and schedules of `wish`, where they apply."""
    edges, layouts, schedules = dict(wish.edges), dict(wish.layouts), dict(wish.schedules)

    def wanted(state: State) -> Action | None:
        if state.phase == "edge" and state.key in edges:
            return KEEP if edges[state.key] == "store" else state.options[-1]
        if state.phase == "channels":
            layout = layouts.get(state.key, layouts.get(ALL_IMAGES))
            return KEEP if layout == 0 else Action("channels", layout)
        schedule = state.phase == "kernels" and schedules.get(state.key)
        return Action(state.decision, schedule[len(state.values)]) if schedule else None

    def choose(state: State) -> Sequence[float]:
        action = wanted(state)
        return [a == action for a in state.options] if action in state.options else guide(state)

    return choose


def episode(start: State, wish: Plan, guide: Guide) -> State:
    """With the passes and uses of `wish` too."""
    return _past_the_graph(start, wish).follow(obedient(wish, guide))


def _past_the_graph(state: State, wish: Plan) -> State:
    uses = (Action("use", name) for name in state.space.uses if name in wish.uses)
    for action in (*(Action("pass", name) for name in wish.passes), *uses, KEEP):
        if state.phase == "graph" and action in state.options:
            state = state.choose(action)
    return state


def edge_changes(
    start: State, wish: Plan, guide: Guide, go_on: Callable[[], bool] = lambda: True
) -> list[tuple[float, Change]]:
    """Each edge decided the other way, with the estimated time over that of `wish`, least first.

    Edges that are alike, as in the layers of a model, change together.
    """

    def rough(state: State) -> Sequence[float]:
        return state.heuristic() if state.phase == "kernels" else guide(state)

    def seconds(wish: Plan) -> float:
        return estimate(start.space, episode(start, wish, rough).plan)

    state, alike = _past_the_graph(start, wish), collections.defaultdict(list)
    while state.phase == "edge":
        edge, taken = state.kernel, state.first_choice(obedient(wish, guide))
        readers = tuple(reader.call.kernel for reader in edge.after)
        alike[edge.value.size, readers].append(
            (edge.key, edge.choice if taken == KEEP else "store")
        )
        state = state.choose(taken)
    largest = sorted(alike, key=lambda kind: -kind[0] * len(alike[kind]))[:_MOST_CHANGES]
    changes, now = (functools.partial(_with_edges, alike[kind]) for kind in largest), seconds(wish)
    in_time = itertools.takewhile(lambda _: go_on(), changes)
    return sorted(((seconds(each(wish)) / now, each) for each in in_time), key=lambda x: x[0])


def by_estimate(start: State) -> Plan:
    """The heuristic's uses, and each change to its edges that the estimate clearly prefers."""
    wish = Plan(uses=start.follow(State.heuristic).plan.uses)
    while (changes := edge_changes(start, wish, State.heuristic)) and changes[0][0] < _CLEAR_GAIN:
        wish = changes[0][1](wish)
    return wish


def _with_edges(edges: Sequence[tuple[str, str]], wish: Plan) -> Plan:
    return wish._replace(edges=(*wish.edges, *edges))
