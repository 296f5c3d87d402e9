"""`relay-gym collect`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from relay_gym.commands._shared import EnvId, EnvOptions, Json, Seed, emit, progress, settings_of


def register(app: typer.Typer) -> None:
    app.command("collect")(collect)


def collect(
    env: EnvId,
    agent: Annotated[str, typer.Option(help="Any agent that score takes.")],
    out: Annotated[Path, typer.Option(help="A folder for Minari, or FILE.jsonl for chats.")],
    episodes: Annotated[int, typer.Option(min=1, help="How many to play.")] = 100,
    seed: Seed = 0,
    split: Annotated[str, typer.Option(help="train, valid or test.")] = "train",
    option: EnvOptions = None,
    benchmarks: Annotated[str | None, typer.Option(help="The dataset to play.")] = None,
    as_json: Json = False,
) -> None:
    """Write an agent's episodes as a Minari data set, or its solutions for fine-tuning."""
    from relay_gym.agents import collecting

    with progress("collecting", 1) as update:
        result = collecting.collect(
            env,
            agent,
            episodes,
            out,
            seed,
            split=split,
            options=settings_of(option),
            benchmarks=benchmarks,
            listener=update,
        )
    emit(result._asdict() | {"out": str(out)}, as_json)
