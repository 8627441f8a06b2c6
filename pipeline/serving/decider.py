"""Requests to decisions, through a model's ONNX graph."""

import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .dsjson import from_dsjson
from .pictures import read_picture
from .records import Keys, Reader, Requests, column, columns_of, follow, listed
from .values import Array, RequestError, fold, text, unquoted

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It otherwise reports usage to its makers.

GRAPH, DESCRIPTION = "policy.onnx", "policy.json"


def policy_folder(model: Path) -> Path:
    """From an MLflow model that policyloop made, or from the policy folder inside one."""
    for folder in (model, model / "artifacts" / "policy"):
        if (folder / DESCRIPTION).exists():
            return folder
    raise RequestError(f"there is no policyloop model at {model}")


class Decider:
    def __init__(self, folder: str | Path, seed: int | None = None, threads: int = 0) -> None:
        import onnxruntime

        self.description = json.loads(Path(folder, DESCRIPTION).read_bytes())
        if self.description["format_version"] > 1:
            raise RequestError(f"the model at {folder} was made by a newer policyloop. Upgrade it.")
        self.layout = self.description["layout"]
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        self.session = onnxruntime.InferenceSession(str(Path(folder, GRAPH)), options, ["CPUExecutionProvider"])
        self.random = np.random.default_rng(seed)
        self._inputs = [each.name for each in self.session.get_inputs()]
        self._state, self._candidate = Reader(self.layout["state"]), Reader(self.layout["action_fields"])
        names = self.layout["actions"]
        self._index = {text(name): index for index, name in enumerate(names)}
        self._spelled = names if self.layout["action_is_text"] else [unquoted(name) for name in names]

    def run(self, **raw: Array) -> list[Array]:
        """The graph's outputs, from raw `state`, `allowed` and `candidates` as a dataset stores them."""
        return list(self.session.run(None, {name: raw[name] for name in self._inputs}))

    def decide(self, requests: Requests) -> list[dict[str, Any]]:
        if not len(requests):
            return []
        if self.layout.get("dsjson"):
            events = zip(column(requests, "c"), column(requests, "shared"), column(requests, "candidates"), strict=True)
            requests = [from_dsjson(c) if isinstance(c, dict) else {"shared": s, "candidates": x} for c, s, x in events]
        inputs, columns = {"state": self._state.read(requests)}, self._state.columns
        if columns and np.isnan(inputs["state"][0, 0]) and self.lacking(requests) == columns:
            raise RequestError(f"the requests have none of the state columns: {', '.join(columns[:20])}")
        if self.layout["pictures"]:
            inputs["pixels"] = self._pixels(requests)
        return self._amounts(inputs) if self.layout["kind"] == "continuous" else self._choices(requests, inputs)

    def lacking(self, requests: Requests) -> list[str]:
        """The state columns that no request has. DSJSON has no columns to lack."""
        if self.layout.get("dsjson"):
            return []
        given = columns_of(requests)
        return [name for name in self._state.columns if fold(name) not in given]

    def draw(self, policy: Array) -> tuple[Array, Array]:
        """From the graph's first output, an action for each row, and its probability or density."""
        if policy.ndim == 2:
            edges = policy.cumsum(1, dtype=float)
            picks = (edges <= self.random.random((len(edges), 1)) * edges[:, -1:]).sum(1)
            return picks, policy[np.arange(len(picks)), picks] / edges[:, -1]
        from scipy.special import ndtr, ndtri

        mean, std, low, high = policy.transpose(1, 0, 2)
        below, above = ndtr((low - mean) / std), ndtr((high - mean) / std)
        action = np.clip(mean + std * ndtri(self.random.uniform(below, above)), low, high)
        density = np.exp(-(((action - mean) / std) ** 2) / 2) / (math.sqrt(2 * math.pi) * std * (above - below))
        return action, density.prod(1)

    def _pixels(self, requests: Requests) -> Array:
        """A request gives one picture, or its latest ones, oldest first. The oldest stands in for any it lacks."""
        frames = self.layout["frames"]
        columns: list[Array] = []
        for picture in self.layout["pictures"]:
            shape, stacks = (picture["channels"], picture["height"], picture["width"]), []
            for value in follow(requests, picture["path"]):
                try:
                    latest = [read_picture(value, shape)]
                except RequestError:
                    if not isinstance(value, list | np.ndarray) or not len(value):
                        raise
                    latest = [read_picture(each, shape) for each in value[-frames:]]
                stacks.append([latest[0]] * (frames - len(latest)) + latest)
            columns.append(np.array(stacks))
        return np.concatenate(columns, 2).reshape(len(requests), -1, *shape[1:])

    def _choices(self, requests: Requests, inputs: dict[str, Array]) -> list[dict[str, Any]]:
        path, parametric = self.layout["allowed_path"], self.layout["kind"] == "parametric"
        offers: list[Any] = [None] * len(requests)
        if path:
            offers = [o if type(o) is list else listed(o) for o in follow(requests, path)]
        inputs |= self._candidates(offers) if parametric else self._mask(offers)
        if path and not (usable := inputs["allowed"].any(1)).all():
            raise RequestError(
                f"a request allows no action that this model knows: it offers {offers[usable.argmin()]!r:.200}"
            )
        policy, *predictions = self.run(**inputs)
        shares, picks = policy / policy.cumsum(1, dtype=float)[:, -1:], self.draw(policy)[0].tolist()
        names, version, chances = self.layout["actions"], self.description["version"], shares.tolist()

        def by_action(rows: list[list[float]]) -> Sequence[list[float] | dict[str, float]]:
            if parametric:
                return [row[: len(offer)] for row, offer in zip(rows, offers, strict=True)]
            return [dict(zip(names, row)) for row in rows]  # noqa: B905  A keyword makes zip twice as slow.

        if not parametric:
            actions = [self._spelled[pick] for pick in picks]
        else:
            actions = picks if self.layout["action_is_index"] else [o[p] for o, p in zip(offers, picks, strict=True)]
        decisions = [
            {"action": action, "propensity": chance[pick], "probabilities": named, "model_version": version}
            for action, pick, chance, named in zip(actions, picks, chances, by_action(chances), strict=True)
        ]
        for decision, pick in zip(decisions, picks, strict=True) if parametric else ():
            decision["index"] = pick
        for predicted in predictions:
            for index, name in enumerate(("reward", *self.layout["metrics"])):
                for decision, values in zip(decisions, by_action(predicted[:, index].tolist()), strict=True):
                    decision.setdefault("predicted", {})[name] = values
        return decisions

    def _mask(self, offers: list[Any]) -> dict[str, Array]:
        """Requests tend to repeat a few offers, so each is looked up once."""
        distinct: dict[Any, int] = {}
        try:
            rows = [distinct.setdefault(offer if offer is None else tuple(offer), len(distinct)) for offer in offers]
        except TypeError:
            raise RequestError("a request's allowed actions must be names, not lists or maps") from None
        allowed = np.zeros((len(distinct), len(self._index)), bool)
        for row, offer in enumerate(distinct):
            known = slice(None) if offer is None else [self._index[n] for n in map(text, offer) if n in self._index]
            allowed[row, known] = True
        return {"allowed": allowed[rows]}

    def _candidates(self, offers: list[Any]) -> dict[str, Array]:
        counts = np.array([len(offer or ()) for offer in offers])
        allowed = np.arange(counts.max()) < counts[:, None]
        candidates = np.full((*allowed.shape, len(self.layout["action_fields"])), np.nan, np.float32)
        candidates[allowed] = self._candidate.read([{"action": each} for offer in offers for each in offer or ()])
        return {"allowed": allowed, "candidates": candidates}

    def _amounts(self, inputs: dict[str, Array]) -> list[dict[str, Any]]:
        policy = self.run(**inputs)[0]
        (action, density), (mean, _, low, high) = self.draw(policy), policy.transpose(1, 0, 2)
        paths = [field["path"] for field in self.layout["action_fields"]]
        if len({path[0] for path in paths}) == 1:
            paths = [path[1:] for path in paths]
        return [
            {
                "action": _nested(paths, a),
                "propensity": p,
                "mean": _nested(paths, m),
                "model_version": self.description["version"],
            }
            for a, p, m in zip(action.tolist(), density.tolist(), np.clip(mean, low, high).tolist(), strict=True)
        ]


def _nested(paths: Sequence[Keys], values: Sequence[float]) -> Any:
    """`values` in the shape that `paths` were read from."""
    if not paths[0]:
        return values[0]
    groups: dict[str | int, list[int]] = {}
    for index, path in enumerate(paths):
        groups.setdefault(path[0], []).append(index)
    built = {key: _nested([paths[i][1:] for i in group], [values[i] for i in group]) for key, group in groups.items()}
    return list(built.values()) if isinstance(paths[0][0], int) else built
