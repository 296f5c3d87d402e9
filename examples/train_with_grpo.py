"""TRL's GRPO trainer teaches a language model to write programs that meet GraphBuild-v1's goals.

It needs `pip install trl`, and downloads the model from Hugging Face. The defaults run one step on
a CPU: they show the wiring, and are far too small to learn anything.
"""

from __future__ import annotations

import argparse
from typing import Any

import gymnasium
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from relay_gym.envs.build.replies import grade, pose


def training_goals(count: int) -> Dataset:
    env, rows = gymnasium.make("relay_gym/GraphBuild-v1", level="easy"), []
    for seed in range(count):
        env.reset(seed=seed)
        goal = pose(env)
        rows.append({"prompt": [{"role": "user", "content": goal["prompt"]}], "goal": goal})
    return Dataset.from_list(rows)


def compiler(completions: list[Any], goal: list[dict[str, Any]], **_: Any) -> list[float]:
    """The reward function. TRL passes it each column of the data set by name."""
    grades = grade(goal, [messages[-1]["content"] for messages in completions])
    for each in grades:
        print(f"{each.reward:.2f}: {each.reason}")
    return [each.reward for each in grades]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=1, help="each has one goal and four replies")
    parser.add_argument("--out", default="runs/grpo")
    given = parser.parse_args()
    config = GRPOConfig(
        given.out,
        max_steps=given.steps,
        per_device_train_batch_size=4,
        num_generations=4,
        max_completion_length=384,
        logging_steps=1,
        use_cpu=not torch.cuda.is_available(),
    )
    GRPOTrainer(given.model, compiler, config, training_goals(given.steps)).train()
