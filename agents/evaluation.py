"""Compare a trained policy with the uniform masked policy, on seeds that training never uses."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from relay_gym.agents.loading import load_agent
from relay_gym.agents.policy import ScoringPolicy
from relay_gym.agents.runs import (
    CURVE,
    EPISODES,
    RESULTS,
    VERSION,
    Progress,
    Settings,
    claim_run,
    load_checkpoint,
    load_policy,
)
from relay_gym.agents.scoring import Score, score
from relay_gym.agents.threaded import Threads
from relay_gym.benchmarks import get_dataset
from relay_gym.core.errors import UsageError, whole_number
from relay_gym.core.storage import PathLike, write_file, write_record
from relay_gym.envs.base import MaskedEnv
from relay_gym.envs.state import save_states
from relay_gym.graph.picture import png_of

_UNSEEN = 1 << 40  # Training's seeds are all below 2**31.
_BATCH = 32
_WARM_UP = 8
"""Episodes that fill the memory of a reward that has one, and are not counted."""


def evaluate_run(
    folder: PathLike,
    episodes: int | None = None,
    seed: int = 0,
    *,
    listener: Callable[[float, str], None] = lambda done, status: None,
    write: bool = False,
) -> dict[str, Any]:
    """Play both policies on the same seeds and benchmarks. `listener` hears the share done.

    With `write`, the results, the episodes, a learning curve and the environment's showcase go
    into the folder.
    """
    settings, policy = Settings.load(folder), load_policy(folder)
    recipe = settings.recipe
    settings = dataclasses.replace(settings, options={**settings.options, **recipe.test_options})
    count = whole_number("episodes", recipe.episodes if episodes is None else episodes, 1)
    seeds = range(_UNSEEN * (seed + 1), _UNSEEN * (seed + 1) + count)
    starts = list(zip(seeds, itertools.cycle(_test_benchmarks(settings, count)), strict=False))
    played: list[MaskedEnv] = []
    temperature = 0 if recipe.greedy else 1
    for player, name in ((policy, "the agent"), (None, "the uniform policy")):
        for first in range(0, count, _BATCH):
            listener(len(played) / (2 * count), f"playing {name}")
            played += play(settings, player, starts[first : first + _BATCH], temperature)
    agent, uniform = played[:count], played[count:]
    if any(env.memory for env in played):
        before = [(seeds[0] - n - 1, starts[n % count][1]) for n in range(_WARM_UP)]
        for player, envs in ((policy, agent), (None, uniform)):
            _replay_in_a_row([*play(settings, player, before, temperature), *envs])
    progress = load_checkpoint(folder, policy)
    results: dict[str, Any] = {
        "env": settings.env,
        "env_id": settings.env_id,
        "steps": progress.steps,
        "train_seconds": round(progress.seconds, 1),
        "episodes": count,
        "mean_return": statistics.fmean(env.episode_reward for env in agent),
        "baseline_return": statistics.fmean(env.episode_reward for env in uniform),
        "distinct_share": len(set(map(recipe.product, agent))) / count,
    }
    if write:
        listener(1, "writing samples")
        with claim_run(settings, folder):
            results |= recipe.showcase(agent, Path(folder)) if recipe.showcase else {}
            save_states(Path(folder, EPISODES), [env.state for env in agent])
            write_file(Path(folder, CURVE), _curve_picture(progress, results))
            write_record(Path(folder, RESULTS), "relay-gym results", VERSION, results)
    return results


def compare_run(
    folder: PathLike,
    episodes: int | None = None,
    seed: int = 0,
    *,
    listener: Callable[[float, str], None] = lambda done, status: None,
) -> list[Score]:
    """The run's scores on the test split, after those of its recipe's rivals that can play it."""
    settings = Settings.load(folder)
    if not (recipe := settings.recipe).rivals:
        return []
    options, agents = {**settings.options, **recipe.test_options}, []
    for name in recipe.rivals:
        with contextlib.suppress(UsageError), settings.make_env() as env:
            load_agent(name, env)
            agents.append(name)
    return score(
        settings.env_id,
        {**{name: name for name in agents}, str(folder): Path(folder).absolute()},
        episodes or recipe.episodes,
        seed,
        options=options,
        benchmarks=settings.benchmarks,
        listener=listener,
    )


def play(
    settings: Settings,
    policy: ScoringPolicy | None,
    starts: Sequence[tuple[int, object]],
    temperature: float = 1.0,
) -> list[MaskedEnv]:
    """One finished environment for each (seed, benchmark). No policy is the uniform one.

    At temperature 0 the policy takes its best action, and above 1 it strays more than in training.
    """
    envs: list[Any] = [settings.make_env().unwrapped for _ in starts]
    rngs = [np.random.default_rng([seed, 1]) for seed, _ in starts]
    with contextlib.closing(Threads()) as threads:
        resets = threads.map(lambda env, at: env.reset(seed=at[0], benchmark=at[1]), envs, starts)
        pending = {index: observation for index, (observation, _) in enumerate(resets)}
        while pending:
            masks = np.stack([envs[index].action_masks() for index in pending])
            scores = np.zeros(masks.shape) if policy is None else policy.logits([*pending.values()])
            # The best score under Gumbel noise is a sample.
            noise = np.stack([rngs[index].gumbel(size=masks.shape[1]) for index in pending])
            scores = scores + noise * (1 if policy is None else temperature)
            actions = np.where(masks, scores, -np.inf).argmax(1).tolist()
            steps = threads.map(lambda index, action: envs[index].step(action), pending, actions)
            pending = {i: s[0] for i, s in zip(pending, steps, strict=True) if not (s[2] or s[3])}
    return envs


def _replay_in_a_row(envs: Sequence[MaskedEnv]) -> None:
    """Pay each episode as in training, where the reward remembers those before it."""
    for before, env in itertools.pairwise(envs):
        env.apply(dataclasses.replace(env.state, memory=before.memory))


def _test_benchmarks(settings: Settings, count: int) -> Sequence[object]:
    """Those of the test split, or of the valid split if the first is empty or unlabelled."""
    if settings.benchmarks is None:
        return [None]
    dataset = get_dataset(settings.benchmarks)
    for split in ("test", "valid"):
        found = itertools.islice(dataset.split(split).benchmarks(), count)
        if usable := [each for each in found if getattr(each.load(), "labelled", True)]:
            return usable
    raise UsageError(f"{settings.benchmarks} has no test or valid benchmarks to evaluate on")


def _curve_picture(progress: Progress, results: dict[str, Any]) -> bytes:
    figure = Figure(figsize=(7, 4), dpi=100, layout="constrained")
    axes = figure.add_subplot(xlabel="environment steps", ylabel="return of an episode")
    if progress.curve:
        steps, returns = np.array(progress.curve).T
        axes.plot(steps, returns, ".", color="tab:blue", alpha=0.08, markersize=3)
        # Smoothed over steps, not episodes: imitation takes many steps and plays few episodes.
        along, width = np.linspace(steps.min(), steps.max(), 100), 1 + steps.max() / 10
        means = [np.average(returns, weights=np.exp(-(((steps - x) / width) ** 2))) for x in along]
        axes.plot(along, means, color="tab:blue", label="training, smoothed")
    for key, name, colour in (
        ("mean", "agent", "tab:green"),
        ("baseline", "uniform policy", "gray"),
    ):
        value = results[f"{key}_return"]
        axes.axhline(
            value, color=colour, linestyle="--", label=f"{name}, unseen seeds: {value:.2f}"
        )
    axes.legend(loc="lower right")
    return png_of(figure)
