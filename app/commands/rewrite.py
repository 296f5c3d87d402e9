"""`relay-gym rewrite`: turn a program into a cheaper one that computes the same."""

from __future__ import annotations

import collections
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from relay_gym.commands._data import Data, Dims, RunPython
from relay_gym.commands._shared import Json, Seed, emit, say
from relay_gym.core.errors import TooLarge, UsageError
from relay_gym.core.ownership import claim_file, is_noted, note

if TYPE_CHECKING:
    from relay_gym.compilers.oracle import Judgement
    from relay_gym.graph.ir import Graph

_PICTURES = "before.png", "after.png"


def register(app: typer.Typer) -> None:
    app.command()(rewrite)


def rewrite(
    program: Annotated[
        str, typer.Argument(metavar="FILE_OR_URI", help="A program's file, or a benchmark's URI.")
    ],
    seconds: Annotated[float, typer.Option(min=0, help="The longest time to search.")] = 5,
    out: Annotated[Path | None, typer.Option(help="Where to write the result.")] = None,
    draw: Annotated[
        Path | None, typer.Option(help="A folder for before.png and after.png.")
    ] = None,
    seed: Seed = 0,
    dim: Dims = None,
    run_python: RunPython = False,
    as_json: Json = False,
) -> None:
    """Find a cheaper program that computes the same, and check it against the original."""
    from relay_gym.agents.rewriting.graphs import rewritten
    from relay_gym.benchmarks import get_benchmark
    from relay_gym.compilers.runtime.tasks import Limits
    from relay_gym.graph.rules import cost
    from relay_gym.graph.text.files import claim_program, save_signed

    if out and out.resolve() == Path(program).resolve():
        raise UsageError("the program and --out must be different files")
    if out:
        claim_program(out, "rewrite")
    pictures = [draw / name for name in _PICTURES] if draw else []
    for path in pictures:
        claim_file(path, is_noted)
    if "://" in program:
        before = get_benchmark(program).graph
    else:
        before = Data.from_options(dim, None, run_python).read(Path(program), Limits()).graph
    after, moves = rewritten(before, seconds, seed)
    verdict, message = _compare(before, after, seed)
    rules = collections.Counter(map(str, moves))
    costs = cost(before), cost(after)
    if verdict.is_fault:
        out = None
    elif out:
        save_signed(after, out, "rewrite")
    for path, graph in zip(pictures, (before, after), strict=False):
        _draw(graph, path)
    record = {"cost_before": costs[0], "cost_after": costs[1], "rules": rules}
    lines = [f"{count:4} x {rule}" for rule, count in rules.items()] or ["No rule gains anything."]
    lines += ["", f"cost before  {costs[0]:15,.0f}"]
    lines += [f"cost after   {costs[1]:15,.0f}  {costs[0] / costs[1]:.2f} times less"]
    lines += [
        f"check        {verdict} {message}".rstrip(),
        *([f"written to   {out}"] if out else []),
    ]
    checked = {"verdict": verdict, "message": message, "out": out and str(out)}
    emit(record | checked, as_json, "\n".join(lines))
    if verdict.is_fault:
        say("error: the result differs from the original, so it is not written")
        raise typer.Exit(1)


def _compare(before: Graph, after: Graph, seed: int) -> Judgement:
    """By the reference, on seeded data. Unknown sizes get two values."""
    from relay_gym.compilers.oracle import Judgement, judge
    from relay_gym.compilers.oracle.arguments import choose_arguments
    from relay_gym.compilers.runtime.tasks import Limits, Verdict
    from relay_gym.graph.costs import check_comparison
    from relay_gym.graph.reference import evaluate
    from relay_gym.graph.sizes import both_sizes

    found = Judgement(Verdict.OK)
    try:
        for sized in () if after is before else both_sizes(before):
            check_comparison(sized, Limits.megabytes)
            arguments = choose_arguments(sized, seed)
            if (found := judge(sized, arguments, evaluate(after, arguments))).verdict != "ok":
                break
    except TooLarge as error:
        return Judgement(Verdict.INCONCLUSIVE, f"the program is too large to check: {error}")
    return found


def _draw(graph: Graph, path: Path) -> None:
    from relay_gym.core.storage import write_file
    from relay_gym.graph.picture import to_png

    write_file(path, to_png(graph))
    note(path)
