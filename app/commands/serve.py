"""`relay-gym serve`."""

from __future__ import annotations

import functools
import socket
from typing import Annotated

import typer

from relay_gym.commands._shared import EnvId, EnvOptions, Turns, Workers, say, settings_of, workers


def register(app: typer.Typer) -> None:
    app.command("serve")(serve)


def serve(
    env: EnvId,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    split: Annotated[str, typer.Option(help="train, valid or test.")] = "train",
    option: EnvOptions = None,
    benchmarks: Annotated[str | None, typer.Option(help="The dataset to play.")] = None,
    turns: Turns = 1,
    steps: Annotated[
        bool, typer.Option("--steps", help="Take one action a message, and no whole answers.")
    ] = False,
    clients: Annotated[int, typer.Option(min=1, help="The most at one time.")] = 64,
    count: Workers = None,
) -> None:
    """Offer a task to language models, by OpenEnv's protocol."""
    from relay_gym.agents.episodes import dataset_for, make_env
    from relay_gym.agents.language.conversations import require_extra
    from relay_gym.agents.tasks import get_task
    from relay_gym.benchmarks import get_dataset

    require_extra("openenv")
    import uvicorn

    from relay_gym.agents.language.serving import application

    task, options = get_task(env), settings_of(option)
    named = dataset_for(task, options, benchmarks)
    dataset = get_dataset(named).split(split) if named else None
    make = functools.partial(make_env, task, split, options)
    with workers(None, count), socket.create_server((host, port)) as listener:
        config = uvicorn.Config(
            application(clients, make, dataset, turns, steps), log_level="error"
        )
        say(f"Serving {task.env_id} at http://{host}:{listener.getsockname()[1]}")
        uvicorn.Server(config).run([listener])
