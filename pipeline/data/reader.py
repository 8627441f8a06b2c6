"""A stored dataset, read part by part through Petastorm."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from petastorm import make_batch_reader
from pydantic import TypeAdapter

from pipeline.errors import PipelineError
from pipeline.schema import Array, Ending, Manifest, Part, Rows, metric_column
from pipeline.storage import read_json

MANIFEST = "_manifest.json"


@dataclass(frozen=True)
class Dataset:
    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: Path) -> "Dataset":
        return cls(folder, TypeAdapter(Manifest).validate_python(read_json(folder / MANIFEST)))

    @staticmethod
    def joined(datasets: Sequence["Dataset"], like: "Dataset") -> "Dataset":
        """Their training parts, read under the layout of `like`, whose held-out parts it has too."""
        parts = [
            replace(part, name=os.path.relpath(dataset.folder / part.name, like.folder))
            for dataset in datasets
            for part in dataset.manifest.split(heldout=False)
        ]
        return Dataset(like.folder, replace(like.manifest, parts=(*like.manifest.split(heldout=True), *parts)))

    @property
    def url(self) -> str:
        return f"file://{self.folder}"

    @property
    def folders(self) -> list[Path]:
        """Every stored folder that belongs to it."""
        return [self.folder, self.folder.parent.parent / "rejected" / self.folder.name]

    def intact(self, part: Part) -> bool:
        file = self.folder / part.name
        return file.exists() and file.stat().st_size == part.bytes

    def columns(self, part: Part, names: Sequence[str]) -> dict[str, Array]:
        if not self.intact(part):
            raise PipelineError(f"{self.folder / part.name} is missing or damaged. Run again to rebuild it.")
        with warnings.catch_warnings(action="ignore"):  # Petastorm uses an API that pyarrow has deprecated.
            urls = [f"{self.url}/{part.name}"]
            fields = [f"^{name}$" for name in names]
            with make_batch_reader(urls, fields, workers_count=1, shuffle_row_groups=False) as reader:
                groups = list(reader)
        return {name: np.concatenate([getattr(group, name) for group in groups]) for name in names}

    def read(self, part: Part, extra: Sequence[str] = ()) -> Rows:
        layout = self.manifest.layout
        outcomes = ["reward", *map(metric_column, range(len(layout.metrics)))]
        names = ["state", "action", "acted", "propensity", "time_since_first", "ending", *outcomes, *extra]
        names += ["allowed"] * bool(layout.allowed_path) + ["candidates"] * (layout.kind == "parametric")
        found = self.columns(part, names + ["picture"] * bool(layout.pictures))
        shape = (part.rows, layout.choices)
        described = len(layout.action_fields) if layout.kind == "parametric" else 0
        return Rows(
            state=found["state"],
            action=found["action"],
            acted=found["acted"],
            allowed=found.get("allowed", np.broadcast_to(True, shape)),
            candidates=found.get("candidates", np.empty(0, np.float32)).reshape(*shape, described),
            propensity=found["propensity"],
            outcome=np.stack([found[name] for name in outcomes], 1),
            time=found["time_since_first"],
            ending=found["ending"],
            picture=np.frombuffer(b"".join(found.get("picture", ())), np.uint8).reshape(part.rows, *layout.picture),
            extra={name: found[name] for name in extra},
        )

    def sample(self, *, heldout: bool, max_rows: int, extra: Sequence[str] = ()) -> Rows | None:
        """A random sample of whole episodes: the first of a split. It has at least one, unless it is None."""
        taken: list[Rows] = []
        for part in self.manifest.split(heldout=heldout):
            rows = self.read(part, extra)
            ends = np.flatnonzero(rows.ending != Ending.NONE) + 1
            fitting = ends[ends <= max_rows].max(initial=0 if taken else ends[0])
            taken.append(rows[:fitting])
            max_rows -= part.rows
            if max_rows <= 0:
                break
        return Rows.join(taken) if taken else None
