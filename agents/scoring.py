"""One protocol for all agents: the same held-out episodes, and a table of what each achieved."""

from __future__ import annotations

import inspect
import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.envs.registration import load_env_creator
from scipy.stats import bootstrap

from relay_gym.agents.loading import Agent, describe, load_agent
from relay_gym.agents.recipe import ENVIRONMENTS
from relay_gym.benchmarks import SPLITS, Benchmark, get_dataset
from relay_gym.benchmarks.tpugraphs import SHIPPED, SHIPPED_FAMILIES
from relay_gym.compilers.runtime.pool import counted_tasks
from relay_gym.core.errors import Error, UsageError, look_up, unknown, whole_number
from relay_gym.core.storage import PathLike
from relay_gym.envs.base import MaskedEnv

DATASETS = {
    "relay_gym/Optimize-v0": "benchmark://kernels-v0",
    "relay_gym/Optimize-v1": "benchmark://kernels-v1",
    "relay_gym/Layout-v0": f"tpugraphs://{SHIPPED}",
    "relay_gym/Layout-v1": f"tpugraphs://{SHIPPED_FAMILIES}",
}
"""Where the episodes' benchmarks come from, unless a dataset or a benchmark is named."""

_SEEDS_APART = 1 << 40  # Training's seeds are all below 2**31.


class Score(NamedTuple):
    """One agent's results. `compiler_calls` and `seconds` are means for an episode."""

    agent: str
    episodes: int
    mean_return: float
    low: float
    high: float
    """With `low`, the 95% interval of the mean return."""
    success_rate: float | None
    """None where episodes have no goal."""
    compiler_calls: float
    seconds: float


class Start(NamedTuple):
    """The arguments of `reset` for one episode."""

    seed: int
    benchmark: Benchmark | None


def score(
    env: str,
    agents: Iterable[PathLike] | Mapping[str, PathLike | Agent],
    episodes: int = 100,
    seed: int = 0,
    *,
    split: str = "test",
    options: Mapping[str, Any] | None = None,
    benchmarks: str | None = None,
    listener: Callable[[float, str], None] = lambda done, status: None,
) -> list[Score]:
    """Play each agent on the same episodes of `split`. `listener` hears the share done.

    An agent is what `load_agent` takes. A mapping gives each a label, and may hold functions.
    """
    agents = [agents] if isinstance(agents, str | os.PathLike) else agents
    labelled = agents.items() if isinstance(agents, Mapping) else [(str(a), a) for a in agents]
    with make_env(env, split, options) as made:
        starts = held_out(split, episodes, seed, benchmarks or usual_dataset(made, options))
        players = [(name, a if callable(a) else load_agent(a, made, seed)) for name, a in labelled]
        made.reset(seed=starts[0].seed, benchmark=starts[0].benchmark)
        _ = made.state  # It names the compiler's version, so no agent pays for starting that.
        scores: list[Score] = []
        for name, agent in players:
            began, results = time.perf_counter(), []
            with counted_tasks() as calls:
                for done, start in enumerate(starts, len(scores) * episodes):
                    listener(done / (len(players) * episodes), f"playing {name}")
                    results.append(_play(made, name, agent, start))
            costs = calls.count / episodes, (time.perf_counter() - began) / episodes
            returns, successes = zip(*results, strict=True)
            rate = None if None in successes else statistics.fmean(successes)
            scores.append(Score(name, episodes, *_mean_within(returns), rate, *costs))
    return scores


def table(scores: Iterable[Score]) -> str:
    """The scores as text, an agent a line."""
    rows = [("agent", "mean return", "95% interval", "success", "calls/episode", "seconds/episode")]
    for each in scores:
        returns = f"{each.mean_return:.3f}", f"{each.low:.3f} to {each.high:.3f}"
        success = "-" if each.success_rate is None else f"{each.success_rate:.1%}"
        costs = f"{each.compiler_calls:.1f}", f"{each.seconds:.3f}"
        rows.append((each.agent, *returns, success, *costs))
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows
    )


def make_env(name: str, split: str, options: Mapping[str, Any] | None = None) -> MaskedEnv:
    """The environment with this id or short name, set to `split` if it has that option."""
    if split not in SPLITS:
        raise unknown("split", split, SPLITS)
    ids = {each: each for each in gymnasium.registry if each.startswith("relay_gym/")}
    env_id = ids.get(f"relay_gym/{name}") or look_up("environment", name, ENVIRONMENTS | ids)
    options, kind = dict(options or {}), load_env_creator(str(gymnasium.spec(env_id).entry_point))
    has_splits = "split" in inspect.signature(kind).parameters
    if has_splits and options.setdefault("split", split) != split:
        raise UsageError(f"the split is {split!r}: choose it with --split, not as an option")
    env = gymnasium.make(env_id, **options).unwrapped
    assert isinstance(env, MaskedEnv)
    return env


def usual_dataset(env: MaskedEnv, options: Mapping[str, Any] | None) -> str | None:
    """Where the benchmarks come from, unless the options name one."""
    return None if "benchmark" in (options or {}) else DATASETS.get(env.env_id)


def held_out(
    split: str, episodes: int, seed: int = 0, benchmarks: str | None = None
) -> list[Start]:
    """The episodes of a split. No two splits share a seed or a dataset's benchmark."""
    count = whole_number("episodes", episodes, 1, 1_000_000)
    block = len(SPLITS) * whole_number("the seed", seed, 0) + SPLITS.index(split)
    first = _SEEDS_APART * (1 + block)
    found: list[Benchmark | None] = [None]
    if benchmarks:
        found = [*itertools.islice(get_dataset(benchmarks).split(split), count)]
        if not found:
            raise UsageError(f"{benchmarks} has no benchmarks in its {split} split")
    return list(map(Start, range(first, first + count), itertools.cycle(found)))


def act(agent: Agent, name: str, observation: Any, env: MaskedEnv) -> int:
    """The agent's action, or an error that says where its code failed."""
    try:
        return agent(observation, env.action_masks())
    except Error:
        raise
    except Exception as error:
        raise UsageError(f"the agent {name} failed: {describe(error)}") from error


def _play(env: MaskedEnv, name: str, agent: Agent, start: Start) -> tuple[float, bool | None]:
    """The return, and whether the goal was met."""
    observation, opening = env.reset(seed=start.seed, benchmark=start.benchmark)
    terminated = truncated = False
    while not (terminated or truncated):
        observation, _, terminated, truncated, info = env.step(act(agent, name, observation, env))
    return env.episode_reward, info.get("success", False if "goal" in opening else None)


def _mean_within(returns: Sequence[float]) -> tuple[float, float, float]:
    if min(returns) == max(returns):
        return returns[0], returns[0], returns[0]
    resampled = bootstrap((returns,), np.mean, method="percentile", batch=100, random_state=0)
    low, high = resampled.confidence_interval
    return statistics.fmean(returns), float(low), float(high)
