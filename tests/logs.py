"""What the tests of preprocessing share."""

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.config import load_config
from pipeline.data.files import dataset_folder
from pipeline.schema import Rows
from pipeline.stages.preprocess import preprocess, stored_dataset
from tests.support import write_lines

MAPPING = {"episode": "e", "order": "t", "state": "s", "action": "a", "reward": "r", "terminal": "done"}
BANDIT = {"state": "s", "action": "a", "reward": "r"}


def config_for(folder, path, logs=None, base=MAPPING, **settings):
    """`path` may be a list of rows, or None for a table."""
    path = write_lines(folder / "logs.jsonl", path) if isinstance(path, list) else path
    source = {"path": str(path)} if path else {}
    return load_config(
        {"name": "test", "output": folder / "out", "logs": {**source, **base, **(logs or {})}} | settings
    )


def build(*arguments, **settings):
    config = config_for(*arguments, **settings)
    folder = dataset_folder(config)
    return stored_dataset(folder) or preprocess(config, folder)


def everything(dataset, extra=()):
    names = ["episode", "sequence_number", "ordinal", "time_diff", *extra]
    return Rows.join([dataset.read(part, names) for part in dataset.manifest.parts])


def step(e, t, **changes):
    return {"e": e, "t": t, "s": 0.5, "a": "x", "r": 1, "done": False} | changes


def write_parquet(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows) if isinstance(rows, list) else rows, path)
    return path
