"""Text files as rows of cells or as JSON objects, for logs and requests alike."""

import csv
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from typing import NamedTuple, TextIO

import fsspec
import pyarrow as pa

from pipeline.errors import InputError, PipelineError, require

MAX_LINE = 64 << 20
MAX_ARRAY = 256 << 20  # A JSON array is parsed whole.
_CODECS = {"gz": "gzip", "gzip": "gzip", "bz2": "bz2", "xz": "xz", "zst": "zstd", "lz4": "lz4"}
_FORMATS = {
    "parquet": ("parquet", "pq"),
    "json": ("json", "jsonl", "ndjson"),
    "csv": ("csv", "tsv"),
    "dsjson": ("dsjson",),
}
_FIRST_LINES = 50  # Where a header is looked for.


class Style(NamedTuple):
    """How a file is written, as far as the user has said."""

    encoding: str = "utf-8"
    separator: str | None = None
    header_line: int | None = None
    decimal: str | None = None
    remedy: str = "Save it as UTF-8."  # For text in another encoding.


def format_of(url: str) -> str | None:
    suffix = re.sub(rf"\.({'|'.join(_CODECS)})$", "", url.lower()).rpartition(".")[2]
    return next((name for name, suffixes in _FORMATS.items() if suffix in suffixes), None)


@contextmanager
def reading(url: str) -> Iterator[None]:
    """Names the file in any failure: each codec and each store has exceptions of its own."""
    try:
        yield
    except (PipelineError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"cannot read {url}: {error}") from None


def lines(url: str, style: Style) -> Iterator[str]:
    with reading(url), _opened(url, style) as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_LINE + 1), ""), 1):
            if len(line) > MAX_LINE:
                raise ValueError(f"line {number:,} is over {MAX_LINE >> 20} MB long, the limit.")
            yield unicodedata.normalize("NFC", line)  # macOS writes accents apart from their letters.


@contextmanager
def _opened(url: str, style: Style) -> Iterator[TextIO]:
    system, path = fsspec.url_to_fs(url, use_listings_cache=False)
    codec = _CODECS.get(url.lower().rpartition(".")[2])
    encoding = "utf-8-sig" if style.encoding == "utf-8" else style.encoding
    try:
        with system.open(path, "rt", compression=codec, encoding=encoding) as file:
            yield file
    except UnicodeError:
        raise ValueError(f"it is not {style.encoding} text. {style.remedy}") from None


if "zstd" not in fsspec.available_compressions():
    fsspec.compression.register_compression("zstd", lambda file, mode: pa.CompressedInputStream(file, "zstd"), [])


def json_objects(url: str, style: Style) -> Iterator[tuple[int, str]]:
    """Each line with its number, or each item of an array. Lines are checked only as far as Spark would not."""
    with reading(url):
        with _opened(url, style) as file:
            start = file.read(4096)
            if start.lstrip().startswith("["):
                yield from _items(start + file.read(MAX_ARRAY))
                return
        for number, line in enumerate(map(str.strip, lines(url, style)), 1):
            # Spark reads the first of two objects on a line, and drops the second without a word.
            if line and (line[0] != "{" or line[-1] != "}" or "}{" in line or "} {" in line):
                parse_object(line, number)
            if line:
                yield number, line


def _items(text: str) -> Iterator[tuple[int, str]]:
    if len(text) > MAX_ARRAY:
        raise ValueError(f"it is one JSON array of over {MAX_ARRAY >> 20} MB, the limit. Write one object a line.")
    for number, item in enumerate(json.loads(unicodedata.normalize("NFC", text)), 1):
        if not isinstance(item, dict):
            raise ValueError(f"item {number:,} is not a JSON object.")
        yield number, json.dumps(item)


def parse_object(line: str, number: int) -> dict[str, object]:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {number:,} is not JSON ({error.msg}): {line:.60}") from None
    if not isinstance(record, dict):
        raise ValueError(f"line {number:,} is not a JSON object: {line:.60}")
    return record


def csv_rows(url: str, style: Style) -> Iterator[list[str]]:
    """The header, and then each row, with as many cells. A column with no name is `_c` and its position."""
    csv.field_size_limit(MAX_LINE)
    with reading(url):
        text = islice(lines(url, style), (style.header_line or 1) - 1, None)
        first = list(islice(text, _FIRST_LINES))
        separator = style.separator or max(",;\t|", key=lambda mark: _regularity(_split(first, mark)))
        usual = _regularity(_split(first, separator))[1]
        most = max((_filled(row) for row in _split(first, separator) if len(row) == usual), default=0)
        reader = _split(chain(first, text, ["\n"]), separator)
        # Titles and export details have fewer cells than the table has.
        header = next((row for row in reader if style.header_line or _filled(row) >= max(1, 0.75 * most)), None)
        if header is None:
            return
        width = len(header)
        yield [name.strip() or f"_c{index}" for index, name in enumerate(header)]
        row = header
        for row in reader:
            if row == header or not ((row and row[0].strip()) or "".join(row).strip()):
                continue
            if len(row) != width:
                line = reader.line_num + (style.header_line or 1) - 1  # type: ignore[attr-defined]
                require(
                    not "".join(row[width:] + header[len(row) :]).strip(),
                    f"cannot read {url}: line {line:,} has {len(row)} cells, but the header has {width}. "
                    f"If the header is not {separator.join(header)!r:.60}, set header_line or separator.",
                )
                row = (row + [""] * width)[:width]
            yield row
        if row:  # The empty line that was added above has gone into a cell, as have all since the quote.
            raise ValueError(f"a quote is never closed: {separator.join(row)!r:.60}")


def _split(text: Iterable[str], separator: str) -> Iterator[list[str]]:
    return csv.reader(text, delimiter=separator, skipinitialspace=separator != " ")


def _regularity(rows: Iterable[list[str]]) -> tuple[int, int]:
    """How many rows share a number of cells, and that number."""
    return max(((count, width) for width, count in Counter(map(len, rows)).items() if width > 1), default=(0, 0))


def _filled(row: list[str]) -> int:
    """pandas gives its index column no name, so a first cell counts whenever a later one does."""
    later = sum(bool(cell.strip()) for cell in row[1:])
    return later + bool(later or (row and row[0].strip()))
