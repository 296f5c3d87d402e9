"""Options and output that the subcommands share. Results go to stdout, progress to stderr."""

from __future__ import annotations

import contextlib
import json
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer

from relay_gym.core.errors import UsageError

Json = Annotated[bool, typer.Option("--json", help="Print JSON Lines on stdout and nothing else.")]
Seed = Annotated[int, typer.Option("--seed", "-s", min=0, max=2**31 - 1, help="The random seed.")]
EnvId = Annotated[
    str, typer.Option("--env", metavar="ID", help="An id, or a name for its newest version.")
]
EnvOptions = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="NAME=VALUE", help="An option of the environment."),
]
Turns = Annotated[
    int, typer.Option(min=1, help="Replies that a language model may try. The best counts.")
]
BackendName = Annotated[str, typer.Option("--backend", help="relax or relay.")]
Passes = Annotated[str, typer.Option("--passes", help="Passes to run first, such as A,B.")]
Target = Annotated[str, typer.Option("--target", help="The TVM target.")]
Ray = Annotated[
    str | None, typer.Option("--ray", metavar="ADDRESS", help="Run TVM on this Ray cluster.")
]

Python = Annotated[
    str | None, typer.Option("--python", metavar="PATH", help="A Python with your own TVM.")
]
KnownFaults = Annotated[
    list[Path] | None,
    typer.Option("--known", help="A campaign or suite of faults that count as known."),
]
JUnit = Annotated[Path | None, typer.Option("--junit", help="Also write the results as JUnit XML.")]
WithCoverage = Annotated[
    bool, typer.Option("--coverage", help="Count the basic blocks of TVM that are reached.")
]
Workers = Annotated[
    int | None, typer.Option("--workers", min=1, help="TVM workers; by default one a core.")
]

_SECONDS_BETWEEN_LINES = 10
_result_streams: list[TextIO] = []


@contextlib.contextmanager
def workers(ray: str | None, count: int | None = None) -> Iterator[None]:
    """Run TVM in `count` workers: on this machine, or on the Ray cluster at an address.

    NumPy gets one thread meanwhile, since its others would spin on the cores that TVM needs.
    """
    from threadpoolctl import threadpool_limits

    from relay_gym.compilers.runtime.pool import LocalPool, use_pool
    from relay_gym.compilers.runtime.ray_pool import RayPool

    _result_streams.append(sys.stdout)
    try:
        with (
            contextlib.redirect_stdout(sys.stderr),  # Ray prints its warnings on stdout.
            threadpool_limits(1, "blas"),
            use_pool(LocalPool(count) if ray is None else RayPool(ray, count)),
        ):
            yield
    finally:
        _result_streams.pop()


@contextlib.contextmanager
def own_build(python: str | None, backend: str, ray: str | None = None) -> Iterator[str | None]:
    """Use the TVM of another Python, if one is named, and yield its version."""
    from relay_gym.compilers.backends import use_python
    from relay_gym.compilers.backends.running import toolchain_version

    if python and ray:
        raise UsageError("with --ray, each node names its own build in its environment variables")
    with use_python(python, backend):
        yield python and toolchain_version(backend)


def split_names(text: str) -> tuple[str, ...]:
    """The names in a comma-separated option."""
    return tuple(name.strip() for name in text.split(",") if name.strip())


def settings_of(assignments: Iterable[str] | None) -> dict[str, Any]:
    """The values of a repeated NAME=VALUE option. A value is JSON, or else plain text."""
    settings = {}
    for assignment in assignments or ():
        name, equals, value = assignment.partition("=")
        if not equals:
            raise UsageError(f"expected NAME=VALUE, not {assignment!r}")
        try:
            settings[name] = json.loads(value.lower() if value in ("True", "False") else value)
        except ValueError:
            settings[name] = value
    return settings


def emit(record: Mapping[str, Any], as_json: bool, text: str | None = None) -> None:
    """Print one result: a JSON line, or else `text`, or else a line for each field."""
    if as_json:
        text = json.dumps(_finite(record))
    elif text is None:
        width = max(map(len, record))
        text = "\n".join(
            f"{name:{width}}  {f'{value:.4g}' if isinstance(value, float) else value}"
            for name, value in record.items()
        )
    print(text, file=_result_streams[0] if _result_streams else sys.stdout, flush=True)


def say(message: str) -> None:
    """Tell the user something that is not a result."""
    print(message, file=sys.stderr, flush=True)


@contextlib.contextmanager
def progress(title: str, total: float | None) -> Iterator[Callable[[float, str], None]]:
    """Yields `update(done, status)`: a live bar on a terminal, an occasional line elsewhere."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import Progress, TextColumn

        columns = (
            *Progress.get_default_columns(),
            TextColumn("{task.fields[status]}", markup=False),
        )
        with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
            task = bar.add_task(title, total=total, status="")
            yield lambda done, status: bar.update(task, completed=done, status=status)
        return
    last = -math.inf

    def update(done: float, status: str) -> None:
        nonlocal last
        if time.monotonic() - last >= _SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            say(f"{title}: {f'{min(done / total, 1):.0%} ' if total else ''}{status}")

    yield update


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity: they become null."""
    if isinstance(value, Mapping):
        return {name: _finite(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
