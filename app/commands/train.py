"""`relay-gym train` and `relay-gym eval`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from relay_gym.commands._shared import (
    Json,
    Ray,
    Seed,
    Workers,
    emit,
    progress,
    say,
    settings_of,
    workers,
)

Episodes = Annotated[int | None, typer.Option(min=1, help="Episodes to evaluate each policy on.")]


def register(app: typer.Typer) -> None:
    app.command("train")(train)
    app.command("eval")(evaluate)


def train(
    out: Annotated[Path, typer.Option(help="The run's folder. A run in it is resumed.")],
    env: Annotated[
        str | None, typer.Option(help="An id, or for v0: build (the default), optimize or layout.")
    ] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Environment steps in all.")] = None,
    seed: Annotated[int | None, typer.Option("--seed", "-s", min=0, help="0 by default.")] = None,
    reward: Annotated[str | None, typer.Option(help="A name, or a mix: passes,faults=2.")] = None,
    opset: Annotated[str | None, typer.Option(help="For build: common or all.")] = None,
    max_ops: Annotated[int | None, typer.Option(help="For build: operators a graph.")] = None,
    backend: Annotated[str | None, typer.Option(help="relax or relay.")] = None,
    option: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="Any other option of the environment."),
    ] = None,
    benchmarks: Annotated[str | None, typer.Option(help="The dataset to train on.")] = None,
    envs: Annotated[int | None, typer.Option(min=1, help="Environments in parallel.")] = None,
    episodes: Episodes = None,
    tensorboard: Annotated[
        bool, typer.Option("--tensorboard", help="Log to OUT/tensorboard.")
    ] = False,
    count: Workers = None,
    ray: Ray = None,
    as_json: Json = False,
) -> None:
    """Train an agent, and compare it with baselines on episodes that it has not seen."""
    from relay_gym.agents import training
    from relay_gym.agents.runs import SETTINGS, Settings

    named = {"reward": reward, "opset": opset, "max_ops": max_ops, "backend": backend}
    options = settings_of(option) | {k: v for k, v in named.items() if v is not None}
    given = {"env": env, "steps": steps, "seed": seed, "benchmarks": benchmarks, "n_envs": envs}
    fields: dict[str, Any] = dict(vars(Settings.load(out))) if (out / SETTINGS).exists() else {}
    fields |= {name: value for name, value in given.items() if value is not None}
    fields["options"] = {**fields.get("options", {}), **options}
    settings = Settings.of(**fields)
    with workers(ray, count):
        try:
            with progress("training", settings.steps) as update:
                training.train(settings, out, listener=update, tensorboard=tensorboard)
        except KeyboardInterrupt:
            say(f"Stopped. `relay-gym train --out {out}` goes on from the last checkpoint.")
            raise
        _report(out, episodes, 0, as_json, write=True)


def evaluate(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder of a training run.")],
    episodes: Episodes = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Compare a trained agent with the uniform policy, on seeds that training never uses."""
    _report(folder, episodes, seed, as_json, write=False)


def _report(folder: Path, episodes: int | None, seed: int, as_json: bool, write: bool) -> None:
    from relay_gym.agents.evaluation import compare_run, evaluate_run
    from relay_gym.agents.scoring import table

    with progress("evaluating", 1) as update:
        results = evaluate_run(folder, episodes, seed, listener=update, write=write)
        scores = compare_run(folder, episodes, seed, listener=update)
    if scores and as_json:
        results["success_rate"] = scores[-1].success_rate
        results["scores"] = [each._asdict() for each in scores]
    emit(results, as_json)
    if write:
        say(f"The checkpoint, the learning curve and the samples are in {folder}.")
    if scores and not as_json:
        emit({}, as_json, f"\n{table(scores)}")
