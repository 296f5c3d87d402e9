import pytest

import relay_gym
from relay_gym.fuzz.survey import Survey
from relay_gym.graph.generators import generate
from support import cli, cli_json


def test_generate_writes_graphs_and_a_plot(tmp_path):
    [result] = cli_json(
        "generate", "--opset", "common", "-n", 12, "--max-ops", 8, "--out", tmp_path
    )
    assert (result["pass_rate"], result["operators"], result["backend"]) == (1, 96, "relax")
    assert all(
        0 < result[name] <= 1 for name in ("op_coverage", "vertex_diversity", "edge_diversity")
    )
    assert [len(relay_gym.load(path).nodes) for path in tmp_path.glob("*.relay")] == [8] * 12
    assert (tmp_path / "diversity.png").read_bytes().startswith(b"\x89PNG")


def test_the_random_generator_is_mostly_refused():
    [result] = cli_json("generate", "-g", "random", "-n", 200)
    assert 0 < result["pass_rate"] < 0.5


def test_an_unknown_generator_lists_the_valid_ones():
    assert "Valid: constrained" in cli("generate", "-g", "best", status=2).stderr


def survey(folder, count, generator="constrained"):
    survey = Survey("all", "relax")
    with survey.writing(folder, count, generator):
        survey.run(generate(generator, max_ops=2), count, folder)


def test_generating_again_replaces_our_own_files(tmp_path):
    survey(tmp_path, 10, "random")
    (tmp_path / "notes.txt").write_text("mine")
    survey(tmp_path, 10)
    assert [len(relay_gym.load(path).nodes) for path in tmp_path.glob("*.relay")] == [2] * 10


@pytest.mark.parametrize("name", ["1.relay", "diversity.png"])
@pytest.mark.parametrize("among_ours", [False, True])
def test_a_strangers_file_is_refused_before_any_work(tmp_path, name, among_ours):
    if among_ours:
        survey(tmp_path, 1)
    text = '#[version = "0.0.5"]\ndef @main(%x: Tensor[(2), float32]) {\n  nn.relu(%x)\n}\n'
    (tmp_path / name).write_text(text)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
    with pytest.raises(relay_gym.Error, match=f"{name} would be replaced"):
        survey(tmp_path, 2)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()} == before


def test_a_saved_graph_is_not_taken_for_a_generated_one(tmp_path):
    relay_gym.save(next(generate("constrained")).graph, tmp_path / "1.relay")
    assert (
        "1.relay would be replaced" in cli("generate", "-n", 2, "--out", tmp_path, status=2).stderr
    )


def names(folder):
    return sorted(path.name for path in folder.glob("*.relay"))


@pytest.mark.parametrize("killed", [False, True])
def test_a_shorter_run_leaves_its_own_graphs_and_the_users(tmp_path, killed):
    survey(tmp_path, 12)
    if killed:
        (tmp_path / "diversity.png").write_bytes(Survey("all", "relax").picture("unfinished"))
    for name in "99.relay", "mine.relay":
        relay_gym.save(relay_gym.parse("def @main(%x: float32) { exp(%x) }"), tmp_path / name)
    survey(tmp_path, 5)
    assert names(tmp_path) == [f"{name}.relay" for name in (0, 1, 2, 3, 4, 99, "mine")]


def test_a_graph_that_the_user_saved_over_a_generated_one_stays(tmp_path):
    survey(tmp_path, 4)
    relay_gym.save(relay_gym.parse("def @main(%x: float32) { exp(%x) }"), tmp_path / "3.relay")
    with pytest.raises(relay_gym.Error, match=r"3\.relay would be replaced"):
        survey(tmp_path, 4)
    survey(tmp_path, 2)
    assert names(tmp_path) == ["0.relay", "1.relay", "3.relay"]
