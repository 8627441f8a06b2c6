"""Stored values, from the fields of one layout to those of another."""

from collections.abc import Sequence

import numpy as np

from pipeline.schema import UNSEEN, Array, Field, Layout
from pipeline.serving.values import number, text


def translate(values: Array, stored: Sequence[Field], wanted: Sequence[Field]) -> Array:
    """[..., len(wanted)] from [..., len(stored)], matching fields by path and texts by spelling."""
    if stored == wanted:
        return values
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
        return np.array([number(name, vars(field) | {"lenient": True}) for name in texts])
    codes = {text(name): code for code, name in enumerate(field.levels)}
    return np.array([codes.get(name, UNSEEN) for name in texts])


def translate_columns(found: dict[str, Array], stored: Layout, wanted: Layout) -> dict[str, Array]:
    """A segment's columns, in the terms of a layout that has every field and action that its rows have."""
    found, allows_all = dict(found), found.get("allows_all")
    if "state" in found:
        found["state"] = translate(found["state"], stored.state, wanted.state)
    if "candidates" in found:
        each = found["candidates"].reshape(len(found["candidates"]), stored.choices, -1)
        found["candidates"] = translate(each, stored.action_fields, wanted.action_fields)
    if (stored.actions, stored.choices) == (wanted.actions, wanted.choices):
        return found
    ours = theirs = np.arange(min(stored.choices, wanted.choices))
    if wanted.actions:
        _, theirs, ours = np.intersect1d(stored.actions, wanted.actions, return_indices=True)
    for name, values in found.items():
        if name == "action":
            numbering = np.zeros(stored.choices, values.dtype)
            numbering[theirs] = ours
            found[name] = numbering[values] * found.get("acted", True)
        elif values.ndim > 1 and name != "state":
            found[name] = np.full(
                (len(values), wanted.choices, *values.shape[2:]), np.nan if values.ndim > 2 else 0, values.dtype
            )
            found[name][:, ours] = values[:, theirs]
    if allows_all is not None and "allowed" in found:
        found["allowed"] |= allows_all[:, None]
    return found
