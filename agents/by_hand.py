"""An episode that a person plays, one line at a time."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from relay_gym.agents.episodes import Player
from relay_gym.agents.tasks import task_of
from relay_gym.core.errors import UsageError
from relay_gym.core.ownership import claim_file
from relay_gym.envs.base import Info, MaskedEnv
from relay_gym.envs.scene import plain
from relay_gym.envs.state import load_states, save_states
from relay_gym.wrappers.text import find_action

COMMANDS = ("undo", "hint", "save", "show", "help", "quit")
HELP = "Type an action, or: undo, hint, save FILE, show, help, quit."

_ADVISERS = ("pretrained", "heuristic", "search")
_UNTOLD = ("benchmark", "goal", "group", "signature")


class Game:
    """`answer` takes what the player typed, and returns what to show."""

    def __init__(self, env: MaskedEnv, seed: int, file: Path | None = None) -> None:
        """`file` is where `save` writes, unless it is given another."""
        if file:
            claim_file(file, _holds_episodes)
        self.env, self.file = env, file
        self._observation, _ = env.reset(seed=seed)
        self._adviser: Player | None = None

    def words(self) -> list[str]:
        """All that may be typed now."""
        return [*(option.text for option in self.env.scene().options), *COMMANDS]

    def answer(self, line: str) -> str:
        command, *rest = line.split(maxsplit=1) or ["show"]
        match plain(command), rest:
            case "save", _:
                return self.save(Path(rest[0].strip().strip("'\"")) if rest else None)
            case "undo", []:
                return self.undo()
            case "hint", []:
                return self.hint()
            case "show", []:
                return self.show()
            case "help" | "?", []:
                return HELP
        self._require_choice()
        action = find_action(line, self.env.scene().options)
        self._observation, reward, _, _, info = self.env.step(action)
        return self.show(reward, info)

    def show(self, reward: float | None = None, info: Info | None = None) -> str:
        told: Info = {"reward": reward, "return": self.env.episode_reward}
        told |= {name: value for name, value in (info or {}).items() if name not in _UNTOLD}
        figures = (
            f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"
            for name, value in told.items()
            if isinstance(value, str | int | float) and value != ""
        )
        return f"{self.env.scene().text()}\n\n{', '.join(figures)}"

    def undo(self) -> str:
        state = self.env.state
        if not state.actions:
            raise UsageError("there is nothing to undo")
        self._observation, *_ = self.env.apply(
            dataclasses.replace(state, actions=state.actions[:-1])
        )
        return self.show()

    def hint(self) -> str:
        self._require_choice()
        name = next(name for name in _ADVISERS if name in task_of(self.env).named_agents)
        self._adviser = self._adviser or Player(name, name, self.env, 0)
        action = self._adviser(self._observation, self.env.action_masks())
        texts = {option.action: option.text for option in self.env.scene().options}
        return f"The {name} agent would play: {texts[action]}"

    def save(self, file: Path | None = None) -> str:
        """Add the episode so far to those in a file."""
        if not (file := file or self.file):
            raise UsageError("name a file: save episode.jsonl")
        claim_file(file := file.expanduser(), _holds_episodes)
        states = load_states(file) if file.exists() else []
        if self.env.state not in states:
            save_states(file, [*states, self.env.state])
        return f"Saved. To check it: relay-gym replay {file}"

    def _require_choice(self) -> None:
        if not self.env.scene().options:
            raise UsageError("the episode is over: undo, save or quit")


def _holds_episodes(file: Path) -> bool:
    return bool(load_states(file)) or not file.stat().st_size
