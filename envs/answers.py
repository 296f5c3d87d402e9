"""How a task is played in one piece: a prompt, a written answer, and its grade."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from relay_gym.core.errors import UsageError

MAX_REPLY = 100_000
"""Characters, apart from a `<think>` block before the answer."""


class Grade(NamedTuple):
    reward: float
    reason: str


class TextForm(NamedTuple):
    """Each function takes the environment without its wrappers, and leaves it as it is."""

    prompt: Callable[[Any], str]
    """All that is needed to answer, for an episode that has just been reset."""
    grade: Callable[[Any, str], Grade]
    """The return that a reply earns in such an episode, and why. A reply is data, and never run."""
    answer: Callable[[Any], str]
    """The reply that says what a finished episode has made."""
    solved: float = math.inf
    """The return that counts as success, and that leaves nothing for a further turn."""


def without_thoughts(reply: str, has_answer: Callable[[str], object] = str.strip) -> str:
    """What follows the `<think>` block, if the answer is there."""
    after = reply.rpartition("</think>")[2]
    reply = after if has_answer(after[:MAX_REPLY]) else reply
    if len(reply) > MAX_REPLY:
        raise UsageError(f"the reply has {len(reply):,} characters, and the limit is {MAX_REPLY:,}")
    return reply
