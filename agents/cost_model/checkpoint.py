"""The state of a cost model's training in one file, from which it goes on exactly."""

from __future__ import annotations

import hashlib
import time
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from relay_gym.agents.cost_model.model import CostModel
from relay_gym.agents.learning.weights import Weights, save_weights
from relay_gym.core.errors import Notice
from relay_gym.core.ownership import begins_with, claim_file
from relay_gym.core.storage import PathLike

CHECKPOINT = "cost-model-checkpoint.npz"
SECONDS_BETWEEN = 30

_MARK = "cost_model_checkpoint"
_is_checkpoint = begins_with(rb"PK.{28}" + _MARK.encode())


class Checkpoint:
    """Keeps an untrained model and its optimisers in `path`. Without a path it does nothing."""

    def __init__(
        self, path: PathLike | None, model: CostModel, optimizers: Sequence[torch.optim.Optimizer]
    ) -> None:
        self._path = None if path is None else Path(path)
        self._model, self._optimizers = model, optimizers
        self._saved_at = time.monotonic()
        # The mean of the features stands for the data.
        run = repr((model.settings, model.collections, model.network.mean.tolist()))
        self._run = np.frombuffer(hashlib.sha256(run.encode()).digest(), np.uint8)

    def resume(self) -> int:
        """Restore what was saved, and return the steps that it had taken."""
        if self._path is None:
            return 0
        claim_file(self._path, _is_checkpoint)
        if not self._path.exists():
            return 0
        saved = Weights(self._path)
        if not np.array_equal(saved["run"], self._run):
            message = f"{self._path} is of other settings or data: training starts afresh"
            warnings.warn(message, Notice, stacklevel=3)
            return 0
        for optimizer in self._optimizers:  # An optimiser makes its state in its first step.
            for weight in optimizer.param_groups[0]["params"]:
                weight.grad = torch.zeros_like(weight)
            optimizer.step()
        saved.restore(self._tensors())
        return int(saved["steps"])

    def save(self, steps: int, now: bool = False) -> None:
        """Write the file now, or else if it is `SECONDS_BETWEEN` old."""
        if self._path and (now or time.monotonic() - self._saved_at >= SECONDS_BETWEEN):
            save_weights(
                self._path, {_MARK: 1, "run": self._run, "steps": steps, **self._tensors()}
            )
            self._saved_at = time.monotonic()

    def _tensors(self) -> dict[str, torch.Tensor]:
        return self._model.weights() | {
            f"{type(optimizer).__name__}/{number}/{name}": tensor
            for optimizer in self._optimizers
            for number, state in optimizer.state_dict()["state"].items()
            for name, tensor in state.items()
        }
