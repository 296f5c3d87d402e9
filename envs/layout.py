"""`Layout-v0`: rank or search a graph's configurations, paid from recorded run times."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
from gymnasium import spaces

from relay_gym.benchmarks import Benchmark, get_benchmark, get_dataset
from relay_gym.benchmarks.tpugraphs import SHIPPED, Measurements
from relay_gym.benchmarks.tpugraphs.preprocess import (
    settable_nodes,
    signed_log,
    subgraph,
    with_neighbours,
)
from relay_gym.core.errors import UsageError, unknown, whole_number
from relay_gym.envs.base import Info, Mask, MaskedEnv, Observation, Step
from relay_gym.envs.scene import Option, Scene
from relay_gym.envs.state import EnvState
from relay_gym.graph.ir import Array

TASKS = ("rank", "search")

_NODE_WIDTH, _CONFIG_WIDTH = 140, 24  # The widest in upstream's files.
_LOG_LIMIT = 89.0  # Above the logarithm of any float32.
_MAX_OBSERVATION_VALUES = 1 << 26
_NODES_TOLD = 24
_FINISH = "leave the remaining picks to chance"


class _Episode(NamedTuple):
    uri: str
    graph: Measurements
    configs: Array
    """The configuration behind each action."""
    runtimes: Array
    tau_scale: float
    """The denominator of Kendall's tau-b for an order without ties."""
    shown: Observation
    """What stays the same at every step."""


class LayoutEnv(MaskedEnv):
    """Each episode draws a sample of one graph's measured configurations. An action picks one.

    In `rank`, the agent picks them all, fastest first, and the rewards add up to Kendall's tau.
    In `search`, it sees the run time of each pick, and after `budget` picks it is paid the best
    run time of the sample over the best that it found.

    Without a benchmark, each episode draws a graph from the train split of the shipped CPU
    collection. `max_nodes` and `max_configurable` bound what the observation shows of a graph.
    The widths default to upstream's, or to those of `benchmark` where it is wider.
    """

    env_id = "relay_gym/Layout-v0"
    metadata = {"render_modes": ["ansi", "rgb_array"], "render_fps": 4}  # noqa: RUF012
    views: ClassVar[Mapping[str, Callable[[Any], Any]]] = {
        "graph": lambda env: subgraph(env._episode.graph, np.arange(env._episode.graph.num_nodes)),
        "configs": lambda env: env._episode.graph.configs(env._episode.configs),
        "picks": lambda env: env._picks,
    }

    _episode: _Episode
    _collection: ClassVar[str] = SHIPPED
    _hops: ClassVar[int] = 1
    """How far from the configurable nodes the observation reaches."""

    def __init__(
        self,
        benchmark: object = None,
        *,
        task: str = "rank",
        sample: int = 16,
        budget: int = 3,
        max_nodes: int = 256,
        max_configurable: int = 64,
        node_width: int | None = None,
        config_width: int | None = None,
        render_mode: str | None = None,
        **unexpected: Any,
    ) -> None:
        self._refuse(unexpected)
        if task not in TASKS:
            raise unknown("task", task, TASKS)
        widths = [_NODE_WIDTH, _CONFIG_WIDTH]
        if benchmark is not None:
            widths = np.maximum(widths, _measurements(get_benchmark(benchmark)).widths).tolist()
        sizes = {
            "sample": whole_number("sample", sample, 2),
            "budget": whole_number("budget", budget, 1),
            "max_nodes": whole_number("max_nodes", max_nodes, 1),
            "max_configurable": whole_number("max_configurable", max_configurable, 1),
            "node_width": whole_number(
                "node_width", widths[0] if node_width is None else node_width, 1
            ),
            "config_width": whole_number(
                "config_width", widths[1] if config_width is None else config_width, 1
            ),
        }
        super().__init__({"task": task, **sizes}, benchmark, render_mode)
        self._search = task == "search"
        self._picks: tuple[int, ...] = ()
        self._boxes = _boxes(**sizes)
        self.observation_space = spaces.Dict(dict(self._boxes))  # type: ignore[assignment]
        self.action_names: tuple[str, ...] = tuple(f"config {number}" for number in range(sample))
        self.action_space = spaces.Discrete(sample)  # type: ignore[assignment]

    def apply(self, state: EnvState) -> Step:
        if self.benchmark is None and state.benchmark:  # Replay that graph: do not draw one.
            self.benchmark = get_benchmark(state.benchmark)
        return super().apply(state)

    def render(self) -> Any:
        """The picks so far, by their rows in the file; in `search`, with their run times."""
        if self.render_mode is None:
            return None
        self._require_episode()
        episode = self._episode
        lines = [f"{episode.uri}: {len(self._picks)} of {len(episode.configs)} picked"]
        for pick in self._picks:
            row = episode.graph.first_row[episode.configs[pick]]
            lines.append(f"row {row}" + (f": {episode.runtimes[pick]:g}" if self._search else ""))
        return self._rendered("\n".join(lines))

    @property
    def _uri(self) -> str:
        return super()._uri if self._episode_seed is None else self._episode.uri

    def _start(self, seed: int) -> Info:
        benchmark = self.benchmark
        if benchmark is None:
            shipped = get_dataset(f"tpugraphs://{self._collection}/train")
            benchmark = shipped.random_benchmark(np.random.default_rng([seed, 1]))
        graph = _measurements(benchmark)
        graph.require_labels()
        for name, width in zip(("node_width", "config_width"), graph.widths, strict=True):
            if width > self.settings[name]:
                raise UsageError(f"{benchmark.uri} needs an environment with {name}={width}")
        size = min(self.settings["sample"], len(graph.measured))
        configs = np.random.default_rng(seed).choice(graph.measured, size, replace=False)
        runtimes = graph.runtimes[configs]
        ties = np.unique(runtimes, return_counts=True)[1]
        tau_scale = math.sqrt(size * (size - 1) * (size**2 - int(ties @ ties))) / 2
        shown = self._show(graph, configs)
        self._episode = _Episode(benchmark.uri, graph, configs, runtimes, tau_scale, shown)
        self._picks = ()
        hidden = len(settable_nodes(graph)[0]) - int((shown["configurable"] >= 0).sum())
        return {"sample": size, "hidden_configurable": hidden}

    def _advance(self, action: int) -> tuple[float, bool, Info]:
        episode = self._episode
        self._picks += (action,)
        info: Info = {"row": int(episode.graph.first_row[episode.configs[action]])}
        runtimes = episode.runtimes
        if self._search:
            info["runtime"] = float(runtimes[action])
            if len(self._picks) < self._budget():
                return 0.0, False, info
            found = runtimes[list(self._picks)].min()
            share = float(runtimes.min() / found)
            return self._pay(found), True, {**info, "slowdown": 1 / share - 1}
        later = np.delete(runtimes, self._picks)
        reward = float(np.sign(later - runtimes[action]).sum() / (episode.tau_scale or 1))
        if not len(later):
            info["kendall_tau"] = self._tau() if episode.tau_scale else None
        return reward, not len(later), info

    def _budget(self) -> int:
        """The picks of this episode of `search`."""
        return int(min(self.settings["budget"], len(self._episode.configs)))

    def _pay(self, found: float) -> float:
        """The return of a `search` whose fastest pick had this run time."""
        return float(self._episode.runtimes.min() / found)

    def _tau(self) -> float:
        ordered = self._episode.runtimes[list(self._picks)]
        lead = sum(np.sign(ordered[i:] - runtime).sum() for i, runtime in enumerate(ordered))
        return float(lead / self._episode.tau_scale)

    def _observation(self) -> Observation:
        observation = {name: array.copy() for name, array in self._episode.shown.items()}
        picks = list(self._picks)
        observation["picked"][picks] = 1
        if self._search and picks:
            logs = np.log(self._episode.runtimes[picks])
            observation["runtimes"][picks] = np.clip(logs - logs[0], -_LOG_LIMIT, _LOG_LIMIT)
        return observation

    def _scene(self) -> Scene:
        """A configuration is told by those nodes' settings in which the sample differs."""
        graph, runtimes = self._episode.graph, self._episode.runtimes
        settings = graph.configs(self._episode.configs)
        varied = np.flatnonzero((settings != settings[0]).any(axis=(0, 2)))[:_NODES_TOLD]
        nodes = settable_nodes(graph)[0][varied]
        lines = [f"{self._uri}: {graph.num_nodes} nodes and {len(graph.edges)} edges"]
        lines += [
            f"n{node}: XLA opcode {graph.opcodes[node]},"
            f" operands {graph.edges[graph.edges[:, 0] == node, 1].tolist()}"
            for node in nodes
        ]

        def told(config: int) -> str:
            rows = (",".join(f"{x:g}" for x in row if x != -1) for row in settings[config, varied])
            return " ".join(f"n{node}=[{row}]" for node, row in zip(nodes, rows, strict=True))

        for pick in self._picks:
            runtime = f", which took {runtimes[pick]:g}" if self._search else ""
            lines.append(f"Picked config {pick}{runtime}: {told(pick)}")
        goal = "Pick all the configurations in the order of their run times, the fastest first."
        if self._search:
            goal = f"Find the fastest configuration within {self._budget()} picks."
        first = self.action_names.index("config 0")
        options = (
            Option(action, name, told(action - first) if action >= first else _FINISH)
            for action, name in self.action_meanings().items()
        )
        return Scene(goal, "\n".join(lines), "Pick a configuration.", tuple(options))

    def _mask(self) -> Mask:
        mask: Mask = self._episode.shown["config_mask"] > 0
        if len(self._picks) < len(self._episode.configs):
            mask[list(self._picks)] = False
        return mask

    def _show(self, graph: Measurements, configs: Array) -> Observation:
        """The nodes whose settings vary most in the sample, then their neighbours, as fit."""
        max_nodes = self.settings["max_nodes"]
        settings = graph.configs(configs)
        nodes, columns = settable_nodes(graph)
        variety = (settings != settings[0]).any(axis=2).sum(axis=0)[columns]
        room = min(self.settings["max_configurable"], max_nodes)
        chosen = np.sort(np.argsort(-variety, kind="stable")[:room])
        core = np.unique(nodes[chosen])
        for _ in range(self._hops):
            neighbours = np.setdiff1d(with_neighbours(graph, core), core, assume_unique=True)
            core = np.union1d(core, neighbours[: max_nodes - len(core)])
        part = subgraph(graph, core, chosen)
        content = {
            "node_features": part.features,
            "opcodes": part.opcodes,
            "node_mask": np.ones(len(part.opcodes)),
            "edges": part.edges[: 2 * max_nodes],
            "configurable": part.configurable,
            "configs": signed_log(settings[:, part.columns]),
            "config_mask": np.ones(len(configs)),
        }
        shown = {}
        for name, box in self._boxes.items():
            shown[name] = np.full(box.shape, -(name in ("edges", "configurable")), box.dtype)
            if name in content:
                shown[name][tuple(map(slice, content[name].shape))] = content[name]
        return shown


def _boxes(
    sample: int,
    budget: int,
    max_nodes: int,
    max_configurable: int,
    node_width: int,
    config_width: int,
) -> dict[str, spaces.Box]:
    values = max_nodes * node_width + sample * max_configurable * config_width
    if values > _MAX_OBSERVATION_VALUES:
        raise UsageError(
            f"an observation would hold {values} values, and the limit is "
            f"{_MAX_OBSERVATION_VALUES}: lower sample, max_nodes or max_configurable"
        )
    logs = (-_LOG_LIMIT, _LOG_LIMIT)
    return {
        "node_features": spaces.Box(*logs, (max_nodes, node_width)),
        "opcodes": spaces.Box(0, 255, (max_nodes,), np.int32),
        "node_mask": spaces.Box(0, 1, (max_nodes,)),
        "edges": spaces.Box(-1, max_nodes - 1, (2 * max_nodes, 2), np.int32),
        "configurable": spaces.Box(-1, max_nodes - 1, (max_configurable,), np.int32),
        "configs": spaces.Box(*logs, (sample, max_configurable, config_width)),
        "config_mask": spaces.Box(0, 1, (sample,)),
        "picked": spaces.Box(0, 1, (sample,)),
        "runtimes": spaces.Box(*logs, (sample,)),
    }


def _measurements(benchmark: Benchmark) -> Measurements:
    content = benchmark.load()
    if not isinstance(content, Measurements):
        raise UsageError(
            f"{benchmark.uri} has no recorded run times: "
            "Layout plays tpugraphs:// URIs and .npz files"
        )
    return content
