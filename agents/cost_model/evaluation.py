"""Judge a cost model on labelled graphs, and write its rankings in Kaggle's format."""

from __future__ import annotations

import csv
import io
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from relay_gym.agents.cost_model.model import CostModel
from relay_gym.agents.cost_model.training import Source, can_be_ranked, load
from relay_gym.benchmarks.tpugraphs import GraphFile, ranking_metrics
from relay_gym.benchmarks.tpugraphs.rows import PAPERS_KS, at_rows
from relay_gym.core.errors import Notice, UsageError, whole_number
from relay_gym.core.ownership import begins_with
from relay_gym.core.storage import PathLike, atomic_writer, write_file
from relay_gym.graph.ir import Array

_TILE_PICKS = 5  # Kaggle takes a kernel's best five rows, and all rows of a layout graph.
_PANELS = 12
_PLOTTER = "relay-gym tpugraphs eval"

is_plot = begins_with(rb"\x89PNG.{37}Software\0" + _PLOTTER.encode())


class Evaluation(NamedTuple):
    """A model's scores for configurations or rows of one graph, and their `ranking_metrics`."""

    path: Path
    scores: Array
    runtimes: Array
    metrics: dict[str, float]


def evaluate(
    model: CostModel, graphs: Iterable[Source], max_configs: int | None = None
) -> Iterator[Evaluation]:
    """One result for each graph with two different run times. Others get one notice.

    `max_configs` takes a fixed random sample of each graph's configurations.
    """
    most = None if max_configs is None else whole_number("max_configs", max_configs, 2)
    ranked = left_out = 0
    for graph in map(load, graphs):
        if not can_be_ranked(graph):
            left_out += 1
            continue
        ranked += 1
        configs = np.sort(np.random.default_rng(0).permutation(graph.measured)[:most])
        scores, runtimes = model.scores(graph, configs), graph.runtimes[configs]
        yield Evaluation(graph.path, scores, runtimes, ranking_metrics(scores, runtimes))
    if not ranked:
        raise UsageError("nothing to evaluate: the graphs are unlabelled or have one run time")
    if left_out:
        message = f"{left_out} graphs are unlabelled or have one run time: left out"
        warnings.warn(message, Notice, stacklevel=2)


def evaluate_rows(
    model: CostModel, files: Sequence[GraphFile], rows: Mapping[str, Sequence[int]]
) -> Iterator[Evaluation]:
    """As TpuGraphs' paper does it: each graph that `rows` names, on just those rows of its file."""
    for name in rows:
        if len(found := [file for file in files if file.name == name]) != 1:
            advice = "choose one --collection and --split" if found else "name the data that has it"
            raise UsageError(f"{len(found)} graphs have the name {name!r}: {advice}")
    for file in files:
        if file.name in rows:
            configs, runtimes = at_rows(graph := file.load(), rows[file.name])
            distinct, places = np.unique(configs, return_inverse=True)
            scores = model.scores(graph, distinct)[places]
            metrics = ranking_metrics(scores, runtimes, PAPERS_KS)
            yield Evaluation(graph.path, scores, runtimes, metrics)


def mean_metrics(results: Sequence[Evaluation]) -> dict[str, float]:
    """Each metric, averaged over the graphs."""
    return {
        name: float(np.nanmean([result.metrics[name] for result in results]))
        for name in results[0].metrics
    }


def plot(results: Sequence[Evaluation], path: PathLike) -> None:
    """A PNG of run time against predicted rank, for up to 12 graphs from best tau to worst."""
    from matplotlib.figure import Figure

    by_tau = sorted(results, key=lambda result: -result.metrics["kendall_tau"])
    count = min(_PANELS, len(by_tau))
    columns = min(3 if count < _PANELS else 4, count)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(1.6 + 3.2 * columns, 1 + 2.6 * rows), layout="constrained")
    for panel, index in enumerate(np.linspace(0, len(by_tau) - 1, count).round().astype(int)):
        result = by_tau[index]
        axes = figure.add_subplot(rows, columns, panel + 1)
        ordered = result.runtimes[result.scores.argsort()]
        axes.plot(np.arange(len(ordered)) + 1, ordered / ordered.min(), ".", alpha=0.7)
        title = f"{result.path.stem:.32}: tau {result.metrics['kendall_tau']:.2f}"
        axes.set_title(title, fontsize=10, parse_math=False)
    figure.suptitle(f"Mean tau {mean_metrics(results)['kendall_tau']:.2f}, graphs: {len(results)}")
    figure.supxlabel("predicted rank")
    figure.supylabel("run time over the best")
    with atomic_writer(path) as file:
        figure.savefig(file, format="png", metadata={"Software": _PLOTTER})


def write_submission(
    models: Sequence[CostModel],
    files: Iterable[GraphFile],
    path: PathLike,
    progress: Callable[[int], None] = lambda done: None,
) -> int:
    """Write the Kaggle CSV, with each file's original rows from fastest to slowest.

    A tile kernel gets its five best distinct configurations.
    A file goes to the model that was trained on its collection, or else to the first that fits
    it. Files that fit none are left out with a notice. Returns the number of files ranked.
    """
    lines, left_out = {}, 0
    for done, file in enumerate(files):
        progress(done)
        graph = file.load()
        fitting = [model for model in models if model.fits(graph)]
        if not fitting:
            left_out += 1
            continue
        model = max(fitting, key=lambda model: file.collection in model.collections)
        rows = model.scores(graph)[graph.config_of_row].argsort(kind="stable")
        if graph.kind == "tile":
            rows = _best_distinct(rows, graph.first_row)
        name = f"{file.collection.replace('-', ':') or graph.kind}:{file.name}"
        lines[name] = ";".join(map(str, rows))
    if not lines:
        raise UsageError("no file has the kind and the feature widths that a model was trained on")
    if left_out:
        warnings.warn(f"{left_out} files fit no model: left out", Notice, stacklevel=2)
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([("ID", "TopConfigs"), *lines.items()])
    write_file(path, text.getvalue())
    return len(lines)


def _best_distinct(ranked: Array, first_rows: Array) -> Array:
    """The picks among ranked rows. Repeats fill up only where too few are distinct."""
    picks = np.argsort(~np.isin(ranked, first_rows), kind="stable")[:_TILE_PICKS]
    return ranked[np.sort(picks)]
