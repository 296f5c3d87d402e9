"""Train a cost model with a pairwise loss, one segment of a graph at a time."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from relay_gym.agents.cost_model.checkpoint import Checkpoint
from relay_gym.agents.cost_model.model import CostModel, Settings
from relay_gym.benchmarks import Benchmark
from relay_gym.benchmarks.tpugraphs import GraphFile, Measurements, Scaler
from relay_gym.benchmarks.tpugraphs.preprocess import pruned_segments, signed_log
from relay_gym.core.errors import Notice, UsageError
from relay_gym.core.storage import PathLike
from relay_gym.graph.ir import Array

Source = Measurements | GraphFile | Benchmark
"""A graph, or something that loads one when it is needed."""

_WARM_UP = 0.1
_SHARPNESS, _LEAST_SPREAD, _TINY = 4, 1e-3, 1e-9


def fit(
    graphs: Iterable[Source],
    settings: Settings | None = None,
    device: str | None = None,
    progress: Callable[[int, float], None] = lambda step, loss: None,
    stop: Callable[[], bool] = lambda: False,
    checkpoint: PathLike | None = None,
) -> CostModel:
    """A model that is trained, and its features standardised, on these graphs alone.

    Graphs without two different run times teach nothing, and are left out with a notice.
    If `stop` ends the training early, the model's settings have the steps that it took.
    Without `settings`, it takes the steps of `for_one_pass`.
    With a `checkpoint` file, the same call goes on where it was stopped or killed.
    """
    given = list(graphs)
    settings = settings or for_one_pass(Settings(), given)
    sources = [source for source in given if can_be_ranked(load(source))]
    if not sources:
        raise UsageError("nothing to learn from: the graphs are unlabelled or have one run time")
    if left_out := len(given) - len(sources):
        message = f"{left_out} of {len(given)} graphs have no two run times to compare: left out"
        warnings.warn(message, Notice, stacklevel=2)
    model = _untrained(sources, settings, device)
    optimizers = _optimizers(model)
    saved = Checkpoint(checkpoint, model, optimizers)
    for step in range(saved.resume(), settings.steps):
        rng, loss = np.random.default_rng([settings.seed, step]), 0.0
        for member, network in enumerate(model.members):
            graph = load(sources[rng.integers(len(sources))])
            configs = rng.choice(graph.measured, min(settings.batch, len(graph.measured)), False)
            network.zero_grad()
            loss += backpropagate(model, graph, configs, member) / settings.members
            torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        done = (step + 0.5) / settings.steps
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = optimizer.defaults["lr"] * min(done / _WARM_UP, 1 - done)
            optimizer.step()
        progress(step + 1, loss)
        stopped = stop()
        saved.save(step + 1, now=stopped)
        if stopped:
            model.settings = dataclasses.replace(settings, steps=step + 1)
            break
    return model


def for_one_pass(settings: Settings, graphs: Iterable[Source]) -> Settings:
    """With more steps, if it takes more to draw as many configurations as have run times."""
    configs = sum(len(load(source).measured) for source in graphs)
    return dataclasses.replace(settings, steps=max(settings.steps, configs // settings.batch))


def pairwise_loss(scores: Tensor, runtimes: Tensor) -> Tensor:
    """The logistic loss over all pairs with different run times.

    A pair counts by how far apart the two rank, since noise often decides between neighbours.
    """
    ranks = (runtimes[:, None] > runtimes).sum(1)
    weights = (ranks - ranks[:, None]).clamp(min=0)
    losses = torch.nn.functional.softplus(scores[:, None] - scores)
    return (losses * weights).sum() / weights.sum().clamp(min=1)


def time_loss(times: Tensor, runtimes: Tensor) -> Tensor:
    """For predicted times, which may be off by a factor: their order, and their proportions."""
    predicted, measured = (times + _TINY).log(), runtimes.log()
    spread = measured.std().clamp(min=_LEAST_SPREAD)
    proportions = ((predicted - measured) / spread).std()
    return pairwise_loss(_SHARPNESS * predicted / spread, runtimes) + proportions


def backpropagate(model: CostModel, graph: Measurements, configs: Array, member: int = 0) -> float:
    """Add the gradient of the loss on these configurations, and return the loss.

    Only one segment at a time keeps its activations, while stored embeddings stand in for the
    rest. They are stored anew for each batch, so none is stale and the gradient is exact.
    """
    runtimes = torch.as_tensor(graph.runtimes[configs], device=model.device)
    first, *others = model.segments(graph)
    with torch.no_grad():
        stored = [model.embed(graph, nodes, configs, member) for nodes in others]
    scores = model.embed(graph, first, configs, member) + sum(stored)
    scores.retain_grad()
    loss = (time_loss if model.reads_layouts else pairwise_loss)(scores, runtimes)
    torch.autograd.backward(loss)
    for nodes in others:  # The score is a sum, so each segment gets the same gradient.
        torch.autograd.backward(model.embed(graph, nodes, configs, member), scores.grad)
    return loss.item()


def load(source: Source) -> Measurements:
    graph = source.load() if isinstance(source, GraphFile | Benchmark) else source
    if not isinstance(graph, Measurements):
        raise UsageError(f"{source!r:.200} is not a graph with recorded run times")
    return graph


def can_be_ranked(graph: Measurements) -> bool:
    return graph.labelled and bool(np.ptp(graph.runtimes[graph.measured]))


def _untrained(sources: list[Source], settings: Settings, device: str | None) -> CostModel:
    first = load(sources[0])

    def features(source: Source) -> Array:
        graph = load(source)
        if (graph.kind, graph.widths) != (first.kind, first.widths):
            raise UsageError(
                f"{first.path} and {graph.path} differ in kind or feature widths, and one model "
                "cannot learn both: choose one collection"
            )
        return signed_log(graph.node_features[np.concatenate(pruned_segments(graph))])

    collections = sorted({GraphFile.at(load(source).path).collection for source in sources} - {""})
    scaler = Scaler.fit(map(features, sources))
    return CostModel(first.kind, scaler, first.widths[1], settings, collections, device)


def _optimizers(model: CostModel) -> list[torch.optim.Optimizer]:
    """Muon for the hidden matrices: with Adam, settings that many nodes share drown the rest."""
    rate, members = model.settings.learning_rate, model.members
    hidden = [
        layer for n in members for layer in (*list(n.node)[::2], n.setting, n.facts, *n.layers)
    ]
    matrices = [layer.get_parameter("weight") for layer in hidden if layer]
    rest = [p for n in members for p in n.parameters() if all(p is not m for m in matrices)]
    return [
        torch.optim.Muon(matrices, 2 * rate, 0.01, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, rate, weight_decay=0.01, fused=True),
    ]
