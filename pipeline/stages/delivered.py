"""Did it deliver? Each champion's realised return, from a bounded sample. This runs on a worker."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pipeline.config import Config
from pipeline.core.transitions import is_last, transitions
from pipeline.data.reader import Dataset
from pipeline.operations.delivery import Steps, realised_return
from pipeline.schema import Rows
from pipeline.stages.evaluate import columns_for_windows, windowed
from pipeline.stages.plan import discounting, pool_rows


def measure(config: Config, dataset: Dataset, spellings: Mapping[int, list[str]]) -> dict[str, Any]:
    """By version. `spellings` are what `logs.policy` may hold for each."""
    manifest, terms = dataset.manifest, discounting(config, dataset)
    extra = ["made_by", *columns_for_windows(config), *["continued"] * manifest.continued]
    most = min(config.evaluate.max_rows, pool_rows(config, dataset)) // 2
    # A champion acted before these logs existed, so the training episodes are as good a witness as the others.
    samples = (dataset.sample(heldout=heldout, max_rows=most, extra=extra) for heldout in (True, False))
    rows = Rows.join([*filter(None, samples)])
    if manifest.continued and not config.evaluate.horizon:  # Their starts lie before the look-back window.
        rows = rows[~rows.extra["continued"]]
    rows, _ = windowed(config, manifest, rows, manifest.layout)
    if not rows.starts_transition.any():
        return {}
    moves = transitions(rows, terms)
    episode, time = rows.episode[moves.row], rows.time[moves.row]
    first = np.roll(is_last(episode), 1)
    start = np.flatnonzero(first)[np.cumsum(first) - 1]
    steps = Steps(
        step=np.arange(len(start)) - start,
        reward=moves.outcome[:, 0],
        discount=moves.discount,
        weight=terms.gamma ** ((time - time[start]) / (terms.time_unit or np.inf)),
        user=rows.extra.get("user", rows.episode)[moves.row],
    )
    found = {}
    for version, names in spellings.items():
        others = np.cumsum(~np.isin(rows.extra["made_by"][moves.row], names))
        own = others == np.append(0, others)[start]  # Up to its episode's first decision by another policy.
        if realised := realised_return(Steps(*(column[own] for column in steps)), config.promote.confidence):
            found[str(version)] = realised
    return found
