"""Evaluating a run is scoring it on its own settings, beside `random` and its recipe's rivals."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from relay_gym.agents.episodes import make_env
from relay_gym.agents.loading import load_agent
from relay_gym.agents.recipe import Listener
from relay_gym.agents.runs import (
    CURVE,
    EPISODES,
    RESULTS,
    RESULTS_VERSION,
    Progress,
    Settings,
    claim_run,
    load_progress,
)
from relay_gym.agents.scoring import Score, score
from relay_gym.agents.scoring.summary import Episode
from relay_gym.benchmarks import get_dataset
from relay_gym.core.errors import UsageError
from relay_gym.core.storage import PathLike, write_file, write_record
from relay_gym.envs.base import MaskedEnv
from relay_gym.envs.state import save_states
from relay_gym.graph.picture import png_of
from relay_gym.wrappers.forking import Env


def evaluate_run(
    folder: PathLike,
    episodes: int | None = None,
    seed: int = 0,
    *,
    listener: Listener = lambda done, status: None,
    write: bool = False,
) -> dict[str, Any]:
    """The run's results, with every agent's row under "scores". `listener` hears the share done.

    With `write`, the results, the episodes, a learning curve and the recipe's showcase go into
    the folder.
    """
    settings, progress = Settings.load(folder), load_progress(folder)
    recipe, label, split = settings.recipe, str(Path(folder)), _split(settings)
    options = {name: value for name, value in settings.env_options().items() if name != "split"}
    agents = {name: name for name in ("random", *_rivals(settings, split, options))}
    label = f"./{label}" if label in agents else label
    finished: list[MaskedEnv] = []
    products: set[Hashable] = set()

    def keep(name: str, env: Env, episode: Episode) -> None:
        if name == label:
            played = episode.benchmark, *episode.actions
            products.add(recipe.product(env.unwrapped) if recipe.product else played)
            if write and isinstance(env.unwrapped, MaskedEnv):
                finished.append(env.unwrapped.fork())

    scores = score(
        settings.env,
        agents | {label: Path(folder).absolute()},
        recipe.episodes if episodes is None else episodes,
        seed,
        split=split,
        options=options,
        benchmarks=settings.benchmarks,
        listener=listener,
        on_episode=keep,
    )
    results: dict[str, Any] = {
        "env": settings.env,
        "env_id": settings.env,
        "steps": progress.steps,
        "train_seconds": round(progress.seconds, 1),
        "episodes": scores[-1].episodes,
        "mean_return": scores[-1].mean_return,
        "baseline_return": scores[0].mean_return,
        "success_rate": scores[-1].success_rate,
        "distinct_share": len(products) / scores[-1].episodes,
        "scores": [each._asdict() for each in scores],
    }
    if write:
        listener(1, "writing samples")
        with claim_run(settings, folder):
            for pattern in recipe.showcase_files:  # An earlier evaluation may have shown more.
                for path in Path(folder).glob(pattern):
                    path.unlink()
            results |= recipe.showcase(finished, Path(folder)) if recipe.showcase else {}
            if finished:
                save_states(Path(folder, EPISODES), [env.state for env in finished])
            write_file(Path(folder, CURVE), _curve_picture(progress, scores))
            write_record(Path(folder, RESULTS), "relay-gym results", RESULTS_VERSION, results)
    return results


def _rivals(settings: Settings, split: str, options: dict[str, Any]) -> list[str]:
    """Those that can play with the run's options."""
    found = []
    with make_env(settings.task, split, options) as env:
        for name in settings.recipe.rivals:
            with contextlib.suppress(UsageError):
                load_agent(name, env)
                found.append(name)
    return found


def _split(settings: Settings) -> str:
    """The test split, or the valid one if the first is empty or has no labels."""
    if settings.benchmarks is None:
        return "test"
    for split in ("test", "valid"):
        found = get_dataset(settings.benchmarks).split(split).benchmarks()
        if any(getattr(each.load(), "labelled", True) for each in itertools.islice(found, 1)):
            return split
    raise UsageError(f"{settings.benchmarks} has no test or valid benchmarks to evaluate on")


def _curve_picture(progress: Progress, scores: list[Score]) -> bytes:
    figure = Figure(figsize=(9, 4), dpi=100, layout="constrained")
    axes = figure.add_subplot(xlabel="environment steps", ylabel="return of an episode")
    if progress.curve:
        steps, returns = np.array(progress.curve).T
        axes.plot(steps, returns, ".", color="C0", alpha=0.08, markersize=3)
        # Smoothed over steps, not episodes: imitation takes many steps and plays few episodes.
        along, width = np.linspace(steps.min(), steps.max(), 100), 1 + steps.max() / 10
        means = [np.average(returns, weights=np.exp(-(((steps - x) / width) ** 2))) for x in along]
        axes.plot(along, means, color="C0", label="training, while it explores")
    for number, each in enumerate(scores, 1):
        label = f"{'this run' if each is scores[-1] else each.agent}, held out"
        axes.axhline(each.mean_return, color=f"C{number}", linestyle="--", label=label)
    figure.legend(loc="outside right upper")
    return png_of(figure)
