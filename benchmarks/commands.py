"""How long the commands keep someone waiting, on little data: python -m benchmarks.commands"""

import tempfile
from pathlib import Path

import pandas as pd

from benchmarks.machine import CONFIG, policyloop, write_logs


def timed(name, *arguments, **options):
    run = policyloop(*arguments, **options)
    print(f"{name:32}{run.seconds:6.2f} s", flush=True)
    return run


def main():
    with tempfile.TemporaryDirectory() as scratch:
        config, logs = Path(scratch, "config.yaml"), Path(scratch, "logs", "a.parquet")
        config.write_text(CONFIG)
        write_logs(logs, 1000, features=8)
        timed("--help", "--help")
        timed("a config error", "run", config, "train.step=1", status=2)
        timed("init", "init", logs)
        model = timed("run, on 1,000 rows", "run", config, "--json").result["policies"][0]["model"]
        timed("the same again", "run", config)
        timed("the same afresh, without Ray", "run", config, "train.workers=0", "output=other")
        timed("status", "status", config)
        states, requests = pd.read_parquet(logs)[["state"]], Path(scratch, "requests.jsonl")
        for count in (1, 100):
            pd.concat([states] * count).to_json(requests, orient="records", lines=True)
            timed(f"predict, for {1000 * count:,} requests", "predict", model, requests)


if __name__ == "__main__":
    main()
