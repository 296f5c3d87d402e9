"""Train an agent, in a folder from which the run can be resumed."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib.util
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from sb3_contrib import MaskablePPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger, TensorBoardOutputFormat
from stable_baselines3.common.monitor import Monitor

from relay_gym.agents.policy import ScoringPolicy, one_torch_thread
from relay_gym.agents.recipe import Round
from relay_gym.agents.runs import (
    CHECKPOINT,
    SETTINGS,
    Progress,
    Settings,
    claim_run,
    load_checkpoint,
    save_checkpoint,
    untrained_policy,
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
        learn = _with_own_learner if settings.recipe.learner else _with_ppo
        return learn(settings, Path(folder), listener, tensorboard)


def _with_ppo(settings: Settings, folder: Path, listener: Listener, tensorboard: bool) -> Progress:
    recipe = settings.recipe
    envs = ThreadedVecEnv([functools.partial(_make_env, settings)] * settings.n_envs)
    with contextlib.closing(envs):
        keywords = {"network": recipe.network}
        model = MaskablePPO(
            ScoringPolicy,
            envs,
            policy_kwargs=keywords,
            seed=settings.seed,
            device="cpu",
            **recipe.ppo,
        )
        assert isinstance(model.policy, ScoringPolicy)
        recorder = _Recorder(model.policy, folder, listener)
        with _recording(recorder, settings, folder, tensorboard) as logger:
            model.num_timesteps = recorder.steps
            model.set_logger(logger)
            # A resumed run must not play its first episodes again.
            seeds = np.random.SeedSequence([settings.seed, recorder.steps])
            model.set_random_seed(int(seeds.generate_state(1)[0]) >> 2)
            if (left := settings.steps - recorder.steps) > 0:
                model.learn(left, _Callback(recorder), reset_num_timesteps=False)
        return recorder.progress


def _with_own_learner(
    settings: Settings, folder: Path, listener: Listener, tensorboard: bool
) -> Progress:
    assert settings.recipe.learner is not None
    torch.manual_seed(settings.seed)
    policy = untrained_policy(settings)
    recorder = _Recorder(policy, folder, listener)
    with _recording(recorder, settings, folder, tensorboard) as logger:
        for latest in settings.recipe.learner(settings, policy, recorder.steps):
            recorder.note(latest)
            recorder.save(SECONDS_BETWEEN_CHECKPOINTS)
            logger.record("rollout/ep_rew_mean", recorder.recent_return)
            logger.dump(latest.steps)
    return recorder.progress


@contextlib.contextmanager
def _recording(
    recorder: _Recorder, settings: Settings, folder: Path, tensorboard: bool
) -> Iterator[Logger]:
    """The settings are saved first, and a checkpoint last, however training ends."""
    settings.save(folder)
    outputs = [TensorBoardOutputFormat(str(folder / "tensorboard"))] if tensorboard else []
    with contextlib.closing(Logger(None, list(outputs))) as logger:
        try:
            yield logger
        finally:
            recorder.save()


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


class _Recorder:
    """Restores a policy from its checkpoint, follows its episodes, and saves it now and then."""

    def __init__(self, policy: ScoringPolicy, folder: Path, listener: Listener) -> None:
        self._policy, self._folder, self._listener = policy, folder, listener
        resumed = (folder / CHECKPOINT).exists()
        before = load_checkpoint(folder, policy) if resumed else Progress(0, 0.0, [])
        self.steps, self._curve = before.steps, before.curve
        self._saved_at = time.monotonic()
        self._began = self._saved_at - before.seconds

    @property
    def progress(self) -> Progress:
        return Progress(self.steps, time.monotonic() - self._began, self._curve)

    @property
    def recent_return(self) -> float:
        return statistics.fmean(total for _, total in self._curve[-100:])

    def note(self, latest: Round) -> None:
        before, self.steps = self.steps, latest.steps
        if latest.returns:
            ends = np.linspace(before, self.steps, len(latest.returns) + 1, dtype=int)[1:]
            self._curve += zip(ends.tolist(), latest.returns, strict=True)
            status = f"{len(self._curve)} episodes, mean return {self.recent_return:.2f}"
            self._listener(self.steps, status)

    def save(self, after: float = 0) -> None:
        """Unless the last checkpoint is younger than `after` seconds."""
        if time.monotonic() - self._saved_at >= after:
            save_checkpoint(self._folder, self._policy, self.progress)
            self._saved_at = time.monotonic()


class _Callback(BaseCallback):
    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def _on_rollout_start(self) -> None:
        self._recorder.save(SECONDS_BETWEEN_CHECKPOINTS)

    def _on_step(self) -> bool:
        returns = [info["episode"]["r"] for info in self.locals["infos"] if "episode" in info]
        self._recorder.note(Round(self.model.num_timesteps, returns))
        return True
