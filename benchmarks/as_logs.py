"""A problem's episodes as a user's log file and config, and the true value of the model that a run makes of them."""

from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.problems import Tabular
from pipeline.schema import Ending
from pipeline.serving.decider import Decider, policy_folder


def requests(rows):
    columns = {"state": rows.state.tolist()}
    if rows.candidates.size:
        columns["allowed"] = [
            each[allowed].tolist() for each, allowed in zip(rows.candidates, rows.allowed, strict=True)
        ]
    elif not rows.allowed.all():
        columns["allowed"] = [np.flatnonzero(allowed).tolist() for allowed in rows.allowed]
    return pd.DataFrame(columns)


def write_logs(rows, path, first_episode=0, **constants):
    """Returns the `logs` section that reads them."""
    frame = requests(rows).assign(
        episode=first_episode + rows.episode,
        step=rows.time.astype(int),
        action=rows.action.tolist(),
        propensity=rows.propensity,
        reward=rows.outcome[:, 0],
        terminal=rows.ending == Ending.TERMINAL,
        truncated=rows.ending == Ending.TRUNCATED,
        **constants,
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    frame.to_parquet(path)
    bounds = {"action_bounds": [-1, 1]} if rows.action.ndim == 2 else {}
    return {"path": str(path), "order": "step", **bounds, **{name: name for name in frame if name != "step"}}


def served(world, model):
    """The model's policy, in the form that `world.value` takes."""
    decider = Decider(policy_folder(Path(model)), threads=1)
    if not isinstance(world, Tabular):
        return lambda state: decider.run(state=state)[0].astype(np.float32)
    table = np.zeros(world.reward.shape)
    decisions = decider.decide(requests(world.states(np.arange(len(table)))).to_dict("records"))
    for row, shares in zip(table, (decision["probabilities"] for decision in decisions), strict=True):
        for action, share in shares.items() if isinstance(shares, dict) else enumerate(shares):
            row[int(action)] = share
    return table


def gap_closed(world):
    """A function from a policy to its share of the distance from the logging policy to the best known one."""
    low, high = world.value(world.logging), world.value(world.best())
    return lambda policy: round(100 * (world.value(policy) - low) / (high - low), 1)
