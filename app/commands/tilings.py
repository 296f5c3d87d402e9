"""`relay-gym tilings`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from relay_gym.commands._shared import Json, Seed, emit, progress
from relay_gym.commands._stopping import gentle_stop


def register(app: typer.Typer) -> None:
    group = typer.Typer(help="Record and learn from timed tilings.", no_args_is_help=True)
    group.command("record")(record)
    group.command("fit")(fit)
    app.add_typer(group, name="tilings")


def record(
    out: Annotated[Path, typer.Option(help="A .csv or .csv.gz file. A table in it is continued.")],
    rows: Annotated[int, typer.Option(min=1, help="How many rows it should have.")] = 20_000,
    benchmarks: Annotated[
        str, typer.Option(help="The dataset whose kernels are timed.")
    ] = "benchmark://kernels-v1/train",
    threads: Annotated[
        int | None, typer.Option(min=1, max=1024, help="A kernel's threads; by default one a core.")
    ] = None,
    target: Annotated[str, typer.Option(help="native, or a TVM target that runs here.")] = "native",
    as_json: Json = False,
) -> None:
    """Time tilings of many kernels on this machine, which should be otherwise idle."""
    from relay_gym.agents.tuning import recording
    from relay_gym.compilers.runtime.pool import usable_cores
    from relay_gym.compilers.tuning.measurer import find_machine

    machine = find_machine(target, threads or usable_cores())
    with gentle_stop() as stop, progress("recording", rows) as update:
        races = recording.record(out, rows, machine, benchmarks, update, stop)
        total = sum(len(race.times) for race in races)
        emit({"table": str(out), "races": len(races), "rows": total}, as_json)


def fit(
    table: Annotated[Path, typer.Argument(metavar="TABLE", help="What `record` wrote.")],
    out: Annotated[Path, typer.Option(help="A folder for the model.")],
    rounds: Annotated[int | None, typer.Option(min=0, help="Of PPO, after imitation.")] = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Fit a ranker and a policy, which `optimize --policy` and `score --agent` take."""
    from relay_gym.agents.tuning.learning import ROUNDS, pretrain
    from relay_gym.agents.tuning.model import FORMAT, RECORD, VERSION
    from relay_gym.core.storage import read_record

    with progress("fitting", 1) as update:
        pretrain(out, update, table, ROUNDS if rounds is None else rounds, seed)
    emit({"model": str(out), **read_record(out / RECORD, FORMAT, VERSION)}, as_json)
