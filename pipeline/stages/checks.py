"""Whether tonight's logs are fit to learn from: fresh, and like those that the champion learned from."""

import datetime
import math
from fnmatch import fnmatchcase
from statistics import median
from typing import Any

import numpy as np

from pipeline.config import Config
from pipeline.config.section import seconds
from pipeline.data.reader import Dataset
from pipeline.errors import Blocked, InputError
from pipeline.export.model import Model
from pipeline.export.translation import translate
from pipeline.operations.shift import Profile, profile_of, shift, unseen
from pipeline.schema import Manifest, Rows
from pipeline.storage import read_record
from pipeline.training.pool import bytes_per_row

LEARNED_FROM = "learned_from.json"  # Beside a packaged policy's graph.
_EXTRA = ("ordinal", "draw", "day")
_MOST_ROWS, _MOST_BYTES = 60_000, 2**26


def describe_data(config: Config, dataset: Dataset) -> dict[str, Any]:
    """What later nights are compared with."""
    manifest, rows = dataset.manifest, _sample(dataset)
    starts, day = rows.extra["ordinal"] == 0, rows.extra["day"].astype(str)
    profiles = [
        profile_of(values, starts, day, categories=field.levels is not None)._asdict()
        for field, values in zip(manifest.layout.state, rows.state.T, strict=True)
    ]
    usual = manifest.days and [median(manifest.days.values()), _newest_volume(config, manifest)]
    return {"rows": manifest.counts["rows"], "rows_a_day": usual, "fields": profiles}


def check_logs(config: Config, dataset: Dataset, champion: Model | None) -> None:
    """Raises `Blocked`."""
    _check_age(config, dataset.manifest)
    if champion and config.train.candidates != [] and (then := read_record(champion.folder / LEARNED_FROM)):
        _check_volume(config, dataset.manifest, then)
        _check_features(config, dataset, champion, [Profile(**each) for each in then["fields"]])


def _days_to_settle(config: Config) -> int:
    """The newest decisions are left out until their outcomes are in."""
    outcomes = config.logs.outcomes
    return math.ceil(seconds(outcomes.wait) / 86_400) if outcomes and outcomes.wait else 0


def _check_age(config: Config, manifest: Manifest) -> None:
    if config.date and manifest.days and config.nightly.max_age is not None:
        newest = datetime.date.fromisoformat(max(manifest.days))
        if (config.date - newest).days > config.nightly.max_age + _days_to_settle(config):
            raise Blocked(
                f"The logs are stale: the newest usable rows are from {newest}, and this run is for {config.date}. "
                "Run again when more have arrived, or raise nightly.max_age."
            )


def _newest_volume(config: Config, manifest: Manifest) -> int:
    """Where the newest day may not be over, the fuller of it and the one before."""
    today, days = datetime.datetime.now(datetime.UTC).date(), sorted(manifest.days)
    whole = config.date and days[-1] < str(today) and not _days_to_settle(config)
    return max(manifest.days[day] for day in days[-1 if whole else -2 :])


def _check_volume(config: Config, manifest: Manifest, then: dict[str, Any]) -> None:
    limit = config.nightly.max_volume_change or math.inf
    if manifest.days and then["rows_a_day"]:
        now, usual, where = _newest_volume(config, manifest), then["rows_a_day"], " a day"
        changed = now * limit < min(usual) or now > limit * max(usual)
    else:  # Without days, growth is what logs do.
        now, usual, where = manifest.counts["rows"], [then["rows"]], ""
        changed = now * limit < then["rows"]
    if changed:
        raise Blocked(
            f"The volume of the logs has shifted: they have {now:,} rows{where}, and the champion's had "
            f"{usual[0]:,.0f}. If that is expected, raise nightly.max_volume_change."
        )


def _check_features(config: Config, dataset: Dataset, champion: Model, profiles: list[Profile]) -> None:
    limits, layout = config.nightly, dataset.manifest.layout
    samples = {"": _sample(dataset)}
    if newest := dataset.newest(_most_rows(dataset), _EXTRA):  # One bad day would be lost in a long window.
        samples[f" on {max(dataset.manifest.days)}"] = newest
    found, spared = {}, [*limits.may_shift, *champion.absent_features(layout)]
    for when, rows in samples.items():
        state = translate(rows.state, layout.state, champion.layout.state)
        starts, episodes = rows.extra["ordinal"] == 0, len(np.unique(rows.extra["draw"]))
        for field, profile, values in zip(champion.layout.state, profiles, state.T, strict=True):
            if profile.by_day or any(name == field.name or fnmatchcase(field.name, name) for name in spared):
                continue
            if (share := unseen(profile, values, episodes)) > (limits.max_unseen or 1):
                found[field.name] = f"{field.name} (at least {share:.0%} of its values{when} are unlike any there)"
            elif (share := shift(profile, values[starts])) > (limits.max_shift or 1):
                found[field.name] = f"{field.name} (at least {share:.0%} of its distribution{when} has moved)"
    if found:
        raise Blocked(
            f"Features have shifted from the champion's data: {', '.join([*found.values()][:5])}"
            f"{f' and {len(found) - 5} more' * (len(found) > 5)}. If that is expected, name them in nightly.may_shift."
        )


def _most_rows(dataset: Dataset) -> int:
    return max(1, min(_MOST_ROWS, int(_MOST_BYTES / bytes_per_row(dataset.manifest.layout))))


def _sample(dataset: Dataset) -> Rows:
    rows = dataset.sample(heldout=False, max_rows=_most_rows(dataset), extra=_EXTRA)
    if not rows:
        raise InputError("no episode is left to train on. Log more episodes, or lower evaluate.holdout.")
    return rows
