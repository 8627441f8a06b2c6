"""What a candidate can take over from the champion."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.core.features import Normalizer
from pipeline.export.graph import WEIGHTS
from pipeline.export.model import Model
from pipeline.export.translation import translate
from pipeline.schema import Array, Feature, Field, Layout, Rows
from pipeline.training.transplant import Affine, Heritage

_ROWS = 20_000


def obstacle(champion: Model, layout: Layout, origin: dict[str, Any]) -> str | None:
    """Why nothing can start from it. `origin` is tonight's `provenance`."""
    then, own = champion.description, champion.layout
    if not (champion.folder / WEIGHTS).exists():
        return "it was stored without its weights"
    if then["holdout"] < origin["holdout"] or then["split_by"] != origin["split_by"]:
        return "it may have seen episodes that are now held out"
    if (own.kind, own.pixels, len(own.low), bool(own.items)) != (
        layout.kind,
        layout.pixels,
        len(layout.low),
        bool(layout.items),
    ):
        return "its actions or pictures are of another kind"
    return None


def heritage(champion: Model, layout: Layout, sample: Rows) -> Heritage:
    own = champion.layout
    state = _map(sample.state, (own.state, own.state_features), (layout.state, layout.state_features))
    described = Affine.identity(0)
    if layout.kind == "parametric" or layout.items:
        values = np.array(layout.items, np.float32) if layout.items else sample.candidates[sample.allowed]
        described = _map(values, *((each.action_fields, each.action_features) for each in (own, layout)))
    with np.load(champion.folder / WEIGHTS, allow_pickle=False) as archive:
        weights = {name: torch.from_numpy(values) for name, values in archive.items()}
    earlier = {name: index for index, name in enumerate(own.actions)}
    actions = torch.tensor([earlier.get(name, -1) for name in layout.actions], dtype=torch.long)
    return Heritage(champion.description["version"], weights, state, described, actions)


def _map(values: Array, *views: tuple[Sequence[Field], Sequence[Feature]]) -> Affine:
    """`views` are the earlier layout's and today's, in which `values` are stored."""

    def inputs(fields: Sequence[Field], features: Sequence[Feature]) -> Tensor:
        return Normalizer(features).forward(torch.from_numpy(translate(values[:_ROWS], views[1][0], fields)))

    return Affine.fit(*(inputs(*view) for view in views))
