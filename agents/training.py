"""Train an agent with MaskablePPO, in a folder from which the run can be resumed."""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from sb3_contrib import MaskablePPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger, TensorBoardOutputFormat
from stable_baselines3.common.monitor import Monitor

from relay_gym.agents.policy import ScoringPolicy, one_torch_thread
from relay_gym.agents.runs import (
    CHECKPOINT,
    SETTINGS,
    Progress,
    Settings,
    claim_run,
    load_checkpoint,
    save_checkpoint,
)
from relay_gym.agents.threaded import ThreadedVecEnv
from relay_gym.benchmarks import get_dataset
from relay_gym.core.errors import UsageError
from relay_gym.core.storage import PathLike
from relay_gym.wrappers import RandomOrderBenchmarks

SECONDS_BETWEEN_CHECKPOINTS = 15

Listener = Callable[[float, str], None]
"""Is told how much is done, and a line about it."""


@one_torch_thread()
def train(
    settings: Settings,
    folder: PathLike,
    *,
    listener: Listener = lambda done, status: None,
    tensorboard: bool = False,
) -> Progress:
    """Train for at least `settings.steps` steps in all, going on from a checkpoint in `folder`.

    On Ctrl-C it saves a checkpoint before it raises. After a kill, at most the last
    `SECONDS_BETWEEN_CHECKPOINTS` and one rollout are lost.
    """
    if tensorboard and importlib.util.find_spec("tensorboard") is None:
        raise UsageError("logging to TensorBoard needs the package `tensorboard`")
    with claim_run(settings, folder):
        settings = _resumed(settings, Path(folder)).pinned()
        return _learn(settings, Path(folder), listener, tensorboard)


def _learn(settings: Settings, folder: Path, listener: Listener, tensorboard: bool) -> Progress:
    recipe = settings.recipe
    envs = ThreadedVecEnv([functools.partial(_make_env, settings)] * settings.n_envs)
    try:
        keywords = {"network": recipe.network}
        model = MaskablePPO(
            ScoringPolicy,
            envs,
            policy_kwargs=keywords,
            seed=settings.seed,
            device="cpu",
            **recipe.ppo,
        )
        recorder = _Recorder(model, folder, listener)
        settings.save(folder)
        outputs = [TensorBoardOutputFormat(str(folder / "tensorboard"))] if tensorboard else []
        model.set_logger(Logger(None, list(outputs)))
        # A resumed run must not play its first episodes again.
        seeds = np.random.SeedSequence([settings.seed, model.num_timesteps])
        model.set_random_seed(int(seeds.generate_state(1)[0]) >> 2)
        try:
            if (left := settings.steps - model.num_timesteps) > 0:
                model.learn(left, recorder, reset_num_timesteps=False)
        finally:
            recorder.save()
            model.logger.close()
        return recorder.progress
    finally:
        envs.close()


def _make_env(settings: Settings) -> gymnasium.Env[Any, Any]:
    env = settings.make_env()
    if settings.benchmarks is not None:
        suite = get_dataset(settings.benchmarks).split("train")
        env = RandomOrderBenchmarks(env, suite, skip_errors=True)
    return Monitor(env)


def _resumed(settings: Settings, folder: Path) -> Settings:
    """The settings, with the passes of the run in `folder`, which may differ only in its steps."""
    if not (folder / SETTINGS).exists():
        return settings
    before = dataclasses.asdict(Settings.load(folder))
    if settings.passes is None:
        settings = dataclasses.replace(settings, passes=before["passes"])
    changes = [
        f"{name} was {before[name]!r} and is now {value!r}"
        for name, value in dataclasses.asdict(settings).items()
        if name != "steps" and value != before[name]
    ]
    if changes:
        raise UsageError(f"{folder} holds another run ({'; '.join(changes)}): choose a new folder")
    return settings


class _Recorder(BaseCallback):
    """Restores a model from its checkpoint, follows its episodes, and saves it now and then."""

    def __init__(self, model: MaskablePPO, folder: Path, listener: Listener) -> None:
        super().__init__()
        assert isinstance(model.policy, ScoringPolicy)
        self.model, self._policy, self._folder, self._listener = (
            model,
            model.policy,
            folder,
            listener,
        )
        resumed = (folder / CHECKPOINT).exists()
        before = load_checkpoint(folder, self._policy) if resumed else Progress(0, 0.0, [])
        model.num_timesteps, self._curve = before.steps, before.curve
        self._saved_at = time.monotonic()
        self._began = self._saved_at - before.seconds

    @property
    def progress(self) -> Progress:
        return Progress(self.model.num_timesteps, time.monotonic() - self._began, self._curve)

    def save(self) -> None:
        save_checkpoint(self._folder, self._policy, self.progress)
        self._saved_at = time.monotonic()

    def _on_rollout_start(self) -> None:
        if time.monotonic() - self._saved_at > SECONDS_BETWEEN_CHECKPOINTS:
            self.save()

    def _on_step(self) -> bool:
        steps = self.model.num_timesteps
        ended = [
            (steps, info["episode"]["r"]) for info in self.locals["infos"] if "episode" in info
        ]
        if ended:
            self._curve += ended
            recent = statistics.fmean(total for _, total in self._curve[-100:])
            self._listener(steps, f"{len(self._curve)} episodes, mean return {recent:.2f}")
        return True
