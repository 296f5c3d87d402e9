"""An agent's solutions as chat messages, for supervised fine-tuning."""

from __future__ import annotations

from relay_gym.agents.episodes import Player, Setup
from relay_gym.agents.loading import Source, name_of
from relay_gym.agents.recipe import Listener
from relay_gym.agents.scoring.journal import Journal
from relay_gym.agents.scoring.playing import play_one
from relay_gym.agents.scoring.summary import Episode
from relay_gym.agents.tasks import get_task
from relay_gym.core.errors import UsageError
from relay_gym.core.storage import PathLike
from relay_gym.envs.answers import MAX_REPLY


def write_solutions(
    setup: Setup, agent: Source, episodes: int, out: PathLike, listener: Listener
) -> list[Episode]:
    """Add a line like those of `score` for each episode, with its solution as `messages`.

    An episode that misses its goal teaches nothing, and is left out.
    """
    if (form := get_task(setup.env_id).get_text()) is None:
        raise UsageError(f"{setup.env_id} has no whole answers to write: name a folder, for Minari")
    settings = setup._asdict() | {"only_solutions": True}
    with setup.opened(episodes) as (made, starts), Journal(out) as journal:
        player = Player(name_of(agent), agent, made, setup.seed)
        page = journal.page(player.identity, settings, made, player.digest())
        last = max(page.episodes, default=-1)
        for done, start in enumerate(starts):
            listener(done / episodes, f"{len(page.episodes)} solutions")
            if start.seed > last:
                rollout = start.rollout(made)
                prompt, episode = form.prompt(made.unwrapped), play_one(rollout, player, start)
                said = {"user": prompt, "assistant": form.answer(made.unwrapped)}
                if episode.success is not False and len(said["assistant"]) <= MAX_REPLY:
                    messages = [{"role": role, "content": text} for role, text in said.items()]
                    page.add(episode._replace(messages=messages))
    return [page.episodes[start.seed] for start in starts if start.seed in page.episodes]
