"""A training run's folder: its settings, its checkpoint, and the policy that they hold."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from gymnasium import spaces
from gymnasium.wrappers import FlattenObservation

from relay_gym.agents.episodes import make_env
from relay_gym.agents.learning.networks import Perceptron
from relay_gym.agents.learning.weights import Weights, save_weights
from relay_gym.agents.policy import ScoringPolicy
from relay_gym.agents.recipe import Recipe
from relay_gym.agents.tasks import FIRST_TASK, Task, get_task
from relay_gym.compilers.backends import BACKENDS, get_backend
from relay_gym.core.errors import FormatError, UsageError, whole_number
from relay_gym.core.ownership import beside_record, claim_folder
from relay_gym.core.storage import (
    PathLike,
    read_record,
    write_record,
)
from relay_gym.envs.base import MaskedEnv
from relay_gym.envs.passes import without_registered
from relay_gym.wrappers.forking import Env

SETTINGS_VERSION, RESULTS_VERSION = 2, 1
SETTINGS, CHECKPOINT = "settings.json", "checkpoint.npz"
RESULTS, EPISODES, CURVE = "results.json", "episodes.jsonl", "learning-curve.png"
_FORMAT = "relay-gym run"


@dataclasses.dataclass(frozen=True)
class Settings:
    """All that decides a run. `Settings.of` fills in an environment's defaults."""

    env: str
    """An environment's id."""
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
        env: str = FIRST_TASK,
        steps: int | None = None,
        seed: int = 0,
        options: Mapping[str, Any] | None = None,
        benchmarks: str | None = None,
        n_envs: int | None = None,
        passes: Iterable[str] | None = None,
    ) -> Settings:
        task = get_task(env)
        recipe = task.get_recipe()
        try:
            merged = json.loads(json.dumps({**recipe.options, **(options or {})}))
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"a run saves its options, so they must be JSON values: {error}."
                " `register_reward` gives a reward function a name."
            ) from None
        return cls(
            task.env_id,
            whole_number("steps", recipe.steps if steps is None else steps, 1),
            whole_number("the seed", seed, 0, 2**31 - 1),
            merged,
            benchmarks or task.dataset,
            whole_number("n_envs", recipe.n_envs if n_envs is None else n_envs, 1, 1024),
            None if passes is None else tuple(passes),
        )

    @property
    def env_id(self) -> str:
        return self.task.env_id

    @property
    def task(self) -> Task:
        return get_task(self.env)

    @property
    def recipe(self) -> Recipe:
        return self.task.get_recipe()

    def env_options(self) -> dict[str, Any]:
        """`passes` become an option only where the default differs, as states record options."""
        if not self.passes or self.passes == self._default_passes():
            return dict(self.options)
        return {**self.options, "passes": self.passes}

    def make_env(self) -> Env:
        """The environment as the policy sees it."""
        env = make_env(self.task, None, self.env_options())
        return env if is_plain(env.observation_space) else FlattenObservation(env)

    def pinned(self) -> Settings:
        """These settings, with spaces that stay as they are whatever is registered later."""
        return dataclasses.replace(self, passes=self.passes or self._default_passes())

    def _default_passes(self) -> tuple[str, ...]:
        with contextlib.closing(make_env(self.task, None, self.options)) as env:
            return env.unwrapped.passes if isinstance(env.unwrapped, MaskedEnv) else ()

    def save(self, folder: PathLike) -> None:
        fields = {"env_id": self.env, **dataclasses.asdict(self)}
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
    """It names no passes, and its environment by a word that stood for v0."""
    names = {"build": "GraphBuild-v0", "optimize": "Optimize-v0", "layout": "Layout-v0"}
    return {**fields, "env_id": names.get(str(fields.get("env"))), "passes": None}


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


def is_plain(space: spaces.Space[Any]) -> bool:
    """Whether a network takes these observations as they are. Any others are flattened."""
    parts = space.values() if isinstance(space, spaces.Dict) else [space]
    return all(isinstance(part, spaces.Box) for part in parts)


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
    stored_as = getattr(policy.network, "stored_as", {})
    for path, weight in policy.named_parameters():
        module, _, name = path.rpartition(".")
        yield f"{module}.{stored_as.get(name, name)}", weight


def save_checkpoint(folder: PathLike, policy: ScoringPolicy, progress: Progress) -> None:
    """Plain arrays, with no pickle: the weights, Adam's state and the progress."""
    tensors = {f"weight/{name}": weight for name, weight in _parameters(policy)}
    for name, weight in _parameters(policy):
        tensors |= {f"{kind}/{name}": t for kind, t in policy.optimizer.state[weight].items()}
    tensors |= {f"buffer/{name}": buffer for name, buffer in policy.named_buffers()}
    save_weights(Path(folder, CHECKPOINT), progress._asdict() | tensors)


def load_checkpoint(folder: PathLike, policy: ScoringPolicy) -> Progress:
    """Put the saved weights and Adam's state into `policy`."""
    saved = Weights(Path(folder, CHECKPOINT))
    tensors = {f"buffer/{name}": buffer for name, buffer in policy.named_buffers()}
    for name, weight in _parameters(policy):
        tensors[f"weight/{name}"] = weight
        if f"step/{name}" in saved:
            state = {kind: torch.zeros_like(weight) for kind in ("exp_avg", "exp_avg_sq")}
            policy.optimizer.state[weight] = state = {"step": torch.zeros(()), **state}
            tensors |= {f"{kind}/{name}": tensor for kind, tensor in state.items()}
    part = f".{getattr(policy.network, 'optional', '')}."  # It may be newer than the checkpoint.
    if not any(part in name for name in saved):
        tensors = {name: tensor for name, tensor in tensors.items() if part not in name}
    saved.restore(tensors, ". If passes were registered when it was trained, register them again")
    return _progress(saved)


def load_progress(folder: PathLike) -> Progress:
    return _progress(Weights(Path(folder, CHECKPOINT)))


def _progress(saved: Weights) -> Progress:
    try:
        curve = [(int(step), float(total)) for step, total in saved["curve"]]
        return Progress(int(saved["steps"]), float(saved["seconds"]), curve)
    except (TypeError, ValueError) as error:
        raise FormatError(f"{saved.path} is no checkpoint of a run: {error}") from None


def load_policy(folder: PathLike) -> ScoringPolicy:
    """The trained policy of a run. Its `predict(observation, action_masks=...)` is SB3's."""
    policy = untrained_policy(Settings.load(folder))
    load_checkpoint(folder, policy)
    policy.set_training_mode(False)
    return policy


def untrained_policy(settings: Settings) -> ScoringPolicy:
    with contextlib.closing(settings.make_env()) as env:
        network = settings.recipe.network or Perceptron
        actions: Any = env.action_space
        return ScoringPolicy(env.observation_space, actions, lambda _: 0.0, network)
