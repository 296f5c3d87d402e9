"""A released dataset keeps its benchmarks, its splits and its graphs."""

import itertools

import pytest

from relay_gym.benchmarks import get_benchmark, get_dataset
from release import pinning
from release.pinning import RELEASES, fixture

DATASETS = {uri.split("/")[2]: each for each in RELEASES for uri in fixture(f"{each}/graphs")}


@pytest.mark.parametrize("release", RELEASES)
def test_a_dataset_keeps_its_benchmarks_in_their_order_and_splits(release):
    for uri, (size, count, digest) in fixture(f"{release}/splits").items():
        dataset = get_dataset(uri)
        uris = list(itertools.islice(dataset.benchmark_uris(), count))
        assert (dataset.size, pinning.digest(uris)) == (size, digest), uri


@pytest.mark.parametrize("dataset", sorted(DATASETS))
def test_a_dataset_keeps_its_graphs(dataset):
    attributes = fixture(f"{DATASETS[dataset]}/operators")
    for uri, (structure, data) in fixture(f"{DATASETS[dataset]}/graphs").items():
        if uri.split("/")[2] == dataset:
            now = pinning.content_digest(get_benchmark(uri).load(), attributes)
            assert now == [structure, pytest.approx(data, abs=1e-4)], uri
