import numpy as np
import pytest

import relay_gym
from relay_gym.agents.goals import pretrained
from relay_gym.agents.goals.predictor import Question
from relay_gym.agents.goals.predictor_training import train_predictor
from relay_gym.agents.goals.rules import replay
from relay_gym.envs.build.goals import Goal
from relay_gym.envs.build.witnesses import shipped


def errors(predictor):
    """On valid witnesses: the mean doubt of effects that they have, and belief in others."""
    found, rng = ([], []), np.random.default_rng(0)
    for witness in shipped("valid").witnesses[:100]:
        nodes = [node for node, _ in replay(witness, len(witness.actions))]
        kin = [effect for effect in shipped("train").counts if effect[1] in witness.operators]
        others = sorted({*kin} - witness.effects[-1])
        for effects, truth in ((sorted(witness.effects[-1]), 1), (others, 0)):
            if effects:
                goal = Goal((effects[rng.integers(len(effects))],))
                [chance] = predictor.chances([Question(nodes, goal, 0, None)])
                found[truth].append(abs(truth - chance))
    return [np.mean(each) for each in found]


def test_the_shipped_predictor_foresees_what_tvm_does_on_unseen_graphs():
    assert max(errors(pretrained.predictor())) < 0.15


def test_a_drafts_chance_does_not_depend_on_the_others_in_its_batch():
    text = "def @main(%x: Tensor[(2, 3), float32]) {{ {} }}"
    short, long = (
        relay_gym.parse(text.format(b)) for b in ("exp(%x)", "tanh(abs(exp(negative(%x))))")
    )
    goal = Goal((("FuseOps", "exp"),))
    questions = [Question(graph.nodes, goal, 0, None) for graph in (short, long)]
    together = pretrained.predictor().chances(questions)
    assert together[0] < 0.5 < together[1]
    assert together[:1] == pytest.approx(pretrained.predictor().chances(questions[:1]), abs=1e-4)


def test_what_tvm_has_said_overrules_the_predictor():
    graph = relay_gym.parse("def @main(%x: Tensor[(2, 3), float32]) { exp(%x) }")
    for effect in (("FastMathTransform", "exp"), ("FuseOps", "exp")):
        told, untold = (
            pretrained.predictor().chances([Question(graph.nodes, Goal((effect,)), 1, known)])[0]
            for known in ({effect}, set())
        )
        assert untold < 0.05 and told > 0.95


def test_a_pass_that_it_does_not_know_is_never_sure_and_needs_its_operator():
    nodes = relay_gym.parse("def @main(%x: Tensor[(2, 3), float32]) { exp(%x) }").nodes
    questions = [Question(nodes, Goal((("", op),)), 0, None) for op in ("exp", "tanh")]
    present, absent = pretrained.predictor().chances(questions)
    assert absent < present < 0.5


@pytest.mark.slow
def test_training_learns_and_does_not_repeat_what_is_finished(tmp_path):
    first = train_predictor(tmp_path, pretrained.network(), stages=[2], episodes=6)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
    later = train_predictor(tmp_path, pretrained.network(), stages=[2, 4], episodes=6)
    assert len(before) == 3 and all(p.stat().st_mtime_ns == t for p, t in before.items())
    assert sum(errors(later)) < min(sum(errors(first)), 0.8)
