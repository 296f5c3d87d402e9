"""The `rewrite://` datasets, one for each level of Rewrite-v0, and the best costs known."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from pathlib import Path

from relay_gym.benchmarks.dataset import Dataset, NamedDataset, NumberedDataset
from relay_gym.benchmarks.rewriting.generated import scrambled_graph
from relay_gym.benchmarks.rewriting.natural import FAMILIES, natural_graph
from relay_gym.core.storage import read_record

RECORDS, RECORDS_FORMAT = Path(__file__).with_name("records.json"), "relay-gym rewrite records"

_SIZES_A_FAMILY = 6
_SCRAMBLED = {
    "default": "Matrix programs of up to 80 operators, scrambled by 500 rewrites",
    "hard": "Matrix programs of up to 160 operators, scrambled by 1,200 rewrites",
}


@functools.cache
def datasets() -> list[Dataset]:
    splits = {
        split: {
            f"{family}-{number}": functools.partial(natural_graph, split, family, number)
            for number in range(_SIZES_A_FAMILY)
            for family in families
        }
        for split, families in FAMILIES.items()
    }
    natural = {name: load for loaders in splits.values() for name, load in loaders.items()}
    return [
        NamedDataset("rewrite://natural-v0", natural, "Programs as people write them", splits),
        *(
            NumberedDataset(
                f"rewrite://{level}-v0", functools.partial(scrambled_graph, level), text
            )
            for level, text in _SCRAMBLED.items()
        ),
    ]


@functools.cache
def best_costs() -> Mapping[str, int]:
    """By the URI of each test program: the lowest cost that any search has reached."""
    costs: dict[str, int] = read_record(RECORDS, RECORDS_FORMAT, 1)["costs"]
    return costs
