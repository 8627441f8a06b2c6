"""Ten nights with the default config. Each night's 20,000 episodes are logged by the champion of the night before.

python -m benchmarks.loop run [PROBLEM [SEED ...]] > nights.jsonl
python -m benchmarks.loop plot nights.jsonl docs/nights.png
"""

import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

import pipeline
from benchmarks import problems
from benchmarks.as_logs import gap_closed, served, write_logs
from pipeline.data.launch import Launch
from pipeline.data.spark import spark_session

NIGHTS, EPISODES = 10, 20_000
# A title, the problem, and how far each night looks back.
PROBLEMS = {
    "sepsis": ("ICU-Sepsis", problems.sepsis, "5d"),
    "demo": ("The demo's notifications", problems.masked, "1d"),
}


def nights(world, window, seed, folder):
    closed, policy = gap_closed(world), world.logging
    for night in range(1, NIGHTS + 1):
        rows = replace(world, logging=policy).draw(EPISODES, 1000 * seed + night)
        day, first = f"2025-01-{night:02}", (1000 * seed + night) * EPISODES
        logs = write_logs(rows, folder / "logs" / f"{day}.parquet", first, time=day)
        logs |= {"path": str(folder / "logs"), "window": window}
        config = {"name": "loop", "output": folder / "out", "gamma": world.gamma, "seed": seed, "logs": logs}
        result = pipeline.run(config, ["train.workers=0", f"date={day}"])
        if result["champion"]:
            policy = served(world, result["champion"]["model"])
        yield {
            "night": night,
            "champion": closed(policy),
            "promoted": result["promoted"] and result["champion"]["candidate"],
            "candidates": {each["name"]: closed(served(world, each["model"])) for each in result["policies"]},
            "gains": {each["name"]: each["gain"] for each in result["policies"]},
            "outcome": result["outcome"],
            "seconds": result["seconds"],
        }


def run(problem=None, *seeds):
    with tempfile.TemporaryDirectory() as scratch, spark_session(Launch(Path(scratch, "spark.log"))):
        for name in [problem] if problem else PROBLEMS:
            for seed in map(int, seeds or range(3)):
                with tempfile.TemporaryDirectory() as folder:
                    for night in nights(PROBLEMS[name][1](), PROBLEMS[name][2], seed, Path(folder)):
                        print(json.dumps({"problem": name, "seed": seed, **night}), flush=True)


def plot(results, picture):
    found, figure = pd.read_json(results, lines=True), Figure(figsize=(8, 2.9), layout="constrained")
    for axes, (name, (title, *_)) in zip(figure.subplots(1, 2, sharey=True), PROBLEMS.items(), strict=True):
        for seed, series in found[found.problem == name].groupby("seed"):
            axes.plot([0, *series.night], [0, *series.champion], marker="o", markersize=3, label=f"seed {seed}")
        axes.set(title=title, xlabel="night", xticks=range(NIGHTS + 1), ylim=(-3, 100))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("champion's true value,\n% of the way to the best policy")
    figure.axes[0].legend(frameon=False, loc="upper left")
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    {"run": run, "plot": plot}[sys.argv[1]](*sys.argv[2:])
