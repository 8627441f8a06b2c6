"""A stored model, applied to a dataset that may have other columns than the one it was trained on."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from pydantic import TypeAdapter

from pipeline.core.features import ActionScaler
from pipeline.errors import InputError, require
from pipeline.export.serving import DESCRIPTION, Decider, RequestError, policy_folder, text
from pipeline.schema import UNSEEN, Array, Field, Layout, Rows
from pipeline.storage import read_json
from pipeline.training.pool import rows_at_once


class Model:
    def __init__(self, folder: Path) -> None:
        try:
            self.folder = policy_folder(folder)
        except RequestError as error:
            raise InputError(str(error)) from None
        self.description = read_json(self.folder / DESCRIPTION)
        self.layout = TypeAdapter(Layout).validate_python(self.description["layout"])

    def check_fits(self, layout: Layout, name: str) -> None:
        own = self.layout
        require(
            own.kind == layout.kind, f"{name} takes {own.kind} actions, but the logs have {layout.kind} ones."
        )
        same = [f.path for f in own.action_fields] == [f.path for f in layout.action_fields]
        require(same or own.kind != "continuous", f"{name} has other action dimensions than the logs.")
        require(
            len(self.absent_features(layout)) < len(own.state),
            f"the logs have none of the features of {name}.",
        )

    def absent_features(self, layout: Layout) -> list[str]:
        present = {field.path for field in layout.state}
        return [field.name for field in self.layout.state if field.path not in present]

    def policy(self, rows: Rows, layout: Layout) -> Array:
        """What it would serve in each row, in `layout`'s terms (see `core.policies`)."""
        decider, size = Decider(self.folder, threads=1), rows_at_once(layout.choices)
        blocks = [self._policy(decider, rows[at : at + size], layout) for at in range(0, len(rows), size)]
        return np.concatenate(blocks)

    def _policy(self, decider: Decider, rows: Rows, layout: Layout) -> Array:
        own = self.layout
        state = _translate(rows.state, layout.state, own.state)
        if own.kind == "continuous":
            return in_scaled_units(decider.run(state=state)[0], layout)
        if own.kind == "parametric":
            candidates = _translate(rows.candidates, layout.action_fields, own.action_fields)
            return decider.run(
                state=state, allowed=np.ascontiguousarray(rows.allowed), candidates=candidates
            )[0]
        # An action that the logs no longer have is not allowed, and one that is new is never chosen.
        _, theirs, ours = np.intersect1d(layout.actions, own.actions, return_indices=True)
        allowed, policy = np.zeros((len(rows), own.choices), bool), np.zeros(rows.allowed.shape, np.float32)
        allowed[:, ours] = rows.allowed[:, theirs]
        policy[:, theirs] = decider.run(state=state, allowed=allowed)[0][:, ours]
        return policy * allowed.any(1, keepdims=True)


def in_scaled_units(gaussian: Array, layout: Layout) -> Array:
    """[B, 4, C] mean, spread and bounds, from the actions' own units."""
    scaler, raw = ActionScaler(layout.low, layout.high), torch.from_numpy(gaussian)
    scaled = scaler.unclipped(raw)
    scaled[:, 1] = raw[:, 1] * scaler.slope
    return scaled.numpy()


def _translate(values: Array, stored: Sequence[Field], wanted: Sequence[Field]) -> Array:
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
