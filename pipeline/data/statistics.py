"""Fitting a layout's features on a bounded sample of the training split."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import PurePosixPath
from typing import cast

import numpy as np

from pipeline.config.logs import Features
from pipeline.core.feature_fit import MIN_VALUES, fit_feature
from pipeline.data.arrays import transposed
from pipeline.data.fields import declared_type
from pipeline.data.reader import Dataset
from pipeline.schema import UNSEEN, Array, Feature, FeatureType, Field, Manifest, Part

_SEARCH = 10  # A sparse feature's values are sought in up to this many times `features.sample` rows.
_MOST_VALUES = 1 << 25  # Of all features together, so that thousands of them get smaller samples.


def with_features(dataset: Dataset, settings: Features) -> Manifest:
    layout = dataset.manifest.layout
    state, left_out = _fit(layout.state, *_sample(dataset, "state", layout.state, settings), settings)
    described: tuple[Feature, ...] = ()
    also_left_out: tuple[str, ...] = ()
    fields = layout.action_fields
    if layout.kind == "parametric":
        described, also_left_out = _fit(fields, *_sample(dataset, "candidates", fields, settings), settings)
    elif layout.items:  # The table is all there is to know of them, however small.
        table = np.array(layout.items, float).T
        samples = [values[~np.isnan(values)] for values in table]
        described, also_left_out = _fit(fields, samples, np.isnan(table).any(1), settings, fewest=1)
    layout = replace(layout, state_features=state, action_features=described)
    return replace(dataset.manifest, layout=layout, left_out=left_out + also_left_out)


def _sample(dataset: Dataset, column: str, fields: Sequence[Field], settings: Features) -> tuple[list[Array], Array]:
    """Each field's present values, and whether it was ever missing. Each segment gives its share, from its start."""
    parts = dataset.manifest.split(heldout=False) or dataset.manifest.parts
    segments: dict[PurePosixPath, list[Part]] = {}
    for part in parts if fields else ():
        segments.setdefault(PurePosixPath(part.name).parent, []).append(part)
    share = min(settings.sample, _MOST_VALUES // max(1, len(fields))) / sum(part.rows for part in parts)
    pieces: list[list[Array]] = [[np.empty(0, np.float32)] for _ in fields]
    missing = np.zeros(len(fields), bool)
    for _, own in sorted(segments.items()):
        quota = math.ceil(share * sum(part.rows for part in own))
        wanted, searched = np.full(len(fields), quota), 0
        for values in _blocks(dataset, own, column, len(fields), quota):
            present = ~np.isnan(values)
            missing |= ~present.all(1)
            for index in np.flatnonzero((wanted > 0) & present.any(1)):
                pieces[index].append(values[index, present[index]][: wanted[index]].copy())
                wanted[index] -= len(pieces[index][-1])
            searched += values.shape[1]
            if not wanted.any() or searched >= _SEARCH * max(quota, settings.sample // len(segments)):
                break
    return [np.concatenate(each) for each in pieces], missing


def _blocks(dataset: Dataset, parts: Sequence[Part], column: str, width: int, at_once: int) -> Iterator[Array]:
    for part in parts:
        for found in dataset.first_rows(part, [column, "allowed"] if column == "candidates" else [column], at_once):
            values = found[column].reshape(-1, width)
            yield transposed(values[found["allowed"].ravel()] if column == "candidates" else values)


def _fit(
    fields: Sequence[Field], samples: Sequence[Array], missing: Array, settings: Features, fewest: int = MIN_VALUES
) -> tuple[tuple[Feature, ...], tuple[str, ...]]:
    """Also returns the names of the fields that were left out."""
    features, left_out = [], []
    for index, (field, sample) in enumerate(zip(fields, samples, strict=True)):
        declared = "binary" if field.member else declared_type(field, settings.types)
        if field.levels is not None:
            declared, sample = "enum", sample[sample != UNSEEN]
        if len(sample) < fewest:
            left_out.append(field.name)
            continue
        shaped = len(sample) >= MIN_VALUES  # Fewer values show no shape.
        feature = fit_feature(
            index,
            sample,
            cast(FeatureType | None, declared),
            boxcox=settings.boxcox and shaped,
            quantile=settings.quantile and shaped,
            max_categories=settings.max_categories,
        )
        features.append(replace(feature, presence=settings.presence and bool(missing[index]) and not field.member))
    return tuple(features), tuple(left_out)
