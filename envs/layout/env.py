"""The environment of Layout, and the row of its version 0."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
from gymnasium import spaces

from relay_gym.benchmarks import Benchmark, get_benchmark, get_dataset
from relay_gym.benchmarks.tpugraphs import SHIPPED, Measurements
from relay_gym.benchmarks.tpugraphs.preprocess import settable_nodes, subgraph
from relay_gym.core.errors import UsageError, unknown, whole_number
from relay_gym.envs.base import Info, Mask, MaskedEnv, Observation, Step, Version
from relay_gym.envs.layout import observation
from relay_gym.envs.scene import Option, Scene
from relay_gym.envs.state import EnvState
from relay_gym.graph.ir import Array

TASKS = ("rank", "search")
FINISH = 0
"""In a version that can finish. Action i + 1 picks row i there."""

_WIDTHS = {"node_width": 140, "config_width": 24}  # The widest in upstream's files.
_NODES_TOLD = 24
_FINISH = "leave the remaining picks to chance"


@dataclasses.dataclass(frozen=True)
class LayoutVersion(Version):
    collection: str
    """Its train split gives the graphs, where no benchmark is named."""
    hops: int
    """How far from the configurable nodes the observation reaches."""
    can_finish: bool
    tells_sizes: bool
    """Whether the observation says what it leaves out, and how many picks are left."""
    most_measured: float
    """The share of a sample that `search` may pick."""
    returns: Callable[[Array, int], Array]
    """From the run times and the budget, the return of a `search` for each fastest pick."""


class _Episode(NamedTuple):
    uri: str
    graph: Measurements
    configs: Array
    """The configuration behind each action."""
    runtimes: Array
    tau_scale: float
    """The denominator of Kendall's tau-b for an order without ties."""
    shown: Observation
    """What stays the same at every step, without padding."""


class LayoutEnv(MaskedEnv):
    """Each episode draws a sample of one graph's measured configurations. An action picks one.

    In `rank`, the agent picks them all, fastest first, and the rewards add up to Kendall's tau.
    In `search`, it sees the run time of each pick, and after `budget` picks it is paid for the
    fastest. While an agent is scored, a pick on a fork shows no run time and earns nothing.

    Without a benchmark, each episode draws a graph from the train split of the shipped CPU
    collection. `max_nodes` and `max_configurable` bound what the observation shows of a graph.
    The widths default to upstream's, or to those of `benchmark` where it is wider.
    """

    version: ClassVar[LayoutVersion] = LayoutVersion(
        "relay_gym/Layout-v0",
        {"task": "rank", "sample": 16, "budget": 3, "max_nodes": 256, "max_configurable": 64}
        | dict.fromkeys(_WIDTHS),
        collection=SHIPPED,
        hops=1,
        can_finish=False,
        tells_sizes=False,
        most_measured=1,
        returns=lambda runtimes, budget: runtimes.min() / runtimes,
    )
    metadata = {"render_modes": ["ansi", "rgb_array"], "render_fps": 4}  # noqa: RUF012
    views: ClassVar[Mapping[str, Callable[[Any], Any]]] = {
        "graph": lambda env: subgraph(env._episode.graph, np.arange(env._episode.graph.num_nodes)),
        "configs": lambda env: env._episode.graph.configs(env._episode.configs),
        "picks": lambda env: env._picks,
    }

    _episode: _Episode

    def __init__(
        self, benchmark: object = None, *, render_mode: str | None = None, **options: Any
    ) -> None:
        settings = self.version.options(options)
        if settings["task"] not in TASKS:
            raise unknown("task", settings["task"], TASKS)
        widths = (0, 0) if benchmark is None else _measurements(get_benchmark(benchmark)).widths
        for (name, least), width in zip(_WIDTHS.items(), widths, strict=True):
            settings[name] = max(least, width) if settings[name] is None else settings[name]
        for name in settings.keys() - {"task"}:
            settings[name] = whole_number(name, settings[name], 2 if name == "sample" else 1)
        super().__init__(settings, benchmark, render_mode)
        self._search = settings["task"] == "search"
        self._picks: tuple[int, ...] = ()
        self._measured: tuple[int, ...] = ()  # the picks whose run times have been shown
        self._boxes = observation.boxes(settings, self.version.tells_sizes)
        self.observation_space = spaces.Dict(dict(self._boxes))  # type: ignore[assignment]
        picks = (f"config {number}" for number in range(settings["sample"]))
        self.action_names: tuple[str, ...] = (*["finish"] * self.version.can_finish, *picks)
        self.action_space = spaces.Discrete(len(self.action_names))  # type: ignore[assignment]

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
            runtime = f": {episode.runtimes[pick]:g}" if pick in self._measured else ""
            lines.append(f"row {row}{runtime}")
        return self._rendered("\n".join(lines))

    @property
    def _uri(self) -> str:
        return super()._uri if self._episode_seed is None else self._episode.uri

    def _start(self, seed: int) -> Info:
        if self.benchmark is None:
            shipped = _shipped(self.version.collection)
            uri, graph = shipped[np.random.default_rng([seed, 1]).integers(len(shipped))]()
        else:
            uri, graph = self.benchmark.uri, _measurements(self.benchmark)
        graph.require_labels()
        for name, width in zip(_WIDTHS, graph.widths, strict=True):
            if width > self.settings[name]:
                raise UsageError(f"{uri} needs an environment with {name}={width}")
        size = min(self.settings["sample"], len(graph.measured))
        configs = np.random.default_rng(seed).choice(graph.measured, size, replace=False)
        runtimes = graph.runtimes[configs]
        ties = np.unique(runtimes, return_counts=True)[1]
        tau_scale = math.sqrt(size * (size - 1) * (size**2 - int(ties @ ties))) / 2
        shown = observation.content(graph, configs, self.settings, self.version.hops)
        self._episode = _Episode(uri, graph, configs, runtimes, tau_scale, shown)
        self._picks = self._measured = ()
        return {"sample": size, "hidden_configurable": int(shown["left_out"][2])}

    def _advance(self, action: int) -> tuple[float, bool, Info]:
        if not self.version.can_finish or action != FINISH:
            return self._pick(action - self.version.can_finish)
        total = 0.0
        for config in np.flatnonzero(self._mask()[1:]).tolist():  # The sample is in random order.
            reward, done, info = self._pick(config)
            total += reward
            if done:
                break
        return total, True, info

    def _pick(self, config: int) -> tuple[float, bool, Info]:
        episode, runtimes = self._episode, self._episode.runtimes
        self._picks += (config,)
        is_last = len(self._picks) == (self._budget() if self._search else len(runtimes))
        info: Info = {"row": int(episode.graph.first_row[episode.configs[config]])}
        if self.sealed and not self.is_scored:
            return 0.0, is_last, info | {"sealed": True}
        if not self._search:
            if is_last:
                info["kendall_tau"] = self._tau() if episode.tau_scale else None
            lead = np.sign(np.delete(runtimes, self._picks) - runtimes[config]).sum()
            return float(lead / (episode.tau_scale or 1)), is_last, info
        self._measured += (config,)
        info["runtime"] = float(runtimes[config])
        if not is_last:
            return 0.0, False, info
        found = min(self._picks, key=runtimes.__getitem__)
        info["slowdown"] = float(runtimes[found] / runtimes.min() - 1)
        return float(self.version.returns(runtimes, self._budget())[found]), True, info

    def _budget(self) -> int:
        """The picks of this episode of `search`."""
        most = int(len(self._episode.configs) * self.version.most_measured)
        return int(min(self.settings["budget"], max(1, most)))

    def _tau(self) -> float:
        ordered = self._episode.runtimes[list(self._picks)]
        lead = sum(np.sign(ordered[i:] - runtime).sum() for i, runtime in enumerate(ordered))
        return float(lead / self._episode.tau_scale)

    def _observation(self) -> Observation:
        seen, measured = observation.padded(self._episode.shown, self._boxes), [*self._measured]
        seen["picked"][[*self._picks]] = 1
        if measured:
            logs, limit = np.log(self._episode.runtimes[measured]), observation.LOG_LIMIT
            seen["runtimes"][measured] = (logs - logs[0]).clip(-limit, limit)
        if self._search and self.version.tells_sizes:
            seen["measurements_left"][0] = self._budget() - len(self._picks)
        return seen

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
            runtime = f", which took {runtimes[pick]:g}" if pick in self._measured else ""
            lines.append(f"Picked config {pick}{runtime}: {told(pick)}")
        goal = "Pick all the configurations in the order of their run times, the fastest first."
        if self._search:
            goal = f"Find the fastest configuration within {self._budget()} picks."
        first = int(self.version.can_finish)
        options = (
            Option(action, name, told(action - first) if action >= first else _FINISH)
            for action, name in self.action_meanings().items()
        )
        return Scene(goal, "\n".join(lines), "Pick a configuration.", tuple(options))

    def _mask(self) -> Mask:
        first, size = int(self.version.can_finish), len(self._episode.configs)
        mask = np.zeros(len(self.action_names), bool)
        mask[: first + size] = True
        if len(self._picks) < size:
            mask[first:][[*self._picks]] = False
        return mask


@functools.cache
def _shipped(collection: str) -> list[Callable[[], tuple[str, Measurements]]]:
    """Each graph of the train split, read when it is first drawn. They are few and small."""
    return [
        functools.cache(lambda each=each: (each.uri, _measurements(each)))
        for each in get_dataset(f"tpugraphs://{collection}/train")
    ]


def _measurements(benchmark: Benchmark) -> Measurements:
    content = benchmark.load()
    if not isinstance(content, Measurements):
        raise UsageError(
            f"{benchmark.uri} has no recorded run times: "
            "Layout plays tpugraphs:// URIs and .npz files"
        )
    return content
