"""Which version of Optimize the options ask for, and what guides the search in it."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from relay_gym.agents.tuning.model import RECORD, SHIPPED, Model
from relay_gym.core.errors import UsageError, look_up
from relay_gym.envs.optimize import Optimize, OptimizeEnv, ProgramOptimizeEnv, TiledOptimizeEnv

if TYPE_CHECKING:
    from relay_gym.agents.policy import ScoringPolicy

_V0, _NEWEST = "Optimize-v0", "Optimize-v2"
_KNOWN: dict[str, type[Optimize]] = {
    _V0: OptimizeEnv,
    "Optimize-v1": TiledOptimizeEnv,
    _NEWEST: ProgramOptimizeEnv,
}
_PATIENCE = 1
"""Seconds. TVM's default program is unscheduled, and may run for many minutes."""


class Method(NamedTuple):
    kind: type[Optimize]
    options: dict[str, Any]
    search: str
    model: Model | None
    policy: ScoringPolicy | None

    @property
    def starts_from_tvm(self) -> bool:
        """Whether an episode that changes nothing gives TVM's own kernels."""
        return self.kind is not ProgramOptimizeEnv


def choose_method(
    env_id: str | None, backend: str, search: str, guide: Path | None, has_sizes: bool
) -> Method:
    """`guide` is the folder of `--policy`, and `has_sizes` says that there are several."""
    options: dict[str, Any] = {"dense": search in ("greedy", "beam")}
    options["patience"] = _PATIENCE * (backend != "relay")
    name, model, policy = env_id and env_id.removeprefix("relay_gym/"), None, None
    if guide == Path("pretrained") and not guide.exists():
        guide = SHIPPED
    if guide and (guide / RECORD).is_file():
        name, model = name or _NEWEST, Model.load(guide)
        if search != "guided" or name == _V0:
            raise UsageError(f"a model of tilings guides only --search guided, and not on {_V0}")
    elif guide:
        from relay_gym.agents.runs import Settings, load_policy

        settings = Settings.load(guide)
        trained, options["passes"] = settings.env_id.removeprefix("relay_gym/"), settings.passes
        if (name := name or trained) != trained or trained not in _KNOWN:
            raise UsageError(
                f"{guide} holds a policy for {trained}, not for {env_id or 'optimize'}"
            )
        if settings.options.get("backend", "relax") != backend:
            raise UsageError(f"the policy in {guide} was trained on another back end")
        policy = load_policy(guide)
    kind = look_up("environment", name := name or (_NEWEST if backend == "relax" else _V0), _KNOWN)
    if backend != "relax" and name != _V0:
        raise UsageError(f"{name} compiles with relax, not with {backend}")
    if has_sizes and (search != "guided" or name == _V0):
        raise UsageError(f"several sizes need --search guided, and do not work on {_V0} or relay")
    options |= {"backend": backend} if name == _V0 else {"baseline": "default"}
    return Method(kind, options, search, model, policy)
