"""A file of requests, as records."""

import re
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.errors import require
from pipeline.export import cells
from pipeline.text_files import Style, format_of, json_objects, parse_object, reading

_TOTAL = re.compile(r"(?i)((grand )?totals?|sum):?")


def read_requests(path: Path) -> list[dict[str, Any]]:
    """Parquet or CSV by the file's name; otherwise JSON. Text may be compressed."""
    require(path.exists(), f"there is no file of requests at {path}")
    url, kind = str(path.absolute()), format_of(path.name)
    with reading(url):
        if kind == "parquet":
            return list(pq.read_table(path).to_pylist())
        if kind == "csv":
            return _from_csv(url)
        return [parse_object(line, number) for number, line in json_objects(url, Style())]


def _from_csv(url: str) -> list[dict[str, Any]]:
    """Cells stay text, since only the model knows which columns are categories."""
    table = pa.concat_tables(map(pa.table, cells.blocks(url, Style())))
    columns = {name: table[name].combine_chunks() for name in table.column_names}
    labels = [str(label) for column in table.columns[:1] for label in column.to_pylist()]
    if len(labels) > 1 and _TOTAL.fullmatch(labels[-1]) and labels[-1] not in labels[:-1]:
        raise ValueError(
            f"its last row begins with {labels[-1]!r}, and so looks like totals. Delete it or, if it is a request, "
            "save the file as JSON lines."
        )
    readings = cells.readings({name: cells.kinds(column) for name, column in columns.items()}, None)
    for name, reading_ in readings.items():
        present = cells.plain(columns[name], reading_)
        columns[name] = pa.compute.coalesce(present, columns[name])  # "NA" may be a category.
    return list(pa.table(columns).to_pylist())
