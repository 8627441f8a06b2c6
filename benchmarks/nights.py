"""What one more day costs, beside a rebuild: python -m benchmarks.nights [--days 30] [--rows 200000]"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.machine import CONFIG, policyloop, write_logs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=30)
    parser.add_argument("--rows", type=int, default=200_000, help="a day, of 64 features")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, rows = Path(scratch), arguments.rows
        (folder / "config.yaml").write_text(CONFIG)

        def add(day):
            write_logs(folder / "logs" / f"{day:03d}.parquet", rows, day * rows, day)

        def preprocess():
            window = f"logs.window={arguments.days}d"
            return policyloop("preprocess", folder / "config.yaml", "logs.time=at", window)

        for day in range(arguments.days):
            add(day)
        results = {"every day": preprocess()}
        add(arguments.days)
        results |= {"one more day": preprocess(), "nothing new": preprocess()}
    print(f"{arguments.days} days of {rows:,} rows\n{'':16}{'seconds':>10}{'CPU seconds':>14}")
    for name, run in results.items():
        print(f"{name:16}{run.seconds:10.1f}{run.cpu.total():14.1f}")


if __name__ == "__main__":
    main()
