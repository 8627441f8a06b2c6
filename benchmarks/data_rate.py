"""Logs to a dataset, and a dataset to batches, beside the plain use of Spark, Petastorm and pyarrow.

python -m benchmarks.data_rate [--rows 1000000] [--only preprocess|read]
"""

import argparse
import sys
import tempfile
import time
import warnings
from collections import deque
from pathlib import Path

from benchmarks.machine import CONFIG, policyloop, watched, write_logs

BATCH = 1024

# Each row is paired with the next by a join, and nothing is checked or measured.
SELF_JOIN = """
import os, sys
from pyspark.sql import SparkSession, Window, functions as F
settings = {
    "spark.driver.memory": "4g", "spark.ui.enabled": "false", "spark.ui.showConsoleProgress": "false",
    "spark.sql.shuffle.partitions": 2 * os.cpu_count(), "spark.driver.extraJavaOptions": "-XX:+UseParallelGC",
    "spark.log.level": "ERROR",
}
spark = SparkSession.builder.master("local[*]").config(map=settings).getOrCreate()
rows = spark.read.parquet(sys.argv[1])
rows = rows.withColumn("rank", F.row_number().over(Window.partitionBy("episode").orderBy("step")))
following = rows.selectExpr("episode", "rank - 1 AS rank", "state AS next_state", "action AS next_action")
rows.join(following, ["episode", "rank"], "left").write.mode("overwrite").parquet(sys.argv[2])
"""


def compare_preprocessing(folder, rows):
    ours = policyloop("preprocess", folder / "config.yaml")
    theirs = watched("-c", SELF_JOIN, folder / "logs", folder / "joined")
    print(f"{rows:,} rows of 64 features, from a cold start\n{'':28}{'seconds':>10}{'CPU seconds':>14}")
    for name, run in {"policyloop preprocess": ours, "a bare self-join": theirs}.items():
        print(f"{name:28}{run.seconds:10.1f}{run.cpu.total():14.1f}")


def compare_reading(folder):
    import numpy as np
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
    config = load_config(folder / "config.yaml")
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
    parser.add_argument("--only", choices=["preprocess", "read"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        folder = Path(scratch)
        write_logs(folder / "logs" / "a.parquet", arguments.rows)
        (folder / "config.yaml").write_text(CONFIG)
        if arguments.only != "read":
            compare_preprocessing(folder, arguments.rows)
        if arguments.only != "preprocess":
            compare_reading(folder)


if __name__ == "__main__":
    sys.exit(main())
