"""Agents play the same episodes, under the same budget, with the answers sealed."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from relay_gym.agents.episodes import Player, Setup, Start
from relay_gym.agents.language.endpoints import Endpoint
from relay_gym.agents.loading import Source, name_of
from relay_gym.agents.recipe import Listener
from relay_gym.agents.scoring.journal import Journal, Page
from relay_gym.agents.scoring.playing import Episodes, chat_all, play_all
from relay_gym.agents.scoring.summary import Episode, Score, summarise
from relay_gym.compilers.runtime.calls import counted_calls
from relay_gym.core.errors import BudgetSpent, UsageError, whole_number
from relay_gym.core.storage import PathLike
from relay_gym.envs.base import MaskedEnv, all_sealed
from relay_gym.wrappers.forking import Env

_CHAT = "chat:"


def score(
    env: str,
    agents: Iterable[Source] | Mapping[str, Source],
    episodes: int = 100,
    seed: int = 0,
    *,
    split: str = "test",
    options: Mapping[str, Any] | None = None,
    benchmarks: str | None = None,
    max_calls: int | None = None,
    out: PathLike | None = None,
    endpoint: Endpoint | str | None = None,
    listener: Listener = lambda done, status: None,
    on_score: Callable[[Score], None] = lambda score: None,
    on_episode: Callable[[str, Env, Episode], None] | None = None,
) -> list[Score]:
    """Play each agent on the same episodes of `split`.

    An agent is what `load_agent` takes, or "chat:MODEL" for a language model at `endpoint`. A
    mapping gives each a label. `max_calls` limits the calls of TVM in an episode. `out` gets a line
    for each episode, and what it holds is not played again. `listener` hears the share done, and
    `on_score` each row as it is ready. `on_episode` is shown the environment after each episode,
    which all run in this process then.
    """
    setup = Setup.of(env, options, split, seed, benchmarks)
    max_calls = None if max_calls is None else whole_number("max_calls", max_calls, 0)
    server = Endpoint(endpoint) if isinstance(endpoint, str) else endpoint
    settings = setup._asdict() | {"max_calls": max_calls}
    labelled = _labelled(agents)
    for name, agent in labelled if out is not None else ():
        if any(name == label and agent != other for label, other in labelled):
            raise UsageError(
                f"two agents are named {name}, and {out} would mix them up: give each a label"
            )

    def enter(name: str, agent: Source) -> tuple[str, Page, Callable[[Sequence[Start]], Episodes]]:
        """Every agent is loaded before any plays, so that a bad one costs no time."""
        if not (isinstance(agent, str) and agent.startswith(_CHAT)):
            player, calls = _made_within(max_calls, name, agent, made, seed)
            page = journal.page(name, settings, made, player.digest())
            spent, here = {starts[0].seed: calls}, on_episode is not None
            return name, page, lambda left: play_all(made, player, left, max_calls, spent, here)
        if server is None or not (model := agent.removeprefix(_CHAT)):
            raise UsageError("a language model needs --agent chat:MODEL and --endpoint URL")
        asked = {"model": model, "turns": server.turns, "request": server.request}
        page = journal.page(name, settings | asked, made, "")
        return (
            name,
            page,
            lambda left: chat_all(
                lambda: _sealed(setup.make_env()), server, model, left, max_calls
            ),
        )

    with setup.opened(episodes) as (made, starts), Journal(out) as journal:
        _sealed(made)
        entries = [enter(*each) for each in labelled]
        scores: list[Score] = []
        first: list[Episode] | None = None
        for number, (name, page, play) in enumerate(entries):
            left = [start for start in starts if start.seed not in page.episodes]
            with contextlib.closing(play(left)) as playing:
                for done, episode in enumerate(playing, episodes - len(left) + 1):
                    page.add(episode)
                    listener((number + done / episodes) / len(entries), f"playing {name}")
                    if on_episode:
                        on_episode(name, made, episode)
            played = [page.episodes[start.seed] for start in starts]
            scores.append(summarise(name, played, first))
            first = first or played
            on_score(scores[-1])
    return scores


def _labelled(agents: Iterable[Source] | Mapping[str, Source]) -> list[tuple[str, Source]]:
    if isinstance(agents, Mapping):
        return [*agents.items()]
    listed = [agents] if isinstance(agents, str | os.PathLike) else agents
    return [(name_of(each), each) for each in listed]


def _sealed(env: Env) -> Env:
    if isinstance(inner := env.unwrapped, MaskedEnv):
        inner.sealed = inner.is_scored = True
    return env


def _made_within(
    max_calls: int | None, name: str, agent: Source, env: Env, seed: int
) -> tuple[Player, int]:
    """The player, and the calls that making it took. They count for the episode that it saw."""
    try:
        with all_sealed(), counted_calls(max_calls) as calls:
            player = Player(name, agent, env, seed)
    except BudgetSpent:
        raise UsageError(f"making the agent {name} takes more than {max_calls} calls") from None
    return player, 0 if player.is_built_in else calls.count
