"""`relay-gym play`."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import typer

from relay_gym.commands._shared import EnvId, EnvOptions, Seed, say, settings_of
from relay_gym.core.errors import Error, UsageError


def register(app: typer.Typer) -> None:
    app.command("play")(play)


def play(
    env: EnvId,
    seed: Seed = 0,
    split: Annotated[str, typer.Option(help="train, valid or test.")] = "train",
    option: EnvOptions = None,
    save: Annotated[
        Path | None, typer.Option(help="On leaving, add the episode to this file, for replay.")
    ] = None,
) -> None:
    """Play an episode by hand, with undo and hints."""
    from rich.console import Console

    from relay_gym.agents.by_hand import HELP, Game
    from relay_gym.agents.episodes import make_env
    from relay_gym.agents.tasks import get_task
    from relay_gym.envs.base import MaskedEnv

    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=not sys.stdout.isatty())
    with make_env(get_task(env), split, settings_of(option)) as wrapped:
        if not isinstance(made := wrapped.unwrapped, MaskedEnv):
            raise UsageError(f"{env} cannot describe its steps in words, so it cannot be played")
        game = Game(made, seed, save and save.expanduser())
        console.print(f"{game.show()}\n{HELP}")
        try:
            for line in _lines(game.words):
                try:
                    console.print(f"\n{game.answer(line)}")
                except Error as error:
                    say(f"error: {error}")
        finally:
            if save and made.state.actions:
                console.print(game.save())


def _lines(words: Callable[[], list[str]]) -> Iterator[str]:
    """What the player types, until `quit` or the end of the input. Tab completes `words`."""
    import readline  # Importing it changes `input` for the whole process.

    def complete(text: str, index: int) -> str | None:
        return [*(word for word in words() if word.lower().startswith(text.lower())), None][index]

    readline.set_completer(complete)
    readline.set_completer_delims("")
    readline.parse_and_bind("tab: complete")
    sys.stdin.reconfigure(errors="replace")  # type: ignore[union-attr]
    with contextlib.suppress(EOFError):
        while True:
            line = input("> ").strip().removeprefix("\ufeff")
            if not sys.stdin.isatty():
                print(line)
            if line.lower() in ("quit", "exit"):
                return
            yield line
    print()
