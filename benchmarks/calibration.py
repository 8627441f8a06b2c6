"""Do the headline intervals hold the truth, and how large are the errors?

python -m benchmarks.calibration [--draws 40] [--first-seed 0] [PROBLEM ...]
"""

import argparse
import functools
from dataclasses import replace
from multiprocessing import get_context

import numpy as np
import pandas as pd

from benchmarks import problems
from pipeline.evaluation.judge import judge
from pipeline.evaluation.verdict import Rules

# Name: the problem, and the number of held-out episodes.
CASES = {
    "bandit": (problems.bandit, 4000),
    "parametric": (problems.parametric, 2000),
    "masked": (problems.masked, 2000),
    "cut_off": (problems.cut_off, 1500),
    "continuous": (problems.Steering, 2000),
    "sepsis": (problems.sepsis, 10_000),
    "no_propensities": (problems.masked, 2000),
    "not_markov": (problems.hidden_fatigue, 2000),
}


@functools.cache
def setup(case):
    problem = CASES[case][0]()
    policies = problem.policies()
    truth = {name: problem.value(policy) for name, policy in {**policies, "logged": problem.logging}.items()}
    return problem, policies, truth


def draw(case, seed):
    """One record per policy."""
    problem, policies, truth = setup(case)
    sample = problems.sample_of(problem, CASES[case][1], seed, policies)
    if case == "no_propensities":
        sample = replace(sample, rows=replace(sample.rows, propensity=np.full(len(sample.rows), np.nan)))
    judged = judge(lambda: sample, list(policies), ["reward"], Rules())
    records = []
    for name in policies:
        report, gain = judged["policies"][name], truth[name] - truth["logged"]
        errors = {
            k: (report["estimates"][k] or {"value": np.nan})["value"] - truth[name]
            for k in ("direct", "snips", "trajectory_snips", "wdr", "mdr")
        }
        records.append(
            {
                "problem": case,
                "policy": name,
                "covered": report["estimate"]["low"] <= truth[name] <= report["estimate"]["high"],
                "gain_covered": report["gain"]["low"] <= gain <= report["gain"]["high"],
                "half_width": (report["estimate"]["high"] - report["estimate"]["low"]) / 2,
                "by_mdr": report["estimator"] == "mdr",
                "converged": report["converged"],
                "fitted": judged["heldout"]["propensities"] == "fitted",
                "bias": report["estimate"]["value"] - truth[name],
                "headline": report["estimate"]["value"] - truth[name],
                **errors,
            }
        )
    return records


def summarize(records, by):
    groups = records.groupby(by, sort=False)
    errors = records.columns[records.columns.get_loc("headline") :]
    table = groups[list(records.columns[2:].difference(errors, sort=False))].mean()
    table.insert(0, "intervals", groups.size())
    return table.join(groups[list(errors)].agg(lambda e: np.sqrt((e**2).mean()))).round(4).to_string()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--draws", type=int, default=40)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--processes", type=int)
    args = parser.parse_args()
    every = []
    with get_context("spawn").Pool(args.processes) as pool:
        for case in args.cases:
            draws = pool.starmap(draw, [(case, args.first_seed + i) for i in range(args.draws)], chunksize=1)
            every.append(pd.DataFrame([record for records in draws for record in records]))
            print(summarize(every[-1], ["problem", "policy"]), flush=True)
    records = pd.concat(every)
    print("\nShares, and root mean square errors from `headline` on:")
    print(summarize(records, "problem"))
    print(f"{records.covered.sum()} of {len(records)} values and {records.gain_covered.sum()} gains are covered.")


if __name__ == "__main__":
    main()
