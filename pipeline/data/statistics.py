"""Fitting a layout's features on a bounded sample of the training split."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from pipeline.config.logs import Features
from pipeline.core.feature_fit import MIN_VALUES, fit_feature
from pipeline.data.fields import declared_type
from pipeline.data.reader import Dataset
from pipeline.schema import UNSEEN, Array, Feature, FeatureType, Field, Layout, Manifest

_SEARCH = 10  # A sparse feature's values are sought in up to this many times `features.sample` rows.


def with_features(dataset: Dataset, settings: Features) -> Manifest:
    manifest = dataset.manifest
    layout = manifest.layout
    state, left_out = _fit(dataset, "state", layout.state, settings)
    layout = replace(layout, state_features=state)
    if layout.kind == "parametric":
        described, also_left_out = _fit(dataset, "candidates", layout.action_fields, settings)
        layout, left_out = replace(layout, action_features=described), left_out + also_left_out
    if layout.items:
        layout = replace(layout, action_features=_fit_items(layout, settings))
    return replace(manifest, layout=layout, left_out=left_out)


def _fit_items(layout: Layout, settings: Features) -> tuple[Feature, ...]:
    features = []
    for index, (field, values) in enumerate(zip(layout.action_fields, np.array(layout.items, float).T, strict=True)):
        if len(present := values[~np.isnan(values)]):
            declared = "enum" if field.levels else declared_type(field, settings.types)
            plain = len(present) < MIN_VALUES
            feature = fit_feature(
                index, present, cast(FeatureType | None, declared), boxcox=not plain, quantile=not plain
            )
            features.append(replace(feature, presence=settings.presence and len(present) < len(values)))
    return tuple(features)


def _fit(
    dataset: Dataset, column: str, fields: Sequence[Field], settings: Features
) -> tuple[tuple[Feature, ...], tuple[str, ...]]:
    """Also returns the names of the fields that were left out."""
    samples: list[Array] = [np.empty(0, np.float32) for _ in fields]
    missing, searched = np.zeros(len(fields), bool), 0
    for part in dataset.manifest.split(heldout=False) or dataset.manifest.parts:
        if searched >= _SEARCH * settings.sample or all(len(s) == settings.sample for s in samples):
            break
        found = dataset.columns(part, [column, "allowed"] if column == "candidates" else [column])
        values = found[column].reshape(-1, len(fields))
        values = values[found["allowed"].ravel()] if column == "candidates" else values
        for index, series in enumerate(np.ascontiguousarray(values.T)):
            present = series[~np.isnan(series)]
            missing[index] |= len(present) < len(series)
            samples[index] = np.append(samples[index], present[: settings.sample - len(samples[index])])
        searched += part.rows

    features, left_out = [], []
    options = settings.model_dump(include={"boxcox", "quantile", "max_categories"})
    for index, (field, sample) in enumerate(zip(fields, samples, strict=True)):
        declared = declared_type(field, settings.types)
        if field.levels is not None:
            declared, sample = "enum", sample[sample != UNSEEN]
        if len(sample) < MIN_VALUES:
            left_out.append(field.name)
            continue
        feature = fit_feature(index, sample, cast(FeatureType | None, declared), **options)
        features.append(replace(feature, presence=settings.presence and bool(missing[index])))
    return tuple(features), tuple(left_out)
