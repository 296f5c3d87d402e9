"""A trained agent as the source of a campaign's graphs."""

from __future__ import annotations

from pathlib import Path

from relay_gym.agents.build import PolicySampler
from relay_gym.agents.goals import pretrained
from relay_gym.agents.goals.sampling import GoalSampler
from relay_gym.agents.runs import Settings, load_policy
from relay_gym.core.errors import UsageError
from relay_gym.core.storage import PathLike
from relay_gym.envs.build import GoalBuildEnv
from relay_gym.fuzz.explorer import Sampler


def policy_source(policy: PathLike, opset: str) -> tuple[Sampler, str, str]:
    """The sampler, how the campaign names it, and the campaign's set of operators."""
    if str(policy) == "pretrained" and not Path(policy).is_dir():
        return GoalSampler(pretrained.network()).sample, "policy pretrained", "all-v1"
    origin = f"policy {Path(policy).resolve()}"
    if Settings.load(policy).env_id != GoalBuildEnv.env_id:
        return PolicySampler(policy).sample, origin, opset
    trained = load_policy(policy)
    if trained.action_space != GoalBuildEnv().action_space:
        raise UsageError(f"{policy} was trained with other actions than the default ones")
    return GoalSampler(trained.get_submodule("features_extractor.network")).sample, origin, "all-v1"
