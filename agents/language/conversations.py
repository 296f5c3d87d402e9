"""One episode as chat messages. Endpoints, trainers and the server all play through it."""

from __future__ import annotations

import abc
import importlib.util
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from relay_gym.agents.learning.rollouts import Move, Rollout
from relay_gym.agents.tasks import task_of
from relay_gym.core.errors import UsageError, whole_number
from relay_gym.envs.answers import TextForm, without_thoughts
from relay_gym.envs.base import MaskedEnv
from relay_gym.envs.scene import Option, Scene
from relay_gym.wrappers.text import find_action

Message = dict[str, str]


class Conversation(abc.ABC):
    """It ends with a message of ours: a question, or after the episode the last feedback."""

    def __init__(self, rollout: Rollout, turns: int, opening: str | None) -> None:
        self.rollout, self._turns = rollout, whole_number("turns", turns, 1)
        self.total, self.is_over = 0.0, False
        self.messages: list[Message] = [_user(self._opening() if opening is None else opening)]

    @staticmethod
    def of(
        rollout: Rollout, turns: int = 1, stepwise: bool = False, opening: str | None = None
    ) -> Conversation:
        """Whole answers where the task has a text form, or else an action for each message.

        `turns` replies may be tried: for the whole answer, or for each step. An `opening` stands in
        for our first message, which can be costly to write, where the model has that already.
        """
        form = None if stepwise else task_of(rollout.env).get_text()
        return (
            WholeAnswers(rollout, turns, opening, form) if form else Steps(rollout, turns, opening)
        )

    @property
    def text(self) -> str:
        """Our latest message."""
        return self.messages[-1]["content"]

    @property
    def context(self) -> list[Message]:
        """The messages that the next reply needs."""
        return self.messages

    def reply(self, text: str) -> float:
        """Hear a reply, and answer it. Returns what it adds to `total`."""
        before = self.total
        if not self.is_over:
            self.messages.append({"role": "assistant", "content": text})
            self.messages.append(_user(self._hear(text)))
        return self.total - before

    @abc.abstractmethod
    def _opening(self) -> str: ...

    @abc.abstractmethod
    def _hear(self, text: str) -> str: ...


class WholeAnswers(Conversation):
    """Each reply is graded from the episode's start, and the best one counts."""

    def __init__(self, rollout: Rollout, turns: int, opening: str | None, form: TextForm) -> None:
        self._form, self._tries = form, 0
        super().__init__(rollout, turns, opening)

    def _opening(self) -> str:
        return self._form.prompt(self.rollout.env.unwrapped)

    def _hear(self, text: str) -> str:
        reward, reason = self._form.grade(self.rollout.env.unwrapped, text)
        self.total = max(self.total, reward) if self._tries else reward
        self._tries += 1
        is_solved = self.total >= self._form.solved
        self.is_over = is_solved or self._tries == self._turns
        self.rollout.info |= {"success": True} if is_solved else {}
        again = "" if self.is_over else " Answer again, in full. Your best answer counts."
        return f"That earns {reward:.4g}: {reason}.{again}"


class Steps(Conversation):
    """The last line of a reply names an action. After `turns` that do not, the episode ends."""

    _misses = 0

    @property
    def context(self) -> list[Message]:
        return self.messages[-1:]  # It tells all that an observation does.

    def _opening(self) -> str:
        return self._scene().text()

    def _hear(self, text: str) -> str:
        try:
            last_line = without_thoughts(text).strip(" \r\n`").rpartition("\n")[2]
            action = find_action(last_line, self._scene().options)
        except UsageError as error:
            self._misses += 1
            self.is_over = self._misses == self._turns
            return self._scene().text(str(error))
        self.rollout.take(Move(None, self.rollout.mask(), action))
        self.total, self.is_over, self._misses = self.rollout.total, self.rollout.is_over, 0
        return self._scene().text()

    def _scene(self) -> Scene:
        if isinstance(inner := self.rollout.env.unwrapped, MaskedEnv):
            scene = inner.scene()
        else:
            options = (Option(a, str(a)) for a in np.flatnonzero(self.rollout.mask()).tolist())
            seen = str(self.rollout.observation)
            scene = Scene("Earn the highest return.", seen, "What next?", tuple(options))
        return scene._replace(options=()) if self.is_over else scene


def text_of(reply: Any) -> str:
    """The words of a reply as chat libraries give it: text, a message, or a list of messages.

    Of several messages, the assistant's last one with any words counts.
    """
    if isinstance(reply, Mapping):
        is_said = reply.get("role", "assistant") == "assistant"
        return text_of(reply.get("content", reply.get("text"))) if is_said else ""
    if isinstance(reply, Sequence) and not isinstance(reply, str):
        texts = [*filter(None, map(text_of, reply))]
        are_messages = any(isinstance(each, Mapping) and "role" in each for each in reply)
        return "".join(texts[-1:] if are_messages else texts)
    if not isinstance(reply, str | None):
        raise UsageError(f"a reply is text or chat messages, not {reply!r:.80}")
    return reply or ""


def require_extra(module: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise UsageError(f"this needs the package {module}: pip install 'relay-gym[llm]'")


def _user(text: str) -> Message:
    return {"role": "user", "content": text}
