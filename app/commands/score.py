"""`relay-gym score`."""

from __future__ import annotations

from typing import Annotated

import typer

from relay_gym.commands._shared import (
    EnvId,
    EnvOptions,
    Json,
    Ray,
    Seed,
    Workers,
    emit,
    progress,
    settings_of,
    workers,
)


def register(app: typer.Typer) -> None:
    app.command("score")(score)


def score(
    env: EnvId,
    agent: Annotated[
        list[str],
        typer.Option(
            help="random, heuristic, search, pretrained, a run's folder, a .zip of"
            " stable-baselines3, or FILE.py:NAME. Repeat it to compare agents."
        ),
    ],
    episodes: Annotated[int, typer.Option(min=1, help="For each agent.")] = 100,
    seed: Seed = 0,
    split: Annotated[str, typer.Option(help="train, valid or test.")] = "test",
    option: EnvOptions = None,
    benchmarks: Annotated[str | None, typer.Option(help="The dataset to play.")] = None,
    count: Workers = None,
    ray: Ray = None,
    as_json: Json = False,
) -> None:
    """Play agents on the same held-out episodes, and compare them."""
    from relay_gym.agents import scoring

    with workers(ray, count), progress("scoring", 1) as update:
        scores = scoring.score(
            env,
            agent,
            episodes,
            seed,
            split=split,
            options=settings_of(option),
            benchmarks=benchmarks,
            listener=update,
        )
    if as_json:
        for each in scores:
            emit(each._asdict(), as_json)
    else:
        print(scoring.table(scores))
