"""A task as a server of OpenEnv's protocol. Each client's connection has an episode of its own."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, HTTPException
from openenv.core import env_server
from starlette.websockets import WebSocketDisconnected

from relay_gym.agents.episodes import Start
from relay_gym.agents.language.conversations import Conversation
from relay_gym.benchmarks import Dataset
from relay_gym.wrappers.forking import Env


class Action(env_server.Action):  # type: ignore[misc]
    text: str
    """A whole answer, or the name of an action."""


class Observation(env_server.Observation):  # type: ignore[misc]
    text: str
    """The prompt, and later the feedback."""


class Served(env_server.Environment):  # type: ignore[misc]
    """A client chooses the seed and nothing else, so it can name no file of this machine."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(
        self, make_env: Callable[[], Env], dataset: Dataset | None, turns: int, stepwise: bool
    ) -> None:
        super().__init__()
        self._env, self._dataset, self._manner = make_env(), dataset, (turns, stepwise)
        self._conversation: Conversation | None = None
        self._state = env_server.State()

    def reset(
        self, seed: int | None = None, episode_id: str | None = None, **_: Any
    ) -> Observation:
        seed = random.getrandbits(31) if seed is None else seed
        if not isinstance(seed, int) or seed < 0:
            raise HTTPException(422, "a seed is a whole number, from 0")
        start = Start(seed, None if self._dataset is None else self._dataset.random_benchmark(seed))
        self._conversation = Conversation.of(start.rollout(self._env), *self._manner)
        self._state = env_server.State(episode_id=episode_id or str(seed))
        return Observation(text=self._conversation.text)

    def step(self, action: Action, timeout_s: float | None = None, **_: Any) -> Observation:
        if (conversation := self._conversation) is None:
            raise HTTPException(409, "reset first, on the same WebSocket connection")
        reward = conversation.reply(action.text)
        self._state.step_count += 1
        return Observation(text=conversation.text, reward=reward, done=conversation.is_over)

    @property
    def state(self) -> env_server.State:
        return self._state

    def close(self) -> None:
        self._env.close()


def application(clients: int, *arguments: Any) -> FastAPI:
    """`arguments` are those of `Served`. One episode is started here, to refuse bad ones."""
    make = functools.partial(Served, *arguments)
    make().reset(0)
    app: FastAPI = env_server.create_fastapi_app(make, Action, Observation, clients)
    # OpenEnv tries to tell a client that vanished of its error, and then logs a traceback.
    app.add_exception_handler(WebSocketDisconnected, lambda connection, error: None)
    return app
