"""A stable-baselines3 policy around a network that scores the actions itself."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from gymnasium import spaces
from sb3_contrib.common.maskable.policies import MaskableMultiInputActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor, nn

from relay_gym.agents.learning.networks import one_torch_thread, stacked
from relay_gym.core.errors import UsageError
from relay_gym.graph.ir import Array

Network = Callable[[Any, int], nn.Module]


class ScoringPolicy(MaskableMultiInputActorCriticPolicy):
    """For `MaskablePPO(ScoringPolicy, env, policy_kwargs={"network": ...})`.

    The usual policies flatten the observation and learn a weight for each action's number. Here
    the network, as `Recipe.network` describes it, gives the logits, so that it can score each
    action from what the action means.
    """

    def __init__(
        self,
        observation_space: Any,
        action_space: spaces.Discrete,
        lr_schedule: Schedule,
        network: Network,
        optimizer_class: type[torch.optim.Optimizer] = torch.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
    ) -> None:
        if optimizer_class is torch.optim.Adam:
            fast = {} if (optimizer_kwargs or {}).get("fused") else {"foreach": True}
            optimizer_kwargs = {"eps": 1e-5, **fast, **(optimizer_kwargs or {})}
        super().__init__(
            observation_space,
            action_space,
            lr_schedule,
            net_arch=[],
            features_extractor_class=_Scores,
            features_extractor_kwargs={"network": network, "actions": int(action_space.n)},
            normalize_images=False,
            optimizer_class=optimizer_class,
            optimizer_kwargs=optimizer_kwargs,
        )

    @property
    def network(self) -> nn.Module:
        return self.features_extractor.get_submodule("network")

    def extract_features(  # type: ignore[override]
        self, obs: dict[str, Tensor], features_extractor: BaseFeaturesExtractor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Refuses scaled whole numbers, which no longer name operators and edges."""
        boxes: Any = self.observation_space
        for name, seen in obs.items() if isinstance(obs, dict) else ():
            if boxes[name].dtype.kind == "i" and seen.is_floating_point() and seen.frac().any():
                raise UsageError(
                    f"the observation {name!r} holds indices, and they have been scaled."
                    " Under VecNormalize, normalise only the rewards: norm_obs=False"
                )
        return super().extract_features(obs, features_extractor)

    def logits(self, observations: Sequence[Mapping[str, Array]]) -> Array:
        """A row of unmasked logits for each observation."""
        with torch.no_grad(), one_torch_thread():
            logits: Array = self.network(stacked(observations))[0].numpy()
        return logits

    def _build(self, lr_schedule: Schedule) -> None:
        self._build_mlp_extractor()
        self.action_net = _Columns(slice(None, -1))
        self.value_net = _Columns(slice(-1, None))  # type: ignore[assignment]
        keywords = {"lr": lr_schedule(1), **self.optimizer_kwargs}
        self.optimizer = self.optimizer_class(self.parameters(), **keywords)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        usual = super()._get_constructor_parameters()
        ours = inspect.signature(ScoringPolicy).parameters
        network = self.features_extractor_kwargs["network"]
        return {"network": network} | {name: usual[name] for name in ours if name in usual}


class _Scores(BaseFeaturesExtractor):
    """The "features" are the logits, and then the value."""

    def __init__(self, observation_space: spaces.Dict, network: Network, actions: int) -> None:
        super().__init__(observation_space, actions + 1)
        self.network = network(observation_space, actions)

    def forward(self, observations: dict[str, Tensor]) -> Tensor:
        logits, values = self.network(observations)
        return torch.cat([logits, values.reshape(-1, 1)], dim=1)


class _Columns(nn.Module):
    def __init__(self, columns: slice) -> None:
        super().__init__()
        self.columns = columns

    def forward(self, scores: Tensor) -> Any:
        return scores[:, self.columns]
