"""`relay-gym score`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from relay_gym.commands._shared import (
    EnvId,
    EnvOptions,
    Json,
    Ray,
    Seed,
    Turns,
    Workers,
    emit,
    progress,
    settings_of,
    split_names,
    workers,
)
from relay_gym.core.errors import UsageError


def register(app: typer.Typer) -> None:
    app.command("score")(score)


def score(
    env: EnvId,
    agent: Annotated[
        list[str],
        typer.Option(
            help="random, heuristic, search, pretrained, a run's folder, a .zip of"
            " stable-baselines3, FILE.py:NAME, or chat:MODEL. Repeat it to compare agents."
        ),
    ],
    episodes: Annotated[int, typer.Option(min=1, help="For each agent.")] = 100,
    seed: Seed = 0,
    split: Annotated[str, typer.Option(help="train, valid or test.")] = "test",
    option: EnvOptions = None,
    benchmarks: Annotated[str | None, typer.Option(help="The dataset to play.")] = None,
    max_calls: Annotated[
        int | None, typer.Option(min=0, help="TVM calls for an episode, with those of its forks.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="Add a JSON line for each episode, and resume from them.")
    ] = None,
    sweep: Annotated[
        str | None, typer.Option(metavar="NAME=A,B,...", help="Score each value of an option.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(help="Draw the agents against the swept option: .png or .svg.")
    ] = None,
    endpoint: Annotated[
        str | None, typer.Option(metavar="URL", help="The OpenAI-compatible API of chat:MODEL.")
    ] = None,
    turns: Turns = 1,
    parallel: Annotated[int, typer.Option(min=1, help="Requests to have open at one time.")] = 8,
    request: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="A field of each request, such as max_tokens=900."),
    ] = None,
    count: Workers = None,
    ray: Ray = None,
    as_json: Json = False,
) -> None:
    """Play agents on the same held-out episodes, and compare them."""
    from relay_gym.agents import scoring
    from relay_gym.agents.episodes import make_env
    from relay_gym.agents.language.endpoints import Endpoint
    from relay_gym.agents.scoring.summary import Lines
    from relay_gym.agents.tasks import get_task

    task, options, (name, values) = get_task(env), settings_of(option), _swept(sweep)
    server = Endpoint(endpoint, turns, parallel, settings_of(request)) if endpoint else None
    if plot:
        from relay_gym.agents.scoring import plot as plotting

        plotting.claim_plot(plot)

    def table_for(swept: dict[str, Any]) -> list[scoring.Score]:
        lines = Lines(agent)
        with progress("scoring", 1) as update:
            return scoring.score(
                env,
                agent,
                episodes,
                seed,
                split=split,
                options=options | swept,
                benchmarks=benchmarks,
                max_calls=max_calls,
                out=out,
                endpoint=server,
                listener=update,
                on_score=lambda row: emit(
                    row._asdict() | ({"sweep": swept} if swept else {}), as_json, lines.of(row)
                ),
            )

    rows: dict[str, list[scoring.Score]] = {}
    with workers(ray, count):
        for swept in values.values() if sweep else ():  # A bad value is refused before any work.
            make_env(task, split, options | swept).close()
        for text, swept in values.items():
            if swept and not as_json:
                emit({}, as_json, "\n" * bool(rows) + f"{name}={text}")
            rows[text] = table_for(swept)
    if plot:
        plotting.plot(plot, f"{task.env_id}, {episodes} {split} episodes", name, rows)


def _swept(sweep: str | None) -> tuple[str, dict[str, dict[str, Any]]]:
    """The option's name, and for each value as it was written, the option with that value."""
    if sweep is None:
        return "", {"": {}}
    name, _, values = sweep.partition("=")
    if not split_names(values):
        raise UsageError(f"expected NAME=A,B,..., such as level=4,8,16, and not {sweep!r}")
    return name, {text: settings_of([f"{name}={text}"]) for text in split_names(values)}
