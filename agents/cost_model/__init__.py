"""A graph network that learns to rank a graph's configurations by run time."""

from relay_gym.agents.cost_model.evaluation import (
    Evaluation,
    evaluate,
    mean_metrics,
    plot,
    write_submission,
)
from relay_gym.agents.cost_model.model import CostModel, Settings
from relay_gym.agents.cost_model.pretrained import model_agent, pretrained_model
from relay_gym.agents.cost_model.training import fit

__all__ = [
    "CostModel",
    "Evaluation",
    "Settings",
    "evaluate",
    "fit",
    "mean_metrics",
    "model_agent",
    "plot",
    "pretrained_model",
    "write_submission",
]
