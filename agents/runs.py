"""A training run's folder: its settings, its checkpoint, and the policy that they hold."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch

from relay_gym.agents.policy import ScoringPolicy
from relay_gym.agents.recipe import ENVIRONMENTS, Recipe, environment_id, get_recipe
from relay_gym.compilers.backends import BACKENDS, get_backend
from relay_gym.core.errors import FormatError, UsageError, whole_number
from relay_gym.core.ownership import beside_record, claim_folder
from relay_gym.core.storage import (
    PathLike,
    atomic_writer,
    read_record,
    storage_errors,
    write_record,
)
from relay_gym.envs.base import MaskedEnv
from relay_gym.envs.passes import without_registered

VERSION = 1
"""Of the checkpoint and the results."""
SETTINGS_VERSION = 2
SETTINGS, CHECKPOINT = "settings.json", "checkpoint.npz"
RESULTS, EPISODES, CURVE = "results.json", "episodes.jsonl", "learning-curve.png"
_FORMAT = "relay-gym run"


@dataclasses.dataclass(frozen=True)
class Settings:
    """All that decides a run. `Settings.of` fills in an environment's defaults."""

    env: str
    """An environment's id, or "build", "optimize" or "layout", which stand for v0."""
    steps: int
    seed: int
    options: Mapping[str, Any]
    """Keywords for the environment, as JSON values."""
    benchmarks: str | None
    """A dataset: training draws from its train split, and evaluation walks its test split."""
    n_envs: int
    passes: tuple[str, ...] | None = None
    """The passes in the policy's spaces, which `train` pins. None is the environment's default."""

    @classmethod
    def of(
        cls,
        env: str = "build",
        steps: int | None = None,
        seed: int = 0,
        options: Mapping[str, Any] | None = None,
        benchmarks: str | None = None,
        n_envs: int | None = None,
        passes: Iterable[str] | None = None,
    ) -> Settings:
        recipe = get_recipe(env)
        try:
            merged = json.loads(json.dumps({**recipe.options, **(options or {})}))
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"a run saves its options, so they must be JSON values: {error}."
                " `register_reward` gives a reward function a name."
            ) from None
        short_names = {env_id: name for name, env_id in ENVIRONMENTS.items()}
        return cls(
            short_names.get(recipe.env_id, recipe.env_id),
            whole_number("steps", recipe.steps if steps is None else steps, 1),
            whole_number("the seed", seed, 0, 2**31 - 1),
            merged,
            benchmarks or recipe.benchmarks,
            whole_number("n_envs", recipe.n_envs if n_envs is None else n_envs, 1, 1024),
            None if passes is None else tuple(passes),
        )

    @property
    def env_id(self) -> str:
        return environment_id(self.env)

    @property
    def recipe(self) -> Recipe:
        return get_recipe(self.env)

    def make_env(self) -> gymnasium.Env[Any, Any]:
        """`passes` become an option only where the default differs, as states record options."""
        env = gymnasium.make(self.env_id, **self.options)
        if self.passes is None or self.passes == _masked(env).passes:
            return env
        return gymnasium.make(self.env_id, **{**self.options, "passes": self.passes})

    def pinned(self) -> Settings:
        """These settings, with spaces that stay as they are whatever is registered later."""
        with self.make_env() as env:
            passes = _masked(env).passes
        return dataclasses.replace(self, passes=passes)

    def save(self, folder: PathLike) -> None:
        fields = {"env_id": self.env_id, **dataclasses.asdict(self)}
        write_record(Path(folder, SETTINGS), _FORMAT, SETTINGS_VERSION, fields)

    @classmethod
    def load(cls, folder: PathLike) -> Settings:
        path = Path(folder, SETTINGS)
        if not path.exists():
            raise UsageError(f"{folder} is not a training run: it has no {SETTINGS}")
        fields = read_record(path, _FORMAT, SETTINGS_VERSION, {1: _from_version_1})
        try:
            for name, kind in _FIELDS.items():
                if not isinstance(fields.get(name), kind):
                    raise ValueError(f"{name!r} cannot be {json.dumps(fields.get(name)):.60}")
            fields["env"] = fields.pop("env_id")
            settings = dataclasses.replace(cls.of(**fields), options=fields["options"])
        except (TypeError, ValueError) as error:
            raise FormatError(f"{path} is damaged: {error}") from None
        return _with_trained_passes(settings, folder) if settings.passes is None else settings


_FIELDS: dict[str, Any] = {
    "env": str,
    "env_id": str,
    "steps": int,
    "seed": int,
    "options": dict,
    "benchmarks": str | None,
    "n_envs": int,
    "passes": list | None,
}


def _from_version_1(fields: dict[str, Any]) -> dict[str, Any]:
    """It names neither the environment's id nor the passes."""
    return {**fields, "env_id": fields.get("env"), "passes": None}


def _with_trained_passes(settings: Settings, folder: PathLike) -> Settings:
    """Where a run names no passes, its checkpoint shows how many registered ones it had."""
    backend = settings.options.get("backend", "relax")
    if backend not in BACKENDS or not Path(folder, CHECKPOINT).exists():
        return settings
    try:
        own = without_registered(backend, settings.pinned().passes or ())
    except UsageError:  # The settings can be read without the plugin that the environment needs.
        return settings
    offered = get_backend(backend).passes
    registered = [name for name in offered if name not in without_registered(backend, offered)]
    for count in range(len(registered) if own else 0, 0, -1):
        candidate = dataclasses.replace(settings, passes=(*own, *registered[:count]))
        with contextlib.suppress(FormatError), torch.random.fork_rng([]):
            load_checkpoint(folder, untrained_policy(candidate))
            return candidate
    return dataclasses.replace(settings, passes=own)


def _masked(env: gymnasium.Env[Any, Any]) -> MaskedEnv:
    assert isinstance(env.unwrapped, MaskedEnv)
    return env.unwrapped


def claim_run(settings: Settings, folder: PathLike) -> contextlib.AbstractContextManager[None]:
    """Hold a run's folder while its files are written."""
    files = [SETTINGS, CHECKPOINT, RESULTS, EPISODES, CURVE, *settings.recipe.showcase_files]
    return claim_folder(folder, files, beside_record(Path(folder, SETTINGS), _FORMAT))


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
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise UsageError(f"training has diverged to NaN: {folder} keeps its last checkpoint")
    with atomic_writer(Path(folder, CHECKPOINT)) as file:
        np.savez(file, version=VERSION, **progress._asdict(), **arrays)


def load_checkpoint(folder: PathLike, policy: ScoringPolicy) -> Progress:
    """Put the saved weights and Adam's state into `policy`."""
    path = Path(folder, CHECKPOINT)
    try:
        with storage_errors("read", path), np.load(path) as saved, torch.no_grad():
            if saved["version"] != VERSION:
                raise ValueError(f"it has version {saved['version']}, and not {VERSION}")
            for name in saved:
                if "/" in name and not np.isfinite(saved[name]).all():
                    raise ValueError(f"{name} holds NaN or infinity")
            for name, buffer in policy.named_buffers():
                buffer.copy_(torch.from_numpy(saved[f"buffer/{name}"]))
            for name, weight in _parameters(policy):
                if (stored := saved[f"weight/{name}"]).shape != weight.shape:
                    raise ValueError(
                        f"{name} has the shape {stored.shape}, and not {tuple(weight.shape)}."
                        " If passes were registered when it was trained, register them again"
                    )
                weight.copy_(torch.from_numpy(stored))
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
    policy = untrained_policy(Settings.load(folder))
    load_checkpoint(folder, policy)
    policy.set_training_mode(False)
    return policy


def untrained_policy(settings: Settings) -> ScoringPolicy:
    with settings.make_env() as env:
        spaces: Any = env.observation_space, env.action_space
    return ScoringPolicy(spaces[0], spaces[1], lambda _: 0.0, settings.recipe.network)
