"""The `relay-gym` command: gathers the subcommands and turns errors into exit statuses."""

from __future__ import annotations

import importlib
import os
import pkgutil
import runpy
import sys
import warnings
from pathlib import Path

import typer

from relay_gym import commands
from relay_gym.commands._stopping import obeying_signals
from relay_gym.core.errors import Error, Notice, UsageError

PLUGINS = "RELAY_GYM_PLUGINS"


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Reinforcement learning on tensor compilers.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(lambda: None)
    for module in pkgutil.iter_modules(commands.__path__):
        if not module.name.startswith("_"):
            importlib.import_module(f"{commands.__name__}.{module.name}").register(app)
    return app


def load_plugins() -> None:
    """Run the Python files in which the user registers operators, rewards and datasets."""
    for path in filter(None, os.environ.get(PLUGINS, "").split(os.pathsep)):
        file = Path(path).expanduser().resolve()
        sys.path.append(str(file.parent))  # As a script can, it may import the files beside it.
        try:
            runpy.run_path(str(file), run_name="relay_gym_plugin")
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise UsageError(f"{path}, in {PLUGINS}, failed: {cause}") from None


def main() -> None:
    """Exit with 0 if all is fine, 1 if a checked program is not `ok`, 2 on bad usage or input."""
    usual = warnings.formatwarning
    warnings.formatwarning = lambda message, category, *rest: (
        f"notice: {message}\n" if issubclass(category, Notice) else usual(message, category, *rest)
    )
    with obeying_signals():
        try:
            load_plugins()
            build_app()(prog_name="relay-gym")
        except (Error, OSError) as error:
            print(f"error: {error}", file=sys.stderr)
            sys.exit(2)


if __name__ == "__main__":
    main()
