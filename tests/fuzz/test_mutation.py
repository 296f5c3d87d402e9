import contextlib
import itertools
import random
import sqlite3
from collections import Counter

import pytest

from relay_gym.compilers.backends import Pipeline, get_backend
from relay_gym.core.errors import Notice, TypeCheckError, UsageError
from relay_gym.fuzz import run_campaign
from relay_gym.fuzz.corpus import Corpus
from relay_gym.fuzz.mutation import MOST_OPERATORS, MOST_PASSES, Mutator
from relay_gym.fuzz.store import Store
from relay_gym.graph.construction import get_vocabulary
from relay_gym.graph.generators import generate
from relay_gym.graph.reference import evaluate, random_inputs
from relay_gym.graph.text import parse, to_relay

GRAPHS = [s.graph for s in itertools.islice(generate(opset="all-v1", max_ops=6, seed=3), 30)]
OWN = "def @main(%x: Tensor[(?, 7), float32]) { sign(exp(%x)) }"


def mutator(seed=0):
    rng = random.Random(seed)
    return Mutator(get_vocabulary("all-v1"), rng, lambda: rng.choice(GRAPHS))


def test_every_mutation_changes_some_graphs_and_keeps_them_well_typed():
    changed, subject = Counter(), mutator()
    for graph, mutation in itertools.product(GRAPHS, subject.mutations):
        with contextlib.suppress(IndexError, TypeCheckError):
            mutant = mutation(graph)
            changed[mutation] += mutant != graph
            assert parse(to_relay(mutant)) == mutant
    assert min(changed[mutation] for mutation in subject.mutations) >= 2, changed


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_long_line_of_mutants_stays_small_and_can_be_evaluated():
    subject, graph, seen = mutator(1), GRAPHS[0], set()
    for _ in range(150):
        seen.add(graph := subject.graph(graph))
        assert len(graph.nodes) <= MOST_OPERATORS + 24
        assert len(evaluate(graph, random_inputs(graph))) == len(graph.outputs)
    assert len(seen) > 140


def test_a_mutated_pipeline_stays_short_and_in_a_valid_order():
    subject, pipeline, seen = mutator(), Pipeline(), set()
    for _ in range(200):
        pipeline = subject.pipeline(pipeline)
        phases = [get_backend("relax").phase(name) for name in pipeline.passes]
        assert phases == sorted(phases)
        assert len(phases) <= MOST_PASSES
        seen.update(pipeline.passes)
    assert len(seen) > 40


def test_only_what_is_new_is_kept_and_it_is_stored(tmp_path):
    with contextlib.closing(Store(tmp_path, {})) as store:
        corpus = Corpus(store, "all", ["relax"])
        assert corpus.draw(random.Random(0)) is None
        for graph, sites in zip(GRAPHS, [9, 0, None, None], strict=False):
            corpus.offer(
                graph, Pipeline(passes=["FuseOps"]), sites, () if sites is None else ("A",)
            )
        assert [kept.graph for kept in store.kept()] == [GRAPHS[0], GRAPHS[2]]
        resumed = Corpus(store, "all", ["relax"])
        drawn = [found for seed in range(60) if (found := resumed.draw(random.Random(seed)))]
    assert drawn
    assert not {(g, Pipeline(passes=["FuseOps"])) for g in GRAPHS} & set(drawn)


@pytest.mark.slow
def test_a_campaign_tries_a_corpus_once_and_keeps_what_reaches_new_code(tmp_path):
    corpus, out = tmp_path / "corpus", tmp_path / "out"
    corpus.mkdir()
    (corpus / "broken.relay").write_text("def @main(")
    with pytest.raises(UsageError, match=r"no program to mutate.*broken\.relay"):
        run_campaign(out, corpus=corpus)
    assert not out.exists()
    (corpus / "own.relay").write_text(OWN)
    for graphs in (2, 4):
        with pytest.warns(Notice, match=r"left out of the corpus.*broken\.relay"):
            summary = run_campaign(out, graphs=graphs, opset="add,tanh", corpus=corpus)
    assert summary.settings["source"] == "mutation of constrained on add,tanh"
    assert run_campaign(out, minutes=0, generator="mutation", opset="add,tanh").graphs == 4
    with contextlib.closing(sqlite3.connect(out / "campaign.sqlite")) as db:
        rows = db.execute("SELECT program, pipeline FROM kept").fetchall()
    assert [parse(text) for text, pipeline in rows if pipeline == "null"] == [parse(OWN)]
    assert len(rows) > 2
