import numpy as np
import pytest
import torch

import relay_gym
from relay_gym.agents.goals import mining, pretrained
from relay_gym.agents.goals.cases import draw_cases, teach
from relay_gym.agents.goals.lookahead import Foresight
from relay_gym.agents.goals.motifs import Draft
from relay_gym.agents.goals.predictor import COLUMNS, Predictor
from relay_gym.envs.build.goals import Goal
from relay_gym.envs.build.witnesses import TIGHT, load_witnesses, shipped
from relay_gym.graph.construction import Construction, get_vocabulary


def accuracy(predictor, witnesses):
    """The effects that it foresees and TVM finds, as a share of those that either names."""
    cases, both, either = draw_cases(witnesses, 60, np.random.default_rng(0)), 0, 0
    with torch.no_grad():
        for case, odds in zip(cases, predictor([each.outline for each in cases]), strict=True):
            pairs = zip(case.outline.nodes, odds[:, 0], strict=False)
            said = {(n, node.op) for node, row in pairs for n, at in COLUMNS.items() if row[at] > 1}
            both, either = both + len(said & case.now), either + len(said | case.now)
    return both / either


def draft(body):
    graph = relay_gym.parse(f"def @main(%x: Tensor[(2, 3), float32]) {{ {body} }}")
    return Draft(Construction(get_vocabulary("all-v1"), 1, graph), (body,))


def chances(judge, *drafts):
    return [now for [(now, _)] in judge.chances(drafts)]


def judge_of(*effect):
    return Foresight(pretrained.network().predictor, Goal((effect,)))


def test_the_shipped_predictor_foresees_what_tvm_does_on_unseen_graphs():
    for witnesses in (shipped("valid"), shipped("valid", TIGHT)):
        assert accuracy(pretrained.network().predictor, witnesses.witnesses) > 0.75


def test_a_chance_does_not_depend_on_the_other_graphs_in_its_batch():
    judge, short = judge_of("FuseOps", "exp"), draft("exp(%x)")
    together = chances(judge, short, draft("tanh(abs(exp(negative(%x))))"))
    assert together[0] < 0.5 < together[1]
    assert together[:1] == pytest.approx(chances(judge, short), abs=1e-4)


@pytest.mark.parametrize(("name", "is_found"), [("FastMathTransform", False), ("FuseOps", True)])
def test_what_tvm_has_said_overrules_the_predictor_on_graphs_alike(name, is_found):
    judge, told, alike = judge_of(name, "exp"), draft("exp(%x)"), draft("(exp(%x),)")
    assert round(*chances(judge, alike)) != is_found
    judge.learn(told, {(name, "exp")} if is_found else set())
    assert chances(judge, told, alike) == pytest.approx([float(is_found)] * 2, abs=0.05)


def test_a_pass_that_it_does_not_know_is_never_sure_and_needs_its_operator():
    [present], [absent] = (chances(judge_of("", op), draft("exp(%x)")) for op in ("exp", "tanh"))
    assert absent < present < 0.5


@pytest.mark.slow
def test_a_new_predictor_learns():
    torch.manual_seed(0)
    predictor, rng = Predictor(), np.random.default_rng(0)
    teach(predictor, draw_cases(shipped("train").witnesses[:600], 15_000, rng), rng)
    assert accuracy(predictor, shipped("valid").witnesses) > 0.4


@pytest.mark.slow
def test_mining_finds_many_effects_for_each_operation_and_resumes(tmp_path):
    path, mined = tmp_path / "tight.xz", []

    def witness(number):
        mined.append(number)
        return mining.tight_witness(number, pretrained.network().predictor)

    mining.mine(path, 1, witness)
    mining.mine(path, 3, witness)
    found = load_witnesses(path)
    assert mined == [0, 1, 2] and [each.split for each in found] == ["train", "test", "train"]
    assert sum(max(map(len, w.effects)) for w in found) > 1.5 * sum(len(w.actions) for w in found)
