"""A model behind an OpenAI-compatible endpoint."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from relay_gym.agents.language.conversations import Message, require_extra, text_of
from relay_gym.core.errors import Error, UsageError, whole_number

KEY = "OPENAI_API_KEY"
_RETRIES = 4
_BROKEN_OFF = ("error", "abort")
"""The values of `finish_reason` by which a server says that it failed during a reply."""
_REFUSALS = (400, 413, 422)
_GREETING = ({"role": "user", "content": "Say OK."},)


class RequestFailed(Error):
    """No reply came, even after retries. That says nothing about the model."""


class Completion(NamedTuple):
    text: str
    prompt_tokens: int
    completion_tokens: int
    refusal: str = ""


@dataclasses.dataclass(frozen=True)
class Endpoint:
    """Where the agents named `chat:MODEL` answer, and how they are asked."""

    url: str
    """The base of the API, such as http://127.0.0.1:8000/v1."""
    turns: int = 1
    parallel: int = 8
    """The requests that may be open at one time."""
    request: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """More fields for each request, such as `temperature` and `max_tokens`."""

    def __post_init__(self) -> None:
        whole_number("turns", self.turns, 1)
        whole_number("parallel", self.parallel, 1, 1024)
        if not self.url.startswith(("http://", "https://")):
            raise UsageError("an endpoint is a URL such as http://127.0.0.1:8000/v1")
        if not (_key().isascii() and _key().isprintable()):  # The library's error would quote it.
            raise UsageError(f"{KEY} holds a line break or another character that no key has")
        require_extra("openai")

    @functools.cached_property
    def _client(self) -> Any:
        import openai

        return openai.OpenAI(base_url=self.url, api_key=_key() or "none", max_retries=_RETRIES)

    def complete(self, model: str, messages: Sequence[Message]) -> Completion:
        """Messages that the server refuses, while it answers a greeting, get an empty reply.

        They are too long for the model, or otherwise beyond it, and asking again would not help.
        """
        try:
            response = self._client.chat.completions.create(
                model=model, messages=messages, extra_body=dict(self.request)
            )
            if not getattr(response, "choices", None):
                raise ValueError(f"the answer is no chat completion: {response}")
            if (reason := response.choices[0].finish_reason) in _BROKEN_OFF:
                raise ValueError(f"the server broke off its reply, with finish_reason {reason!r}")
            read, written = (getattr(response.usage, n, 0) or 0 for n in Completion._fields[1:3])
            text = text_of(response.choices[0].message.content)
            text = text.encode(errors="replace").decode()  # Half a character cannot be sent back.
            return Completion(_without_key(text), int(read), int(written))
        except Exception as error:  # The library passes on whatever a malformed answer causes.
            status, body = getattr(error, "status_code", None), getattr(error, "body", None)
            cause = f"status {status}: {body}" if body else f"{error} {error.__cause__ or ''}"
            cause = _without_key(cause).strip()
            if status in _REFUSALS and messages is not _GREETING:
                self.complete(model, _GREETING)
                return Completion("", 0, 0, f"{cause:.400}")
            raise RequestFailed(f"the request to {model} failed: {cause:.400}") from None


def _key() -> str:
    return os.environ.get(KEY, "").strip()


def _without_key(text: str) -> str:
    """A server may quote it. One too short to be a secret, such as "x", would spoil replies."""
    return text.replace(key, "[the key]") if len(key := _key()) >= 8 else text
