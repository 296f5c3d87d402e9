"""The agent for GraphBuild: a small graph network that scores each candidate action."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from relay_gym.agents.learning.graphs import Edges, GraphLayer, Rows, sums
from relay_gym.agents.learning.networks import sampler
from relay_gym.agents.learning.rollouts import Rollout, play
from relay_gym.agents.recipe import PPO, Recipe
from relay_gym.agents.runs import Settings, load_policy
from relay_gym.compilers.backends import Pipeline
from relay_gym.compilers.oracle import check
from relay_gym.core.errors import UsageError
from relay_gym.core.storage import PathLike, write_file
from relay_gym.envs.build import GraphBuildEnv
from relay_gym.envs.build.observation import CHOICES, OPTION_FEATURES, VALUE_FEATURES
from relay_gym.envs.build.rewards import SHOW_PASSES
from relay_gym.envs.reward_mix import weighted_terms
from relay_gym.graph.choices import MAX_OPTIONS
from relay_gym.graph.construction import WINDOW
from relay_gym.graph.ir import Graph
from relay_gym.graph.picture import to_png
from relay_gym.graph.text import to_relay

SHOWCASE_GRAPHS = 8
SHOWCASE_FILES = [f"graphs/{n}.{kind}" for n in range(SHOWCASE_GRAPHS) for kind in ("relay", "png")]
_TEMPERATURES = (1, 2, 3, 5)
"""A policy settles on a few operators, and a campaign also needs the graphs around those."""


class GraphNetwork(nn.Module):
    """Each value hears from its operands and its users; the graph and the choice form a context.

    A value or an attribute is scored by how its own vector matches the context. Only the slots
    that hold a value are computed.
    """

    def __init__(self, observation_space: spaces.Dict, actions: int, width: int = 48) -> None:
        super().__init__()
        highs: Any = {name: box.high for name, box in observation_space.items()}  # type: ignore[attr-defined]
        self.operators, self.max_ops = int(highs["choice"][0]), float(highs["choice"][3])
        self.value_in = nn.Linear(VALUE_FEATURES, width)
        self.producer = nn.Embedding(self.operators + 2, width)
        self.neighbours = GraphLayer(width)
        self.pending = nn.Embedding(self.operators + 1, width)
        self.question = nn.Embedding(len(CHOICES), width)
        self.position = nn.Embedding(64, width)
        wide = 128
        self.context = nn.Sequential(
            nn.Linear(4 * width + highs["passes"].size + 1, wide),
            nn.ReLU(),
            nn.Linear(wide, wide),
            nn.ReLU(),
        )
        self.by_number = nn.Linear(wide, actions)
        self.value_query, self.value_score = nn.Linear(wide, width), nn.Linear(width, 1)
        self.option_query = nn.Linear(wide, OPTION_FEATURES)
        self.critic = nn.Sequential(nn.Linear(wide, wide), nn.ReLU(), nn.Linear(wide, 1))
        for head in (self.by_number, self.value_score, self.option_query):
            nn.init.zeros_(head.weight)  # The first policy is the uniform one.
            nn.init.zeros_(head.bias)

    def forward(self, seen: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        batch = len(seen["tensors"])
        graph, slot = values = Rows.where(seen["tensors"][..., :4].any(-1))
        features, producers = seen["tensors"][values], seen["operators"][values].long()
        own = torch.relu(self.value_in(features) + self.producer(producers))
        hidden = self.neighbours(own, Edges.of(values, seen["edges"]))

        def summed(weights: Tensor) -> Tensor:
            return sums(hidden * weights, graph, batch)

        operator, question, position, ops_left = seen["choice"].long().unbind(1)
        pending = self.pending(operator) + self.question(question) + self.position(position)
        whole, latest, taken = (
            summed(features.new_tensor(0.1)),
            summed(features[:, -2:-1]),
            summed(features[:, -1:]),
        )
        progress = [seen["passes"].flatten(1) * 2, ops_left[:, None] / self.max_ops]
        context = self.context(torch.cat([pending, whole, latest, taken, *progress], dim=1))

        value_logits = self.value_score(torch.relu(hidden + self.value_query(context)[graph]))[:, 0]
        option_logits = (seen["options"] @ self.option_query(context)[..., None])[..., 0]
        first_value = 1 + self.operators
        logits = self.by_number(context).index_put((graph, first_value + slot), value_logits)
        first_option = first_value + WINDOW + 2
        after = logits.shape[1] - first_option - MAX_OPTIONS
        return logits + nn.functional.pad(option_logits, (first_option, after)), self.critic(
            context
        )


class PolicySampler:
    """Draws graphs from a trained GraphBuild run, the same for a seed. Threads may share it."""

    def __init__(self, folder: PathLike) -> None:
        settings = Settings.load(folder)
        if settings.env != GraphBuildEnv.env_id:
            raise UsageError(f"{folder} holds an agent for {settings.env}, which builds no graphs")
        self._network = load_policy(folder).network
        # Nothing needs to be paid for but what shows in the observation.
        terms = weighted_terms(settings.options["reward"], ())
        reward = "passes" if terms.keys() & SHOW_PASSES else "validity"
        self._settings = dataclasses.replace(
            settings, options={**settings.options, "reward": reward}
        )

    def sample(self, seed: int) -> tuple[Graph, Pipeline | None]:
        """A well-typed graph, and its pipeline if the agent chooses one."""
        temperature = _TEMPERATURES[seed % len(_TEMPERATURES)]
        env, rng = self._settings.make_env(), np.random.default_rng(seed)
        assert isinstance(env, GraphBuildEnv)
        for attempt in range(1000):
            rollout = Rollout.start(env, seed * 1000 + attempt)
            play(sampler(self._network, rng, temperature), [rollout])
            if env.is_well_typed:
                return env.graph, env.pipeline if env.settings["max_passes"] else None
        raise UsageError("the agent built no well-typed graph in 1000 episodes")


def showcase(envs: Sequence[GraphBuildEnv], folder: Path) -> dict[str, Any]:
    """Write the first graphs as text and pictures, and have TVM compile and run them."""
    verdicts: Counter[str] = Counter()
    for index, env in enumerate([env for env in envs if env.is_well_typed][:SHOWCASE_GRAPHS]):
        report = check(env.graph, env.pipeline)
        verdicts[str(report.verdict)] += 1
        note = f"// verdict: {report.verdict} {' '.join(report.message.split()):.200}".rstrip()
        write_file(folder / "graphs" / f"{index}.relay", f"{to_relay(env.graph)}{note}\n")
        write_file(folder / "graphs" / f"{index}.png", to_png(env.graph))
    return {"sample_verdicts": dict(verdicts)}


RECIPE = Recipe(
    network=GraphNetwork,
    steps=49_152,
    # TVM gets a float16 batch norm wrong, and `passes` pays for a batch norm in every graph.
    options={"reward": "passes", "max_ops": 16, "bounds": {"dtypes": ["float32"]}},
    ppo=PPO(learning_rate=1.5e-3, gamma=0.98, gae_lambda=0.9, ent_coef=0.01),
    product=lambda env: env.graph.structural_hash,
    showcase=showcase,
    showcase_files=SHOWCASE_FILES,
)
