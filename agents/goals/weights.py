"""A network's weights in a file, as float16."""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from relay_gym.core.storage import PathLike, atomic_writer

M = TypeVar("M", bound=nn.Module)

VERSION = 1


def save_weights(path: PathLike, network: nn.Module) -> None:
    arrays: dict[str, Any] = {name: w.half().numpy() for name, w in network.state_dict().items()}
    with atomic_writer(path) as file:
        np.savez_compressed(file, version=VERSION, **arrays)


def load_weights(path: PathLike, network: M) -> M:
    """The network with these weights, ready to play."""
    with np.load(path) as saved:
        weights = {name: torch.from_numpy(saved[name]) for name in network.state_dict()}
    network.load_state_dict(weights)
    return network.requires_grad_(False).eval()
