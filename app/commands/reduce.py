"""`relay-gym reduce`: shrink a program while TVM fails on it in the same way."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from relay_gym.commands._data import Data, Dims, Inputs, RunPython
from relay_gym.commands._shared import (
    BackendName,
    Json,
    Passes,
    Python,
    Seed,
    Target,
    emit,
    own_build,
    progress,
    split_names,
)
from relay_gym.commands.check import Cache, Megabytes, OptLevel, StrictNan, Timeout
from relay_gym.core.errors import UsageError


def register(app: typer.Typer) -> None:
    app.command()(reduce)


def reduce(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(help="A .relay, .onnx or .py file on which TVM fails.")],
    out: Annotated[Path, typer.Option(help="Where to write the reduced program.")],
    script: Annotated[
        Path | None, typer.Option(help="Also write a script that needs only TVM and NumPy.")
    ] = None,
    passes: Passes = "",
    backend: BackendName = "relax",
    target: Target = "llvm",
    opt_level: OptLevel = 3,
    seed: Seed = 0,
    timeout: Timeout = 120,
    megabytes: Megabytes = 8192,
    dim: Dims = None,
    inputs: Inputs = None,
    strict_nan: StrictNan = True,
    run_python: RunPython = False,
    minutes: Annotated[float, typer.Option(min=0, help="Stop shrinking after this long.")] = 10,
    cache: Cache = True,
    python: Python = None,
    as_json: Json = False,
) -> None:
    """Shrink operators, shapes, attributes and passes while the same fault remains.

    A campaign's reproducer starts from the pipeline and the inputs that were stored with it.
    """
    from relay_gym import fuzz
    from relay_gym.commands._examiner import Asked
    from relay_gym.compilers import loading, oracle
    from relay_gym.compilers.backends import Pipeline, ScriptWriter, get_backend
    from relay_gym.compilers.runtime.tasks import Limits
    from relay_gym.core.ownership import claim_file, signed, signed_by
    from relay_gym.core.storage import write_file
    from relay_gym.graph.inputs import inputs_of, write_inputs
    from relay_gym.graph.text.files import claim_program, save_signed

    pipeline = Pipeline(backend, split_names(passes), target, opt_level, strict_nan)
    asked = Asked.of(context, pipeline, seed, Data.from_options(dim, inputs, run_python))
    pipeline, seed, data = asked.job(file)
    backend, has_inputs = pipeline.backend, data.arrays is not None
    context.with_resource(own_build(python, backend))
    limits = Limits(timeout, megabytes)
    loaded = data.read(file, limits)
    graph, best = loaded.graph, None
    if len({path.resolve() for path in (file, out, script) if path}) < (3 if script else 2):
        raise UsageError("the program, --out and --script must be different files")
    reduced_inputs = Path(f"{out}.inputs.npz")
    if inputs and inputs.resolve() in {p.resolve() for p in (out, script, reduced_inputs) if p}:
        raise UsageError(f"the results would replace {inputs}: choose another --out or --script")
    claim_program(out, "reduce")
    if script:
        get_backend(backend).require(ScriptWriter)
        claim_file(script, signed_by("reduce", "#"))
    if has_inputs:
        claim_file(reduced_inputs, lambda _: out.exists())
    if not oracle.check(graph, pipeline, seed=seed, limits=limits, cache=cache).verdict.is_fault:
        own = loading.check(loaded, pipeline, seed, cache)
        if own.verdict.is_fault:
            raise UsageError(f"a graph cannot show this fault, so it is not reduced: {own.message}")
    with progress("reducing", len(graph.nodes)) as update:

        def keep(case: fuzz.Case) -> None:
            """The output always holds the best so far, so an interrupt loses nothing."""
            nonlocal best
            if case.graph is not best:
                save_signed(best := case.graph, out, "reduce")
                if has_inputs:
                    write_inputs(reduced_inputs, inputs_of(best))
            left = len(case.graph.nodes)
            update(len(graph.nodes) - left, f"{left} operators, {len(case.pipeline.passes)} passes")

        case = fuzz.reduce(
            graph,
            pipeline,
            seed=seed,
            seconds=60 * minutes,
            limits=limits,
            on_progress=keep,
            cache=cache,
        )
        keep(case)
    if script:
        write_file(script, signed(fuzz.standalone_script(case), "reduce", "#"))
    options = {
        "backend": backend,
        "passes": ",".join(case.pipeline.passes),
        "target": case.pipeline.target,
        "opt_level": case.pipeline.opt_level,
        "seed": case.seed,
        **({} if pipeline.strict_nan else {"strict_nan": False}),
        **({"inputs": str(reduced_inputs)} if has_inputs else {}),
    }
    counts = {"ops_before": len(graph.nodes), "ops_after": len(case.graph.nodes)}
    fault = {"verdict": case.report.verdict, "signature": case.report.signature}
    emit({**counts, **fault, **options, "out": str(out)}, as_json)
