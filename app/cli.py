"""The `relay-gym` command: gathers the subcommands and turns errors into exit statuses."""

from __future__ import annotations

import importlib
import pkgutil
import sys
import warnings

import typer

from relay_gym import commands
from relay_gym.graph.errors import Error, Notice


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


def main() -> None:
    """Exit with 0 if all is fine, 1 if a checked program is not `ok`, 2 on bad usage or input."""
    usual = warnings.formatwarning
    warnings.formatwarning = lambda message, category, *rest: (  # type: ignore[assignment]
        f"notice: {message}\n" if issubclass(category, Notice) else usual(message, category, *rest)
    )
    try:
        build_app()(prog_name="relay-gym")
    except (Error, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
