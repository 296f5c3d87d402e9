"""Observations and actions as text."""

from __future__ import annotations

import difflib
import functools
import string
from collections.abc import Iterable, Sequence
from typing import Any

from gymnasium import spaces
from gymnasium.vector.utils import read_from_shared_memory

from relay_gym.core.errors import UsageError
from relay_gym.envs.base import Info, MaskedEnv
from relay_gym.envs.scene import MAX_CHARACTERS, Option, Scene, plain
from relay_gym.wrappers.base import Step, Wrapper
from relay_gym.wrappers.forking import Env, layers

_LONGEST_ACTION = 200
_NO_ACTION = -1


class TextInterface(Wrapper):
    """The observation tells the goal, the program and the allowed actions, and an action is text.

    `info["actions"]` lists the allowed ones. Any other text counts as a masked-out action, and the
    next observation names the nearest. The environment's action numbers work too.
    """

    def __init__(self, env: Env) -> None:
        if not isinstance(layers(env)[-1], MaskedEnv):
            raise UsageError(f"TextInterface needs one of relay-gym's environments, not {env}")
        if any(hasattr(layer, "action") for layer in layers(env)):
            raise UsageError("TextInterface cannot lie over a wrapper that changes the actions")
        super().__init__(env)
        self.observation_space = _SharedText(MAX_CHARACTERS, charset=string.printable)
        self.action_space = spaces.Text(_LONGEST_ACTION, charset=string.printable)

    def _after_reset(self, observation: Any, info: Info) -> tuple[str, Info]:
        return self._told(info)

    def step(self, action: Any) -> Step:
        preface = ""
        if isinstance(action, str):
            options = self._scene().options
            try:
                action = find_action(action, options)
            except UsageError as error:
                action, preface = _NO_ACTION, str(error) if options else ""
        return self._retold(self.env.step(action), preface)

    def multistep(self, actions: Iterable[Any]) -> Step:
        return self._play(actions) or self._retold(super().multistep(()))

    def fork_attributes(self) -> dict[str, Any]:
        return {"_action_space": self.action_space}

    def _scene(self) -> Scene:
        scene: Scene = self.env.get_wrapper_attr("scene")()
        return scene

    def _retold(self, step: Step, preface: str = "") -> Step:
        _, reward, terminated, truncated, info = step
        text, info = self._told(info, preface, over=terminated or truncated)
        return text, reward, terminated, truncated, info

    def _told(self, info: Info, preface: str = "", over: bool = False) -> tuple[str, Info]:
        scene = self._scene()._replace(options=()) if over else self._scene()
        return scene.text(preface), {**info, "actions": [option.text for option in scene.options]}


class _SharedText(spaces.Text):
    """Gymnasium reads `Text` from its workers' shared memory once, before they have written any."""


@read_from_shared_memory.register(_SharedText)
class _LiveTexts(Sequence[str]):
    """Reads them whenever it is asked. A copy, as a vector environment returns, is a tuple."""

    def __init__(self, space: _SharedText, memory: Any, n: int = 1) -> None:
        read: Any = read_from_shared_memory.dispatch(spaces.Text)
        self._read = functools.partial(read, space, memory, n)

    def __getitem__(self, index: Any) -> Any:
        return self._read()[index]

    def __len__(self) -> int:
        return len(self._read())

    def __deepcopy__(self, memo: object) -> tuple[str, ...]:
        return tuple(self._read())


def find_action(text: str, options: tuple[Option, ...]) -> int:
    """The number of the option with this text, or an error that names the nearest."""
    known, said = {plain(option.text): option for option in options}, plain(text)
    if said in known:
        return known[said].action
    nearest = difflib.get_close_matches(said[:_LONGEST_ACTION], known, n=1, cutoff=0)
    advice = "".join(f" The nearest is {known[name].text!r}." for name in nearest)
    raise UsageError(f"{text.strip()[:60]!r} is not an allowed action.{advice}")
