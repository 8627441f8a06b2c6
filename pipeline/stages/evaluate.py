"""A dataset and some policies to the held-out sample that judges them."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from pipeline.config import Config
from pipeline.config.learning import Policy
from pipeline.config.section import seconds
from pipeline.data.reader import Dataset
from pipeline.errors import InputError, require, suggestion
from pipeline.evaluation.sample import Sample, into_windows
from pipeline.export.model import Model, in_scaled_units
from pipeline.schema import Array, Ending, Layout, Manifest, Rows, policy_column
from pipeline.serving.values import text
from pipeline.stages.plan import discounting
from pipeline.stages.provenance import provenance
from pipeline.training.pool import bytes_per_row

CHAMPION = "champion"
PolicyFunction = Callable[[Rows, Layout], Array]
_FLAT = 1e3  # A Gaussian this many times as wide as its bounds is uniform.


def reference_policies(config: Config, layout: Layout, models: Mapping[str, Model]) -> dict[str, PolicyFunction]:
    """`evaluate.policies`. Raises at once if one does not fit the logs."""
    functions: dict[str, PolicyFunction] = {}
    for policy in config.evaluate.policies:
        if policy.model:
            models[policy.name].check_fits(layout, policy.name)
            functions[policy.name] = models[policy.name].policy
        elif policy.column:
            functions[policy.name] = partial(
                _from_column, policy.column, policy_column(config.policy_columns.index(policy.column))
            )
        elif layout.kind == "continuous":
            functions[policy.name] = partial(_everywhere, _gaussian(policy, layout))
        else:
            functions[policy.name] = partial(_fixed_choice, None if policy.uniform else _position(policy, layout))
    return functions


def unseen_share(config: Config, models: Mapping[str, Model]) -> tuple[float, list[str]]:
    """Episodes whose draw is below this trained none of the models. Also returns what the user should know."""
    now, share, notes = provenance(config), config.holdout, []
    for name, model in models.items():
        then = model.description
        same_files = not set(now["log_files"]).isdisjoint(then["log_files"])
        # A promotion must not hang on recognising files, which may have been moved or compacted.
        if same_files or (name == CHAMPION and config.holdout < 1):
            share = min(share, then["holdout"])
        if same_files and now["split_by"] != then["split_by"]:
            problem = (
                f"{name} was trained on these logs when other settings identified their "
                "episodes, so it has seen some that are now held out"
            )
            require(
                name == CHAMPION, f"{problem}. Judge it on newer logs, or under the settings that it was trained with."
            )
            notes.append(f"The {problem}. That flatters it, and makes it harder to replace. Set logs.id to avoid this.")
    if share < config.holdout:
        notes.append(f"Only {share:.0%} of the episodes were used, since a model being judged was trained on the rest.")
    return share, notes


def load_sample(
    config: Config, dataset: Dataset, policies: Mapping[str, PolicyFunction], share: float, *, bare: bool = False
) -> Sample | None:
    """With `bare`, the same rows, without running the policies."""
    manifest, horizon = dataset.manifest, config.evaluate.horizon
    layout = manifest.layout
    extra = ["draw", *map(policy_column, range(len(config.policy_columns)))]
    extra += ["segment"] * bool(config.evaluate.segment) + ["continued"] * manifest.continued
    extra += columns_for_windows(config)
    room = config.train.pool_mb * 2**20 / (bytes_per_row(layout) + 8 * layout.choices * len(policies))
    rows = dataset.sample(heldout=True, max_rows=min(config.evaluate.max_rows, int(room)), extra=extra)
    if rows and share < manifest.holdout:
        rows = rows[rows.extra["draw"] < share]
    if rows and manifest.continued and not horizon:  # Their start states lie before the look-back window.
        rows = rows[~rows.extra["continued"]]
    if not rows:
        return None
    outputs = {name: policy(rows, layout) for name, policy in policies.items() if not bare}
    outputs = {name: _completed(output, rows) for name, output in outputs.items()}
    if any(output.ndim == 2 and output.shape[1] > layout.choices for output in outputs.values()):
        # Some model takes actions that the logs lack. Together, they are one more action that is never logged.
        layout = replace(layout, choices=layout.choices + 1)
        outputs = {
            n: np.pad(o, [(0, 0), (0, layout.choices - o.shape[1])]) if o.ndim == 2 else o for n, o in outputs.items()
        }
        shape = (len(rows), layout.choices)
        rows = replace(rows, allowed=np.ones(shape, bool), candidates=np.zeros((*shape, 0), np.float32))
    # As columns, they follow their rows into windows. A policy sees the frames from before its window.
    rows.extra.update({f"output {name}": output for name, output in outputs.items()})
    rows, layout = windowed(config, manifest, rows, layout)
    outputs = {name: rows.extra.pop(f"output {name}") for name in outputs}
    return Sample(rows, layout, discounting(config, dataset), outputs, config.seed) if rows else None


def columns_for_windows(config: Config) -> list[str]:
    """What `windowed` needs in `Rows.extra`."""
    return ["sequence_number"] * isinstance(config.evaluate.horizon, str)


def windowed(config: Config, manifest: Manifest, rows: Rows, layout: Layout) -> tuple[Rows, Layout]:
    """Cut to `evaluate.horizon`, if there is one."""
    horizon = config.evaluate.horizon
    if not horizon or not rows.acted.any():
        return rows, layout
    if isinstance(horizon, str):
        return into_windows(rows, layout, seconds(horizon), _observed_until(rows, manifest.end_time))
    return into_windows(rows, layout, horizon)


def _observed_until(rows: Rows, end_of_logs: float) -> Array:
    """A history is watched to the end of the logs, however quiet it falls, unless it is flagged truncated."""
    last = np.flatnonzero(rows.ending)[rows.episode]
    unwatched = rows.ending[last] == Ending.TRUNCATED
    return np.asarray(rows.time[last] + ~unwatched * (end_of_logs - rows.extra["sequence_number"][last] / 1e6))


def _completed(policy: Array, rows: Rows) -> Array:
    """Where a policy has no answer, as when its one action is not allowed, it picks among the allowed alike."""
    if policy.ndim == 2 and (silent := ~policy.any(1)).any():
        policy[silent] = rows.allowed[silent] / np.maximum(rows.allowed[silent].sum(1, keepdims=True), 1)
    return policy


def _fixed_choice(index: int | None, rows: Rows, layout: Layout) -> Array:
    return (rows.allowed & (np.arange(layout.choices) == index)).astype(np.float32)


def _position(policy: Policy, layout: Layout) -> int:
    known = layout.actions or tuple(map(str, range(layout.choices)))
    name = str(text(policy.constant))
    require(
        name in known,
        f"evaluate.policies: {policy.name!r} takes the action {name!r}, which the logs lack. {suggestion(name, known)}",
    )
    return known.index(name)


def _gaussian(policy: Policy, layout: Layout) -> Array:
    low, high, fields = np.array(layout.low), np.array(layout.high), layout.action_fields
    if policy.uniform:
        return np.array([(low + high) / 2, _FLAT * (high - low), low, high])
    given = policy.constant
    try:
        if isinstance(given, dict):
            given = [next(value for name, value in given.items() if field.answers_to(name)) for field in fields]
        mean = np.broadcast_to(np.array(given, float), low.shape)
    except (StopIteration, ValueError):
        names = ", ".join(field.name for field in fields)
        raise InputError(f"evaluate.policies: {policy.name!r} needs a number for each of {names}.") from None
    require(
        bool(((low <= mean) & (mean <= high)).all()),
        f"evaluate.policies: {policy.name!r} is outside the bounds {layout.low} to {layout.high}.",
    )
    return np.array([mean, policy.bandwidth * (high - low) / 2, low, high])


def _everywhere(gaussian: Array, rows: Rows, layout: Layout) -> Array:
    return np.repeat(in_scaled_units(gaussian[None], layout), len(rows), 0)


def _from_column(name: str, column: str, rows: Rows, layout: Layout) -> Array:
    values = rows.extra[column]
    if values.ndim == 1:
        rule = "the probability, or density, of the logged action"
        valid = np.isfinite(values) & (values >= 0) & ((values <= 1) | (layout.kind == "continuous"))
    else:
        rule = "probabilities that sum to 1 over the allowed actions"
        valid = (values >= 0).all(1) & (abs(values.sum(1) - 1) < 0.02) & (values.sum(1, where=~rows.allowed) < 1e-6)
    for row in np.flatnonzero(rows.acted & ~valid):
        count = (rows.acted & ~valid).sum()
        raise InputError(
            f"evaluate.policies: {name!r} must hold {rule}, but {count:,} "
            f"held-out rows do not, such as {values[row]!s:.100}."
        )
    if values.ndim == 1:
        return np.where(valid, values, 0.0)
    return np.asarray(values * valid[:, None] / np.where(valid, values.sum(1), 1)[:, None], np.float32)
