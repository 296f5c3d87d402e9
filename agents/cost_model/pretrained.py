"""The shipped cost model, and the agent for Layout-v1 that it drives. It learned on a CPU."""

from __future__ import annotations

import functools
from pathlib import Path

from relay_gym.agents.cost_model.model import CostModel
from relay_gym.agents.layouts.baselines import Picker, rule_of_thumb
from relay_gym.agents.learning.networks import one_torch_thread
from relay_gym.agents.tasks import Agent
from relay_gym.envs.layout.observation import Sample
from relay_gym.graph.ir import Array
from relay_gym.wrappers.forking import Env

FOLDER = Path(__file__).with_name("shipped")


@functools.cache
def pretrained_model() -> CostModel:
    """The ensemble that `make layout-weights` trains on `layout-cpu-families`."""
    return CostModel.load(FOLDER, "cpu")


def model_agent(model: CostModel) -> Agent:
    """It picks what the model, fitted again after each measurement, expects to be fastest.

    On a file of another kind or other widths, the rule of thumb stands in for the network.
    """

    def prior(sample: Sample) -> Array:
        with one_torch_thread():
            fits = (sample.kind, sample.widths) == (model.kind, model.widths)
            return (model.sample_scores if fits else rule_of_thumb)(sample)

    return Picker(prior)


def agent(env: Env, seed: int, folder: Path | None = None) -> Agent:
    return model_agent(CostModel.load(folder, "cpu") if folder else pretrained_model())
