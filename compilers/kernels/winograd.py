"""Winograd's method for 3x3 filters: an m by m tile from (m + 2)² products in place of 9 m².

It is polynomial interpolation. Data and filter are evaluated at m + 1 points and at infinity, the
values are multiplied, and the result is interpolated from the products.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
from numpy.polynomial import polynomial

from relay_gym.graph.ir import Array

_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
"""Pairs of opposite points keep the matrices sparse. These amplify rounding less than 1 and 2."""


class Transforms(NamedTuple):
    """Along one axis, a tile is `result @ ((filters @ g) * (data @ d))`."""

    data: Array
    filters: Array
    result: Array

    @property
    def amplification(self) -> float:
        """How many times the direct sum's rounding error a tile has, at its worst place.

        Take independent data and weights. Along one axis, product i has the variance
        |data_i|² |filters_i|², and its relative error reaches place p times result[p, i]. The
        direct sum has the variance 3. Two axes square the ratio, and a deviation is its root.
        """
        variances = (self.data**2).sum(1) * (self.filters**2).sum(1)
        return float((self.result**2 @ variances).max() / 3)


@functools.cache
def transforms(tile: int) -> Transforms:
    points = np.array(_POINTS[tile], float)
    others = [polynomial.polyfromroots(np.delete(points, i)) for i in range(len(points))]
    data = np.array([*(np.append(each, 0) for each in others), polynomial.polyfromroots(points)])
    scales = [*map(polynomial.polyval, points, others), 1]

    def evaluation(terms: int) -> Array:
        return np.vstack([polynomial.polyvander(points, terms - 1), np.eye(terms)[-1]])

    return Transforms(data, evaluation(3) / np.array(scales)[:, None], evaluation(tile).T)


def transformed_filters(filters: Array, tile: int) -> Array:
    """From (columns, channels, 3, 3) to a matrix (channels, columns) for each product."""
    along = transforms(tile).filters
    columns, channels = filters.shape[:2]
    taps = filters.transpose(2, 3, 1, 0).reshape(9, -1)
    return np.reshape(np.kron(along, along).astype(taps.dtype) @ taps, (-1, channels, columns))
