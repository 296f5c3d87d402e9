"""`relay-gym replay`: check that saved episodes earn their rewards again."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from relay_gym.commands._shared import Json, emit, say
from relay_gym.core.errors import Error, FormatError


def register(app: typer.Typer) -> None:
    app.command()(replay)


def replay(
    file: Annotated[Path, typer.Argument(help="States in JSON Lines or CSV.")],
    tolerance: Annotated[
        float | None,
        typer.Option(min=0, help="The relative tolerance, in place of the environment's own."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Replay saved episodes and check that their rewards reproduce."""
    from relay_gym.envs import replay as replaying
    from relay_gym.envs.state import load_states

    states = load_states(file)
    if not states:
        raise FormatError(f"{file} holds no states")
    status = 0
    for number, state in enumerate(states, 1):
        try:
            reproduced, reward, message = replaying.replay(state, tolerance)
        except Error as error:
            say(f"error: {file}, state {number} cannot be replayed: {error}")
            status = 2
            continue
        record = {
            "state": number,
            "benchmark": state.benchmark,
            "reproduced": reproduced,
            "recorded_reward": state.reward,
            "reward": reward,
            "message": message,
        }
        verdict = "reproduced" if reproduced else "DIFFERS"
        parts = str(number), verdict, f"reward {reward:.6g}", state.benchmark, message
        emit(record, as_json, "  ".join(filter(None, parts)))
        status = max(status, int(not reproduced))
    raise typer.Exit(status)
