"""A file of requests, as records."""

import io
import json
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow.parquet as pq

from pipeline.errors import InputError, require
from pipeline.text_files import open_text, separator


def read_requests(path: Path) -> list[dict[str, Any]]:
    """Parquet or CSV by the file's name; otherwise JSON lines. Text may be gzipped."""
    require(path.exists(), f"there is no file of requests at {path}")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".parquet", ".pq"):
        try:
            return list(pq.read_table(path).to_pylist())
        except (ValueError, OSError) as error:
            raise InputError(f"cannot read {path}: {error}") from None
    with open_text(path) as file:
        return _from_csv(file.read()) if suffix in (".csv", ".tsv") else _from_json(file.read())


def _from_csv(text: str) -> list[dict[str, Any]]:
    between = separator(text.partition("\n")[0])
    cells = pd.read_csv(
        io.StringIO(text), sep=between, dtype=str, keep_default_na=False, skipinitialspace=True, index_col=False
    )
    cells = cells.rename(columns=str.strip).map(str.strip)
    if between != ",":
        cells = cells.replace(r"^([+-]?\d+),(\d+([eE][+-]?\d+)?)$", r"\1.\2", regex=True)
    return list(cells[(cells != "").any(axis=1)].to_dict("records"))


def _from_json(text: str) -> list[dict[str, Any]]:
    if text.lstrip().startswith("["):
        records = json.loads(text)
    else:
        records = []
        for number, line in enumerate(text.split("\n"), 1):
            try:
                records += [json.loads(line)] if line.strip() else []
            except json.JSONDecodeError as error:
                raise ValueError(f"line {number} is not JSON ({error.msg})") from None
    require(all(isinstance(record, dict) for record in records), "each request must be a JSON object")
    return list(records)
