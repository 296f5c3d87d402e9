"""What the generators share."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from relay_gym.graph.construction import Vocabulary
from relay_gym.graph.ir import Graph

T = TypeVar("T")


class Sample(NamedTuple):
    """A generated program. If `error` is set it is ill-typed, and good only for `to_relay`."""

    graph: Graph
    error: str = ""


class Generator(Iterator[Sample]):
    default_ops = 32

    def __init__(self, vocabulary: Vocabulary, max_ops: int, seed: int) -> None:
        self.vocabulary, self.max_ops = vocabulary, max_ops
        # Of all its methods, Python promises only that `random` keeps its sequence.
        self.random = random.Random(seed).random

    def pick(self, options: Sequence[T]) -> T:
        return options[int(self.random() * len(options))]
