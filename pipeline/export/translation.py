"""Stored values, from the fields of one layout to those of another."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from pipeline.export.serving import text
from pipeline.schema import UNSEEN, Array, Field


def translate(values: Array, stored: Sequence[Field], wanted: Sequence[Field]) -> Array:
    """[..., len(wanted)] from [..., len(stored)], matching fields by path and texts by spelling."""
    position = {field.path: index for index, field in enumerate(stored)}
    result = np.full((*values.shape[:-1], len(wanted)), np.nan, np.float32)
    for index, field in enumerate(wanted):
        if field.path not in position:
            continue
        column, levels = values[..., position[field.path]], stored[position[field.path]].levels
        if levels != field.levels:
            present = ~np.isnan(column)
            distinct, inverse = np.unique(column[present], return_inverse=True)
            texts = [text(x) if levels is None else levels[int(x)] if x != UNSEEN else None for x in distinct]
            column = column.copy()
            column[present] = np.array(_encode(texts, field), np.float32)[inverse]
        result[..., index] = column
    return result


def _encode(texts: list[str | None], field: Field) -> Array:
    if field.levels is None:
        return np.asarray(pd.to_numeric(texts, errors="coerce"))
    return np.asarray(pd.Index(field.levels).get_indexer(texts))
