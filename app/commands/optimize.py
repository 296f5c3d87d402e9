"""`relay-gym optimize`."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from relay_gym.commands import _shared
from relay_gym.commands._data import Data, Inputs, RunPython
from relay_gym.commands._shared import BackendName, Json, Ray, Seed, Workers, emit, say
from relay_gym.commands._stopping import gentle_stop
from relay_gym.core.errors import UsageError, look_up
from relay_gym.core.ownership import begins_with, claim_folder

if TYPE_CHECKING:
    from relay_gym.benchmarks import Benchmark
    from relay_gym.compilers.tuning.measurer import Measurement
    from relay_gym.envs.optimize import Optimize
    from relay_gym.graph.ir import Graph

_SECONDS_TO_CONFIRM = 2.0
_LEAST_SHARE_FOR_V1 = 0.4
_PATIENCE = 1
"""Seconds. TVM's default program is unscheduled, and may run for many minutes."""
_ACTIONS, _PLAN = "actions.jsonl", "plan.txt"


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
    dim: Annotated[
        list[str] | None, typer.Option(metavar="NAME=N", help="An unknown size, such as batch=4.")
    ] = None,
    run_python: RunPython = False,
    count: Workers = None,
    ray: Ray = None,
    as_json: Json = False,
    env_id: Annotated[
        str | None,
        typer.Option("--env", help="Optimize-v1 or Optimize-v0; by default the one that fits."),
    ] = None,
    inputs: Inputs = None,
    exact: Annotated[
        bool, typer.Option("--exact", help="No Winograd, fast math or regrouped products.")
    ] = False,
) -> None:
    """Search for the fastest way to compile a graph, and compare it with TVM's default."""
    from relay_gym.compilers.tuning.libraries import LIBRARY, RECORD
    from relay_gym.compilers.tuning.measurer import DEFAULT

    if not math.isfinite(seconds):
        raise UsageError(f"--seconds must be a finite number, not {seconds}")
    if policy == Path("pretrained") and not policy.exists():
        from relay_gym.agents.tuning.model import SHIPPED

        policy = SHIPPED
    kinds, options = _versions(env_id, backend, search, policy)
    options |= {"target": target, "dense": search in (Search.GREEDY, Search.BEAM)}
    options |= {"exact": exact, "patience": _PATIENCE * (backend != "relay")}
    data, files = Data.from_options(dim, inputs, run_python), (_ACTIONS, _PLAN, LIBRARY, RECORD)
    with (
        claim_folder(out, files, _is_ours) if out else contextlib.nullcontext(),
        _shared.workers(ray, count),
        gentle_stop() as stop,
    ):
        program = _read(benchmark, data)
        if program.demands and backend == "relay":
            raise UsageError(f"a library of Relay cannot raise if {program.demands[0]}: use relax")
        env = _environment(kinds, program.source, seed, threads=_threads(threads), **options)
        best = _search(env, search, seconds, policy, seed, stop)
        best, result = _confirm(env, best, 0 if stop() else seconds)
        default = env.draft.measurer.check(DEFAULT, env.patience)
        if not (default.passed or default.is_cut_off):
            say(f"notice: TVM's default pipeline gives {default.verdict} {default.message:.300}")
        record = {
            "benchmark": program.uri,
            "baseline_ms": 1e3 * result.baseline_seconds,
            "best_ms": 1e3 * result.seconds,
            "speedup": result.speedup,
            "verdict": result.verdict,
            "message": result.message,
            "largest_error": result.error,
            "default_verdict": "inconclusive" if default.is_cut_off else default.verdict,
            "baseline_cut_off": default.is_cut_off,
            "spread": result.spread,
            "threads": env.settings["threads"],
            "env": env.env_id,
        }
        if out and result.verdict == "ok":
            saved = _write(best, program, out)
            record |= {"benchmark": saved} if dim or run_python else {}  # It needs no options.
            record |= {"library": str(out / LIBRARY), "actions": str(out / _ACTIONS)}
        emit(record, as_json, _summary(best, record))
    if result.verdict != "ok":
        if out:
            say(f"error: no program passed its check, so {out} is as it was")
        raise typer.Exit(1)
    if math.isnan(result.baseline_seconds):
        say("error: the winner is correct, but has no baseline, since TVM's default pipeline fails")
        raise typer.Exit(1)


def _versions(
    env_id: str | None, backend: str, search: Search, policy: Path | None
) -> tuple[list[type[Optimize]], dict[str, Any]]:
    """The environments that may be used, the preferred one first, and options for them."""
    from relay_gym.envs.optimize import OptimizeEnv, TiledOptimizeEnv

    known = {
        kind.env_id.removeprefix("relay_gym/"): kind for kind in (TiledOptimizeEnv, OptimizeEnv)
    }
    options: dict[str, Any] = {} if backend == "relax" else {"backend": backend}
    names = list(known) if search is Search.GUIDED and not options else ["Optimize-v0"]
    if policy and _is_model(policy):
        names = ["Optimize-v1"]
        if search is not Search.GUIDED:
            raise UsageError("a model of tilings guides only --search guided")
    elif policy:
        from relay_gym.agents.runs import Settings

        settings = Settings.load(policy)
        names, options["passes"] = [settings.env_id.removeprefix("relay_gym/")], settings.passes
        if names[0] not in known:
            raise UsageError(f"{policy} holds a policy for {names[0]}, not for optimize")
        if settings.options.get("backend", "relax") != backend:
            raise UsageError(f"the policy in {policy} was trained on another back end")
    if env_id:
        chosen = look_up("environment", env_id.removeprefix("relay_gym/"), known)
        if policy and chosen is not known[names[0]]:
            raise UsageError(f"{policy} holds a policy for {names[0]}, not for {env_id}")
    kinds: list[type[Optimize]] = [chosen] if env_id else [known[name] for name in names]
    if backend != "relax" and TiledOptimizeEnv in kinds:
        raise UsageError(f"Optimize-v1 compiles with relax, not with {backend}")
    return kinds, options


class _Program(NamedTuple):
    uri: str
    source: Benchmark | Graph
    """A graph, unless it is a dataset's benchmark that is optimised as it stands."""
    demands: tuple[str, ...]


def _read(name: str, data: Data) -> _Program:
    from relay_gym.benchmarks import get_benchmark
    from relay_gym.benchmarks.files import local_path
    from relay_gym.compilers.backends import get_backend
    from relay_gym.compilers.runtime.pool import LocalPool, current_pool
    from relay_gym.compilers.runtime.tasks import Limits
    from relay_gym.compilers.tuning.preparing import prepared

    if isinstance(pool := current_pool(), LocalPool):
        pool.start(get_backend("relax"))  # TVM loads while the benchmark does.
    if (path := local_path(name)).is_file() or data.dims or data.run_python:
        loaded = data.read(path, Limits())
        loaded.require_sizes()
        return _Program(path.as_uri(), *prepared(loaded.graph))
    benchmark = get_benchmark(name)
    graph, demands = prepared(data.given_to(benchmark.graph))
    return _Program(benchmark.uri, benchmark if graph is benchmark.graph else graph, demands)


def _threads(wanted: int | None) -> int:
    from relay_gym.compilers.tuning.measurer import usable_threads

    most = usable_threads()
    if wanted and wanted > most:
        say(f"notice: TVM can run only {most} threads here, so the program is made for those")
    return min(wanted or most, most)


def _environment(
    kinds: list[type[Optimize]], program: object, seed: int, **options: Any
) -> Optimize:
    """v0 can tune every kernel of TVM's, so it takes a graph that is mostly not for tiled ones."""
    from relay_gym.compilers.tuning.tiled.space import TiledSpace

    for kind in kinds:
        env = kind(program, **options)
        env.reset(seed=seed)
        space = env.draft.space
        if isinstance(space, TiledSpace) and space.share_of_work() >= _LEAST_SHARE_FOR_V1:
            break
    _warn_of_missing_weights(space.graph)
    return env


def _is_model(policy: Path) -> bool:
    return (policy / "model.json").is_file()


def _search(
    env: Optimize,
    search: Search,
    seconds: float,
    policy: Path | None,
    seed: int,
    stop: Callable[[], bool],
) -> Optimize:
    from relay_gym.agents import search as searches
    from relay_gym.agents.tuning.model import Model
    from relay_gym.agents.tuning.search import finished, tune

    limits: dict[str, Any] = {"seconds": seconds, "seed": seed, "stop": stop}
    if policy and _is_model(policy):
        limits["model"] = Model.load(policy)
    elif policy:
        from relay_gym.agents.learning.networks import NetworkAgent
        from relay_gym.agents.runs import load_policy

        trained = load_policy(policy)
        if search is Search.GUIDED:
            limits["agent"] = NetworkAgent(trained.network)
        else:
            limits["prior"] = lambda observation, mask: trained.logits([observation])[0]
    with _shared.progress("searching", seconds or None) as update:
        start = time.monotonic()

        def report(status: str) -> None:
            update(time.monotonic() - start, status)

        def report_and_stop() -> bool:
            report(f"{search} search")
            return stop()

        if search is Search.GUIDED:
            return tune(env, report=report, **limits)
        limits["stop"] = report_and_stop
        method, (observation, _) = getattr(searches, f"{search}_search"), env.reset(seed=seed)
        best: Optimize = method(env, observation=observation, **limits).env
        return finished(best)


def _warn_of_missing_weights(graph: Graph) -> None:
    weights = (
        node.inputs[1] for node in graph.nodes if node.op.startswith(("nn.conv", "nn.dense"))
    )
    if unknown := [value for value in weights if value.kind != "result" and value.data is None]:
        say(
            f"notice: weights such as %{unknown[0].name} have no values, so they stay arguments and"
            " cannot be folded or repacked at compile time. `relay_gym.save` keeps their values."
        )


def _confirm(env: Optimize, best: Optimize, seconds: float) -> tuple[Optimize, Measurement]:
    """The winner and its measurement, or else the default if it turns out no faster.

    A search of some `seconds` favours lucky timings, so its winner gets a new one.
    """
    from relay_gym.agents.tuning.search import finished

    measurer, plan = env.draft.measurer, best.draft.plan
    if seconds:
        say("Measuring the winner again.")
        seconds = min(_SECONDS_TO_CONFIRM, 0.5 + seconds / 40)
        result = measurer.measure_again(plan, seconds, env.patience)
    else:
        result = best.observe("measurement")
    default, taken = measurer.check(env.draft.plan, env.patience), result.baseline_seconds
    if result.speedup < 1 and default.verdict == "ok":
        return finished(env), default._replace(seconds=taken, baseline_seconds=taken)
    return best, result


def _is_ours(path: Path) -> bool:
    """The one episode in the folder marks it, and so is written first."""
    from relay_gym.envs.state import load_states

    states = load_states(path.with_name(_ACTIONS))
    marked = len(states) == 1 and states[0].env_id.startswith("relay_gym/Optimize-")
    starts = {".txt": b"passes: ", ".json": rb'{\s*"format": "relay-gym library"'}
    return marked and begins_with(starts.get(path.suffix, b""))(path)


def _write(best: Optimize, program: _Program, out: Path) -> str:
    """Returns the program's URI. It is saved, without `--inputs`, so that the folder replays."""
    from relay_gym.compilers.tuning.libraries import save_library
    from relay_gym.core.storage import write_file
    from relay_gym.envs.state import load_states
    from relay_gym.graph.ir import Graph
    from relay_gym.graph.text import save

    state = best.state
    if isinstance(graph := program.source, Graph):
        graph = graph.with_values(value._replace(data=None) for value in graph.inputs)
        state = dataclasses.replace(state, benchmark=f"./program-{graph.content_hash[:8]}.relay")
        save(graph, out / state.benchmark)
    state.save(out / _ACTIONS)
    write_file(out / _PLAN, best.draft.describe() + "\n")
    save_library(out, best.draft, program.demands)
    return load_states(out / _ACTIONS)[0].benchmark


def _summary(best: Optimize, record: dict[str, Any]) -> str:
    lines, over = [best.draft.describe(), ""], "more than " * record["baseline_cut_off"]
    if not math.isnan(record["baseline_ms"]):
        lines.append(f"before   {over}{record['baseline_ms']:.3f} ms with TVM's default pipeline")
    if not math.isnan(record["best_ms"]):
        gain = f"{over}{record['speedup']:.1f} times as fast, " * (record["speedup"] >= 1)
        lines.append(f"after    {record['best_ms']:.3f} ms, {gain}threads: {record['threads']}")
    lines.append(f"verdict  {record['verdict']} {record['message']}".rstrip())
    if not math.isnan(record["largest_error"]):
        lines.append(
            f"error    up to {record['largest_error']:.2g} on the inputs that were checked"
        )
    lines += [f"{name:8} {record[name]}" for name in ("library", "actions") if name in record]
    return "\n".join(lines)
