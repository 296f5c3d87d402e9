"""The episodes of one agent: in processes for a program, and on threads for a language model."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from multiprocessing.pool import ThreadPool
from typing import Any

from relay_gym.agents.episodes import Player, Start
from relay_gym.agents.language.conversations import Conversation
from relay_gym.agents.language.endpoints import Endpoint, RequestFailed
from relay_gym.agents.learning.rollouts import Rollout, one_by_one, play
from relay_gym.agents.loading import blaming
from relay_gym.agents.scoring.parallel import in_processes
from relay_gym.agents.scoring.summary import Episode
from relay_gym.compilers.runtime.calls import counted_calls
from relay_gym.compilers.runtime.pool import current_pool
from relay_gym.core.errors import BudgetSpent
from relay_gym.envs.base import MaskedEnv, all_sealed
from relay_gym.wrappers.forking import Env

Episodes = Generator[Episode, None, None]
"""As they end."""


def play_one(
    rollout: Rollout, player: Player, start: Start, max_calls: int | None = None, spent: int = 0
) -> Episode:
    """An episode that passes its budget ends there, with what it has earned."""
    began = time.perf_counter()
    with (
        all_sealed(),
        counted_calls(max_calls) as calls,
        contextlib.suppress(BudgetSpent),
        blaming("the environment"),
    ):
        calls.count = spent
        player.begin(start)
        play(one_by_one(player), [rollout])
    return _episode(start, rollout, rollout.total, rollout.is_over, calls.count, began)


def play_all(
    env: Env,
    player: Player,
    starts: Sequence[Start],
    max_calls: int | None,
    spent: Mapping[int, int],
    here: bool,
) -> Episodes:
    """`spent` has the calls that count for an episode before it begins, by its seed."""

    def played(start: Start) -> Episode:
        return play_one(start.rollout(env), player, start, max_calls, spent.get(start.seed, 0))

    inner = env.unwrapped
    is_timed = isinstance(inner, MaskedEnv) and bool(inner.reward_tolerance or inner.reward_margin)
    count = 1 if here or is_timed or not player.can_be_copied else current_pool().size
    yield from in_processes(played, starts, count)


def chat_all(
    make_env: Callable[[], Env],
    endpoint: Endpoint,
    model: str,
    starts: Sequence[Start],
    max_calls: int | None,
) -> Episodes:
    """Only the requests overlap, so that each episode counts its own calls and is timed alone.

    After a failed request no episode begins, but those that are under way are not lost.
    """
    ours, failures = threading.Lock(), list[RequestFailed]()

    def chat(start: Start) -> Episode:
        began, calls, tokens_in, tokens_out = time.perf_counter(), 0, 0, 0
        refusal = ""
        with ours:
            talk = Conversation.of(start.rollout(make_env()), endpoint.turns)
        with talk.rollout.env, contextlib.suppress(BudgetSpent):
            while not talk.is_over:
                text, read, written, refused = endpoint.complete(model, talk.context)
                refusal = refusal or refused
                tokens_in, tokens_out = tokens_in + read, tokens_out + written
                with ours, counted_calls(None if max_calls is None else max_calls - calls) as made:
                    try:
                        talk.reply(text)
                    finally:
                        calls += made.count
        episode = _episode(start, talk.rollout, talk.total, talk.is_over, calls, began)
        return episode._replace(
            messages=talk.messages,
            prompt_tokens=tokens_in,
            completion_tokens=tokens_out,
            refusal=refusal or None,
        )

    def unless_failed(start: Start) -> Episode | None:
        try:
            return None if failures else chat(start)
        except RequestFailed as error:
            failures.append(error)
            return None

    with ThreadPool(endpoint.parallel) as threads:  # Unlike an executor's, they hold up no exit.
        yield from filter(None, threads.imap_unordered(unless_failed, starts))
    if failures:
        raise RequestFailed(f"{failures[0]}\nWith --out, the same command goes on from here.")


def _episode(
    start: Start, rollout: Rollout, total: float, is_over: bool, calls: int, began: float
) -> Episode:
    info, benchmark = rollout.info, str(start.benchmark or rollout.info.get("benchmark", ""))
    has_goal = "goal" in info or "success" in info
    return Episode(
        seed=start.seed,
        benchmark=benchmark,
        group=str(info.get("group", benchmark)),
        actions=[move.action for move in rollout.moves],
        total=total,
        success=is_over and bool(info.get("success")) if has_goal else None,
        share_met=_number(info.get("share_met")),
        best_known=_number(info.get("best_known")),
        out_of_calls=not is_over,
        compiler_calls=calls,
        seconds=time.perf_counter() - began,
    )


def _number(value: Any) -> float | None:
    return None if value is None else float(value)
