"""Logs to a dataset, and a dataset to batches, beside the plain use of Spark, Petastorm and pyarrow.

python -m benchmarks.data_rate [--rows 1000000] [--only parquet|text|read]
"""

import argparse
import json
import shutil
import sys
import tempfile
import time
import warnings
from collections import deque
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.machine import CONFIG, policyloop, watched, write_logs
from pipeline.data import launch
from pipeline.processes import environment

BATCH = 1024

# Each row is paired with the next by a join, and nothing is checked or measured.
SELF_JOIN = """
import json, sys
from pyspark.sql import SparkSession, Window, functions as F
logs, kind, joined, settings = sys.argv[1:]
spark = SparkSession.builder.master("local[*]").config(map=json.loads(settings)).getOrCreate()
rows = spark.read.load(logs, kind, header=True, inferSchema=True)
rows = rows.withColumn("rank", F.row_number().over(Window.partitionBy("episode").orderBy("step")))
ahead = [f"{name} AS next_{name}" for name in rows.columns if name.startswith(("state", "action"))]
following = rows.selectExpr("episode", "rank - 1 AS rank", *ahead)
rows.join(following, ["episode", "rank"], "left").write.mode("overwrite").parquet(joined)
"""


def self_join(folder, kind):
    """It gets the tuning that we give our own Spark, and keeps to loopback as ours does."""
    java = f"{launch.JAVA_OPTIONS} {launch.PATIENT_COMPILER} {launch.without_name_server(folder)}"
    settings = launch.ON_ONE_MACHINE | {"spark.driver.memory": "4g", "spark.driver.extraJavaOptions": java}
    settings |= {"spark.ui.enabled": "false", "spark.ui.showConsoleProgress": "false"}
    with environment(**launch.ON_LOOPBACK):
        return watched("-c", SELF_JOIN, folder / kind, kind, folder / "joined", json.dumps(settings))


def compare_preprocessing(folder, kind, turns, *overrides):
    """From a cold start. We take turns with the self-join, and each figure is the median."""
    found = []
    for _ in range(turns):
        shutil.rmtree(folder / "runs", ignore_errors=True)
        ours = policyloop("preprocess", folder / "config.yaml", f"logs.path={kind}", *overrides)
        theirs = self_join(folder, kind)
        found.append([(run.seconds, run.cpu.total()) for run in (ours, theirs)])
    (seconds, cpu), (their_seconds, their_cpu) = np.median(found, 0)
    ratios = np.sort([theirs[0] / ours[0] for ours, theirs in found]).round(2)
    print(
        f"{kind}: {seconds:.1f} s ({cpu:.0f} CPU); a bare self-join {their_seconds:.1f} ({their_cpu:.0f}); {ratios}x",
        flush=True,
    )


def compare_text(folder, rows):
    """One file, with 16 features as columns."""
    write_logs(folder / "narrow.parquet", rows, features=16)
    table = pd.read_parquet(folder / "narrow.parquet").drop(columns="at")
    table = table.join(pd.DataFrame(np.stack(table.pop("state")).astype(float)).add_prefix("state")).round(5)
    for kind, write in {"csv": table.to_csv, "json": partial(table.to_json, orient="records", lines=True)}.items():
        (folder / kind).mkdir()
        write(folder / kind / f"a.{kind}", index=False)
        compare_preprocessing(folder, kind, 1, "logs.state=state*")


def compare_reading(folder):
    import pyarrow as pa
    import pyarrow.parquet as pq
    import torch
    from petastorm import make_batch_reader
    from petastorm.pytorch import BatchedDataLoader

    from pipeline.config import load_config
    from pipeline.core.transitions import Discounting
    from pipeline.data.files import dataset_folder
    from pipeline.stages.preprocess import preprocess, stored_dataset
    from pipeline.training.pool import Pool, describe
    from pipeline.training.samplers import TransitionSampler
    from pipeline.training.shard import Shard

    torch.set_num_threads(1)
    pa.set_cpu_count(1)
    config = load_config(folder / "config.yaml", ["logs.path=parquet"])
    dataset = stored_dataset(dataset_folder(config)) or preprocess(config, dataset_folder(config))
    parts, names = dataset.manifest.parts, ["state", "action", "reward", "propensity", "ending"]
    layout, discounting = dataset.manifest.layout, Discounting(0.99)
    problem = describe(layout, dataset.read(parts[0]), discounting)

    # The plain way to give a loader next states is to store them.
    timeline, both, (mean, std) = folder / "timeline", ("state", "next_state"), torch.ones(2, len(layout.state))
    timeline.mkdir(exist_ok=True)
    for part in parts:
        table = pq.read_table(dataset.folder / part.name, columns=names)
        following = table["state"].take(np.roll(np.arange(part.rows), -1))
        pq.write_table(table.append_column("next_state", following), timeline / part.name, use_dictionary=False)

    def read():
        for part in parts:
            dataset.read(part)

    def batches():
        """As a worker makes them: checksummed, normalised, shuffled, and with their next states."""
        rows, use = Shard(parts, dataset.read, rank=0, workers=1, pool_rows=10**9, seed=0).load(0)
        sampler = TransitionSampler(Pool(rows, layout, problem, torch.device("cpu"), use), discounting)
        for index in torch.randint(sampler.size, (-(-sampler.size // BATCH), BATCH)).split(10):
            deque(sampler.batches(index, torch.empty(*index.shape, 0)), maxlen=0)

    def loader(url, names, prepared):
        reader = make_batch_reader(url, [f"^{name}$" for name in names], workers_count=1)
        with BatchedDataLoader(reader, batch_size=BATCH, shuffling_queue_capacity=100_000) as batches:
            for batch in batches:
                [(batch[name] - mean) / std for name in prepared]

    def bare():
        for part in parts:
            table = pq.read_table(dataset.folder / part.name, columns=names, use_threads=False)
            table["state"].combine_chunks().flatten().to_numpy().reshape(part.rows, -1)

    contenders = {
        "bare pyarrow, in file order": bare,
        "Dataset.read, in file order": read,
        "training batches": batches,
        "BatchedDataLoader, the same": lambda: loader(f"file://{timeline}", [*names, "next_state"], both),
        "  with raw states alone": lambda: loader(dataset.url, names, ()),
    }
    print(f"\n{'':28}{'rows a CPU second':>24}")
    for name, run in contenders.items():
        seconds = []
        for _ in range(3):
            started = time.process_time()
            run()
            seconds.append(time.process_time() - started)
        print(f"{name:28}{dataset.manifest.counts['rows'] / min(seconds):24,.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--only", choices=["parquet", "text", "read"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        folder = Path(scratch)
        write_logs(folder / "parquet" / "a.parquet", arguments.rows)
        (folder / "config.yaml").write_text(CONFIG)
        if arguments.only in (None, "parquet"):
            compare_preprocessing(folder, "parquet", 3)
        if arguments.only in (None, "text"):
            compare_text(folder, arguments.rows)
        if arguments.only in (None, "read"):
            compare_reading(folder)


if __name__ == "__main__":
    sys.exit(main())
