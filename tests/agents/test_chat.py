"""Language models on the scoreboard, through the `openai` library and a server on loopback."""

import json
import threading

import pytest
from chat_server import chat_server

import relay_gym
from relay_gym.agents.collecting import collect
from relay_gym.agents.language.endpoints import Endpoint
from relay_gym.agents.scoring import score
from support import cli, cli_json

EASY = {"level": "easy"}
COMMAND = "score", "--env", "GraphBuild", "--set", "level=easy", "--agent", "chat:org/small:1b"
SECRET = "sk-not-to-be-written"


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def solutions(tmp_path_factory):
    """The reply to each prompt of the first four test goals."""
    path = tmp_path_factory.mktemp("solutions") / "solutions.jsonl"
    for _ in range(2):  # The second time finds its work done.
        assert collect("GraphBuild", "search", 4, path, split="test", options=EASY).episodes == 4
    chats = [line["messages"] for line in lines(path)]
    assert [[each["role"] for each in chat] for chat in chats] == [["user", "assistant"]] * 4
    return {asked["content"]: said["content"] for asked, said in chats}


def test_a_model_gets_feedback_and_is_paid_its_best(solutions, tmp_path):
    together, requests = threading.Barrier(4, timeout=60), []

    def answer(request):
        requests.append(request)
        if len(request["messages"]) == 1:
            together.wait()
            return None
        assert "holds no program" in request["messages"][-1]["content"]
        return f"<think>Hm.</think> Here: {solutions[request['messages'][0]['content']]} Done."

    with chat_server(answer) as url:
        flags = "--endpoint", url, "--turns", 3, "--request", "temperature=0", "--episodes", 4
        [row] = cli_json(*COMMAND, *flags, "--out", tmp_path / "out.jsonl")
    assert (row["success_rate"], row["mean_return"], row["compiler_calls"]) == (1, 1, 1)
    assert (row["prompt_tokens"], row["completion_tokens"]) == (40, 6)
    sent = {(each["path"], each["model"], each["temperature"]) for each in requests}
    assert sent == {("/v1/chat/completions", "org/small:1b", 0)}
    assert [len(line["messages"]) for line in lines(tmp_path / "out.jsonl")] == [5] * 4


@pytest.mark.parametrize(
    "failure",
    [
        (500, "{}"),
        (401, f'{{"error": "bad key {SECRET}"}}'),
        (200, "<html>"),
        (200, "{}"),
        (200, '{"choices": [{"message": {"content": "def"}, "finish_reason": "error"}]}'),
    ],
)
def test_a_failed_request_is_no_score_and_the_run_resumes(
    failure, solutions, tmp_path, monkeypatch
):
    monkeypatch.setenv("OPENAI_API_KEY", SECRET)
    broken, asked, out = [*solutions][2:3], [], tmp_path / "out.jsonl"

    def answer(request):
        assert request["key"] == f"Bearer {SECRET}"
        asked.append(prompt := request["messages"][0]["content"])
        return failure if prompt in broken else f"{solutions[prompt]} {SECRET}"

    with chat_server(answer) as url:
        command = *COMMAND, "--endpoint", url, "--episodes", 4, "--parallel", 1, "--out", out
        failed = cli(*command, status=2)
        assert "request to org/small:1b failed" in failed.stderr and not failed.stdout
        assert len(lines(out)) == 2
        broken.clear()
        asked.clear()
        [row] = cli_json(*command)
    assert (row["success_rate"], len(asked)) == (1, 2)
    assert SECRET not in failed.stderr + out.read_text()


def test_a_conversation_that_the_model_cannot_take_does_not_block_the_row(solutions, tmp_path):
    too_long, out = [*solutions][1], tmp_path / "out.jsonl"

    def answer(request):
        prompt = request["messages"][0]["content"]
        return (400, '{"error": "too long"}') if prompt == too_long else solutions.get(prompt, "OK")

    with chat_server(answer) as url:
        shown = cli(*COMMAND, "--endpoint", url, "--episodes", 4, "--out", out).stdout
    assert "75.0%" in shown and "Episodes that the endpoint refused: 1." in shown
    [refused] = [line for line in lines(out) if line["refusal"]]
    assert "too long" in refused["refusal"] and refused["return"] == 0


def test_an_endpoint_that_refuses_everything_gives_no_score():
    with chat_server(lambda request: (400, '{"error": "no credit"}')) as url:
        failed = cli(*COMMAND, "--endpoint", url, "--episodes", 2, status=2)
    assert "no credit" in failed.stderr and not failed.stdout


def test_a_key_that_no_header_can_hold_is_refused_and_not_quoted(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", f"{SECRET}\nmore")
    with chat_server(lambda request: "") as url:
        told = cli(*COMMAND, "--endpoint", url, status=2).stderr
    assert "line break" in told and SECRET not in told


def test_a_reply_with_half_a_character_gets_its_next_turn():
    with chat_server(lambda request: "cut short \ud83d") as url:
        [row] = score("GraphBuild", ["chat:m"], 1, options=EASY, endpoint=Endpoint(url, 2))
    assert row.completion_tokens == 6


def test_a_busy_server_is_asked_again(solutions):
    troubles = [(429, "{}"), (503, "{}")]

    def answer(request):
        return troubles.pop() if troubles else solutions[request["messages"][0]["content"]]

    with chat_server(answer) as url:
        [row] = score("GraphBuild", ["chat:m"], 1, options=EASY, endpoint=url)
        [poor] = score("GraphBuild", ["chat:m"], 1, options=EASY, endpoint=url, max_calls=0)
    assert (row.success_rate, poor.success_rate, poor.out_of_calls) == (1, 0, 1)


def test_a_task_without_a_text_form_is_played_step_by_step():
    def first(request):
        [message] = request["messages"]
        if "not an allowed action" not in message["content"]:
            return "Let me think."
        action = message["content"].partition("these actions:\n")[2].splitlines()[1]
        return f"I choose:\n{action.partition('  (')[0]}"

    options = {"sample": 16, "budget": 2}
    agents = {"model": "chat:m", "program": lambda seen, mask: 1 + mask[1:].argmax()}
    with chat_server(first) as url:
        model, program = score("Layout", agents, 3, options=options, endpoint=Endpoint(url, 2))
    assert model.mean_return == program.mean_return != 0
    assert model.completion_tokens == 12


def test_no_request_goes_out_without_an_endpoint(tmp_path):
    assert "--endpoint" in cli(*COMMAND, status=2).stderr
    assert "URL such as" in cli(*COMMAND, "--endpoint", "localhost", status=2).stderr
    with pytest.raises(relay_gym.Error, match="no whole answers"):
        collect("Layout", "random", 1, tmp_path / "a.jsonl")
