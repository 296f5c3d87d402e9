import relay_gym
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
