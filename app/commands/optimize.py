"""`relay-gym optimize`."""

from __future__ import annotations

import contextlib
import enum
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from relay_gym.commands import _shared
from relay_gym.commands._data import Data, Dims, RunPython
from relay_gym.commands._shared import BackendName, Json, Ray, Seed, Workers, emit, say
from relay_gym.commands._stopping import gentle_stop
from relay_gym.core.errors import UsageError, look_up
from relay_gym.core.ownership import begins_with, claim_folder

if TYPE_CHECKING:
    from relay_gym.compilers.tuning.measurer import Measurement
    from relay_gym.envs.optimize import OptimizeEnv
    from relay_gym.graph.ir import Graph

_SECONDS_TO_CONFIRM = 2.0
_LEAST_SHARE_FOR_V1 = 0.4
_ACTIONS, _PLAN, _LIBRARY = _FILES = "actions.jsonl", "plan.txt", "library.so"


class Search(enum.StrEnum):
    GUIDED = "guided"
    RANDOM = "random"
    GREEDY = "greedy"
    BEAM = "beam"


def register(app: typer.Typer) -> None:
    app.command("optimize")(optimize)


def optimize(
    benchmark: Annotated[
        str, typer.Argument(metavar="FILE_OR_URI", help="A program's file, or a benchmark's URI.")
    ],
    seconds: Annotated[float, typer.Option(min=0, help="How long to search.")] = 30,
    threads: Annotated[
        int | None, typer.Option(min=1, help="The program's threads; by default one a core.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="A folder for the library and the replayable actions.")
    ] = None,
    policy: Annotated[
        Path | None,
        typer.Option(help="A run of `train`, or a model of `tilings fit`, that guides the search."),
    ] = None,
    search: Annotated[Search, typer.Option(help="How to search.")] = Search.GUIDED,
    backend: BackendName = "relax",
    target: Annotated[str, typer.Option(help="native, or a TVM target that runs here.")] = "native",
    seed: Seed = 0,
    dim: Dims = None,
    run_python: RunPython = False,
    count: Workers = None,
    ray: Ray = None,
    as_json: Json = False,
    env_id: Annotated[
        str | None,
        typer.Option("--env", help="Optimize-v1 or Optimize-v0; by default the one that fits."),
    ] = None,
) -> None:
    """Search for the fastest way to compile a graph, and compare it with TVM's default."""
    from relay_gym.compilers.backends import get_backend
    from relay_gym.compilers.backends.plans import Plan
    from relay_gym.compilers.runtime.pool import LocalPool, current_pool

    if not math.isfinite(seconds):
        raise UsageError(f"--seconds must be a finite number, not {seconds}")
    if policy == Path("pretrained") and not policy.exists():
        from relay_gym.agents.tiles.model import SHIPPED

        policy = SHIPPED
    options: dict[str, Any] = {"target": target, "threads": threads}
    options["dense"] = search in (Search.GREEDY, Search.BEAM)
    data = Data.from_options(dim, None, run_python)
    program = _read(benchmark, data, out) if dim or run_python else benchmark
    env = _environment(program, env_id, backend, search, policy, options)
    with (
        claim_folder(out, _FILES, _is_ours) if out else contextlib.nullcontext(),
        _shared.workers(ray, count),
        gentle_stop() as stop,
    ):
        if isinstance(pool := current_pool(), LocalPool):
            pool.start(get_backend("relax"))  # TVM loads while the benchmark does.
        if not (env_id or policy):
            env = _fitting(env, options)
        best = _search(env, search, seconds, policy, seed, stop)
        best, result = _confirm(env, best, seconds)
        if not (default := env.draft.measurer.check(Plan())).passed:
            say(f"notice: TVM's default pipeline gives {default.verdict} {default.message:.300}")
        record = {
            "benchmark": best.state.benchmark,
            "baseline_ms": 1e3 * result.baseline_seconds,
            "best_ms": 1e3 * result.seconds,
            "speedup": result.speedup,
            "verdict": result.verdict,
            "message": result.message,
            "default_verdict": default.verdict,
            "spread": result.spread,
            "threads": env.settings["threads"],
            "env": env.env_id,
        }
        if out and result.passed:
            record |= _write(best, out)
        emit(record, as_json, _summary(best, record))
    if result.verdict != "ok":
        raise typer.Exit(1)
    if math.isnan(result.baseline_seconds):
        say("error: the winner is correct, but has no baseline, since TVM's default pipeline fails")
        raise typer.Exit(1)


def _read(file: str, data: Data, out: Path | None) -> Graph | Path:
    """A replay has no options to read the file with, so the graph is saved beside the actions."""
    from relay_gym.benchmarks.files import local_path
    from relay_gym.compilers.runtime.tasks import Limits
    from relay_gym.graph.text import save

    graph = data.read(local_path(file), Limits()).graph
    if out is None:
        return graph
    save(graph, saved := out / f"program-{graph.content_hash[:8]}.relay")
    return saved


def _environment(
    program: object,
    env_id: str | None,
    backend: str,
    search: Search,
    policy: Path | None,
    options: dict[str, Any],
) -> OptimizeEnv:
    """That of `--env` or of the policy. Otherwise v1, for Relax and the guided search."""
    from relay_gym.envs.optimize import OptimizeEnv, TiledOptimizeEnv

    kinds = {"Optimize-v0": OptimizeEnv, "Optimize-v1": TiledOptimizeEnv}
    name = "Optimize-v1" if (backend, search) == ("relax", Search.GUIDED) else "Optimize-v0"
    passes = None
    if policy and _is_model(policy):
        name = "Optimize-v1"
    elif policy:
        from relay_gym.agents.runs import Settings

        settings = Settings.load(policy)
        name, passes = settings.env_id.removeprefix("relay_gym/"), settings.passes
        if name not in kinds:
            raise UsageError(f"{policy} holds a policy for {settings.env}, not for optimize")
    kind = look_up("environment", (env_id or name).removeprefix("relay_gym/"), kinds)
    if policy and kind is not kinds[name]:
        raise UsageError(f"{policy} holds a policy for {name}, not for {env_id}")
    if kind is OptimizeEnv:
        options = {**options, "backend": backend}
    elif backend != "relax":
        raise UsageError(f"Optimize-v1 compiles with relax, not with {backend}")
    elif policy and search is not Search.GUIDED:
        raise UsageError("a policy for Optimize-v1 guides only --search guided")
    env: OptimizeEnv = kind(program, **options)
    if policy and kind is OptimizeEnv:
        from relay_gym.agents.optimize import PolicyGuide

        PolicyGuide(policy, env)  # It refuses one for another back end.
    return env if passes in (None, env.passes) else kind(program, passes=passes, **options)


def _is_model(policy: Path) -> bool:
    return (policy / "model.json").is_file()


def _fitting(env: OptimizeEnv, options: dict[str, Any]) -> OptimizeEnv:
    """v0 can tune every kernel of TVM's, so it takes a graph that is mostly not for tiled ones."""
    from relay_gym.agents.tiles.tuning import covers
    from relay_gym.envs.optimize import OptimizeEnv, TiledOptimizeEnv

    if not isinstance(env, TiledOptimizeEnv):
        return env
    env.reset()
    return env if covers(env) >= _LEAST_SHARE_FOR_V1 else OptimizeEnv(env.benchmark, **options)


def _search(
    env: OptimizeEnv,
    search: Search,
    seconds: float,
    policy: Path | None,
    seed: int,
    stop: Callable[[], bool],
) -> OptimizeEnv:
    from relay_gym.agents import load_agent, tuning
    from relay_gym.agents import search as searches
    from relay_gym.agents.tiles import model
    from relay_gym.agents.tiles import tuning as tiled
    from relay_gym.compilers.tuning.state import ScheduleState
    from relay_gym.envs.optimize import TiledOptimizeEnv

    guide: Any = ScheduleState.heuristic
    limits: dict[str, Any] = {"seconds": seconds, "seed": seed, "stop": stop}
    if policy and not isinstance(env, TiledOptimizeEnv):
        from relay_gym.agents.optimize import PolicyGuide

        guide = PolicyGuide(policy, env)
        limits["prior"] = lambda observation, mask: guide.policy.logits([observation])[0]
    with _shared.progress("searching", seconds or None) as update:
        update(0, "starting TVM")
        observation, _ = env.reset(seed=seed)
        _warn_of_missing_weights(env)
        start = time.monotonic()

        def report(status: str) -> None:
            update(time.monotonic() - start, status)

        if search is not Search.GUIDED:
            method = getattr(searches, f"{search}_search")
            return tuning.finished(method(env, observation=observation, **limits).env)
        if not isinstance(env, TiledOptimizeEnv):
            return tuning.tune(
                env, guide=guide, report=report, seconds=seconds, seed=seed, stop=stop
            )
        if policy and _is_model(policy):
            limits["model"] = model.Model.load(policy)
        elif policy:
            limits["agent"] = load_agent(policy, env)
        return tiled.tune(env, report=report, **limits)


def _warn_of_missing_weights(env: OptimizeEnv) -> None:
    graph = env.draft.measurer.graph
    weights = (
        node.inputs[1] for node in graph.nodes if node.op.startswith(("nn.conv", "nn.dense"))
    )
    if unknown := [value for value in weights if value.kind != "result" and value.data is None]:
        say(
            f"notice: weights such as %{unknown[0].name} have no values, so they stay arguments and"
            " cannot be folded or repacked at compile time. `relay_gym.save` keeps their values."
        )


def _confirm(
    env: OptimizeEnv, best: OptimizeEnv, seconds: float
) -> tuple[OptimizeEnv, Measurement]:
    """The winner and its measurement, or else the default if it turns out no faster.

    A search of some `seconds` favours lucky timings, so its winner gets a new one.
    """
    from relay_gym.agents.tuning import finished

    measurer, plan = env.draft.measurer, best.draft.plan
    if seconds:
        say("Measuring the winner again, in turns with the default pipeline's program.")
        result = measurer.measure_again(plan, min(_SECONDS_TO_CONFIRM, 0.5 + seconds / 40))
    else:
        result = measurer.measure(plan)
    if result.speedup < 1 and env.validate() is None:
        best, default = finished(env), result.baseline_seconds
        result = measurer.check(best.draft.plan)
        result = result._replace(seconds=default, baseline_seconds=default)
    return best, result


def _is_ours(path: Path) -> bool:
    """The one episode in the folder marks it, and so is written first."""
    from relay_gym.envs.state import load_states

    states = load_states(path.with_name(_ACTIONS))
    marked = len(states) == 1 and states[0].env_id.startswith("relay_gym/Optimize-")
    return marked and (path.name != _PLAN or begins_with(b"passes: ")(path))


def _write(best: OptimizeEnv, out: Path) -> dict[str, str]:
    from relay_gym.core.storage import write_file

    library = best.draft.measurer.library(best.draft.plan)
    best.state.save(out / _ACTIONS)
    write_file(out / _PLAN, best.draft.describe() + "\n")
    write_file(out / _LIBRARY, library)
    return {"library": str(out / _LIBRARY), "actions": str(out / _ACTIONS)}


def _summary(best: OptimizeEnv, record: dict[str, Any]) -> str:
    lines = [best.draft.describe(), ""]
    if not math.isnan(record["baseline_ms"]):
        lines.append(f"before   {record['baseline_ms']:10.3f} ms  TVM's default pipeline")
    if not math.isnan(record["best_ms"]):
        gain = "" if math.isnan(record["speedup"]) else f"{record['speedup']:.1f} times as fast, "
        lines.append(f"after    {record['best_ms']:10.3f} ms  {gain}threads: {record['threads']}")
    lines.append(f"verdict  {record['verdict']} {record['message']}".rstrip())
    lines += [f"{name:8} {record[name]}" for name in ("library", "actions") if name in record]
    return "\n".join(lines)
