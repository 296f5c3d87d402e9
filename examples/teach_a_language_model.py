"""Teach a small language model to meet GraphBuild's easy goals: first by example, then by reward.

It needs the extra `llm`, and downloads the model from Hugging Face. Each stage is kept in the
folder, so a run that is stopped goes on from the last whole stage.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import trl
from matplotlib.figure import Figure

from relay_gym.agents.collecting import collect
from relay_gym.agents.language.training import prompts, reward

TASK, OPTIONS = "GraphBuild-v1", {"level": "easy"}
LONGEST_REPLY = 256
SETTINGS = {
    "logging_steps": 1,
    "save_strategy": "no",
    "gradient_checkpointing": False,
    "bf16": False,
    "use_cpu": not torch.cuda.is_available(),
    "model_init_kwargs": {"dtype": "float32"},
    "disable_tqdm": True,
}


def imitate(model: str, out: Path, given: argparse.Namespace) -> Any:
    """Supervised fine-tuning on the solutions of `heuristic`, one at a time."""
    collect(TASK, "heuristic", given.examples, out / "solutions.jsonl", options=OPTIONS)
    solutions = datasets.Dataset.from_json(str(out / "solutions.jsonl"))["messages"]
    rows = [{"prompt": messages[:1], "completion": messages[1:]} for messages in solutions]
    config = trl.SFTConfig(
        str(out), per_device_train_batch_size=1, num_train_epochs=1, learning_rate=2e-4, **SETTINGS
    )
    return trl.SFTTrainer(model, config, train_dataset=datasets.Dataset.from_list(rows))


def reinforce(model: str, out: Path, given: argparse.Namespace) -> Any:
    """GRPO on other training goals, with one goal and four replies in a step."""
    config = trl.GRPOConfig(
        str(out),
        max_steps=given.steps,
        per_device_train_batch_size=1,  # Four at once take over 10 GB.
        gradient_accumulation_steps=4,
        num_generations=4,
        max_completion_length=LONGEST_REPLY,
        learning_rate=1e-5,
        **SETTINGS,
    )
    return trl.GRPOTrainer(model, reward, config, prompts(TASK, given.steps, 1, options=OPTIONS))


def solved(model: str, count: int) -> int:
    """How many test goals one greedy reply meets."""
    goals = prompts(TASK, count, split="test", options=OPTIONS)
    chat = transformers.pipeline("text-generation", model, dtype="float32", batch_size=10)
    chat.tokenizer.padding_side = "left"
    replies = chat([*goals["prompt"]], max_new_tokens=LONGEST_REPLY, do_sample=False)
    return reward([each[0]["generated_text"] for each in replies], [*goals["problem"]]).count(1)


def draw(logs: dict[str, Any], goals: int, path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), dpi=110, layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot([row["loss"] for row in logs["imitate"]["steps"]], linewidth=1)
    left.set(xlabel="examples", ylabel="loss", yscale="log")
    left.set_title(f"Fine-tuning: then {logs['imitate']['solved']} of {goals} test goals")
    means, spreads = (
        [row[k] for row in logs["reinforce"]["steps"]] for k in ("reward", "reward_std")
    )
    right.errorbar(range(1, len(means) + 1), means, spreads, fmt="o")
    right.set(xlabel="step", ylabel="reward of 4 replies, with deviation")
    right.set_title(f"GRPO: then {logs['reinforce']['solved']} of {goals} test goals")
    figure.savefig(path)


def main(given: argparse.Namespace) -> None:
    model, logs = given.model, {}
    for stage in imitate, reinforce:
        folder = given.out / stage.__name__
        if not (log := folder / "log.json").exists():
            trainer = stage(model, given.out, given)
            trainer.train()
            trainer.save_model(str(folder))
            steps = [row for row in trainer.state.log_history if "loss" in row]
            log.write_text(json.dumps({"steps": steps, "solved": solved(str(folder), given.goals)}))
        model, logs[stage.__name__] = str(folder), json.loads(log.read_text())
        print(f"After {stage.__name__}: {logs[stage.__name__]['solved']} of {given.goals} goals")
    draw(logs, given.goals, given.out / "curve.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--examples", type=int, default=100, help="training goals to imitate")
    parser.add_argument("--steps", type=int, default=10, help="of GRPO")
    parser.add_argument("--goals", type=int, default=30, help="test goals, after each stage")
    parser.add_argument("--out", type=Path, default=Path("runs/language-model"))
    main(parser.parse_args())
