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
from relay_gym.core.errors import UsageError

Episodes = Annotated[int | None, typer.Option(min=1, help="Episodes to evaluate each policy on.")]


def register(app: typer.Typer) -> None:
    app.command("train")(train)
    app.command("eval")(evaluate)


def train(
    out: Annotated[Path, typer.Option(help="The run's folder. A run in it is resumed.")],
    env: Annotated[
        str | None,
        typer.Option(help="An id, or a name for its newest version. Default: GraphBuild."),
    ] = None,
    pretrained: Annotated[
        bool, typer.Option("--pretrained", help="Make the files of the shipped agent in OUT.")
    ] = False,
    steps: Annotated[int | None, typer.Option(min=1, help="Environment steps in all.")] = None,
    seed: Annotated[int | None, typer.Option("--seed", "-s", min=0, help="0 by default.")] = None,
    reward: Annotated[str | None, typer.Option(help="A name, or a mix: passes,faults=2.")] = None,
    opset: Annotated[str | None, typer.Option(help="GraphBuild: common, all, all-v1.")] = None,
    max_ops: Annotated[int | None, typer.Option(help="GraphBuild: operators to add.")] = None,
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
    if pretrained:
        if options or {*given.values()} - {env, None}:
            raise UsageError("--pretrained has its own settings: give only --env and --out")
        with workers(ray, count):
            _pretrain(env, out)
        return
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
    """Score a run on its own settings, beside the baselines."""
    with workers(None):
        _report(folder, episodes, seed, as_json, write=False)


def _pretrain(env: str | None, out: Path) -> None:
    from relay_gym.agents.tasks import FIRST_TASK, get_task

    task = get_task(env or FIRST_TASK)
    if (pretrain := task.get_recipe().pretrain) is None:
        raise UsageError(f"{task.env_id} has no pretrained agent")
    with progress("training", 1) as update:
        pretrain(out, update)
    say(f"To score it: relay-gym score --env {task.env_id} --agent {out}")


def _report(folder: Path, episodes: int | None, seed: int, as_json: bool, write: bool) -> None:
    from relay_gym.agents.evaluation import evaluate_run
    from relay_gym.agents.scoring import Score, table

    with progress("evaluating", 1) as update:
        results = evaluate_run(folder, episodes, seed, listener=update, write=write)
    if as_json:
        emit(results, as_json)
    else:
        scores = [Score(**row) for row in results.pop("scores")]
        emit({name: value for name, value in results.items() if value is not None}, as_json)
        emit({}, as_json, f"\n{table(scores)}")
    if write:
        say(f"The checkpoint, the learning curve and the samples are in {folder}.")
