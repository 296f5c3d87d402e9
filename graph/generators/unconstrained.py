"""The baseline that knows no type rules."""

from __future__ import annotations

from relay_gym.graph.construction import FINISH, Construction
from relay_gym.graph.generators.base import Generator, Sample


class RandomGenerator(Generator):
    """Draws operators, operands and attributes uniformly, so that most graphs are ill-typed."""

    default_ops = 2

    def __next__(self) -> Sample:
        construction = Construction(self.vocabulary, self.max_ops, typed=False)
        while construction.choice is not None:
            options = construction.choice.options
            construction.take(self.pick(options[1:] if options[0] == FINISH else options))
        return Sample(construction.graph(), construction.error)
