"""The whole graph as an observation, for graph networks."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from relay_gym.core.errors import UsageError
from relay_gym.envs.base import Info, MaskedEnv
from relay_gym.envs.build.observation import KINDS
from relay_gym.graph.ir import DTYPES, Array, Graph, Value
from relay_gym.graph.operators import get_opset
from relay_gym.graph.operators.sets import V0_OPERATORS
from relay_gym.wrappers.base import Step, Wrapper
from relay_gym.wrappers.forking import Env, layers

_DIMS = 8
_OPERATORS = tuple(sorted({*V0_OPERATORS, *(each.name for each in get_opset("all-v1"))}))
_NUMBERS = {name: number for number, name in enumerate(_OPERATORS, 1)}
_COLUMNS = (
    *("operator", "action", "is_output", "rank", "log_size"),
    *(f"log_dim{axis}" for axis in range(-_DIMS, 0)),
    *KINDS,
    *DTYPES,
)
_LARGEST = np.finfo(np.float32).max


class GraphObservation(Wrapper):
    """Adds the key `graph` to the observation: the whole graph, as a Gymnasium `GraphInstance`.

    `columns` names a node's features, and `operators` the numbers in the column `operator`. An edge
    leads from an operand to its user, and its one feature is its place among the user's operands.
    The environment has a property `graph`, or else a graph of TpuGraphs as that named observation.
    """

    operators = ("none", *_OPERATORS, "other")

    def __init__(self, env: Env) -> None:
        inner, seen = layers(env)[-1], env.observation_space
        self._is_recorded = not hasattr(type(inner), "graph")
        if not isinstance(inner, MaskedEnv) or (self._is_recorded and "graph" not in inner.views):
            raise UsageError(f"GraphObservation needs one of relay-gym's environments, not {env}")
        if not isinstance(seen, spaces.Dict):
            kind = str(seen).partition("(")[0]
            raise UsageError(f"GraphObservation adds to a Dict, not to a {kind}")
        super().__init__(env)
        self.columns: tuple[str, ...] = _COLUMNS
        if self._is_recorded:
            features = (f"feature{n}" for n in range(inner.settings["node_width"]))
            self.columns = ("opcode", "configurable", *features)
        nodes = spaces.Box(-_LARGEST, _LARGEST, (len(self.columns),))
        graph = spaces.Graph(nodes, spaces.Box(0, _LARGEST, (1,)))
        self.observation_space = spaces.Dict({**seen.spaces, "graph": graph})

    def _after_reset(self, observation: Any, info: Info) -> tuple[Any, Info]:
        return self._extended(observation), info

    def step(self, action: Any) -> Step:
        observation, *rest = self.env.step(action)
        return self._extended(observation), *rest  # type: ignore[return-value]

    def multistep(self, actions: Iterable[Any]) -> Step:
        observation, *rest = super().multistep(actions)
        return self._extended(observation), *rest  # type: ignore[return-value]

    def fork_attributes(self) -> dict[str, Any]:
        return {"columns": self.columns}

    def _extended(self, observation: Mapping[str, Any]) -> dict[str, Any]:
        inner: Any = self.unwrapped
        if self._is_recorded:
            graph = _recorded(inner.observe("graph"), len(self.columns))
        else:
            graph = _program(inner.graph, self.action_meanings())
        return {**observation, "graph": graph}


def to_pyg(observation: spaces.GraphInstance | Mapping[str, Any]) -> Any:
    """PyTorch Geometric's `Data`, with `x`, `edge_index` and `edge_attr`.

    Of a whole observation, each other key becomes an attribute with a first axis for the batch.
    """
    import torch  # It is slow to import.

    try:
        from torch_geometric.data import Data
    except ImportError:
        raise UsageError("to_pyg needs PyTorch Geometric: pip install 'relay-gym[pyg]'") from None
    others = {**observation} if isinstance(observation, Mapping) else {"graph": observation}
    if not isinstance(graph := others.pop("graph", None), spaces.GraphInstance):
        raise UsageError("to_pyg takes an observation of GraphObservation, or its graph")
    return Data(
        x=torch.tensor(graph.nodes),
        edge_index=torch.tensor(graph.edge_links, dtype=torch.long).T.contiguous(),
        edge_attr=torch.tensor(graph.edges),
        **{name: torch.tensor(array)[None] for name, array in others.items()},
    )


def _program(graph: Graph, meanings: Mapping[int, Any]) -> spaces.GraphInstance:
    """A node for each value, under its id."""
    nodes = np.zeros((len(graph.values), len(_COLUMNS)), np.float32)
    for value in graph.values:
        nodes[value.id] = _features(value.kind, value.shape, value.dtype)
    for id_, node in graph.producers.items():
        nodes[id_, _COLUMNS.index("operator")] = _NUMBERS.get(node.op, len(_NUMBERS) + 1)
    nodes[[value.id for value in graph.outputs], _COLUMNS.index("is_output")] = 1
    for action, meaning in meanings.items():
        if isinstance(meaning, Value):
            nodes[meaning.id, _COLUMNS.index("action")] = action
    uses = [
        (operand.id, id_, place)
        for id_, node in graph.producers.items()
        for place, operand in enumerate(node.inputs)
    ]
    edges = np.array(uses, np.int64).reshape(-1, 3)
    return spaces.GraphInstance(nodes, edges[:, 2:].astype(np.float32), edges[:, :2])


@functools.lru_cache(maxsize=4096)
def _features(kind: str, shape: tuple[int, ...], dtype: str) -> Array:
    dims = np.log2([*[1] * _DIMS, *shape][-_DIMS:])
    flags = [name in (kind, dtype) for name in (*KINDS, *DTYPES)]
    return np.array([0, 0, 0, len(shape), math.log2(math.prod(shape)), *dims, *flags], np.float32)


def _recorded(graph: Any, width: int) -> spaces.GraphInstance:
    """A graph of TpuGraphs, whose edges lead the other way."""
    nodes = np.zeros((len(graph.opcodes), width), np.float32)
    nodes[:, 0], nodes[graph.configurable, 1] = graph.opcodes, 1
    nodes[:, 2 : 2 + graph.features.shape[1]] = graph.features
    links = graph.edges[np.argsort(graph.edges[:, 0], kind="stable"), ::-1].astype(np.int64)
    places = np.arange(len(links)) - np.searchsorted(links[:, 1], links[:, 1])
    return spaces.GraphInstance(nodes, places[:, None].astype(np.float32), links)
