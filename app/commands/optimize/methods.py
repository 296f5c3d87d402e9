"""Which version of Optimize the options ask for, and what guides the search in it."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from relay_gym.agents.tuning.model import RECORD, SHIPPED, Model
from relay_gym.core.errors import UsageError, look_up
from relay_gym.envs.optimize import Optimize, OptimizeEnv, TiledOptimizeEnv

if TYPE_CHECKING:
    from relay_gym.agents.policy import ScoringPolicy

_V0, _TILED = "Optimize-v0", "Optimize-v1"
_KNOWN: dict[str, type[Optimize]] = {_TILED: TiledOptimizeEnv, _V0: OptimizeEnv}
_PATIENCE = 1
"""Seconds. TVM's default program is unscheduled, and may run for many minutes."""


class Method(NamedTuple):
    kinds: list[type[Optimize]]
    """The preferred one first."""
    options: dict[str, Any]
    search: str
    model: Model | None
    policy: ScoringPolicy | None


def choose_method(
    env_id: str | None, backend: str, search: str, guide: Path | None, has_sizes: bool
) -> Method:
    """`guide` is the folder of `--policy`, and `has_sizes` says that there are several."""
    options: dict[str, Any] = {} if backend == "relax" else {"backend": backend}
    names = list(_KNOWN) if search == "guided" and not options else [_V0]
    model = policy = None
    if guide == Path("pretrained") and not guide.exists():
        guide = SHIPPED
    if guide and (guide / RECORD).is_file():
        names, model = [_TILED], Model.load(guide)
        if search != "guided":
            raise UsageError("a model of tilings guides only --search guided")
    elif guide:
        from relay_gym.agents.runs import Settings, load_policy

        settings = Settings.load(guide)
        names, options["passes"] = [settings.env_id.removeprefix("relay_gym/")], settings.passes
        if names[0] not in _KNOWN:
            raise UsageError(f"{guide} holds a policy for {names[0]}, not for optimize")
        if settings.options.get("backend", "relax") != backend:
            raise UsageError(f"the policy in {guide} was trained on another back end")
        policy = load_policy(guide)
    if env_id:
        look_up("environment", name := env_id.removeprefix("relay_gym/"), _KNOWN)
        if guide and name != names[0]:
            raise UsageError(f"{guide} holds a policy for {names[0]}, not for {env_id}")
        names = [name]
    if backend != "relax" and names != [_V0]:
        raise UsageError(f"{names[0]} compiles with relax, not with {backend}")
    if has_sizes and (search != "guided" or names[0] == _V0):
        raise UsageError(f"several sizes need --search guided, and do not work on {_V0} or relay")
    options |= {"dense": search in ("greedy", "beam"), "patience": _PATIENCE * (backend != "relay")}
    kinds = [_KNOWN[name] for name in names[: 1 if has_sizes else None]]
    return Method(kinds, options, search, model, policy)
