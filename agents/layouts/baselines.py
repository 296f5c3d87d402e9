"""Agents for Layout-v1 that need no training. They see only the observation and the mask."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from relay_gym.agents.layouts.regression import Terms, posterior
from relay_gym.agents.tasks import Agent
from relay_gym.benchmarks.tpugraphs.copies import CONVOLUTION, DOT, SHAPE, WIDTHS, Copies
from relay_gym.benchmarks.tpugraphs.preprocess import signed_exp
from relay_gym.envs.base import Mask, Observation
from relay_gym.envs.layout.env import FINISH
from relay_gym.envs.layout.observation import Sample
from relay_gym.graph.ir import Array
from relay_gym.wrappers.forking import Env

_TILE_PRODUCTS = slice(7, None, 8)
_FEATURE_AXES = [94, 100, 106]  # Columns of a node: for input, kernel and output.
_INNERMOST = [6, 12]  # Columns of a setting: for input and kernel.
_STRIDE_COST = 0.5  # Of a multiply-add, in copied elements. It was chosen on the valid families.


def heuristic(env: Env, seed: int) -> Agent:
    """Pick in the order of `rule_of_thumb`."""
    return Picker(rule_of_thumb, corrects=False)


def search(env: Env, seed: int) -> Agent:
    """Start from the rule of thumb, and correct it by regression on what has been measured."""
    return Picker(rule_of_thumb)


class Picker:
    """An agent that picks the allowed configuration of the least cost.

    The prior is asked once for each sample. With `corrects`, a linear layer is fitted to the
    episode's measurements before each pick.
    """

    def __init__(self, prior: Callable[[Sample], Array], corrects: bool = True) -> None:
        self._prior, self._corrects = prior, corrects
        self._sample_key: object = None

    def __call__(self, observation: Observation, mask: Mask) -> int:
        allowed, sample = np.flatnonzero(mask[1:]), Sample.of(observation)
        if not len(allowed):
            return FINISH
        key = [sample.kind, *((a.shape, a.tobytes()) for a in (*sample.graph, sample.settings))]
        if key != self._sample_key:
            self._costs = self._prior(sample)
            self._terms = Terms.of(sample.kind, sample.settings) if self._corrects else None
            self._sample_key = key
        costs = posterior(self._terms, self._costs, sample.runtimes) if self._terms else self._costs
        return int(1 + allowed[costs[allowed].argmin()])


def rule_of_thumb(sample: Sample) -> Array:
    """A cost for each configuration: the elements that are copied, and the work done badly.

    For tiles, the largest come first. Where the columns are not upstream's, it counts the settings
    that differ from those of the configurable node before.
    """
    graph, settings = sample.graph, sample.settings
    if sample.kind == "tile":
        costs: Array = -settings[:, 0, _TILE_PRODUCTS].sum(1)
    elif sample.widths == WIDTHS:
        copies = Copies.of(graph, settings)
        costs = (copies.counts * copies.sizes[:, [0, 0, 2]]).sum((1, 2))
        costs += _product_costs(sample, copies)
    else:
        costs = (settings[:, 1:] != settings[:, :-1]).sum((1, 2))
    return costs.astype(float)


def _product_costs(sample: Sample, copies: Copies) -> Array:
    """A product pays once for each run of its innermost loop, and more if that loop has a stride.

    The loop runs along the output's features if the input has its features innermost. Otherwise
    it runs along the input's innermost axis.
    """
    nodes = sample.graph.configurable
    opcodes, columns = sample.graph.opcodes[nodes], signed_exp(sample.graph.features[nodes])
    is_convolution = opcodes == CONVOLUTION
    input_axis, kernel_axis, output_axis = np.where(is_convolution, columns[:, _FEATURE_AXES].T, 1)
    features = columns[:, SHAPE][np.arange(len(nodes)), output_axis.clip(0, 5).astype(int)].clip(1)
    outputs, _, weights = copies.sizes[nodes].T
    work = (is_convolution | (opcodes == DOT)) * outputs * weights / features

    input_inner, kernel_inner = signed_exp(sample.settings[..., _INNERMOST]).transpose(2, 0, 1)
    along_features = (input_inner == input_axis) | (input_inner < 0)
    length = np.where(along_features, features, copies.inner[:, nodes, 1, 0]).clip(1)
    is_across = (kernel_inner != kernel_axis) & (kernel_inner >= 0)
    has_stride = is_convolution & along_features & is_across
    costs: Array = (work * (1 / length + _STRIDE_COST * has_stride)).sum(1)
    return costs
