"""CSV as spreadsheets save it: any usual separator, a title above, empty rows, more columns."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterator


def csv_rows(text: str, column: str) -> Iterator[dict[str, str]]:
    """The rows below the first line that names `column`, if there is one, by lower-case names."""
    header = next((line for line in text.split("\n") if column in line.lower()), None)
    if header is None:
        return
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    rows = csv.reader(
        io.StringIO(text[text.index(header) :]),
        delimiter=max(",;\t|", key=header.count),
        skipinitialspace=True,
    )
    names = [name.strip().lower() for name in next(rows)]
    for row in rows:
        if any(cells := [cell.strip() for cell in row]):
            yield dict(zip(names, cells, strict=False))
