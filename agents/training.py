"""Train an agent, in a folder from which the run can be resumed."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.util
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from stable_baselines3.common.logger import Logger, TensorBoardOutputFormat

from relay_gym.agents.learning import ppo
from relay_gym.agents.learning.networks import one_torch_thread
from relay_gym.agents.policy import ScoringPolicy
from relay_gym.agents.recipe import Listener, Round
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
from relay_gym.benchmarks import get_dataset
from relay_gym.core.errors import UsageError
from relay_gym.core.storage import PathLike
from relay_gym.wrappers import RandomOrderBenchmarks

SECONDS_BETWEEN_CHECKPOINTS = 15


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
    folder = Path(folder)
    with claim_run(settings, folder), contextlib.ExitStack() as stack:
        settings = _resumed(settings, folder).pinned()
        torch.manual_seed(settings.seed)
        policy = untrained_policy(settings)
        recorder = _Recorder(policy, folder)
        settings.save(folder)
        stack.callback(recorder.save)
        outputs = [TensorBoardOutputFormat(str(folder / "tensorboard"))] if tensorboard else []
        logger = stack.enter_context(contextlib.closing(Logger(None, list(outputs))))
        for latest in (settings.recipe.learner or reinforce)(settings, policy, recorder.steps):
            recorder.note(latest)
            recorder.save(SECONDS_BETWEEN_CHECKPOINTS)
            if recent := [total for _, total in recorder.curve[-100:]]:
                mean = statistics.fmean(recent)
                listener(latest.steps, f"{len(recorder.curve)} episodes, mean return {mean:.2f}")
                logger.record("rollout/ep_rew_mean", mean)
                logger.dump(latest.steps)
        return recorder.progress


def reinforce(settings: Settings, policy: ScoringPolicy, steps: int) -> Iterator[Round]:
    """The usual learner: PPO on the policy's own rollouts, from `steps` on."""
    recipe = settings.recipe
    rng = np.random.default_rng([settings.seed, steps])  # A resumed run plays new episodes.
    with contextlib.ExitStack() as stack:
        envs = [stack.enter_context(settings.make_env()) for _ in range(settings.n_envs)]
        if settings.benchmarks is not None:
            suite = get_dataset(settings.benchmarks).split("train")
            envs = [RandomOrderBenchmarks(env, suite, skip_errors=True) for env in envs]
        rounds = ppo.learn(policy.network, policy.optimizer, envs, recipe.ppo, rng)
        while steps < settings.steps:
            steps += recipe.ppo.n_steps * len(envs)
            yield Round(steps, next(rounds))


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

    def __init__(self, policy: ScoringPolicy, folder: Path) -> None:
        self._policy, self._folder = policy, folder
        resumed = (folder / CHECKPOINT).exists()
        self.steps, seconds, self.curve = (
            load_checkpoint(folder, policy) if resumed else Progress(0, 0.0, [])
        )
        self._saved_at = time.monotonic()
        self._began = self._saved_at - seconds

    @property
    def progress(self) -> Progress:
        return Progress(self.steps, time.monotonic() - self._began, self.curve)

    def note(self, latest: Round) -> None:
        ends = np.linspace(self.steps, latest.steps, len(latest.returns) + 1, dtype=int)[1:]
        self.curve += zip(ends.tolist(), latest.returns, strict=True)
        self.steps = latest.steps

    def save(self, after: float = 0) -> None:
        """Unless the last checkpoint is younger than `after` seconds."""
        if time.monotonic() - self._saved_at >= after:
            save_checkpoint(self._folder, self._policy, self.progress)
            self._saved_at = time.monotonic()
