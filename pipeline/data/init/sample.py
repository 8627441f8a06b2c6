"""The first rows of some logs, read as preprocessing would read them."""

from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import SparkSession

from pipeline.config.logs import Source
from pipeline.data.batches import FILE, partition_values
from pipeline.data.files import File, log_files
from pipeline.data.sources import derived, filtered, read_source, style_of
from pipeline.errors import require
from pipeline.locations import locate
from pipeline.serving.values import fold
from pipeline.text_files import csv_rows, format_of, json_objects, parse_object, reading

_FILES, _ROWS, _VALUES = 40, 100_000, 5_000_000


class Sample(NamedTuple):
    columns: dict[str, pa.Array]
    rows: int
    whole: bool  # These are all of the rows.
    settings: dict[str, Any]  # What reads them.
    partitions: set[str]  # Columns that come from folders' names.
    others: dict[str, set[str]]  # Other tables among the files, with their folded columns.


def take_sample(spark: SparkSession, source: Source) -> Sample:
    found = log_files(source)
    files = [file for file in found if source.format or format_of(file.url)] or found
    some = files[:: -(len(files) // _FILES + 1)][::-1]
    columns = {file: _columns(file, source) for file in some}
    main = columns[max(some, key=lambda file: file.size)]
    others = {file.url: names for file, names in columns.items() if 2 * len(names & main) < min(len(names), len(main))}
    files, some = ([file for file in each if file.url not in others] for each in (files, some))
    settings: dict[str, Any] = {"path": source.path if files == found else _patterns(files, found, source)}
    if source.format is None and main >= {"c"} and main & {"_label_cost", "_outcomes"}:
        source, settings["format"] = source.model_copy(update={"format": "dsjson"}), "dsjson"

    frame = filtered(derived(read_source(spark, source, some), source.derive), source).drop(FILE)
    first = frame.limit(100).toArrow()
    require(len(first) > 0, f"the logs are empty: there are no rows in {', '.join(source.path)}")
    limit = max(100, min(_ROWS, 8 * _VALUES * len(first) // first.nbytes))
    table = frame.limit(limit).toArrow()
    partitions = {key for file in some for key in partition_values(file.url)}
    arrays = {name: table[name].combine_chunks() for name in table.column_names}
    return Sample(arrays, len(table), len(table) < limit and some == files, settings, partitions, others)


def _columns(file: File, source: Source) -> set[str]:
    kind, style = source.format or format_of(file.url), style_of(source, "logs")
    with reading(file.url):
        if kind == "parquet":
            with locate(file.url).open("rb") as opened:
                return set(map(fold, pq.read_schema(opened).names))
        if kind == "csv":
            return set(map(fold, next(csv_rows(file.url, style), ())))
        objects = json_objects(file.url, style) if kind else ()
        return next((set(map(fold, parse_object(line, number))) for number, line in objects), set())


def _patterns(files: list[File], found: list[File], source: Source) -> list[str]:
    """A glob, if an ending tells the logs from the rest; so that later files are read too."""
    ending = "." + files[0].name.partition(".")[2]
    if (
        len(source.path) == 1
        and locate(source.path[0]).is_dir()
        and files == [f for f in found if f.url.endswith(ending)]
    ):
        return [f"{source.path[0]}/**/*{ending}"]
    return [file.url for file in files]
