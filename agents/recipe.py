"""How an agent is trained on one task. Importing this loads no PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import nn

Listener = Callable[[float, str], None]
"""Is told how much is done, and a line about it."""


class Round(NamedTuple):
    """After one update: the steps of the run so far, and the returns of the latest episodes."""

    steps: int
    returns: Sequence[float]


@dataclass(frozen=True, kw_only=True)
class PPO:
    """The settings of PPO, under the names that stable-baselines3 gives them."""

    n_steps: int = 128
    batch_size: int = 256
    n_epochs: int = 4
    learning_rate: float = 1e-3
    gamma: float = 0.99
    gae_lambda: float = 0.95
    clip_range: float = 0.2
    ent_coef: float = 0.0
    vf_coef: float = 0.5
    max_grad_norm: float = 0.5


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The defaults of `train` for one task."""

    network: Callable[[Any, int], nn.Module] | None = None
    """From the observation space and the number of actions, a module that maps a batch of
    observations, as float tensors, to logits (batch, actions) and values (batch,). By default it
    is a small perceptron over the flattened observation."""
    steps: int = 50_000
    options: Mapping[str, Any] = field(default_factory=dict)
    """Keywords for the environment."""
    n_envs: int = 16
    ppo: PPO = PPO()
    learner: Callable[[Any, Any, int], Iterator[Round]] | None = None
    """Trains from the `Settings`, the policy and the steps so far, where the examples for PPO
    come from a teacher or a search and not from plain rollouts."""
    greedy: bool = False
    """Whether the trained agent takes its best action, and not a sample."""
    player: Callable[[Any, int, Any], Any] | None = None
    """From an environment, a seed and the trained network, an agent that does more than follow the
    network's logits, or None where it cannot."""
    episodes: int = 100
    """How many episodes an evaluation plays with each agent."""
    rivals: Sequence[str] = ("heuristic",)
    """The agents that an evaluation plays beside `random`, as far as the task has them."""
    product: Callable[[Any], Hashable] | None = None
    """What a finished environment made, if not its actions. `distinct_share` counts these."""
    showcase: Callable[[Sequence[Any], Path], Mapping[str, Any]] | None = None
    """Given the agent's finished environments and the run's folder, writes what is worth a look,
    and returns more fields for the results."""
    showcase_files: Sequence[str] = ()
    """What `showcase` writes, as glob patterns."""
    pretrain: Callable[[Path, Listener], None] | None = None
    """Makes the files of the agent `pretrained` in a folder. Its listener hears the share done."""
