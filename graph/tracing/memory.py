"""Views and in-place writes. A graph has neither, so the tracer follows the examples' memory."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from relay_gym.graph.ir import Array, Shape
from relay_gym.graph.tracing.errors import Untranslatable
from relay_gym.graph.tracing.indexing import gather, scatter
from relay_gym.graph.tracing.terms import Term


class View(NamedTuple):
    """Where a tensor's elements lie, counted in elements."""

    shape: Shape
    strides: Shape
    offset: int
    dtype: str

    def addresses(self) -> Array:
        steps = zip(np.indices(self.shape, sparse=True), self.strides, strict=True)
        return np.asarray(sum((index * stride for index, stride in steps), self.offset))


class Memory:
    """One allocation: the term that it holds now, and the terms of the views met since."""

    def __init__(self, whole: View, term: Term) -> None:
        self._whole = whole
        self.views = {whole: term}

    def read(self, view: View) -> Term:
        if view not in self.views:
            self.views[view] = gather(self.views[self._whole], self._positions(view))
        return self.views[view]

    def write(self, view: View, term: Term) -> None:
        """Every view of this memory sees the change."""
        whole = term
        if view != self._whole:
            whole = scatter(self.views[self._whole], self._positions(view), term)
        self.views = {self._whole: whole, view: term}

    def _positions(self, view: View) -> Array:
        if view.dtype != self._whole.dtype:
            raise Untranslatable(f"it reads the bits of {self._whole.dtype} as {view.dtype}")
        held, wanted = self._whole.addresses().ravel(), view.addresses()
        order = np.argsort(held, kind="stable")
        positions = order[np.searchsorted(held, wanted, sorter=order).clip(max=held.size - 1)]
        if not np.array_equal(held[positions], wanted):
            raise Untranslatable("the view reaches outside its tensor")
        return np.asarray(positions)
