"""`relay-gym generate`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from relay_gym.commands._shared import (
    BackendName,
    Json,
    Seed,
    emit,
    progress,
    say,
    settings_of,
    split_names,
)
from relay_gym.core.errors import UsageError


def register(app: typer.Typer) -> None:
    app.command("generate")(generate)


def generate(
    generator: Annotated[
        str, typer.Option("--generator", "-g", help="constrained, untidy, random or graphfuzz.")
    ] = "constrained",
    model: Annotated[
        str | None, typer.Option("--model", "-m", help="For graphfuzz: ws (the default) or rn.")
    ] = None,
    opset: Annotated[
        str, typer.Option(help="common, all, all-v1, or operator names: A,B.")
    ] = "all",
    trigger: Annotated[
        str | None,
        typer.Option(metavar="PASS,PASS", help="Only all-v1 graphs on which these passes fire."),
    ] = None,
    count: Annotated[int, typer.Option("--count", "-n", min=1, help="How many graphs.")] = 100,
    max_ops: Annotated[
        int | None, typer.Option(help="Operators a graph: 32, or 2 if random.")
    ] = None,
    bounds: Annotated[
        list[str] | None,
        typer.Option("--bound", metavar="NAME=VALUE", help="A bound, such as dim=8."),
    ] = None,
    symbols: Annotated[int, typer.Option(help="Mark up to this many sizes as unknown.")] = 0,
    seed: Seed = 0,
    backend: BackendName = "relax",
    out: Annotated[Path | None, typer.Option(help="A folder for the graphs and a plot.")] = None,
    as_json: Json = False,
) -> None:
    """Generate graphs, have TVM type-check them, and measure their diversity."""
    from relay_gym.fuzz.survey import Survey
    from relay_gym.graph import generators

    samples: Iterator[generators.Sample]
    if trigger is None:
        samples = generators.generate(
            generator,
            opset=opset,
            max_ops=max_ops,
            seed=seed,
            bounds=settings_of(bounds),
            model=model,
            symbols=symbols,
        )
    elif generator != "constrained" or opset not in ("all", "all-v1") or model or bounds or symbols:
        raise UsageError("--trigger takes no --generator, --model, --opset, --bound or --symbols")
    else:
        from relay_gym.agents.goals import triggering

        graphs = triggering.trigger(
            split_names(trigger), seed=seed, max_ops=max_ops, backend=backend
        )
        samples, generator, opset = map(generators.Sample, graphs), "trigger", "all-v1"
    survey = Survey(opset, backend)
    title = f"{generator} generator, {opset:.40}"
    with (
        survey.writing(out, count, title) if out else contextlib.nullcontext(),
        progress("generating", count) as update,
    ):
        survey.run(samples, count, out, update)
    if out is not None:
        say(f"The graphs and diversity.png are in {out}.")
    emit({"generator": generator, **survey.results()}, as_json)
