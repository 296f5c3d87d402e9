"""Views and in-place writes. A graph has neither, so the tracer follows the examples' memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from relay_gym.graph.ir import DTYPES, Array, Shape
from relay_gym.graph.tracing.errors import TraceError, Untranslatable
from relay_gym.graph.tracing.indexing import gather, scatter
from relay_gym.graph.tracing.terms import Term, leaf


class View(NamedTuple):
    """Where a tensor's elements lie, counted in elements."""

    shape: Shape
    strides: Shape
    offset: int
    dtype: str

    def addresses(self) -> Array:
        steps = zip(np.indices(self.shape, sparse=True), self.strides, strict=True)
        return np.asarray(sum((index * stride for index, stride in steps), self.offset))

    def span(self) -> range:
        """From the lowest address to the highest."""
        ends = [(dim - 1) * stride for dim, stride in zip(self.shape, self.strides, strict=True)]
        back, forth = sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends)
        return range(self.offset + back, self.offset + forth + 1)

    def repeats(self) -> bool:
        """Whether several elements have one address, as after broadcasting."""
        reach = 0
        for stride, dim in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if dim > 1 and stride <= reach:
                return np.unique(addresses := self.addresses()).size < addresses.size
            reach += (dim - 1) * stride
        return False

    def overlaps(self, other: View) -> bool:
        """For views whose offsets count from the same address."""
        ours, theirs = (np.dtype(view.dtype).itemsize for view in (self, other))
        a, b = self.span(), other.span()
        if a.stop * ours <= b.start * theirs or b.stop * theirs <= a.start * ours:
            return False
        return ours != theirs or bool(np.isin(self.addresses(), other.addresses()).any())


class Memory:
    """One allocation: the term that it holds now, and the terms of the views met since."""

    def __init__(self, whole: View, term: Term) -> None:
        self._whole = whole
        self.views = {whole: term}
        self.before_first_write: Callable[[], None] | None = None
        self.spoilt = ""
        """Why it can be read no longer."""

    def read(self, view: View) -> Term:
        if self.spoilt:
            raise TraceError(self.spoilt)
        if view not in self.views:
            self.views[view] = gather(self.views[self._whole], self._positions(view))
        return self.views[view]

    def write(self, view: View, term: Term) -> None:
        """Every view of this memory sees the change."""
        if view.repeats():
            raise Untranslatable("it writes to a view in which several elements share memory")
        if self.before_first_write:
            self.before_first_write()
            self.before_first_write = None
        whole = term
        if view != self._whole:
            whole = scatter(self.views[self._whole], self._positions(view), term)
        self.views = {self._whole: whole, view: term}

    @property
    def varies(self) -> bool:
        """Whether any part depends on the inputs."""
        return self.views[self._whole].varies

    def _positions(self, view: View) -> Array:
        if view.dtype != self._whole.dtype:
            raise Untranslatable(f"it reads the bits of {self._whole.dtype} as {view.dtype}")
        held, wanted = self._whole.addresses().ravel(), view.addresses()
        order = np.argsort(held, kind="stable")
        positions = order[np.searchsorted(held, wanted, sorter=order).clip(max=held.size - 1)]
        if not np.array_equal(held[positions], wanted):
            raise Untranslatable("the view reaches outside its tensor")
        return np.asarray(positions)


class Inputs:
    """A trace's inputs. In a graph they share no memory, though their examples may.

    A *place* is a view whose offset counts from address 0. `surroundings` gives the names and
    places of what the program closes over.
    """

    def __init__(self, surroundings: Iterable[tuple[str, View]]) -> None:
        self.terms: list[Term] = []
        self.examples: list[Array] = []
        self._surroundings = surroundings
        self._places: list[tuple[str, View, Memory]] = []

    def add(self, name: str, example: Array, place: View, copy: View) -> Memory:
        """The memory of the copy that the program gets for an example."""
        self.terms.append(leaf("input", name, example))
        self.examples.append(example)
        memory = Memory(copy, self.terms[-1])
        memory.before_first_write = functools.partial(self._separate, name, place, memory)
        self._places.append((name, place, memory))
        return memory

    def _separate(self, name: str, place: View, memory: Memory) -> None:
        def why(other: str) -> str:
            return (
                f"{name} is changed in place, and its example shares memory with {other}. "
                "The inputs of a graph share none: pass a copy"
            )

        if place.repeats():
            raise TraceError(why("itself"))
        for other, theirs in self._surroundings:
            if theirs.dtype in DTYPES and place.overlaps(theirs):
                raise TraceError(why(other))
        for other, theirs, twin in self._places:
            if twin is not memory and place.overlaps(theirs):
                twin.spoilt = why(other)
