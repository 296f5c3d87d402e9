"""A language model plays GraphBuild-v1 through `TextInterface`, beside random play.

It needs `pip install transformers`, and downloads the model from Hugging Face.
"""

from __future__ import annotations

import argparse
import random
from collections.abc import Callable, Sequence

import gymnasium
import torch
import transformers

from relay_gym.wrappers import TextInterface

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Player = Callable[[str, Sequence[str]], str]
"""From the observation and the allowed actions, to one of them."""


def language_model(name: str) -> Player:
    """It decodes greedily, among the tokens that spell an allowed action."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name)

    def choose(text: str, actions: Sequence[str]) -> str:
        chat = [{"role": "user", "content": text}]
        prompt = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
        start = prompt["input_ids"].shape[1]
        spellings = [
            [*tokenizer.encode(action, add_special_tokens=False), tokenizer.eos_token_id]
            for action in actions
        ]

        def allowed(_: int, tokens: torch.Tensor) -> list[int]:
            said = tokens[start:].tolist()
            return [each[len(said)] for each in spellings if each[: len(said)] == said]

        tokens = model.generate(
            **prompt,
            do_sample=False,
            prefix_allowed_tokens_fn=allowed,
            max_new_tokens=max(map(len, spellings)),
        )
        return actions[spellings.index(tokens[0, start:].tolist())]

    return choose


def solved(player: Player, episodes: int, level: str) -> int:
    """How many of the first test goals it meets. `finish` is withheld, or a small model quits."""
    env = TextInterface(gymnasium.make("relay_gym/GraphBuild-v1", split="test", level=level))
    count = 0
    for seed in range(episodes):
        text, info = env.reset(seed=seed)
        while info["actions"]:
            offered = [action for action in info["actions"] if action != "finish"]
            text, *_, info = env.step(player(text, offered or info["actions"]))
        count += info["success"]
    return count


def compare(name: str, episodes: int, level: str) -> dict[str, int]:
    rng = random.Random(0)
    players = {name: language_model(name), "random": lambda _, actions: rng.choice(actions)}
    return {label: solved(player, episodes, level) for label, player in players.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a chat model's name or folder")
    parser.add_argument("--episodes", type=int, default=20)
    parser.add_argument("--level", default="easy", choices=["easy", "default", "hard"])
    given = parser.parse_args()
    for label, count in compare(given.model, given.episodes, given.level).items():
        print(f"{label} solved {count} of {given.episodes}")
