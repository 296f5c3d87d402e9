"""Train the predictor on the agent's own drafts, with the effects that TVM finds in them.

The agent prefers the drafts that its predictor overrates. So it plays in stages, each with the
predictor that was fitted to all before it. What is finished stays in the folder, and is not redone.
"""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits

from relay_gym.agents.goals.baselines import follow
from relay_gym.agents.goals.counting import hiding
from relay_gym.agents.goals.lookahead import Effort, Lookahead
from relay_gym.agents.goals.predictor import Predictor, Question, Sketches
from relay_gym.agents.goals.rules import replay
from relay_gym.agents.learning.networks import one_torch_thread
from relay_gym.agents.learning.weights import load_network, save_weights
from relay_gym.compilers.backends.relax.passes import EFFECT_PASSES
from relay_gym.compilers.backends.running import effects
from relay_gym.compilers.runtime.pool import current_pool
from relay_gym.compilers.runtime.tasks import CompilerError
from relay_gym.core.storage import PathLike, atomic_writer
from relay_gym.envs.base import Observation
from relay_gym.envs.build import GoalBuildEnv
from relay_gym.envs.build.goals import Effect, Goal
from relay_gym.envs.build.witnesses import shipped
from relay_gym.graph.ir import Array, Graph

STAGES = (14, 64)
"""The shards that there are at the end of each stage."""
EPISODES, EPOCHS = 50, 14
"""Those of a shard, and of a fit. A shard also holds `_WITNESSES` times as many witnesses."""
VERSION, MOST_OPS = 1, 8

_EFFORT = Effort(rounds=1, drafts=10, moves=20, shortlist=10, sure=0.93)
_BEST, _OTHERS = 4, 8
"""TVM is shown so many of the drafts that the agent weighs before an operation."""
_WITNESSES = 4
_BATCH, _RATE, _DECAY = 128, 4e-3, 0.05
_SPARSE_EVERY = 10


def train_predictor(
    folder: PathLike,
    network: nn.Module,
    stages: Sequence[int] = STAGES,
    episodes: int = EPISODES,
    report: Callable[[str], None] = print,
) -> Predictor:
    """`network` makes the drafts."""
    predictor = Predictor().eval()
    for count in stages:
        shards = [Path(folder, f"drafts-{number}.npz") for number in range(count)]
        if not (path := Path(folder, f"predictor-{count}.npz")).exists():
            record = functools.partial(_record, network, predictor, episodes)
            with one_torch_thread(), ThreadPoolExecutor(2 * current_pool().size) as threads:
                list(threads.map(record, shards, range(count)))
            save_weights(path, _fit(shards).state_dict(), small=True)
        predictor = load_network(path, Predictor())
        report(f"fitted to the drafts of {count * episodes} episodes")
    return predictor


def _record(
    network: nn.Module, predictor: Predictor, episodes: int, path: Path, number: int
) -> None:
    if path.exists():
        return
    rng, is_sparse = random.Random(number), (number + 1) % _SPARSE_EVERY == 0
    env = GoalBuildEnv(reward="success" if is_sparse else "progress")
    agent = Lookahead(env, number, network, predictor, _EFFORT)
    seeds = range(number * episodes, (number + 1) * episodes)
    cases = [*_witnessed(_WITNESSES * episodes, rng)]
    for question, graph in (each for seed in seeds for each in _drafts(env, agent, seed, rng)):
        with contextlib.suppress(CompilerError):
            cases.append((question, effects(graph)))
    labels = np.zeros((len(cases), MOST_OPS, len(EFFECT_PASSES)), bool)
    for rows, (question, found) in zip(labels, cases, strict=True):
        for row, node in zip(rows, question.nodes, strict=False):
            row[:] = [(name, node.op) in found for name in EFFECT_PASSES]
    with atomic_writer(path) as file:
        sketches = Sketches.of([question for question, _ in cases], MOST_OPS)._asdict()
        np.savez_compressed(file, version=VERSION, labels=labels, **sketches)


def _witnessed(count: int, rng: random.Random) -> Iterator[tuple[Question, Collection[Effect]]]:
    """Their effects are known, so they cost nothing."""
    for witness in rng.sample(shipped("train").witnesses, count):
        length = rng.randint(len(witness.actions) // 2 + 1, len(witness.actions))
        played, nodes = rng.randrange(length), [node for node, _ in replay(witness, length)]
        yield Question(hiding(played, nodes), Goal(()), played, None), witness.effects[length]


def _drafts(
    env: GoalBuildEnv, agent: Lookahead, seed: int, rng: random.Random
) -> Iterator[tuple[Question, Graph]]:
    """Some drafts of an episode, as the agent imagines them and as they would turn out."""
    quiet, shown = GoalBuildEnv(reward="validity"), set[str]()
    observation, seen = env.reset(seed=seed)[0], quiet.reset(seed=seed)[0]
    while env.choice:
        agent.weighed = []
        action = agent(observation, env.action_masks())
        rest = agent.weighed[_BEST:]
        for question, steps in agent.weighed[:_BEST] + rng.sample(rest, min(_OTHERS, len(rest))):
            graph = _played(quiet.fork(), seen, steps, rng)
            same = [node.op for node in graph.nodes] == [node.op for node in question.nodes]
            if same and graph.structural_hash not in shown:
                shown.add(graph.structural_hash)
                yield question, graph
        observation, seen = env.step(action)[0], quiet.step(action)[0]


def _played(
    env: GoalBuildEnv, seen: Observation, steps: Sequence[Sequence[int]], rng: random.Random
) -> Graph:
    for pending in map(iter, steps):
        while env.choice:
            seen = env.step(follow(pending, seen, env.action_masks(), rng))[0]
            if env.choice == "operator":
                break
    return env.graph


def _fit(shards: Sequence[Path]) -> Predictor:
    words, relations, labels = (_column(shards, name) for name in (*Sketches._fields, "labels"))
    rng, count = np.random.default_rng(0), 1 + len(labels) // _BATCH
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        predictor = Predictor()
        optimizer = torch.optim.AdamW(predictor.parameters(), weight_decay=_DECAY, fused=True)
        for epoch in range(EPOCHS):
            for step, batch in enumerate(np.array_split(rng.permutation(len(labels)), count)):
                done = (epoch + step / count) / EPOCHS
                optimizer.param_groups[0]["lr"] = _RATE * min(0.05 + 20 * done, 1 - done)
                logits = predictor(Sketches(words[batch], relations[batch]))
                real = torch.from_numpy(words[batch, :, 0] > 0)
                truth = torch.from_numpy(labels[batch]).float()
                optimizer.zero_grad()
                binary_cross_entropy_with_logits(logits[real], truth[real]).backward()  # type: ignore[no-untyped-call]
                nn.utils.clip_grad_norm_(predictor.parameters(), 1.0)
                optimizer.step()
    return predictor


def _column(shards: Sequence[Path], name: str) -> Array:
    return np.concatenate([np.load(path)[name] for path in shards])
