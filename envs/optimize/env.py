"""The environment: actions are numbers, and a plan's reward is what it gains over the default."""

from __future__ import annotations

import dataclasses
import hashlib
import math
import numbers
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces

from relay_gym.benchmarks import get_dataset
from relay_gym.compilers.backends import Checker, PlanRunner, get_backend, target_config
from relay_gym.compilers.backends.plans import Plan
from relay_gym.compilers.backends.relax import RelaxBackend
from relay_gym.compilers.backends.running import toolchain_version
from relay_gym.compilers.runtime.pool import usable_cores
from relay_gym.compilers.runtime.tasks import Verdict
from relay_gym.compilers.tuning.decisions import Action
from relay_gym.compilers.tuning.measurer import (
    DEFAULT,
    NATIVE,
    Measurement,
    Measurer,
    find_machine,
    get_measurer,
)
from relay_gym.compilers.tuning.space import Space
from relay_gym.compilers.tuning.state import State
from relay_gym.core.errors import UsageError, look_up, unknown, whole_number
from relay_gym.core.storage import cache_dir, write_record
from relay_gym.envs.base import Info, Mask, MaskedEnv, Observation, Version
from relay_gym.envs.optimize.estimates import estimate
from relay_gym.envs.optimize.records import best_speedup
from relay_gym.envs.passes import listed_passes
from relay_gym.envs.reward_mix import weighted_terms
from relay_gym.envs.scene import Option, Scene
from relay_gym.graph.ir import Graph
from relay_gym.graph.networks import to_networkx
from relay_gym.graph.text import save, to_relay
from relay_gym.graph.text.printer import listing

BASELINES = ("default", "heuristic")
MAX_THREADS = 1024

FAULT_REWARD = -10.0
"""The return of an episode whose program is wrong, or fails to compile or to run."""

REWARDS: dict[str, Callable[[Measurement, Measurement], float]] = {
    "speedup": lambda default, ours: ours.speedup,
    "kernels": lambda default, ours: max(default.kernels, 0.5) / max(ours.kernels, 0.5),
    "memory": lambda default, ours: max(default.memory, 1) / max(ours.memory, 1),
    "code_size": lambda default, ours: max(default.code_size, 1) / max(ours.code_size, 1),
}
"""How many times better a program is than the baseline's. The reward is log2 of that."""
MODEL = "model"
"""The reward that estimates `speedup`, and compiles nothing."""

_QUESTIONS = {"graph": "a pass to run, or keep to go on", "channels": "a layout of channels"}
_estimated: dict[object, float] = {}


@dataclasses.dataclass(frozen=True)
class OptimizeVersion(Version):
    space: type[Space[Any]]
    observation_space: Callable[[int], spaces.Dict]
    observe: Callable[[State, Mapping[Action, int]], Observation]
    takes_functions: bool = False
    """As terms of the reward."""
    programs: str | None = None
    """The dataset that episodes without a benchmark are drawn from. `MODEL` was fitted to it."""


class Optimize(MaskedEnv):
    """Decide how a graph is compiled, in the space of a version. Action 0 changes nothing.

    `reward` is one of `REWARDS`, or a mapping from those to weights. It is relative to `baseline`
    and paid at the end; with `dense`, each step is paid what it adds, and the return is the same.
    `threads` defaults to all cores. A program that is wrong or fails is saved in `fault_dir`, by
    default in the cache. `passes` are those to choose from. `exact` rules out approximations and
    other formulas. With `patience`, the default program is cut off after so many seconds, and they
    count as its time.
    """

    version: ClassVar[OptimizeVersion]
    metadata = {"render_modes": ["ansi", "rgb_array"], "render_fps": 1}  # noqa: RUF012
    views: ClassVar[Mapping[str, Callable[[Optimize], Any]]] = {
        "relay": lambda env: to_relay(env.graph),
        "networkx": lambda env: to_networkx(env.graph),
        "ir": lambda env: env.draft.measurer.text(env.draft.completed()),
        "relax": lambda env: env._relax_text(),
        "tir": lambda env: env._kernel_text(),
        "kernel": lambda env: env.draft.kernel,
        "plan": lambda env: env.draft.plan,
        "measurement": lambda env: env._measure(env.draft),
    }

    def __init__(
        self, benchmark: object = ..., *, render_mode: str | None = None, **options: Any
    ) -> None:
        given = options if benchmark is ... else {"benchmark": benchmark, **options}
        settings = self.version.options(given)
        benchmark, self.fault_dir, passes = map(settings.pop, ("benchmark", "fault_dir", "passes"))
        rewards = REWARDS | dict.fromkeys([MODEL] if self.version.programs else [])
        self._weights = weighted_terms(settings["reward"], rewards)
        for name in self._weights:
            if not (callable(name) and self.version.takes_functions):
                look_up("reward", name, rewards)
        if self.version.takes_functions and not isinstance(settings["reward"], str):
            settings["reward"] = list(self._weights.items())
        if settings.get("baseline", "default") not in BASELINES:
            raise unknown("baseline", settings["baseline"], BASELINES)
        if MODEL in self._weights and (len(self._weights) > 1 or settings["baseline"] == "default"):
            raise UsageError("the reward model stands alone, and needs the baseline heuristic")
        programs = self.version.programs
        self._programs = get_dataset(programs).split(settings["split"]) if programs else None
        threads = usable_cores() if settings["threads"] is None else settings["threads"]
        settings["threads"] = whole_number("threads", threads, 1, MAX_THREADS)
        settings["dense"] = bool(settings["dense"])
        self.exact = bool(settings.pop("exact"))
        self.patience = whole_number("patience", settings.pop("patience"), 0, 600)
        settings |= {name: x for name in ("exact", "patience") if (x := getattr(self, name))}
        if settings["target"] != NATIVE:
            target_config(settings["target"], 3)
        self.backend: str = settings.get("backend", "relax")
        if self.patience and (list(self._weights) != ["speedup"] or self.backend == "relay"):
            raise UsageError("patience needs the reward speedup alone, and does not work on relay")
        for capability in PlanRunner, Checker:
            get_backend(self.backend).require(capability)
        self.passes = self.version.space.usual_passes(self.backend)
        if passes is not None:
            self.passes = settings["passes"] = listed_passes(self.backend, passes)
        super().__init__(settings, benchmark, render_mode)
        self._numbers = self.version.space.actions(self.passes)
        self._choices = list(self._numbers)
        self.action_names = tuple(map(str, self._choices))
        self.action_space: Any = spaces.Discrete(len(self._choices))
        self.observation_space: Any = self.version.observation_space(len(self._choices))
        timed = sum(abs(w) for term, w in self._weights.items() if _takes_time(term))
        self.reward_tolerance, self.reward_margin = 0.1 * bool(timed), 0.4 * timed

    @property
    def draft(self) -> State:
        """The choices so far, as an immutable value."""
        self._require_episode()
        return self._draft

    @property
    def graph(self) -> Graph:
        """The graph that the observation shows."""
        return self.draft.space.graph_of(self.draft.plan)

    @property
    def baseline(self) -> Plan:
        """What a reward is relative to."""
        if self.settings.get("baseline") != "heuristic":
            return DEFAULT
        start = State(self.draft.measurer)
        return start.space.remembered("heuristic", lambda: start.follow(State.heuristic).plan)

    def advice(self) -> np.ndarray[Any, np.dtype[np.float64]]:
        """A logit for each action by rules of thumb, and minus infinity for a masked one."""
        logits = np.full(len(self._choices), -np.inf)
        logits[[self._numbers[action] for action in self.draft.options]] = self.draft.heuristic()
        return logits

    def validate(self) -> str | None:
        """What is wrong with the program as it stands, or None."""
        result = self.draft.measurer.check(self.draft.completed())
        return f"{result.verdict}: {result.message}" if result.verdict.is_fault else None

    def render(self) -> Any:
        return None if self.render_mode is None else self._rendered(self.draft.describe())

    def _start(self, seed: int) -> Info:
        source = self.benchmark or (self._programs and self._programs.random_benchmark(seed))
        if not source:
            raise UsageError(f"{self.env_id.removeprefix('relay_gym/')} needs a benchmark")
        machine = find_machine(self.settings["target"], self.settings["threads"])
        facts = source.graph, self.backend, machine, self.passes, self.exact
        kind = self.version.space  # A scored episode gains nothing from what others have asked.
        self._draft = State(Measurer(kind(*facts)) if self.sealed else get_measurer(kind, *facts))
        self._paid, self._program = 0.0, source.uri
        info: Info = {"program": source.uri} if self._programs else {}
        is_usual = self._weights == {"speedup": 1} and self.settings.get("baseline") == "heuristic"
        if self._programs and is_usual and (best := best_speedup(source.uri)):
            info |= {"best_speedup": best, "best_known": math.log2(best)}
        return info

    def _advance(self, action: int) -> tuple[float, bool, Info]:
        choice, before = self._choices[action], self._draft
        draft = before.choose(choice)
        info = {"action": str(choice), **_effect(before, choice)}
        done, reward = draft.phase == "done", 0.0
        if done or self.settings["dense"]:
            score, figures = self._score(draft, action)
            reward, self._paid = score - self._paid, score
            info |= figures
        self._draft = draft
        return reward, done, info

    def _observation(self) -> Observation:
        return self.version.observe(self._draft, self._numbers)

    def _scene(self) -> Scene:
        aims = " and ".join(getattr(term, "__name__", str(term)) for term in self._weights)
        is_heuristic = self.settings.get("baseline") == "heuristic"
        rival = "the rules of thumb" if is_heuristic else "TVM's default"
        goal = f"Choose passes, a layout and schedules that beat {rival} in {aims}."
        meaning = "leaves a thing as TVM has it"
        if self._draft.space.edge_choices:
            goal = f"Choose what to store, layouts and tilings that beat {rival} in {aims}."
            meaning = "stores a value, keeps a layout, or finishes a tiling in the plainest way"
        return Scene(
            f"{goal} The action keep {meaning}.",
            f"{listing(self.graph)[0]}\n{self._draft.describe()}",
            self._question(),
            tuple(Option(*each) for each in self.action_meanings().items()),
        )

    def _question(self) -> str:
        draft = self._draft
        if draft.phase == "graph" and draft.space.uses:
            hint = " Start with use:kernels." * ("kernels" in draft.space.uses)
            return f"Choose what to use, {_QUESTIONS['graph']}.{hint}"
        if draft.phase == "edge":
            edge = draft.kernel
            readers = ", ".join(reader.group.name for reader in edge.before)
            return (
                f"Store {edge.key} ({edge.name} of {edge.sizes}) with keep, or compute it"
                f" {edge.visits / edge.value.size:.3g} times in all in its readers ({readers})?"
            )
        question = f"Choose {_QUESTIONS.get(draft.decision, draft.decision)}."
        question += " The axes count from 0." * draft.decision.endswith("axis")
        if kernel := draft.kernel:
            return f"You are at the kernel {kernel.name}, with {kernel.sizes}. {question}"
        return question

    def _mask(self) -> Mask:
        mask = np.zeros(len(self._choices), dtype=bool)
        mask[[self._numbers[action] for action in self._draft.options]] = True
        return mask

    def _toolchain(self) -> str:
        return f"{toolchain_version(self.backend)}, {self._draft.space.machine.target}"

    def _measure(self, draft: State) -> Measurement:
        return draft.measurer.measure(draft.completed(), self.baseline, self.patience)

    def _score(self, draft: State, action: int) -> tuple[float, Info]:
        """What the choices are worth. Nothing is paid or charged where the baseline fails."""
        measurer, plan = draft.measurer, draft.completed()
        if MODEL in self._weights:
            theirs, ours = self._estimated_baseline(), estimate(draft.space, plan)
            figures = {MODEL: theirs / ours, "model_ms": 1e3 * ours}
            return self._weights[MODEL] * math.log2(theirs / ours), figures
        default = measurer.check(self.baseline, self.patience)
        is_timed = any(map(_takes_time, self._weights))
        result = self._measure(draft) if is_timed else measurer.check(plan)
        info = _figures(result)
        if result.verdict.is_fault:
            info["fault"] = str(self._save_fault(draft, action, result))
        if default.verdict is not Verdict.OK and not default.is_cut_off:
            return 0.0, info | {"default_verdict": default.verdict}
        if result.verdict is not Verdict.OK:
            return FAULT_REWARD * (result.verdict is not Verdict.INCONCLUSIVE), info
        return sum(w * _worth(term, default, result) for term, w in self._weights.items()), info

    def _estimated_baseline(self) -> float:
        """It takes as long as an episode, and so it outlives the program's space."""
        space = self._draft.space
        if (key := (space.graph.content_hash, space.machine, self.exact)) not in _estimated:
            _estimated[key] = estimate(space, self.baseline)
        return _estimated[key]

    def _save_fault(self, draft: State, action: int, result: Measurement) -> Path:
        graph, plan = draft.space.graph, draft.completed()
        name = hashlib.sha256(repr((graph.content_hash, plan, self.settings)).encode()).hexdigest()
        folder = Path(self.fault_dir or cache_dir() / "faults") / f"{result.verdict}-{name[:12]}"
        if not (folder / "fault.json").exists():
            save(graph, folder / "program.relay")
            actions = (*self._actions, action)
            state = dataclasses.replace(
                self.state, benchmark="./program.relay", actions=actions, reward=FAULT_REWARD
            )
            state.save(folder / "actions.jsonl")
            fields: Info = {
                "verdict": result.verdict,
                "message": result.message,
                "benchmark": self._program,
            }
            fields |= {"toolchain": state.toolchain, "plan": draft.describe().splitlines()}
            write_record(folder / "fault.json", "optimize-fault", 1, fields)
        return folder

    def _relax_text(self) -> str:
        if not isinstance(get_backend(self.backend), RelaxBackend):
            raise UsageError("this environment compiles with Relay: observe 'ir'")
        return str(self.observe("ir"))

    def _kernel_text(self) -> str:
        if not (kernel := self.draft.kernel) or self.draft.phase == "edge":
            return ""
        schedule = dict(self.draft.completed().schedules).get(kernel.key)
        return self.draft.space.kernel_text(kernel, schedule)


def _takes_time(term: Any) -> bool:
    return callable(term) or term == "speedup"


def _worth(term: Any, baseline: Measurement, result: Measurement) -> float:
    if not callable(term):
        return math.log2(REWARDS[term](baseline, result))
    if not isinstance(value := term(result), numbers.Real) or not math.isfinite(value):
        raise UsageError(f"a reward function must return a finite number, not {value!r:.80}")
    return float(value)


def _effect(draft: State, choice: Action) -> Info:
    if choice.decision != "pass":
        return {}
    effect = draft.effect(choice.value)
    return {"had_effect": effect is True} | (
        {"pass_error": effect} if isinstance(effect, str) else {}
    )


def _figures(result: Measurement) -> Info:
    figures = {
        "kernels": result.kernels,
        "memory": result.memory,
        "code_size": result.code_size,
        "baseline_ms": 1e3 * result.baseline_seconds,
        "ms": 1e3 * result.seconds,
        "speedup": result.speedup,
        "spread": result.spread,
    }
    known = {name: value for name, value in figures.items() if not math.isnan(value)}
    return {"verdict": result.verdict, "message": result.message, **known}
