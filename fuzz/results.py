"""What the verdict on a user's program means: beside known faults, and beside another build."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from relay_gym.compilers.backends import Pipeline
from relay_gym.compilers.oracle import Report
from relay_gym.compilers.runtime.tasks import Verdict
from relay_gym.fuzz.junit import Status, Test


class Result(NamedTuple):
    path: Path
    pipeline: Pipeline
    report: Report
    known: str | None = None
    """The name of the known fault, or "". None if no known faults were given."""
    before: Report | None = None
    """The report of the build that it is compared with."""
    coverage: Mapping[str, int | None] = {}

    @property
    def change(self) -> str | None:
        """TVM's messages differ between versions, so an error is told by its verdict and blame."""
        now, before = self.report, self.before
        if before is None:
            return None
        same_way = now.verdict is not Verdict.WRONG_RESULT or now.signature == before.signature
        if same_way and (now.verdict, now.blamed) == (before.verdict, before.blamed):
            return "unchanged"
        if now.verdict.is_fault:
            return "new"
        return "fixed" if before.verdict.is_fault and now.verdict is Verdict.OK else "changed"

    @property
    def fails(self) -> bool:
        """Whether the command should. Where there is something to compare with, only news does."""
        verdict = self.report.verdict
        if self.known is None and self.before is None:
            return verdict is not Verdict.OK
        is_bad = verdict.is_fault or verdict is Verdict.INVALID
        return is_bad and not self.known and self.change != "unchanged"

    def record(self) -> dict[str, Any]:
        record = {"file": str(self.path), **_fields(self.report), **self.coverage}
        record["passes"] = self.pipeline.passes
        if self.known is not None:
            record["known"] = self.known or None
        if self.before is not None:
            record |= {"change": self.change, "against": _fields(self.before)}
        return record

    def line(self) -> str:
        report, notes = self.report, []
        if self.before is not None:
            was = "" if self.change == "unchanged" else f", was {self.before.verdict}"
            notes.append(f"{self.change}{was}")
        if self.known is not None and report.verdict.is_fault:
            notes.append(f"known as {self.known}" if self.known else "not known")
        if self.pipeline.passes and report.verdict is Verdict.OK:
            notes.append(f"fired: {', '.join(report.fired) or 'no pass'}")
        if report.judged is not None:
            notes.append(f"{math.floor(1000 * report.judged) / 10:g}% judged")
        if self.coverage.get("blocks"):
            notes.append(f"{self.coverage['blocks']} blocks")
        noted = f" ({'; '.join(notes)})" if notes else ""
        message = " ".join(report.message.split())
        return f"{self.path}: {report.verdict}{noted}  {message:.300}".rstrip()

    def test(self) -> Test:
        report = self.report
        status: Status = "passed" if report.verdict is Verdict.OK else "skipped"
        summary, details = report.signature or report.verdict, f"{self.line()}\n{report.message}"
        seconds = sum(report.seconds.values())
        return Test(str(self.path), "failure" if self.fails else status, summary, details, seconds)


def _fields(report: Report) -> dict[str, Any]:
    names = "verdict", "message", "signature", "fired", "ran", "judged"
    return {name: getattr(report, name) for name in names}
