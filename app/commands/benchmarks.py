"""`relay-gym benchmarks`: list the datasets, or the benchmarks in one."""

from __future__ import annotations

import itertools
from typing import Annotated

import typer

from relay_gym.commands._shared import Json, emit, say

_OF_INFINITE = 20


def register(app: typer.Typer) -> None:
    app.command()(benchmarks)


def benchmarks(
    dataset: Annotated[
        str | None, typer.Argument(help="A dataset, a split such as models-v0/test, or a folder.")
    ] = None,
    limit: Annotated[
        int | None,
        typer.Option(
            "--limit", "-n", min=0, max=10**9, help="List at most this many (20 if infinite)."
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """List the datasets, or the benchmarks of one."""
    from relay_gym.benchmarks import SPLITS, get_dataset, list_datasets

    if dataset is None:
        datasets = list_datasets()[:limit]
        width = max((len(each.uri) for each in datasets), default=0)
        for each in datasets:
            sizes = {split: each.split(split).size for split in SPLITS}
            record = {"dataset": each.uri, "size": each.size, "description": each.description}
            size = "infinite" if each.size is None else each.size
            emit(record | sizes, as_json, f"{each.uri:{width}}  {size:>8}  {each.description}")
        return
    chosen = get_dataset(dataset)
    if limit is None and chosen.size is None:
        limit = _OF_INFINITE
        say(f"{chosen.uri} is infinite: these are the first {limit}")
    for uri in itertools.islice(chosen.benchmark_uris(), limit):
        emit({"benchmark": uri}, as_json, uri)
