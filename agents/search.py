"""Search by forking: beam, greedy and random, over any environment with discrete actions.

Each search starts from where `env` stands, after a reset, and leaves `env` as it is.
"""

from __future__ import annotations

import heapq
import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from numpy.typing import ArrayLike, NDArray

from relay_gym.core.errors import UsageError, whole_number
from relay_gym.wrappers.forking import Env, fork

Prior = Callable[[Any, NDArray[np.bool_]], ArrayLike]
"""From an observation and a mask to a logit for each action: higher is tried sooner."""


class SearchResult(NamedTuple):
    """A path: `env` is a fork that has taken `actions`, which earned `reward`.

    `finished` says whether the episode is over. A search returns its best finished path, and the
    best unfinished one only if a limit stopped it before any finished.
    """

    env: Env
    observation: Any
    actions: tuple[int, ...] = ()
    reward: float = 0.0
    finished: bool = False


def beam_search(
    env: Env,
    width: int = 4,
    *,
    branching: int | None = None,
    max_steps: int = 10_000,
    seconds: float | None = None,
    prior: Prior | None = None,
    observation: Any = None,
    seed: int | None = None,
    stop: Callable[[], bool] = lambda: False,
) -> SearchResult:
    """Keep the `width` paths with the highest reward so far, and extend each by every action.

    With `branching`, a path tries only that many actions: the `prior`'s best, or random ones.
    Paths with equal rewards are ranked by the prior, or at random. The prior needs the current
    `observation`. No step starts after `seconds` or once `stop` says so, and no path grows
    beyond `max_steps`.
    """
    width = whole_number("width", width, 1)
    if branching is not None:
        branching = whole_number("branching", branching, 1)
    search = _Search(env, max_steps, seconds, prior, observation, seed, stop)

    def extensions(beam: list[tuple[float, SearchResult]]) -> Iterator[tuple[float, SearchResult]]:
        for likelihood, path in beam:
            actions, log_chances = search.choices(path)
            scores = log_chances if prior else search.rng.random(len(actions))
            for index in np.argsort(-scores, kind="stable")[:branching]:
                if search.out_of_time():
                    return
                child = search.step(path._replace(env=fork(path.env)), actions[index])
                search.offer(child)
                if not child.finished:
                    yield likelihood + scores[index], child

    beam = [(0.0, search.root())]
    for _ in range(search.max_steps):
        beam = heapq.nlargest(width, extensions(beam), key=lambda item: (_rank(item[1]), item[0]))
        if not beam:
            break
    return search.result()


def greedy_search(env: Env, **limits: Any) -> SearchResult:
    """Always take the action with the best immediate reward: `beam_search` of width 1."""
    return beam_search(env, 1, **limits)


def random_search(
    env: Env,
    episodes: int | None = None,
    *,
    max_steps: int = 10_000,
    seconds: float | None = None,
    prior: Prior | None = None,
    observation: Any = None,
    seed: int | None = None,
    stop: Callable[[], bool] = lambda: False,
) -> SearchResult:
    """The best of `episodes` rollouts, whose actions are uniform or drawn from the `prior`.

    Without `episodes`, it plays until `seconds` have passed, or else 100.
    """
    search = _Search(env, max_steps, seconds, prior, observation, seed, stop)
    if episodes is None and seconds is None:
        episodes = 100
    for _ in (
        itertools.count() if episodes is None else range(whole_number("episodes", episodes, 1))
    ):
        if search.out_of_time():
            break
        path = search.root()
        while not (path.finished or len(path.actions) == max_steps or search.out_of_time()):
            actions, log_chances = search.choices(path)
            path = search.step(path, search.rng.choice(actions, p=np.exp(log_chances)))
        search.offer(path)
    return search.result()


class _Search:
    """What the searches share: the limits, the choices at a path, and the best path so far."""

    def __init__(
        self,
        env: Env,
        max_steps: int,
        seconds: float | None,
        prior: Prior | None,
        observation: Any,
        seed: int | None,
        stop: Callable[[], bool],
    ) -> None:
        if not isinstance(env.action_space, gymnasium.spaces.Discrete):
            raise UsageError(f"a search needs a Discrete action space, not {env.action_space}")
        if prior is not None and observation is None:
            raise UsageError("a prior needs the current observation: pass observation=")
        if seconds is not None and not 0 <= seconds < math.inf:
            raise UsageError(f"seconds must be a finite number of at least 0, not {seconds}")
        self.max_steps = whole_number("max_steps", max_steps, 1)
        self.rng = np.random.default_rng(seed)
        self._env, self._observation, self._prior = env, observation, prior
        self._actions = np.arange(env.action_space.n) + env.action_space.start
        self._masked = env.has_wrapper_attr("action_masks")
        self._deadline = math.inf if seconds is None else time.monotonic() + seconds
        self._stop = stop
        self._best: SearchResult | None = None

    def root(self) -> SearchResult:
        return SearchResult(fork(self._env), self._observation)

    def out_of_time(self) -> bool:
        return time.monotonic() >= self._deadline or self._stop()

    def choices(self, path: SearchResult) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """The allowed actions, and the logarithm of the chance of each."""
        mask = np.ones(len(self._actions), dtype=bool)
        if self._masked:
            mask = np.asarray(path.env.get_wrapper_attr("action_masks")(), dtype=bool)
        logits = np.zeros(len(mask))
        if self._prior is not None:
            logits = np.asarray(self._prior(path.observation, mask), dtype=np.float64).ravel()
            if logits.shape != mask.shape or not np.isfinite(logits[mask].max()):
                raise UsageError(f"the prior must return {len(mask)} logits, and no NaN")
        logits = logits[mask] - logits[mask].max()
        return self._actions[mask], logits - np.logaddexp.reduce(logits)

    def step(self, path: SearchResult, action: int) -> SearchResult:
        """Extend a path by stepping its environment."""
        observation, reward, terminated, truncated, _ = path.env.step(int(action))
        actions, total = (*path.actions, int(action)), path.reward + float(reward)
        return SearchResult(path.env, observation, actions, total, bool(terminated or truncated))

    def offer(self, path: SearchResult) -> None:
        best = self._best
        if best is None or (path.finished, _rank(path)) > (best.finished, _rank(best)):
            self._best = path

    def result(self) -> SearchResult:
        return self._best or self.root()


def _rank(path: SearchResult) -> float:
    return -math.inf if math.isnan(path.reward) else path.reward
