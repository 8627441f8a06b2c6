"""Requests to decisions. This file is copied into each model, so it imports nothing from the package."""

import ast
import base64
import io
import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.special import ndtr, ndtri

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It otherwise reports usage to its makers.
import onnxruntime

GRAPH, DESCRIPTION = "policy.onnx", "policy.json"
Array = NDArray[Any]
Keys = Sequence[str | int]
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "<na>"}


class RequestError(ValueError):
    pass


def policy_folder(model: Path) -> Path:
    """From an MLflow model that policyloop made, or from the policy folder inside one."""
    for folder in (model, model / "artifacts" / "policy"):
        if (folder / DESCRIPTION).exists():
            return folder
    raise RequestError(f"there is no policyloop model at {model}")


class Decider:
    def __init__(self, folder: str | Path, seed: int | None = None, threads: int = 0) -> None:
        self.description = json.loads(Path(folder, DESCRIPTION).read_bytes())
        if self.description["format_version"] > 1:
            raise RequestError(f"the model at {folder} was made by a newer policyloop. Upgrade it.")
        self.layout = self.description["layout"]
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        self.session = onnxruntime.InferenceSession(str(Path(folder, GRAPH)), options, ["CPUExecutionProvider"])
        self.random = np.random.default_rng(seed)
        self._inputs = [each.name for each in self.session.get_inputs()]
        self._state, self._candidate = _Reader(self.layout["state"]), _Reader(self.layout["action_fields"])
        names = self.layout["actions"]
        self._index = {name: index for index, name in enumerate(names)}
        self._spelled = names if self.layout["action_is_text"] else [_unquoted(name) for name in names]

    def run(self, **raw: Array) -> list[Array]:
        """The graph's outputs, from raw `state`, `allowed` and `candidates` as a dataset stores them."""
        return list(self.session.run(None, {name: raw[name] for name in self._inputs}))

    def decide(self, requests: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        if not requests:
            return []
        inputs, columns = {"state": self._state.read(requests)}, self._state.columns
        if columns and np.isnan(inputs["state"]).all() and not any(_present(requests, name) for name in columns):
            raise RequestError(f"the requests have none of the state columns: {', '.join(columns[:20])}")
        if self.layout["pictures"]:
            inputs["pixels"] = self._pixels(requests)
        decisions = self._amounts(inputs) if self.layout["kind"] == "continuous" else self._choices(requests, inputs)
        return [{**decision, "model_version": self.description["version"]} for decision in decisions]

    def draw(self, policy: Array) -> tuple[Array, Array]:
        """From the graph's first output, an action for each row, and its probability or density."""
        if policy.ndim == 2:
            edges = policy.cumsum(1, dtype=float)
            picks = (edges <= self.random.random((len(edges), 1)) * edges[:, -1:]).sum(1)
            return picks, policy[np.arange(len(picks)), picks] / edges[:, -1]
        mean, std, low, high = policy.transpose(1, 0, 2)
        below, above = ndtr((low - mean) / std), ndtr((high - mean) / std)
        action = np.clip(mean + std * ndtri(self.random.uniform(below, above)), low, high)
        density = np.exp(-(((action - mean) / std) ** 2) / 2) / (math.sqrt(2 * math.pi) * std * (above - below))
        return action, density.prod(1)

    def _pixels(self, requests: Sequence[Mapping[str, Any]]) -> Array:
        """A request gives one picture, or its latest ones, oldest first. The oldest stands in for any it lacks."""
        frames = self.layout["frames"]
        columns: list[Array] = []
        for picture in self.layout["pictures"]:
            shape, stacks = (picture["channels"], picture["height"], picture["width"]), []
            for value in _follow(requests, picture["path"]):
                try:
                    latest = [read_picture(value, shape)]
                except RequestError:
                    if not isinstance(value, list | np.ndarray) or not len(value):
                        raise
                    latest = [read_picture(each, shape) for each in value[-frames:]]
                stacks.append([latest[0]] * (frames - len(latest)) + latest)
            columns.append(np.array(stacks))
        return np.concatenate(columns, 2).reshape(len(requests), -1, *shape[1:])

    def _choices(self, requests: Sequence[Mapping[str, Any]], inputs: dict[str, Array]) -> list[dict[str, Any]]:
        path, parametric = self.layout["allowed_path"], self.layout["kind"] == "parametric"
        offers: list[Any] = [_listed(offer) for offer in (_follow(requests, path) if path else [None] * len(requests))]
        inputs |= self._candidates(offers) if parametric else self._mask(offers)
        for row in np.flatnonzero(~inputs["allowed"].any(1)):
            raise RequestError(f"a request allows no action that this model knows: it offers {offers[row]!r:.200}")
        policy, *predictions = self.run(**inputs)
        shares, picks = policy / policy.cumsum(1, dtype=float)[:, -1:], self.draw(policy)[0].tolist()

        def by_action(values: list[float], offer: Any) -> list[float] | dict[str, float]:
            return values[: len(offer)] if parametric else dict(zip(self.layout["actions"], values, strict=True))

        decisions = []
        for row, (pick, probabilities, offer) in enumerate(zip(picks, shares.tolist(), offers, strict=True)):
            if parametric:
                decision = {"action": pick if self.layout["action_is_index"] else offer[pick], "index": pick}
            else:
                decision = {"action": self._spelled[pick]}
            decision |= {"propensity": probabilities[pick], "probabilities": by_action(probabilities, offer)}
            for predicted in predictions:
                outcomes = zip(("reward", *self.layout["metrics"]), predicted[row].tolist(), strict=True)
                decision["predicted"] = {name: by_action(values, offer) for name, values in outcomes}
            decisions.append(decision)
        return decisions

    def _mask(self, offers: list[Any]) -> dict[str, Array]:
        allowed = np.zeros((len(offers), len(self._index)), bool)
        for row, offer in enumerate(offers):
            known = slice(None) if offer is None else [self._index[n] for n in map(text, offer) if n in self._index]
            allowed[row, known] = True
        return {"allowed": allowed}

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
            {"action": _nested(paths, a), "propensity": p, "mean": _nested(paths, m)}
            for a, p, m in zip(action.tolist(), density.tolist(), np.clip(mean, low, high).tolist(), strict=True)
        ]


class _Reader:
    """Records to the floats that preprocessing would store for them."""

    def __init__(self, fields: Sequence[Mapping[str, Any]]) -> None:
        self.paths = [tuple(field["path"]) for field in fields]
        self.codes = [None if f["levels"] is None else {t: i for i, t in enumerate(f["levels"])} for f in fields]
        self.lenient = {tuple(field["path"]) for field in fields if field["lenient"]}
        self.columns = list(dict.fromkeys(str(path[0]) for path in self.paths))

    def read(self, records: Sequence[Mapping[str, Any]]) -> Array:
        matrix = np.empty((len(self.paths), len(records)), np.float32)
        parents = {parent: _containers(records, parent) for parent in {path[:-1] for path in self.paths}}
        for row, path, codes in zip(matrix, self.paths, self.codes, strict=True):
            values = _children(parents[path[:-1]], path[-1]) if path[:-1] else _column(records, str(path[0]))
            if codes is not None:
                row[:] = [_code(value, codes, math.nan) for value in values]
                continue
            with np.errstate(over="ignore"):
                row[:] = [
                    value if type(value) is float else _number(value, path, path in self.lenient) for value in values
                ]
        for field in np.flatnonzero(np.isinf(matrix).any(1)):
            raise RequestError(f"the feature {'.'.join(map(str, self.paths[field]))!r} is infinite in a request")
        return np.ascontiguousarray(matrix.T)


def read_picture(value: Any, shape: tuple[int, ...] | None = None) -> Array:
    """[C, H, W] bytes, from PNG or JPEG (as bytes or base64), or from nested arrays [H, W] or [H, W, C]."""
    try:
        if isinstance(value, str | bytes | bytearray):
            data = base64.b64decode(value.rpartition(",")[2]) if isinstance(value, str) else value
            image = Image.open(io.BytesIO(data), formats=["PNG", "JPEG"])
            mode = {1: "L", 3: "RGB"}.get(shape[0]) if shape else None
            pixels = np.asarray(image.convert(mode or Image.getmodebase(image.mode).replace("P", "RGB")))
        else:
            pixels = _stacked(value)
    except (OSError, ValueError, TypeError, SyntaxError, Image.DecompressionBombError):
        raise RequestError("a picture is missing or corrupt") from None
    if (
        pixels.ndim not in (2, 3)
        or pixels.dtype.kind not in "iuf"
        or not pixels.size
        or (pixels != pixels.clip(0, 255).round()).any()
    ):
        raise RequestError("a picture is missing, or is not an array of whole numbers from 0 to 255")
    pixels = np.atleast_3d(pixels).transpose(2, 0, 1).astype(np.uint8)
    if shape and pixels.shape != shape:
        found, wanted = (f"{w}x{h}x{c}" for c, h, w in (pixels.shape, shape))
        raise RequestError(f"a picture is {found} (width, height, channels), but the others are {wanted}")
    return pixels


def png(pixels: Array) -> bytes:
    """From [H, W] or [H, W, C] bytes."""
    file = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels).save(file, "PNG")
    return file.getvalue()


def _stacked(value: Any) -> Array:
    nested = isinstance(value, np.ndarray) and value.dtype == object  # As Arrow gives nested lists.
    return np.stack([_stacked(part) for part in value]) if nested else np.asarray(value)


def text(value: Any) -> str | None:
    """A name as preprocessing spells it."""
    if isinstance(value, str):
        return value or None
    if _absent(value):
        return None
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    return str(int(value)) if isinstance(value, float | np.floating) and float(value).is_integer() else str(value)


def _code(value: Any, codes: Mapping[str, int], missing: float) -> float:
    """-1 for a name that is not known. A CSV cell may spell a number or a boolean as 3.0 or True."""
    if (name := text(value)) is None:
        return missing
    if name not in codes and re.fullmatch(r"(?i)true|false|-?\d+\.0+", name):
        name = name.lower().partition(".")[0]
    return codes.get(name, -1)


def _absent(value: Any) -> bool:
    return (
        value is None
        or type(value).__name__ in ("NAType", "NaTType")
        or (isinstance(value, float | np.floating) and math.isnan(value))
    )


def _number(value: Any, path: Keys, lenient: bool) -> float:
    try:
        if isinstance(value, str):
            word = value.strip().lower()
            if word in _MISSING or word in ("true", "false"):
                return math.nan if word in _MISSING else float(word == "true")
            if word[4:5] != "-" or "e" in word:
                return float(word)
            value = datetime.fromisoformat(value.strip())
        if _absent(value):
            return math.nan
        if isinstance(value, date):
            moment = value if isinstance(value, datetime) else datetime(value.year, value.month, value.day)
            return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
        return float(value)
    except (TypeError, ValueError):
        if lenient:
            return math.nan
        raise RequestError(f"the feature {'.'.join(map(str, path))!r} must be a number, not {value!r:.80}") from None


def _spelling(records: Sequence[Mapping[str, Any]], name: str) -> str:
    """As in the logs, a column's letter case does not matter."""
    if not records or name in records[0]:
        return name
    keys = {key for record in records for key in record}
    return name if name in keys else next((k for k in keys if str(k).strip().casefold() == name.casefold()), name)


def _present(records: Sequence[Mapping[str, Any]], name: str) -> bool:
    return any(_spelling([record], name) in record for record in records)


def _column(records: Sequence[Mapping[str, Any]], name: str) -> list[Any]:
    spelled = _spelling(records, name)
    return [record.get(spelled) for record in records]


def _follow(records: Sequence[Mapping[str, Any]], path: Keys) -> list[Any]:
    return _children(_containers(records, path[:-1]), path[-1]) if path[:-1] else _column(records, str(path[0]))


def _containers(records: Sequence[Mapping[str, Any]], path: Keys) -> list[Any]:
    return [_container(value) for value in _follow(records, path)] if path else []


def _container(value: Any) -> dict[Any, Any] | None:
    """A map, struct or list, as a dict by key or position."""
    if type(value) is dict and type(next(iter(value), "")) is str:
        return value
    if isinstance(value, str) and value.strip().lower() not in _MISSING:
        value = _unquoted(value)
    elif isinstance(value, str) or _absent(value):
        return None
    if isinstance(value, Mapping):
        return {str(key): item for key, item in value.items()}
    if not isinstance(value, list | tuple | np.ndarray):
        raise RequestError(f"a request has {value!r:.80} where the logs have a list or a map")
    if len(value) and isinstance(value[0], tuple):  # Arrow gives a map as a list of pairs.
        return {str(key): item for key, item in value}
    return dict(enumerate(value.tolist() if isinstance(value, np.ndarray) else value))


def _children(containers: list[Any], key: str | int) -> list[Any]:
    return [container.get(key) if container else None for container in containers]


def _listed(value: Any) -> list[Any] | None:
    container = _container(value)
    if container and 0 not in container:
        raise RequestError(f"a request's allowed actions must be a list, not {value!r:.80}")
    return None if container is None else list(container.values())


def _unquoted(cell: str) -> Any:
    """JSON, or the Python spelling that pandas writes to CSV."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(cell)
        except (ValueError, SyntaxError):
            continue
    return cell


def _nested(paths: Sequence[Keys], values: Sequence[float]) -> Any:
    """`values` in the shape that `paths` were read from."""
    if not paths[0]:
        return values[0]
    groups: dict[str | int, list[int]] = {}
    for index, path in enumerate(paths):
        groups.setdefault(path[0], []).append(index)
    built = {key: _nested([paths[i][1:] for i in group], [values[i] for i in group]) for key, group in groups.items()}
    return list(built.values()) if isinstance(paths[0][0], int) else built
