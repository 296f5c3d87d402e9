"""An agent's solutions as chat messages, for supervised fine-tuning."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from relay_gym.agents.episodes import Player, dataset_for, held_out, make_env
from relay_gym.agents.loading import Source
from relay_gym.agents.recipe import Listener
from relay_gym.agents.scoring.board import versions_of
from relay_gym.agents.scoring.journal import Journal
from relay_gym.agents.scoring.playing import play_all
from relay_gym.agents.scoring.summary import Episode
from relay_gym.agents.tasks import get_task
from relay_gym.core.errors import UsageError
from relay_gym.core.storage import PathLike
from relay_gym.envs.answers import MAX_REPLY


def write_solutions(
    env: str,
    agent: Source,
    episodes: int,
    out: PathLike,
    seed: int,
    split: str,
    options: Mapping[str, Any] | None,
    benchmarks: str | None,
    listener: Listener,
) -> list[Episode]:
    """Add a line like those of `score` for each episode, with its solution as `messages`.

    An episode that misses its goal teaches nothing, and is left out.
    """
    task = get_task(env)
    if (form := task.get_text()) is None:
        raise UsageError(f"{task.env_id} has no whole answers to write: name a folder, for Minari")
    benchmarks = dataset_for(task, options, benchmarks)
    settings = {"env_id": task.env_id, "options": options or {}, "split": split, "seed": seed}
    settings |= {"benchmarks": benchmarks, "only_solutions": True}
    with make_env(task, split, options) as made, Journal(out) as journal:
        starts = held_out(split, episodes, seed, benchmarks)
        starts[0].rollout(made)
        name = os.urandom(8).hex() if callable(agent) else os.fspath(agent)
        player = Player(name, agent, made, seed)
        page = journal.page(name, settings, versions_of(made), player.digest())
        last = max(page.episodes, default=-1)
        for done, start in enumerate(starts):
            listener(done / episodes, f"{len(page.episodes)} solutions")
            if start.seed > last:
                prompt = form.prompt(start.rollout(made).env.unwrapped)
                [episode] = play_all(made, player, [start], None, here=True)
                said = {"user": prompt, "assistant": form.answer(made.unwrapped)}
                if episode.success is not False and len(said["assistant"]) <= MAX_REPLY:
                    messages = [{"role": role, "content": text} for role, text in said.items()]
                    page.add(episode._replace(messages=messages))
    return [page.episodes[start.seed] for start in starts if start.seed in page.episodes]
