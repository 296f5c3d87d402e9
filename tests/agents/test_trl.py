"""The dataset, the reward function and the environment, in TRL's own trainers."""

import dataclasses
import json
from unittest import mock

import pytest

from relay_gym.agents.collecting import collect
from relay_gym.agents.language.training import Environment, prompts, reward
from relay_gym.agents.tasks import TASKS, get_task

EASY = {"level": "easy"}


@pytest.fixture(scope="module")
def solved(tmp_path_factory):
    path = tmp_path_factory.mktemp("solutions") / "solutions.jsonl"
    collect("GraphBuild", "search", 1, path, options=EASY)
    [row], (asked, said) = (
        prompts("GraphBuild", 1, options=EASY),
        json.loads(path.read_text())["messages"],
    )
    assert row["prompt"] == [asked]
    return row, said


def test_the_reward_takes_completions_as_they_come(solved):
    row, said = solved
    text, idle = said["content"], {"role": "assistant", "content": None, "tool_calls": []}
    halves = [{"type": "text", "text": text[:30]}, {"type": "text", "text": text[30:]}]
    right = [text, said, [said], [said, {"role": "tool", "content": "ok"}, idle]]
    right += [[{"role": "assistant", "content": halves}]]
    wrong = ["", None, [], [idle], [said, {"role": "assistant", "content": "No."}]]
    wrong += [[{"role": "user", "content": text}]]
    found = reward(right + wrong, [row["problem"]] * 11, prompts=None, trainer_state=None)
    assert found == [1] * 5 + [0] * 6


def test_grading_writes_no_prompt(solved):
    (row, said), task = solved, get_task("GraphBuild")
    silent = dataclasses.replace(task, text=task.get_text()._replace(prompt=None))
    with mock.patch.object(TASKS, "get", lambda name: silent):
        assert reward([said], [row["problem"]]) == [1]
        Environment().reset(**row)


def test_the_environment_pays_the_best_of_its_turns(solved):
    (row, said), env = solved, Environment(turns=2)
    for answers, expected in (
        ([], 0),
        (["No", said["content"]], 1),
        (["No", "No", said["content"]], 0),
    ):
        env.reset(**row)
        feedback = [*map(env.submit, answers)]
        assert env.get_reward() == expected
        assert ["No turn is left" in each for each in feedback] == [False, True, True][
            : len(answers)
        ]


@pytest.mark.slow
@pytest.mark.parametrize("is_multi_turn", [False, True])
def test_grpo_takes_a_step_with_a_tiny_model(is_multi_turn, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # It would report its use otherwise.
    import tokenizers
    import transformers
    import trl
    from trl.chat_template_utils import qwen3_chat_template

    rows = prompts("GraphBuild", 2, options=EASY)
    learner = tokenizers.ByteLevelBPETokenizer()
    learner.train_from_iterator(
        [row["prompt"][0]["content"] for row in rows], 500, show_progress=False
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=learner, eos_token="<|im_end|>", chat_template=qwen3_chat_template
    )
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)
    settings = {"num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 4}
    trainer = trl.GRPOTrainer(
        transformers.LlamaForCausalLM(config),
        args=trl.GRPOConfig(
            tmp_path, max_steps=1, use_cpu=True, bf16=False, logging_steps=1, **settings
        ),
        train_dataset=rows,
        processing_class=tokenizer,
        **({"environment_factory": Environment} if is_multi_turn else {"reward_funcs": reward}),
    )
    trainer.train()
    name = "Environment" if is_multi_turn else "reward"
    assert trainer.state.log_history[0][f"rewards/{name}/mean"] == 0
