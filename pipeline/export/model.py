"""A stored model, applied to a dataset that may have other columns than the one it was trained on."""

import weakref
from contextlib import ExitStack, suppress
from hashlib import sha256
from typing import Any

import numpy as np
import torch
from pydantic import TypeAdapter

from pipeline.core.features import ActionScaler
from pipeline.core.pixels import frame_stacks
from pipeline.errors import InputError, require
from pipeline.export.translation import translate
from pipeline.schema import Array, Field, Layout, Rows
from pipeline.serving.decider import DESCRIPTION, GRAPH, Decider, policy_folder
from pipeline.serving.values import RequestError
from pipeline.storage import Location, local_copy, read_json, read_record
from pipeline.training.pool import rows_at_once


class Model:
    """`folder` is local, and lasts as long as this object. Sent to another machine, it is read from `source` again."""

    def __init__(self, source: Location) -> None:
        self.source, copy = source, ExitStack()
        weakref.finalize(self, copy.close)
        try:
            self.folder = policy_folder(copy.enter_context(local_copy(source)))
        except (RequestError, FileNotFoundError) as error:
            raise InputError(str(error)) from None
        self.description = read_json(self.folder / DESCRIPTION)
        self.layout = TypeAdapter(Layout).validate_python(self.description["layout"])

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self.source,)

    @property
    def digest(self) -> str:
        """The same for two exports of one policy, whatever they are called."""
        return sha256((self.folder / GRAPH).read_bytes()).hexdigest()[:16]

    @property
    def _action_fields(self) -> tuple[Field, ...]:
        """Those that it reads from the logs. A model of discrete actions holds their features itself."""
        return () if self.layout.kind == "discrete" else self.layout.action_fields

    def check_fits(self, layout: Layout, name: str) -> None:
        own = self.layout
        require(own.kind == layout.kind, f"{name} takes {own.kind} actions, but the logs have {layout.kind} ones.")
        require(own.pictures in ((), layout.pictures), f"{name} takes other pictures than the logs have.")
        same = [f.path for f in own.action_fields] == [f.path for f in layout.action_fields]
        require(same or own.kind != "continuous", f"{name} has other action dimensions than the logs.")
        for ours, theirs in ((own.state, layout.state), (self._action_fields, layout.action_fields)):
            shared = {field.path for field in ours} & {field.path for field in theirs}
            require(
                bool(shared) or not ours,
                f"the logs have none of these features of {name}: {', '.join(f.name for f in ours[:10])}.",
            )

    def absent_features(self, layout: Layout) -> list[str]:
        present = {field.path for field in (*layout.state, *layout.action_fields)}
        return [field.name for field in (*self.layout.state, *self._action_fields) if field.path not in present]

    def policy(self, rows: Rows, layout: Layout) -> Array:
        """What it would serve in each row, in `layout`'s terms (see `core.policies`)."""
        decider, stacks = Decider(self.folder, threads=1), frame_stacks(rows, self.layout.frames)
        blocks = np.array_split(np.arange(len(rows)), -(-len(rows) // rows_at_once(layout)))
        return np.concatenate([self._policy(decider, raw_inputs(rows, block, stacks), layout) for block in blocks])

    def _policy(self, decider: Decider, raw: dict[str, Array], layout: Layout) -> Array:
        own, offered = self.layout, raw["allowed"]
        raw["state"] = translate(raw["state"], layout.state, own.state)
        if own.kind == "continuous":
            return in_scaled_units(decider.run(**raw)[0], layout)
        if own.kind == "parametric":
            raw["candidates"] = translate(raw["candidates"], layout.action_fields, own.action_fields)
            return decider.run(**raw)[0]
        # It never chooses an action that is new to it. One that it knows and the logs lack is still served,
        # unless the rows list what is allowed, so its probability goes in one more column.
        _, theirs, ours = np.intersect1d(layout.actions, own.actions, return_indices=True)
        allowed = np.full((len(offered), own.choices), not layout.allowed_path)
        allowed[:, ours] = offered[:, theirs]
        served = decider.run(**raw | {"allowed": allowed})[0] * allowed.any(1, keepdims=True)
        policy = np.zeros(offered.shape, np.float32)
        policy[:, theirs] = served[:, ours]
        lacking = np.delete(served, ours, 1)
        return np.column_stack([policy, lacking.sum(1)]) if lacking.size and not layout.allowed_path else policy


def is_whole(source: Location) -> bool:
    """Whether a model that we stored is there, and still loads."""
    with suppress(FileNotFoundError, RequestError), local_copy(source) as copy:
        folder = policy_folder(copy)
        if read_record(folder / DESCRIPTION) and any(folder.glob("serving*")):
            with suppress(Exception):  # ONNX Runtime's errors share no other base.
                return bool(Decider(folder, threads=1))
    return False


def raw_inputs(rows: Rows, index: Array, stacks: Array) -> dict[str, Array]:
    """What a graph takes, for some of the rows. `stacks` is `frame_stacks` of them all."""
    pictures = rows.picture[stacks[index]]
    pixels = pictures.reshape(len(index), pictures.shape[1] * pictures.shape[2], *pictures.shape[3:])
    return {
        "pixels": pixels,
        **{name: np.ascontiguousarray(getattr(rows, name)[index]) for name in ("state", "allowed", "candidates")},
    }


def in_scaled_units(gaussian: Array, layout: Layout) -> Array:
    """[B, 4, C] mean, spread and bounds, from the actions' own units."""
    scaler, raw = ActionScaler(layout.low, layout.high), torch.from_numpy(gaussian)
    scaled = scaler.unclipped(raw)
    scaled[:, 1] = raw[:, 1] * scaler.slope
    return scaled.numpy()
