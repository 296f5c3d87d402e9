"""The generators on GenCoG's measures, and their speed beside NNSmith.

GenCoG needs a TVM that can no longer be installed, so its figures are not from the same run: they
were recorded once, on an Intel Xeon.
"""

from __future__ import annotations

import concurrent.futures
import itertools
import logging
import statistics
import time

from peers import report, run_parts

from relay_gym.compilers.backends.running import infer_types
from relay_gym.compilers.runtime.pool import current_pool
from relay_gym.fuzz.survey import Survey
from relay_gym.graph.diversity import Diversity
from relay_gym.graph.generators import generate
from relay_gym.graph.ir import Graph
from relay_gym.graph.operators import get_opset


def accepted(graph: Graph, backend: str) -> bool:
    """Whether TVM infers the type that we do for every result, inner ones too."""
    results = tuple(value for node in graph.nodes for value in node.outputs)
    outcome = infer_types(Graph(graph.values, graph.nodes, results), backend)
    inferred = [(tuple(shape), dtype) for shape, dtype in outcome.value or ()]
    return inferred == [value.type for value in results]


def validity(quick: bool) -> None:
    count = 100 if quick else 10_000
    graphs = [sample.graph for sample in itertools.islice(generate(), count)]
    for backend, peer in ("relax", ""), ("relay", "GenCoG 85% (recorded)"):
        with concurrent.futures.ThreadPoolExecutor(current_pool().size) as threads:
            good = sum(threads.map(accepted, graphs, itertools.repeat(backend)))
        name = f"`constrained`, all operators, 32 a graph: valid in {backend}, every shape agreed"
        report(name, f"{good:,} of {count:,}", "all", good == count, peer)
    survey = Survey("all", "relay")
    survey.run(generate("random"), 100 if quick else 1000)
    results = survey.results()
    measured = f"{results['pass_rate']:.0%} valid in relay, {results['op_coverage']:.0%} coverage"
    report("`random`", measured, "", None, "GenCoG's version 24%, 59% (recorded)")


def validity_v1(quick: bool) -> None:
    count = 100 if quick else 10_000
    graphs = (sample.graph for sample in itertools.islice(generate(opset="all-v1"), count))
    with concurrent.futures.ThreadPoolExecutor(current_pool().size) as threads:
        good = sum(threads.map(accepted, graphs, itertools.repeat("relax")))
    name = "`all-v1`, 32 operators a graph: valid in relax, every shape agreed"
    report(name, f"{good:,} of {count:,}", "all", good == count)


def diversity(quick: bool) -> None:
    runs = [("constrained", None, seed) for seed in range(1 if quick else 3)]
    for name, model, seed in [*runs, ("graphfuzz", "ws", 0), ("graphfuzz", "rn", 0)]:
        run = Diversity(get_opset("common"))
        samples = generate(name, opset="common", model=model, seed=seed)
        while run.uses.total() < 20_000:
            run.add(next(samples).graph)
        vertex, edge = run.vertex_diversity, run.edge_diversity
        least = min(run.uses.values()) / run.uses.total() * (run.op_coverage == 1)
        report(
            f"`{name}` {model or f'seed {seed}'}, `common`, 20,000 operators",
            f"vertex {vertex:.3f}, edge {edge:.3f}, rarest operator {least:.2%}",
            "" if model else "0.66, 0.99, 1%",
            None if model else vertex >= 0.66 and edge >= 0.99 and least >= 0.01,
            "" if model else "GenCoG 0.61, 0.963 (recorded)",
        )


def speed(quick: bool) -> None:
    """NNSmith gets its PyTorch operators. Both times are CPU time, for generation alone."""
    from nnsmith.graph_gen import model_gen
    from nnsmith.materialize import Model
    from nnsmith.narrow_spec import auto_opset

    logging.disable(logging.WARNING)
    operators = auto_opset(Model.init("torch", backend_target="cpu"))
    medians = {}
    for method in ("concolic", "symbolic-cinit"):
        times = []
        for seed in range(5 if quick else 30):
            began = time.process_time()
            model_gen(operators, method, max_nodes=32, seed=seed).make_concrete()
            times.append(time.process_time() - began)
        medians[method] = statistics.median(times)
    method = min(medians, key=medians.__getitem__)
    peer = f"NNSmith's faster method, {method}: {medians[method] * 1e3:.0f} ms"
    for opset, target in ("all", 20), ("all-v1", 10):
        began = time.process_time()
        count = sum(1 for _ in itertools.islice(generate(opset=opset), 1000))
        ours = (time.process_time() - began) / count
        ratio = medians[method] / ours
        measured = f"{ours * 1e3:.2f} ms, {ratio:.0f} times faster"
        report(
            f"a 32-operator graph of `{opset}`", measured, f"{target} times", ratio >= target, peer
        )


if __name__ == "__main__":
    run_parts(__doc__, {part.__name__: part for part in (speed, diversity, validity, validity_v1)})
