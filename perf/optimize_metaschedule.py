"""MetaSchedule on one benchmark, for `optimize.py`. It writes a library, and prints its trials.

Usage: optimize_metaschedule.py URI TRIALS THREADS TARGET_JSON LIBRARY [PASS ...]

MetaSchedule's stock builder starts new processes for each batch, and its runner spends 0.1 s on a
trial. So it gets what our search has: workers that are already up, and the same stopwatch.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import multiprocessing
import os
import sys
import tempfile

from relay_gym.benchmarks import get_benchmark
from relay_gym.compilers.oracle.comparison import Expectation, choose_arguments
from relay_gym.compilers.runtime.worker.timing import time_calls, with_threads


def main() -> None:
    uri, trials, threads, config, library, *passes = sys.argv[1:]
    graph = get_benchmark(uri).graph
    sys.modules.setdefault("torch", None)  # TVM would load it.
    import tvm
    from tvm import relax

    from relay_gym.compilers.backends.relax.worker.lowering import lower
    from relay_gym.compilers.backends.relax.worker.passes import apply_passes

    if sys.modules["torch"] is None:
        del sys.modules["torch"]
    target = tvm.target.Target(json.loads(config) | {"num-cores": int(threads)})
    module = relax.transform.BindParams("main", {v.name: v.data for v in graph.parameters})(
        lower(graph)
    )
    module, done = tune(apply_passes(module, passes), target, int(trials), int(threads))
    expected = Expectation(graph, choose_arguments(graph), fast_math=True)
    inputs = [tvm.runtime.tensor(expected.arguments[value.name]) for value in graph.inputs]
    program = tvm.compile(module, target)
    outputs = relax.VirtualMachine(program, tvm.cpu())["main"](*inputs)
    verdict, message = expected.judge([output.numpy() for output in outputs])
    assert not verdict.is_fault, message
    program.export_library(library)
    print(done)


def timed(call, threads: int, seconds: float) -> float:
    import tvm

    return with_threads(threads, tvm.runtime.num_threads, lambda: time_calls([call], seconds))[
        0
    ].seconds


def build(module, target: str) -> str | None:
    import tvm

    from relay_gym.compilers.backends.relax.worker.kernel_cache import Compiled
    from relay_gym.core.storage import cache_dir, write_file

    with contextlib.suppress(Exception):
        module = tvm.s_tir.transform.RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)(
            module
        )
        library = Compiled(module["main"], tvm.target.Target(target), "trial").files().library
        path = cache_dir() / "perf-trials" / f"{hashlib.sha256(library).hexdigest()}.so"
        write_file(path, library)
        return str(path)
    return None


def tune(module, target, trials: int, threads: int):
    """The tuned module, and the number of trials."""
    import numpy as np
    import tvm
    import tvm.s_tir.tensor_intrin
    from tvm import relax
    from tvm.ir.utils import derived_object
    from tvm.s_tir import meta_schedule as ms

    @derived_object
    class Builder(ms.builder.PyBuilder):
        def build(self, inputs):
            paths = pool.starmap(build, [(each.mod, str(each.target)) for each in inputs], 1)
            return [ms.builder.BuilderResult(path, None if path else "failed") for path in paths]

    @derived_object
    class Runner(ms.runner.PyRunner):
        def run(self, inputs):
            return [ms.runner.local_runner.LocalRunnerFuture([measure(each)]) for each in inputs]

    def measure(trial) -> float:
        shapes = [([int(n) for n in info.shape], str(info.dtype)) for info in trial.args_info]
        tensors = [tvm.runtime.tensor(np.ones(*shape)) for shape in shapes]
        function = tvm.runtime.load_module(trial.artifact_path)["trial"]
        return timed(functools.partial(function, *tensors), threads, 0.02)

    module = relax.transform.AttachAttrLayoutFreeBuffers()(relax.get_pipeline("zero")(module))
    database = ms.database.MemoryDatabase()
    with (
        multiprocessing.get_context("fork").Pool(os.cpu_count()) as pool,
        tempfile.TemporaryDirectory() as folder,
    ):
        ms.relax_integration.tune_relax(
            module,
            {},
            target,
            folder,
            max_trials_global=trials,
            num_trials_per_iter=min(trials, 50),
            builder=Builder(),
            runner=Runner(),
            database=database,
            measure_callbacks=[
                ms.measure_callback.AddToDatabase(),
                ms.measure_callback.UpdateCostModel(),
            ],
            strategy=ms.search_strategy.EvolutionarySearch(
                population_size=96, init_min_unmeasured=48, genetic_num_iters=2
            ),
            seed=1,
        )
    with target, database, tvm.transform.PassContext(opt_level=3):
        module = relax.transform.MetaScheduleApplyDatabase()(module)
        module = relax.transform.SplitLayoutRewritePreproc()(module)
    return relax.transform.FoldConstant()(module), len(database)


if __name__ == "__main__":
    main()
