"""`relay-gym fuzz`: a campaign that finds, groups and reduces faults of TVM."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from relay_gym.commands._shared import (
    Json,
    Ray,
    Seed,
    WithCoverage,
    Workers,
    emit,
    progress,
    say,
    split_names,
    workers,
)


def register(app: typer.Typer) -> None:
    app.command()(fuzz)


def fuzz(
    out: Annotated[Path, typer.Option(help="The campaign's folder. One that exists is resumed.")],
    minutes: Annotated[float, typer.Option(min=0, help="How long to go on for.")] = 10,
    graphs: Annotated[
        int | None, typer.Option(min=0, help="Stop once the campaign has this many graphs.")
    ] = None,
    generator: Annotated[
        str,
        typer.Option(
            "--generator", "-g", help="constrained, untidy, random, graphfuzz or mutation."
        ),
    ] = "constrained",
    opset: Annotated[
        str, typer.Option(help="common, all, all-v1, or operators such as A,B.")
    ] = "all",
    policy: Annotated[
        Path | None, typer.Option(help="Draw graphs from this trained run, not a generator.")
    ] = None,
    corpus: Annotated[
        Path | None, typer.Option(help="A folder of your own programs, to try and to mutate.")
    ] = None,
    backend: Annotated[str, typer.Option(help="relax, relay, or relax,relay for both.")] = "relax",
    seed: Seed = 0,
    coverage: WithCoverage = False,
    count: Workers = None,
    ray: Ray = None,
    as_json: Json = False,
) -> None:
    """Look for faults of TVM, and write a page with a small reproducer for each."""
    from relay_gym.fuzz import page
    from relay_gym.fuzz.campaign import Progress, run_campaign

    with workers(ray, count), progress("fuzzing", 60 * minutes) as update:

        def show(now: Progress) -> None:
            counts = f"{now.verdicts.total()} graphs, {now.verdicts['inconclusive']} inconclusive"
            counts += f", {now.blocks} blocks" if now.blocks else ""
            finishing = ", finishing" if now.seconds > 60 * minutes else ""
            update(min(now.seconds, 60 * minutes), f"{counts}, {now.faults} faults{finishing}")

        try:
            summary = run_campaign(
                out,
                minutes=minutes,
                graphs=graphs,
                generator=generator,
                opset=opset,
                policy=policy,
                backends=split_names(backend),
                seed=seed,
                coverage=coverage,
                corpus=corpus,
                on_progress=show,
            )
        except KeyboardInterrupt:
            say("interrupted: the same command resumes the campaign")
            raise typer.Exit(130) from None
    groups = {group.case.report.signature: len(group.times) for group in summary.groups}
    record = {
        "graphs": summary.graphs,
        "faults": len(groups),
        "inconclusive": summary.verdicts["inconclusive"],
        "seconds": round(summary.seconds, 1),
        "verdicts": summary.verdicts,
        "passes_triggered": summary.triggered,
        "groups": groups,
        "page": str(out / page.FILE),
    }
    lines = [
        *(f"{n:3}. {name} ({hits} graphs)" for n, (name, hits) in enumerate(groups.items(), 1)),
        "{faults} faults in {graphs} graphs, {inconclusive} inconclusive: {page}".format(**record),
    ]
    if coverage or summary.coverage:
        record["blocks"] = sum(reach.blocks.reached for reach in summary.coverage) or None
        record["lines"] = sum(reach.lines.reached for reach in summary.coverage) or None
        record["blocks_by_part"] = {
            reach.backend: {part.name: part.share.reached for part in reach.parts(".cc")}
            for reach in summary.coverage
        }
    if summary.coverage:
        lines.insert(-1, "reached {blocks} blocks and {lines} lines of Python".format(**record))
    emit(record, as_json, "\n".join(lines))
