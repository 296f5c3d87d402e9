"""What TRL's trainers take: a dataset of prompts, a reward function, and an environment."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from relay_gym.agents.episodes import Setup, Start, make_env
from relay_gym.agents.language.conversations import Conversation, require_extra, text_of
from relay_gym.agents.tasks import get_task
from relay_gym.benchmarks import get_benchmark
from relay_gym.core.errors import UsageError
from relay_gym.envs.state import as_json


def prompts(
    env: str,
    count: int,
    seed: int = 0,
    *,
    split: str = "train",
    options: Mapping[str, Any] | None = None,
    benchmarks: str | None = None,
) -> Any:
    """A `datasets.Dataset` of the episodes that `score` would play on this split.

    `prompt` holds chat messages. `problem` is a text from which `reward` and `Environment` start
    the episode again, in any process.
    """
    require_extra("datasets")
    import datasets

    setup, rows = Setup.of(env, options, split, seed, benchmarks), []
    for start in setup.starts(count):
        fields = setup.env_id, split, options, start.seed, start.benchmark and start.benchmark.uri
        problem = json.dumps(as_json(fields))
        rows.append({"prompt": _conversation(problem, 1, None).messages, "problem": problem})
    return datasets.Dataset.from_list(rows)


def reward(completions: Sequence[Any], problem: Sequence[str], **columns: Any) -> list[float]:
    """The reward function for a dataset from `prompts`. A completion is text or chat messages."""
    if len(completions) != len(problem):
        raise UsageError(f"there are {len(problem)} problems and {len(completions)} completions")
    if not all(get_task(json.loads(each)[0]).text for each in problem):
        raise UsageError("this task takes an action a step, and no whole answer: use Environment")
    pairs = zip(problem, completions, strict=True)
    return [_conversation(each, 1).reply(text_of(completion)) for each, completion in pairs]


class Environment:
    """An `environment_factory` for a dataset from `prompts`. The model has one tool, `submit`."""

    def __init__(self, turns: int = 4) -> None:
        self._turns = turns

    def reset(self, problem: str, **columns: Any) -> str:
        self._conversation = _conversation(problem, self._turns)
        return "\nGive each answer to the tool `submit`."

    def submit(self, answer: str) -> str:
        """Give an answer, and learn what it earns and why.

        Args:
            answer: The whole answer, as the task asks for it.

        Returns:
            The feedback.
        """
        self._conversation.reply(text_of(answer))
        return self._conversation.text + " No turn is left." * self._conversation.is_over

    def get_reward(self) -> float:
        if len(self._conversation.messages) == 1:  # Silence must earn no more than nonsense.
            self._conversation.reply("")
        return self._conversation.total


def _conversation(problem: str, turns: int, opening: str | None = "") -> Conversation:
    env, split, options, seed, uri = json.loads(problem)
    start = Start(seed, uri and get_benchmark(uri))
    rollout = start.rollout(make_env(get_task(env), split, options))
    return Conversation.of(rollout, turns, opening=opening)
