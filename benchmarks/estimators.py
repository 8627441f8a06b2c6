"""The estimators beside their peers', and their speed.

python -m benchmarks.estimators obp|speed
"""

import sys
import time
from dataclasses import replace

import numpy as np
import pandas as pd

from benchmarks import problems
from benchmarks.peers import run_peer
from pipeline.evaluation.assess import assess
from pipeline.evaluation.bootstrap import Resamples
from pipeline.evaluation.estimators import Estimators
from pipeline.evaluation.verdict import Rules
from pipeline.evaluation.weights import Weights
from tests.support import page_of


def obp():
    """The Open Bandit logs, a random policy and a random reward model, given to both."""
    logs, random = pd.read_csv(problems.DATA / "open_bandit" / "bts" / "men.csv.gz"), np.random.default_rng(0)
    policy, model = random.dirichlet(np.ones(34), len(logs)), random.uniform(0, 0.02, (len(logs), 34))
    action, reward, propensity = (logs[name].to_numpy() for name in ("item_id", "click", "propensity_score"))
    taken = np.arange(len(logs)), action
    columns = zip(reward, policy[taken] / propensity, model[taken], (policy * model).sum(1), strict=True)
    page = page_of(
        [
            dict(zip(("reward", "ratio", "q_logged", "state_value"), np.array(row)[:, None], strict=True))
            for row in columns
        ]
    )
    ours = Estimators(Weights(page, Resamples(page.user))).all()
    given = {
        "reward": reward,
        "action": action,
        "pscore": propensity,
        "action_dist": policy[..., None],
        "estimated_rewards_by_reg_model": model[..., None],
    }
    for name, theirs in run_peer("obp", "", given).items():
        print(f"{name}: {ours[name][0]:.12f} here, {theirs:.12f} in obp, {abs(ours[name][0] / theirs - 1):.0e} apart")


def speed(rows=1_000_000):
    random = np.random.default_rng(0)
    for length in (1, 10, 200, 20_000):
        step, template = (np.arange(rows) % length, page_of([{"reward": [0], "ratio": [1]}])[np.zeros(rows, int)])
        noise = {name: random.normal(size=(rows, 1)) for name in ("reward", "q", "v", "model_reward", "policy_reward")}
        shape = {
            "episode": np.arange(rows) // length,
            "user": np.arange(rows) // length,
            "sequence_number": step,
            "discount": 0.99 * (step < length - 1),
        }
        logged = replace(template, **noise, **shape)
        pages = {
            "new": replace(logged, probability=logged.propensity * random.uniform(0.5, 1.5, rows)),
            "logged": logged,
        }
        start = time.perf_counter()
        assess({name: page.sort().compute_values().validate() for name, page in pages.items()}, ["reward"], Rules())
        print(
            f"{rows:,} rows in episodes of {length}: {time.perf_counter() - start:.1f} "
            "s for a policy and the incumbent",
            flush=True,
        )


if __name__ == "__main__":
    {"obp": obp, "speed": speed}[sys.argv[1]]()
