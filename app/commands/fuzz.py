"""`relay-gym fuzz`: a campaign that finds, groups and reduces faults of TVM."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from relay_gym.commands._shared import (
    Json,
    JUnit,
    KnownFaults,
    Python,
    Ray,
    Seed,
    WithCoverage,
    Workers,
    emit,
    own_build,
    progress,
    say,
    split_names,
    workers,
)

if TYPE_CHECKING:
    from relay_gym.fuzz.junit import Test
    from relay_gym.fuzz.store import Summary


def register(app: typer.Typer) -> None:
    app.command()(fuzz)


def fuzz(
    out: Annotated[Path, typer.Option(help="The campaign's folder. One that exists is resumed.")],
    minutes: Annotated[float, typer.Option(min=0, help="How long to go on for.")] = 10,
    graphs: Annotated[
        int | None, typer.Option(min=0, help="Stop once this build has had this many graphs.")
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
        Path | None, typer.Option(help="Draw graphs from this trained run, or `pretrained`.")
    ] = None,
    corpus: Annotated[
        Path | None, typer.Option(help="A folder of your own programs, to try and to mutate.")
    ] = None,
    backend: Annotated[str, typer.Option(help="relax, relay, or relax,relay for both.")] = "relax",
    seed: Seed = 0,
    coverage: WithCoverage = False,
    python: Python = None,
    known: KnownFaults = None,
    fail_on_new: Annotated[
        bool, typer.Option("--fail-on-new", help="Exit with 1 if a cause is not a known one.")
    ] = False,
    junit: JUnit = None,
    count: Workers = None,
    ray: Ray = None,
    as_json: Json = False,
) -> None:
    """Look for faults of TVM, and write a page with a small reproducer for each."""
    from relay_gym.fuzz import page
    from relay_gym.fuzz.campaign import Progress, run_campaign
    from relay_gym.fuzz.junit import claim_junit, write_junit
    from relay_gym.fuzz.suite import KNOWN_FAULTS

    if junit:
        claim_junit(junit)
    first_backend = backend.partition(",")[0].strip()
    with (
        workers(ray, count),
        own_build(python, first_backend, ray),
        progress("fuzzing", 60 * minutes) as update,
    ):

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
                known=known or [KNOWN_FAULTS],
                on_progress=show,
            )
        except KeyboardInterrupt:
            say("interrupted: the same command resumes the campaign")
            raise typer.Exit(130) from None
    record = _record(summary, coverage) | {"page": str(out / page.FILE)}
    emit(record, as_json, "\n".join(_lines(summary, record)))
    if junit:
        write_junit(junit, "relay-gym fuzz", list(_tests(summary, out)))
    raise typer.Exit(int(fail_on_new and not all(cause.known for cause in summary.causes)))


def _record(summary: Summary, coverage: bool) -> dict[str, Any]:
    record = {
        "graphs": summary.graphs,
        "faults": len(summary.faults),
        "fixed": [group.number for group in summary.groups if group.mended],
        "causes": len(summary.causes),
        "new_causes": sum(not cause.known for cause in summary.causes),
        "inconclusive": summary.verdicts["inconclusive"],
        "seconds": round(summary.seconds, 1),
        "verdicts": summary.verdicts,
        "passes_triggered": summary.triggered,
        "groups": {group.case.report.signature: len(group.times) for group in summary.faults},
        "by_cause": [{"groups": c.groups, "known": c.known or None} for c in summary.causes],
    }
    if coverage or summary.coverage:
        record["blocks"] = sum(reach.blocks.reached for reach in summary.coverage) or None
        record["lines"] = sum(reach.lines.reached for reach in summary.coverage) or None
        record["blocks_by_part"] = {
            reach.backend: {part.name: part.share.reached for part in reach.parts(".cc")}
            for reach in summary.coverage
        }
    return record


def _lines(summary: Summary, record: dict[str, Any]) -> Iterator[str]:
    for group in summary.groups:
        if group.mended:
            yield f"fixed:\n{group.number:3}. {group.case.report.signature}"
    for cause in summary.causes:
        yield f"known as {cause.known}:" if cause.known else "new:"
        for group in summary.groups_of(cause):
            yield f"{group.number:3}. {group.case.report.signature} ({len(group.times)} graphs)"
    if summary.coverage:
        yield "reached {blocks} blocks and {lines} lines of Python".format(**record)
    yield (
        "{faults} faults in {graphs} graphs, {inconclusive} inconclusive;"
        " {causes} causes, {new_causes} new: {page}"
    ).format(**record)


def _tests(summary: Summary, out: Path) -> Iterator[Test]:
    """One for the campaign, so that the file is never empty, and one for each cause."""
    from relay_gym.fuzz.junit import Test
    from relay_gym.fuzz.reproducer import group_folder

    yield Test("campaign", "passed", details=f"{summary.graphs} graphs", seconds=summary.seconds)
    for cause in summary.causes:
        report = summary.groups_of(cause)[0].case.report
        folders = (str(out / group_folder(number)) for number in cause.groups)
        details = "\n".join([report.message, *folders])
        if cause.known:
            yield Test(report.signature, "skipped", f"known as {cause.known}", details)
        else:
            yield Test(report.signature, "failure", "a new fault", details)
