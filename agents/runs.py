"""A training run's folder: its settings, its checkpoint, and the policy that they hold."""

from __future__ import annotations

import dataclasses
import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch

from relay_gym.agents.policy import ScoringPolicy
from relay_gym.agents.recipe import get_recipe
from relay_gym.core.errors import FormatError, UsageError, whole_number
from relay_gym.core.storage import (
    PathLike,
    atomic_writer,
    read_record,
    storage_errors,
    write_record,
)

VERSION = 1
SETTINGS, CHECKPOINT = "settings.json", "checkpoint.npz"


@dataclasses.dataclass(frozen=True)
class Settings:
    """All that decides a run. `Settings.of` fills in an environment's defaults."""

    env: str
    """"build", "optimize" or "layout"."""
    steps: int
    seed: int
    options: Mapping[str, Any]
    """Keywords for the environment, as JSON values."""
    benchmarks: str | None
    """A dataset: training draws from its train split, and evaluation walks its test split."""
    n_envs: int

    @classmethod
    def of(
        cls,
        env: str = "build",
        steps: int | None = None,
        seed: int = 0,
        options: Mapping[str, Any] | None = None,
        benchmarks: str | None = None,
        n_envs: int | None = None,
    ) -> Settings:
        recipe = get_recipe(env)
        try:
            merged = json.loads(json.dumps({**recipe.options, **(options or {})}))
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"a run saves its options, so they must be JSON values: {error}."
                " `register_reward` gives a reward function a name."
            ) from None
        return cls(
            env,
            whole_number("steps", recipe.steps if steps is None else steps, 1),
            whole_number("the seed", seed, 0, 2**31 - 1),
            merged,
            benchmarks or recipe.benchmarks,
            whole_number("n_envs", recipe.n_envs if n_envs is None else n_envs, 1, 1024),
        )

    def make_env(self) -> gymnasium.Env[Any, Any]:
        return gymnasium.make(get_recipe(self.env).env_id, **self.options)

    def save(self, folder: PathLike) -> None:
        write_record(Path(folder, SETTINGS), "relay-gym run", VERSION, dataclasses.asdict(self))

    @classmethod
    def load(cls, folder: PathLike) -> Settings:
        path = Path(folder, SETTINGS)
        if not path.exists():
            raise UsageError(f"{folder} is not a training run: it has no {SETTINGS}")
        fields = read_record(path, "relay-gym run", VERSION)
        try:
            stored = cls(**fields)
            return dataclasses.replace(cls.of(**fields), options=dict(stored.options))
        except (TypeError, ValueError) as error:
            raise FormatError(f"{path} is damaged: {error}") from None


class Progress(NamedTuple):
    """How far training has come. `curve` has the step and the return of each episode."""

    steps: int
    seconds: float
    curve: list[tuple[int, float]]


def _parameters(policy: ScoringPolicy) -> Iterator[tuple[str, torch.Tensor]]:
    """Each parameter under its name in a checkpoint, which a network's `stored_as` may set."""
    stored_as = getattr(policy.features_extractor.network, "stored_as", {})
    for path, weight in policy.named_parameters():
        module, _, name = path.rpartition(".")
        yield f"{module}.{stored_as.get(name, name)}", weight


def save_checkpoint(folder: PathLike, policy: ScoringPolicy, progress: Progress) -> None:
    """Plain arrays, with no pickle: the weights, Adam's state and the progress."""
    tensors = {f"weight/{name}": weight for name, weight in _parameters(policy)}
    for name, weight in _parameters(policy):
        tensors |= {f"{kind}/{name}": t for kind, t in policy.optimizer.state[weight].items()}
    tensors |= {f"buffer/{name}": buffer for name, buffer in policy.named_buffers()}
    arrays: dict[str, Any] = {name: t.detach().cpu().numpy() for name, t in tensors.items()}
    with atomic_writer(Path(folder, CHECKPOINT)) as file:
        np.savez(file, version=VERSION, **progress._asdict(), **arrays)


def load_checkpoint(folder: PathLike, policy: ScoringPolicy) -> Progress:
    """Put the saved weights and Adam's state into `policy`."""
    path = Path(folder, CHECKPOINT)
    try:
        with storage_errors("read", path), np.load(path) as saved, torch.no_grad():
            if saved["version"] != VERSION:
                raise ValueError(f"it has version {saved['version']}, and not {VERSION}")
            for name, buffer in policy.named_buffers():
                buffer.copy_(torch.from_numpy(saved[f"buffer/{name}"]))
            for name, weight in _parameters(policy):
                weight.copy_(torch.from_numpy(saved[f"weight/{name}"]).reshape(weight.shape))
                for kind in ("step", "exp_avg", "exp_avg_sq") if f"step/{name}" in saved else ():
                    device = "cpu" if kind == "step" else weight.device
                    moment = torch.from_numpy(saved[f"{kind}/{name}"]).to(device)
                    policy.optimizer.state[weight][kind] = moment
            curve = [(int(step), float(total)) for step, total in saved["curve"]]
            return Progress(int(saved["steps"]), float(saved["seconds"]), curve)
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        KeyError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        raise FormatError(f"{path} is no checkpoint of this run: {error}") from None


def load_policy(folder: PathLike) -> ScoringPolicy:
    """The trained policy of a run. Its `predict(observation, action_masks=...)` is SB3's."""
    settings = Settings.load(folder)
    with settings.make_env() as env:
        spaces: Any = env.observation_space, env.action_space
    policy = ScoringPolicy(spaces[0], spaces[1], lambda _: 0.0, get_recipe(settings.env).network)
    load_checkpoint(folder, policy)
    policy.set_training_mode(False)
    return policy
