"""CSV as spreadsheets save it: any usual separator, a title above, empty rows, more columns."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterator


def csv_header(text: str, column: str) -> tuple[int, str, list[str]]:
    """Of the first line that names `column`: its start, its separator and its lower-case names."""
    line = next(line for line in text.split("\n") if column in line.lower())
    delimiter = max(",;\t|", key=line.count)
    names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return text.index(line), delimiter, [name.strip().lower() for name in names]


def csv_rows(text: str, column: str) -> Iterator[dict[str, str]]:
    """The rows below the first line that names `column`, if there is one, by lower-case names."""
    if column not in text.lower():
        return
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    start, delimiter, names = csv_header(text, column)
    rows = csv.reader(io.StringIO(text[start:]), delimiter=delimiter, skipinitialspace=True)
    next(rows)
    for row in rows:
        if any(cells := [cell.strip() for cell in row]):
            yield dict(zip(names, cells, strict=False))
