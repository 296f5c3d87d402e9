"""The environment: actions are numbers, and a plan's reward is what it gains over the default."""

from __future__ import annotations

import dataclasses
import hashlib
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from gymnasium import spaces

from relay_gym.compilers.backends import Checker, PlanRunner, get_backend, target_config
from relay_gym.compilers.backends.plans import Plan
from relay_gym.compilers.backends.relax import RelaxBackend
from relay_gym.compilers.backends.running import toolchain_version
from relay_gym.compilers.runtime.pool import usable_cores
from relay_gym.compilers.runtime.tasks import Verdict
from relay_gym.compilers.tuning.measurer import (
    NATIVE,
    AnyPlan,
    Measurement,
    Measurer,
    find_machine,
    get_measurer,
    pass_names,
)
from relay_gym.compilers.tuning.state import Action, ScheduleState, all_actions
from relay_gym.core.errors import UsageError, look_up, whole_number
from relay_gym.core.storage import PathLike, cache_dir, write_record
from relay_gym.envs.base import Info, Mask, MaskedEnv, Observation
from relay_gym.envs.optimize.observation import observation_space, observe
from relay_gym.envs.passes import listed_passes
from relay_gym.envs.reward_mix import weighted_terms
from relay_gym.envs.scene import Option, Scene
from relay_gym.graph.ir import Graph
from relay_gym.graph.networks import to_networkx
from relay_gym.graph.text import save, to_relay
from relay_gym.graph.text.printer import listing

DEFAULT_BENCHMARK = "benchmark://kernels-v0/unet-down-64x16"
MAX_THREADS = 1024

FAULT_REWARD = -10.0
"""The return of an episode whose program is wrong, or fails to compile or to run."""

REWARDS: dict[str, Callable[[Measurement, Measurement], float]] = {
    "speedup": lambda default, ours: ours.speedup,
    "kernels": lambda default, ours: max(default.kernels, 0.5) / max(ours.kernels, 0.5),
    "memory": lambda default, ours: max(default.memory, 1) / max(ours.memory, 1),
    "code_size": lambda default, ours: max(default.code_size, 1) / max(ours.code_size, 1),
}
"""How many times better a program is than the default pipeline's. The reward is log2 of that."""


class Version(NamedTuple):
    """What sets one version of the environment apart."""

    state: Callable[[Any], Any]
    measurer: type[Measurer]
    passes: Callable[[str], tuple[str, ...]]
    """Those on offer, for a back end."""
    actions: Callable[[tuple[str, ...]], dict[Action, int]]
    observation_space: Callable[[int], spaces.Dict]
    observe: Callable[[Any, Mapping[Action, int]], Observation]
    takes_functions: bool = False
    """As terms of the reward."""


class OptimizeEnv(MaskedEnv):
    """Choose graph passes, a layout and a schedule for each kernel. Action 0 changes nothing.

    `reward` is one of `REWARDS`, or a mapping from those to weights. It is paid at the end; with
    `dense`, each step is paid what it adds, and the return is the same. `threads` defaults to all
    cores. A program that is wrong or fails is saved in `fault_dir`, by default in the cache.
    `passes` are those to choose from: by default the back end's, and the registered ones.
    """

    env_id = "relay_gym/Optimize-v0"
    version: ClassVar[Version] = Version(
        ScheduleState, Measurer, pass_names, all_actions, observation_space, observe
    )
    metadata = {"render_modes": ["ansi", "rgb_array"], "render_fps": 1}  # noqa: RUF012
    views: ClassVar[Mapping[str, Callable[[OptimizeEnv], Any]]] = {
        "relay": lambda env: to_relay(env.graph),
        "networkx": lambda env: to_networkx(env.graph),
        "ir": lambda env: env.draft.measurer.text(env.draft.completed()),
        "relax": lambda env: env._relax_text(),
        "tir": lambda env: env._kernel_text(),
        "kernel": lambda env: env.draft.kernel,
        "plan": lambda env: env.draft.plan,
        "measurement": lambda env: env.draft.measurer.measure(
            env.draft.completed(), env._baseline()
        ),
    }

    def __init__(
        self,
        benchmark: object = DEFAULT_BENCHMARK,
        *,
        reward: str | Mapping[str, float] = "speedup",
        dense: bool = False,
        backend: str = "relax",
        passes: Iterable[str] | None = None,
        target: str = NATIVE,
        threads: int | None = None,
        fault_dir: PathLike | None = None,
        render_mode: str | None = None,
        **unexpected: Any,
    ) -> None:
        self._refuse(unexpected)
        self._weights = weighted_terms(reward, REWARDS)
        for name in self._weights:
            if not (callable(name) and self.version.takes_functions):
                look_up("reward", name, REWARDS)
        threads = whole_number(
            "threads", usable_cores() if threads is None else threads, 1, MAX_THREADS
        )
        if target != NATIVE:
            target_config(target, 3)
        for capability in PlanRunner, Checker:
            get_backend(backend).require(capability)
        self._backend = backend
        self.passes = (
            self.version.passes(backend) if passes is None else listed_passes(backend, passes)
        )
        self._numbers = self.version.actions(self.passes)
        self._choices = list(self._numbers)
        settings: dict[str, Any] = {
            "reward": reward,
            "dense": bool(dense),
            "backend": backend,
            "target": target,
            "threads": threads,
        }
        if passes is not None:
            settings["passes"] = self.passes
        super().__init__(settings, benchmark, render_mode)
        self.fault_dir = fault_dir
        self.action_names = tuple(map(str, self._choices))
        self.action_space: Any = spaces.Discrete(len(self._choices))
        self.observation_space: Any = self.version.observation_space(len(self._choices))
        timed = sum(abs(w) for term, w in self._weights.items() if _takes_time(term))
        self.reward_tolerance, self.reward_margin = 0.1 * bool(timed), 0.4 * timed
        self._paid = 0.0

    @property
    def draft(self) -> ScheduleState:
        """The choices so far, as an immutable value."""
        self._require_episode()
        return self._draft

    @property
    def graph(self) -> Graph:
        """The graph that the observation shows."""
        return self.draft.measurer.graph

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
        if self.benchmark is None:
            raise UsageError(f"{self.env_id.removeprefix('relay_gym/')} needs a benchmark")
        graph, kind = self.benchmark.graph, self.version.measurer
        machine = find_machine(self.settings["target"], self.settings["threads"])
        measurer = get_measurer(graph, self._backend, machine, self.passes, kind)
        self._draft: ScheduleState = self.version.state(measurer)
        self._paid = 0.0
        return {}

    def _advance(self, action: int) -> tuple[float, bool, Info]:
        choice, before = self._choices[action], self._draft
        schedule = before.choose(choice)
        info = {"action": str(choice), **_effect(before, choice)}
        done, reward = schedule.phase == "done", 0.0
        if done or self.settings["dense"]:
            score, figures = self._score(schedule, action)
            reward, self._paid = score - self._paid, score
            info |= figures
        self._draft = schedule
        return reward, done, info

    def _observation(self) -> Observation:
        return self.version.observe(self._draft, self._numbers)

    def _scene(self) -> Scene:
        aims = " and ".join(getattr(term, "__name__", str(term)) for term in self._weights)
        rival = "TVM's default" if self._baseline() == Plan() else "the rules of thumb"
        return Scene(
            f"Choose passes, a layout and schedules that beat {rival} in {aims}."
            " The action keep leaves a thing as TVM has it.",
            f"{listing(self.graph)[0]}\n{self._draft.describe()}",
            self._question(),
            tuple(Option(*each) for each in self.action_meanings().items()),
        )

    def _question(self) -> str:
        draft = self._draft
        asked = {"pass": "a pass to run, or keep to go on", "channels": "a layout of channels"}
        question = f"Choose {asked.get(draft.decision, draft.decision)}."
        if draft.kernel:
            loops = ", ".join(f"{i} is {loop.name}" for i, loop in enumerate(draft.kernel.loops))
            question = f"You are scheduling {draft.kernel.name}, whose axis {loops}. {question}"
        return question

    def _mask(self) -> Mask:
        mask = np.zeros(len(self._choices), dtype=bool)
        mask[[self._numbers[action] for action in self._draft.options]] = True
        return mask

    def _toolchain(self) -> str:
        return f"{toolchain_version(self._backend)}, {self._draft.measurer.machine.target}"

    def _baseline(self) -> AnyPlan:
        return Plan()

    def _score(self, schedule: ScheduleState, action: int) -> tuple[float, Info]:
        """What the choices are worth. Nothing is paid or charged where the baseline fails."""
        measurer, plan = schedule.measurer, schedule.completed()
        default = measurer.check(baseline := self._baseline())
        is_timed = any(map(_takes_time, self._weights))
        result = measurer.measure(plan, baseline) if is_timed else measurer.check(plan)
        info = _figures(result)
        if result.verdict.is_fault:
            info["fault"] = str(self._save_fault(schedule, action, result))
        if default.verdict is not Verdict.OK:
            return 0.0, info | {"default_verdict": default.verdict}
        if result.verdict is not Verdict.OK:
            return FAULT_REWARD * (result.verdict is not Verdict.INCONCLUSIVE), info
        return sum(w * _worth(term, default, result) for term, w in self._weights.items()), info

    def _save_fault(self, schedule: ScheduleState, action: int, result: Measurement) -> Path:
        graph, plan = schedule.measurer.graph, schedule.completed()
        name = hashlib.sha256(repr((graph.content_hash, plan, self.settings)).encode()).hexdigest()
        folder = Path(self.fault_dir or cache_dir() / "faults") / f"{result.verdict}-{name[:12]}"
        if not (folder / "fault.json").exists():
            save(graph, folder / "program.relay")
            uri = (folder / "program.relay").resolve().as_uri()
            actions = (*self._actions, action)
            state = dataclasses.replace(
                self.state, benchmark=uri, actions=actions, reward=FAULT_REWARD
            )
            state.save(folder / "actions.jsonl")
            fields: Info = {
                "verdict": result.verdict,
                "message": result.message,
                "benchmark": self._uri,
            }
            fields |= {"toolchain": state.toolchain, "plan": schedule.describe().splitlines()}
            write_record(folder / "fault.json", "optimize-fault", 1, fields)
        return folder

    def _relax_text(self) -> str:
        if not isinstance(get_backend(self._backend), RelaxBackend):
            raise UsageError("this environment compiles with Relay: observe 'ir'")
        return str(self.observe("ir"))

    def _kernel_text(self) -> str:
        if not (kernel := self.draft.kernel):
            return ""
        return self.draft.measurer.kernel_text(
            kernel, dict(self.draft.completed().schedules).get(kernel.key)
        )


def _takes_time(term: Any) -> bool:
    return callable(term) or term == "speedup"


def _worth(term: Any, baseline: Measurement, result: Measurement) -> float:
    if not callable(term):
        return math.log2(REWARDS[term](baseline, result))
    if not isinstance(value := term(result), numbers.Real) or not math.isfinite(value):
        raise UsageError(f"a reward function must return a finite number, not {value!r:.80}")
    return float(value)


def _effect(schedule: ScheduleState, choice: Action) -> Info:
    if choice.decision != "pass":
        return {}
    effect = schedule.effect(choice.value)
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
