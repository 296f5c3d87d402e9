"""The Rewrite environment."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces

from relay_gym.benchmarks import Benchmark, get_dataset
from relay_gym.benchmarks.rewriting import best_costs
from relay_gym.benchmarks.rewriting.generated import scramble, undone
from relay_gym.core.errors import UsageError, look_up, whole_number
from relay_gym.envs.base import Info, Mask, MaskedEnv, Observation, Version
from relay_gym.envs.rewrite import timing, wording
from relay_gym.envs.rewrite.observation import Observer, observation_space
from relay_gym.envs.scene import Option, Scene
from relay_gym.graph.ir import Array, Graph
from relay_gym.graph.networks import to_networkx
from relay_gym.graph.rules.converting import exported, to_graph, to_program
from relay_gym.graph.rules.patterns import MOST_MOVES, Move
from relay_gym.graph.rules.program import Program
from relay_gym.graph.rules.table import RULES
from relay_gym.graph.text import to_relay

FINISH = 0
TEST_PROGRAMS = 50
"""Of a generated level, the test split plays so many. Each has a best known cost."""

_ROWS = {"natural": 128, "default": 128, "hard": 256}
_MEASURES = {"cost": False, "speedup": True}
_MOVES_AN_OPERATION, _FEWEST_MOVES = 16, 512
_PROGRAMS = 1 << 40


class RewriteEnv(MaskedEnv):
    """The agent picks a node, and then one of the moves that the rules offer there.

    The manual lists the options. Without a benchmark, the seed picks a program of the level.
    """

    version = Version(
        "relay_gym/Rewrite-v0",
        {"level": "default", "split": "train", "reward": "cost", "max_moves": None, "rows": None},
    )
    metadata = {"render_modes": ["ansi", "rgb_array"], "render_fps": 2}  # noqa: RUF012
    views: ClassVar[Mapping[str, Callable[[Any], Any]]] = {
        "graph": lambda env: env.graph,
        "relay": lambda env: to_relay(env.graph),
        "networkx": lambda env: to_networkx(env.graph),
        "cost": lambda env: float(env.program.cost),
    }

    def __init__(
        self, benchmark: object = None, *, render_mode: str | None = None, **given: Any
    ) -> None:
        options = self.version.options(given)
        super().__init__(options, benchmark, render_mode)
        level, rows = options["level"], look_up("level", options["level"], _ROWS)
        self._programs = get_dataset(f"rewrite://{level}-v0").split(options["split"])
        self._is_timed = look_up("reward", options["reward"], _MEASURES)
        self.reward_margin = timing.MARGIN * self._is_timed
        if options["max_moves"] is not None:
            whole_number("max_moves", options["max_moves"], 1)
        if options["rows"] is not None:
            rows = whole_number("rows", options["rows"], 1, 1 << 14)
        self._first_move, self._next_page = 1 + rows, 1 + rows + MOST_MOVES
        self.action_names = (
            "finish",
            *(f"node:{row}" for row in range(rows)),
            *(f"move:{place}" for place in range(MOST_MOVES)),
            "next page",
        )
        self.action_space = spaces.Discrete(len(self.action_names))  # type: ignore[assignment]
        self.observation_space = observation_space(rows)  # type: ignore[assignment]

    @property
    def program(self) -> Program:
        """The nodes and their moves. Change only a copy."""
        self._require_episode()
        return self._program

    @property
    def graph(self) -> Graph:
        """The program so far, with the arguments of the first."""
        return to_graph(self.program)

    @property
    def moves_left(self) -> int:
        self._require_episode()
        return self._moves_left

    @property
    def offered(self) -> list[Move]:
        """The moves of the node that has been picked, if one has."""
        return self.program.moves(self._picked)

    def reset(
        self,
        *,
        seed: int | None = None,
        options: dict[str, Any] | None = None,
        benchmark: object = None,
    ) -> tuple[Observation, Info]:
        """Consecutive seeds give consecutive programs, so that a score covers a split evenly."""
        options = {**({} if seed is None else {"episode_seed": seed}), **(options or {})}
        return super().reset(seed=seed, options=options, benchmark=benchmark)

    def action_meanings(self) -> dict[int, Any]:
        """For a node, its value in `graph` if it has one of its own, and for a move, the `Move`."""
        meanings, values = super().action_meanings(), exported(self.program)[1]
        meanings |= {self._first_move + move.place: move for move in self.offered}
        return meanings | {a: values[id_] for a, id_ in self._nodes().items() if id_ in values}

    def actions_for(self, moves: Iterable[Move]) -> list[int]:
        """The actions that make these moves, which were found on a copy of `program`."""
        twin, actions = self.fork(), []
        for move in moves:
            while (action := twin._towards(move)) < self._first_move or action == self._next_page:
                twin._advance(action)
                actions.append(action)
            twin._make(twin.offered[move.place])
            actions.append(action)
        return actions

    def demonstration(self) -> Iterator[tuple[Observation, Mask, int]]:
        """The scramble, played backwards on a fork: each observation, its mask and the action."""
        self._require_episode()
        if self.sealed:
            raise UsageError("the demonstration is closed while an agent is scored")
        found = re.fullmatch(r"rewrite://(default|hard)-v0/(\d+)", self._source.uri)
        if not found or self._actions:
            raise UsageError("only a scrambled program has a demonstration, before its first step")
        moves = undone(list(scramble(found[1], int(found[2]))), self._program.copy())
        return self.fork()._follow([*self.actions_for(moves), FINISH])

    def render(self) -> str | Array | None:
        """The graph as Relay text or as a picture, by `render_mode`."""
        if self.render_mode == "rgb_array":
            from relay_gym.graph.picture import to_rgb

            return to_rgb(self.graph)
        return to_relay(self.graph) if self.render_mode else None

    def _start(self, seed: int) -> Info:
        self._source = source = self.benchmark or self._drawn(seed)
        self._program = to_program(source.graph)
        self._observer = Observer(self._program, self._first_move - 1)
        usual = max(_FEWEST_MOVES, _MOVES_AN_OPERATION * len(self._program.operations()))
        self._budget = self._moves_left = int(self.settings["max_moves"] or usual)
        self._picked, self._page, self._pages_turned = -1, 0, 0
        self._offer()
        is_natural = source.uri.startswith("rewrite://natural-v0/")
        group = source.uri.rpartition("-")[0] if is_natural else source.uri
        info: Info = {"cost": float(self._program.cost), "program": source.uri, "group": group}
        if (best := best_costs().get(source.uri)) and not (self._is_timed or RULES.users):
            info |= {"best_cost": float(best), "best_known": math.log2(self._program.cost / best)}
        return info

    def _drawn(self, seed: int) -> Benchmark:
        usual = TEST_PROGRAMS if self.settings["split"] == "test" else _PROGRAMS
        return self._programs[seed % (self._programs.size or usual)]

    def _advance(self, action: int) -> tuple[float, bool, Info]:
        before, info = self._program.cost, Info()
        if action == self._next_page:
            self._page = (self._page + 1) % self._observer.pages
            self._pages_turned += 1
        elif action >= self._first_move:
            self._make(move := self.offered[action - self._first_move])
            info["rule"] = str(move)
        elif action != FINISH:
            self._picked = self._node(action)
        self._offer()
        is_over, info["cost"] = action == FINISH or not self._moves_left, float(self._program.cost)
        if not self._is_timed:
            return math.log2(before / self._program.cost), is_over, info
        if is_over and self._moves_left < self._budget:
            info |= timing.compared(self._source.graph, self.graph)
        return math.log2(info.get("speedup", 1)), is_over, info

    def _make(self, move: Move) -> None:
        self._observer.update(self._program, self._program.apply(move), move)
        self._picked, self._pages_turned, self._moves_left = -1, 0, self._moves_left - 1

    def _offer(self) -> None:
        """Between two moves, each page may be seen twice. So every episode ends."""
        self._allowed = mask = np.zeros(len(self.action_names), bool)
        mask[FINISH] = True
        if self._picked >= 0:
            mask[self._first_move :][: len(self._program.moves(self._picked))] = True
        else:
            mask[1 : self._first_move] = self._observer.movable(self._page)
            mask[self._next_page] = self._pages_turned < 2 * (self._observer.pages - 1)

    def _node(self, action: int) -> int:
        return self._observer.ids[self._page * self._observer.rows + action - 1]

    def _nodes(self) -> dict[int, int]:
        """The node of each allowed action that picks one."""
        actions = np.flatnonzero(self._allowed[: self._first_move])[1:].tolist()
        return {action: self._node(action) for action in actions}

    def _towards(self, move: Move) -> int:
        page, row = divmod(self._observer.slots[move.node], self._observer.rows)
        if self._picked >= 0:
            return self._first_move + move.place
        return 1 + row if page == self._page else self._next_page

    def _follow(self, actions: Iterable[int]) -> Iterator[tuple[Observation, Mask, int]]:
        self._is_timed = False
        for action in actions:
            if not self._terminated:
                yield self._observation(), self.action_masks(), action
                self._act(action)

    def _observation(self) -> Observation:
        left = self._moves_left / self._budget
        return self._observer.observe(self._program, self._page, self._picked, left)

    def _mask(self) -> Mask:
        return self._allowed

    def _scene(self) -> Scene:
        program, options = self._program, [Option(FINISH, "finish")]
        for action, id_ in self._nodes().items():
            options.append(Option(action, f"%{id_}", wording.prospects(program, id_)))
        for action, move in enumerate(self.offered, self._first_move):
            options.append(Option(action, str(move), wording.effect(program, move)))
        options += [Option(self._next_page, "next page")] * bool(self._allowed[self._next_page])
        asked = f"Choose a move for %{self._picked}." if self.offered else "Choose a node."
        question = f"The cost is {program.cost:,}, and {self._moves_left} moves are left. {asked}"
        return Scene(wording.GOAL, wording.listing(program), question, tuple(options))

    def _unshare(self) -> None:
        self._program, self._observer = self._program.copy(), self._observer.copy()

    def _toolchain(self) -> str:
        return timing.toolchain() if self._is_timed else ""
