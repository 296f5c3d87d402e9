"""Agents play the same episodes, under the same budget, with the answers sealed."""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import time
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any

from relay_gym.agents.episodes import Player, Start, dataset_for, held_out, make_env
from relay_gym.agents.learning.rollouts import one_by_one, play
from relay_gym.agents.loading import Source, blaming
from relay_gym.agents.recipe import Listener
from relay_gym.agents.scoring.journal import Journal
from relay_gym.agents.scoring.parallel import in_processes
from relay_gym.agents.scoring.summary import Episode, Score, summarise
from relay_gym.agents.tasks import get_task
from relay_gym.compilers.runtime.calls import counted_calls
from relay_gym.compilers.runtime.pool import current_pool
from relay_gym.core.errors import BudgetSpent, whole_number
from relay_gym.core.storage import PathLike
from relay_gym.envs.base import MaskedEnv, all_sealed
from relay_gym.wrappers.forking import Env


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
    listener: Listener = lambda done, status: None,
    on_score: Callable[[Score], None] = lambda score: None,
    on_episode: Callable[[str, Env, Episode], None] | None = None,
) -> list[Score]:
    """Play each agent on the same episodes of `split`.

    An agent is what `load_agent` takes, and a mapping gives each a label. `max_calls` limits the
    calls of TVM in an episode. `out` gets a line for each episode, and what it holds is not played
    again. `listener` hears the share done, and `on_score` each row as it is ready. `on_episode` is
    shown the environment after each episode, which all run in this process then.
    """
    task = get_task(env)
    benchmarks = dataset_for(task, options, benchmarks)
    max_calls = None if max_calls is None else whole_number("max_calls", max_calls, 0)
    with make_env(task, split, options) as made, Journal(out) as journal:
        starts = held_out(split, episodes, seed, benchmarks)
        if isinstance(inner := made.unwrapped, MaskedEnv):
            inner.sealed = inner.is_scored = True
        starts[0].rollout(made)
        players = [Player(name, agent, made, seed) for name, agent in _labelled(agents)]
        settings = {"env_id": task.env_id, "options": options or {}, "split": split, "seed": seed}
        settings |= {"benchmarks": benchmarks, "max_calls": max_calls}
        versions = _versions(made)
        pages = [journal.page(each.name, settings, versions, each.digest()) for each in players]
        scores: list[Score] = []
        first: list[Episode] | None = None
        for number, (player, page) in enumerate(zip(players, pages, strict=True)):
            left = [start for start in starts if start.seed not in page.episodes]
            playing = _play_all(made, player, left, max_calls, here=on_episode is not None)
            with contextlib.closing(playing):
                for done, episode in enumerate(playing, episodes - len(left) + 1):
                    page.add(episode)
                    listener((number + done / episodes) / len(players), f"playing {player.name}")
                    if on_episode:
                        on_episode(player.name, made, episode)
            played = [page.episodes[start.seed] for start in starts]
            scores.append(summarise(player.name, played, first))
            first = first or played
            on_score(scores[-1])
    return scores


def _labelled(agents: Iterable[Source] | Mapping[str, Source]) -> list[tuple[str, Source]]:
    if isinstance(agents, Mapping):
        return [*agents.items()]
    listed = [agents] if isinstance(agents, str | os.PathLike) else agents
    return [(getattr(each, "__name__", str(each)), each) for each in listed]


def _versions(env: Env) -> dict[str, str]:
    """Asking an environment for its compiler also starts that, so that no agent pays for it."""
    toolchain = env.unwrapped.state.toolchain if isinstance(env.unwrapped, MaskedEnv) else ""
    version = importlib.metadata.version
    return {"relay_gym": version("relay-gym"), "tvm": toolchain or version("apache-tvm")}


def _play_all(
    env: Env, player: Player, starts: Sequence[Start], max_calls: int | None, here: bool
) -> Generator[Episode, None, None]:
    """The episodes, as they end. A reward that measures time needs the machine to itself."""

    def play_one(start: Start) -> Episode:
        return _play(env, player, start, max_calls)

    inner = env.unwrapped
    is_timed = isinstance(inner, MaskedEnv) and bool(inner.reward_tolerance or inner.reward_margin)
    count = 1 if here or is_timed or not player.can_be_copied else current_pool().size
    yield from in_processes(play_one, starts, count)


def _play(env: Env, player: Player, start: Start, max_calls: int | None) -> Episode:
    """An episode that passes its budget ends there, with what it has earned."""
    rollout, began = start.rollout(env), time.perf_counter()
    with (
        all_sealed(),
        counted_calls(max_calls) as calls,
        contextlib.suppress(BudgetSpent),
        blaming("the environment"),
    ):
        player.begin(start)
        play(one_by_one(player), [rollout])
    info, benchmark = rollout.info, str(start.benchmark or rollout.info.get("benchmark", ""))
    has_goal = "goal" in info or "success" in info
    return Episode(
        seed=start.seed,
        benchmark=benchmark,
        group=str(info.get("group", benchmark)),
        actions=[move.action for move in rollout.moves],
        total=rollout.total,
        success=rollout.is_over and bool(info.get("success")) if has_goal else None,
        share_met=_number(info.get("share_met")),
        best_known=_number(info.get("best_known")),
        out_of_calls=not rollout.is_over,
        compiler_calls=calls.count,
        seconds=time.perf_counter() - began,
    )


def _number(value: Any) -> float | None:
    return None if value is None else float(value)
