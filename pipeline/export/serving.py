"""Requests to decisions. This file is copied into each model, so it imports nothing from the package.

Preprocessing reads names, numbers and times with these same functions. Spark's executors import them, so
the heavier libraries are imported only where they are used.
"""

import ast
import base64
import io
import json
import math
import os
import re
import struct
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import lru_cache
from itertools import starmap
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from dateutil import parser
from numpy.typing import NDArray

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It otherwise reports usage to its makers.

GRAPH, DESCRIPTION = "policy.onnx", "policy.json"
Array = NDArray[Any]
Keys = Sequence[str | int]
Requests = Any  # A sequence of mappings, or a pandas data frame.
MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "<na>"}
NUMERIC_DATE = re.compile(r"(\d\d?)(?:/|-(?=\d\d?-\d{4}))(\d\d?)[/-](?:\d{4}|\d\d)\b")  # Either may be the day.
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_OTHER_DATE = re.compile(
    rf"(?i)\d{{4}}([-/.])\d\d?\1\d\d?(\b|T)|\d\d?\.\d\d?\.\d{{4}}\b"
    rf"|([a-z]+,? )?(\d\d?[ -]{_MONTH}[ -]\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}})\b"
)
_NOT_PLAIN = (LookupError, TypeError, ValueError, OverflowError, struct.error)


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
        self._state, self._candidate = _Reader(self.layout["state"]), _Reader(self.layout["action_fields"])
        names = self.layout["actions"]
        self._index = {text(name): index for index, name in enumerate(names)}
        self._spelled = names if self.layout["action_is_text"] else [_unquoted(name) for name in names]

    def run(self, **raw: Array) -> list[Array]:
        """The graph's outputs, from raw `state`, `allowed` and `candidates` as a dataset stores them."""
        return list(self.session.run(None, {name: raw[name] for name in self._inputs}))

    def decide(self, requests: Requests) -> list[dict[str, Any]]:
        if not len(requests):
            return []
        if self.layout.get("dsjson"):
            events = zip(
                _column(requests, "c"), _column(requests, "shared"), _column(requests, "candidates"), strict=True
            )
            requests = [from_dsjson(c) if isinstance(c, dict) else {"shared": s, "candidates": x} for c, s, x in events]
        inputs, columns = {"state": self._state.read(requests)}, self._state.columns
        if columns and np.isnan(inputs["state"][0, 0]) and _names(requests).keys().isdisjoint(map(fold, columns)):
            raise RequestError(f"the requests have none of the state columns: {', '.join(columns[:20])}")
        if self.layout["pictures"]:
            inputs["pixels"] = self._pixels(requests)
        return self._amounts(inputs) if self.layout["kind"] == "continuous" else self._choices(requests, inputs)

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

    def _choices(self, requests: Requests, inputs: dict[str, Array]) -> list[dict[str, Any]]:
        path, parametric = self.layout["allowed_path"], self.layout["kind"] == "parametric"
        offers: list[Any] = [None] * len(requests)
        if path:
            offers = [o if type(o) is list else _listed(o) for o in _follow(requests, path)]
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


class _Reader:
    """Records to the floats that preprocessing would store for them."""

    def __init__(self, fields: Sequence[Mapping[str, Any]]) -> None:
        self.width, self.columns = len(fields), list(dict.fromkeys(str(field["path"][0]) for field in fields))
        siblings: dict[tuple[str | int, ...], dict[int, Mapping[str, Any]]] = {}
        self.categories = []
        for index, field in enumerate(fields):
            if field["levels"] is None:
                siblings.setdefault(tuple(field["path"][:-1]), {})[index] = field
            else:
                self.categories.append((index, field["path"], {text(t): i for i, t in enumerate(field["levels"])}))
        self.numbers = [
            (parent, _places(list(alike)), _Numbers([*alike.values()])) for parent, alike in siblings.items()
        ]
        self.names = [".".join(map(str, field["path"])) for field in fields]

    def read(self, records: Requests) -> Array:
        matrix = np.empty((len(records), self.width), np.float32)
        if not len(records):
            return matrix
        for parent, places, numbers in self.numbers:
            matrix[:, places] = numbers.read(_follow(records, parent) if parent else records)
        for index, path, codes in self.categories:
            matrix[:, index] = [
                codes[value] if type(value) is str and value in codes else _code(value, codes)
                for value in _follow(records, path)
            ]
        if np.isinf(matrix).any():
            raise RequestError(f"the feature {self.names[np.isinf(matrix).any(0).argmax()]!r} is infinite in a request")
        return matrix


def _places(indices: list[int]) -> slice | Array:
    return slice(indices[0], indices[-1] + 1) if indices[-1] - indices[0] == len(indices) - 1 else np.array(indices)


class _Numbers:
    """The numeric fields of one record, map or list. Where all are there as numbers, they are copied in one call."""

    def __init__(self, fields: Sequence[Mapping[str, Any]]) -> None:
        self.fields, keys = fields, [field["path"][-1] for field in fields]
        self.top, self.is_set = len(fields[0]["path"]) == 1, bool(fields[0].get("member"))
        self.place = {fold(key) if self.top else key: index for index, key in enumerate(keys)}
        self.pick = itemgetter(*keys, keys[0])  # With one key, it would give no tuple.
        self.pack = struct.Struct(f"={len(keys) + 1}f").pack

    def read(self, containers: Requests) -> Array:
        if _is_frame(containers):
            return np.array([self._series(containers, field) for field in self.fields]).T
        try:
            packed = b"".join(starmap(self.pack, map(self.pick, containers)))
        except _NOT_PLAIN:
            packed = b"".join(map(self._packed, containers))
        return np.frombuffer(packed, np.float32).reshape(len(containers), -1)[:, :-1]

    def _series(self, frame: Any, field: Mapping[str, Any]) -> Array:
        name = field["path"][0] if field["path"][0] in frame else _names(frame).get(fold(field["path"][0]))
        values = np.full(len(frame), np.nan) if name is None else frame[name].to_numpy()
        with np.errstate(over="ignore"):
            return np.array(
                values if values.dtype.kind in "fiub" else [number(x, field) for x in frame[name]], np.float32
            )

    def _packed(self, given: Any) -> bytes:
        row, items = [math.nan] * (len(self.fields) + 1), _container(given) or {}
        for key, value in dict.fromkeys(map(text, items.values()), 1.0).items() if self.is_set else items.items():
            if (index := self.place.get(fold(key) if self.top else key)) is not None:
                row[index] = value if type(value) is float else number(value, self.fields[index])
        try:
            return self.pack(*row)
        except OverflowError:
            return self.pack(*(math.inf if abs(value) > 3.4e38 else value for value in row))


def read_picture(value: Any, shape: tuple[int, ...] | None = None) -> Array:
    """[C, H, W] bytes, from PNG or JPEG (as bytes or base64), or from nested arrays [H, W] or [H, W, C]."""
    from PIL import Image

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
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels).save(file, "PNG")
    return file.getvalue()


def _stacked(value: Any) -> Array:
    nested = isinstance(value, np.ndarray) and value.dtype == object  # As Arrow gives nested lists.
    return np.stack([_stacked(part) for part in value]) if nested else np.asarray(value)


@lru_cache(1 << 16)
def fold(name: str) -> str:
    """A column's name, whatever its letter case and the spaces around it."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def text(value: Any) -> str | None:
    """A name or a category, spelled one way."""
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value).replace("\xa0", " ").strip() or None
    if _absent(value):
        return None
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, float | np.floating):
        return str(int(value)) if float(value).is_integer() else _shortest(float(value))
    if isinstance(value, Decimal) and value == value.to_integral():
        return str(int(value))
    return str(value)


def _shortest(value: float) -> str:
    """A float32 0.1 reaches Python as 0.10000000149011612."""
    single = np.float32(value) if abs(value) < 3e38 else np.float32(0)
    return str(single if float(single) == value else value)


def _code(value: Any, codes: Mapping[str | None, int]) -> float:
    """-1 for a name that is not known. A CSV cell may spell a number or a boolean as 3.0 or True."""
    if (name := text(value)) is None:
        return math.nan
    if name not in codes and re.fullmatch(r"(?i)true|false|-?\d+\.0+", name):
        name = name.lower().partition(".")[0]
    return codes.get(name, -1)


def _absent(value: Any) -> bool:
    return (
        value is None
        or type(value).__name__ in ("NAType", "NaTType")
        or (isinstance(value, float | np.floating) and math.isnan(value))
    )


def number(value: Any, field: Mapping[str, Any]) -> float:
    """NaN if it is missing. Times are in seconds."""
    try:
        if isinstance(value, str):
            word = value.strip().lower()
            if word in MISSING or word in ("true", "false"):
                return math.nan if word in MISSING else float(word == "true")
            moment = instant(value.strip(), field.get("dates"))
            if moment is None and field.get("dates"):
                raise ValueError  # A number here could be a spreadsheet's days as well as seconds.
            return float(word) if moment is None else moment
        if _absent(value):
            return math.nan
        if isinstance(value, date):
            return _seconds(value if isinstance(value, datetime) else datetime(value.year, value.month, value.day))
        return float(value)
    except (TypeError, ValueError, OverflowError):
        if field["lenient"]:
            return math.nan
        wanted = "a time such as 2025-01-31T12:00:00Z" if field.get("dates") else "a number"
        raise RequestError(
            f"the feature {'.'.join(map(str, field['path']))!r} must be {wanted}, not {value!r:.80}"
        ) from None


def instant(spelled: str, order: str | None) -> float | None:
    """Seconds since 1970, in UTC unless it gives a zone. None if it is no time, or if `order` cannot settle it."""
    numeric = NUMERIC_DATE.match(spelled)
    if not (numeric or _OTHER_DATE.match(spelled)):
        return None
    with suppress(ValueError):
        return _seconds(datetime.fromisoformat(spelled))
    day_first = not spelled[:4].isdigit()
    if numeric:
        first, second = map(int, numeric.groups())
        if order not in ("day_first", "month_first") and first != second and max(first, second) <= 12:
            return None
        day_first = order == "day_first" or (order != "month_first" and first > 12)
        if (second if day_first else first) > 12:  # dateutil would swap them.
            return None
    try:
        # It reads UTC+2 as POSIX does, two hours behind.
        return _seconds(parser.parse(re.sub(r"(UTC|GMT)(?=[+-])", "", spelled), dayfirst=day_first, tzinfos=_offset))
    except (ValueError, OverflowError):
        return None


def _offset(name: str | None, offset: int | None) -> int | None:
    if name and offset is None:
        raise ValueError(f"{name} names several zones")
    return offset


def _seconds(moment: datetime) -> float:
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def from_dsjson(context: Mapping[str, Any]) -> dict[str, Any]:
    """The `c` of a Vowpal Wabbit event, as `shared` features and `candidates`, each named after its namespace."""

    def features(value: Any, name: str) -> Iterator[tuple[str, Any]]:
        if isinstance(value, Mapping):
            for key, item in value.items():
                yield from () if key.startswith("_") else features(item, f"{name}.{key}" if name else key)
        elif isinstance(value, list):  # Of parts of one namespace, or of numbers.
            for position, item in enumerate(value):
                yield from features(item, name if isinstance(item, Mapping) else f"{name}.{position}")
        else:
            yield name.casefold(), value

    shared, *candidates = (
        dict(features(each, "")) or {"constant": 1} for each in (context, *context.get("_multi", ()))
    )
    return {"shared": shared, "candidates": candidates}


def _is_frame(records: Requests) -> bool:
    return hasattr(records, "columns")


def _names(records: Requests) -> dict[str, Any]:
    """Every column, by its folded name."""
    names = records.columns if _is_frame(records) else set().union(*records)
    return {fold(str(name)): name for name in names}


def _column(records: Requests, name: str) -> list[Any]:
    """As in the logs, a column's letter case does not matter."""
    if _is_frame(records):
        spelled = name if name in records else _names(records).get(fold(name))
        return [None] * len(records) if spelled is None else list(records[spelled].tolist())
    return [record[name] if name in record else record.get(_names([record]).get(fold(name))) for record in records]


def _follow(records: Requests, path: Keys) -> list[Any]:
    values = _column(records, str(path[0]))
    for key in path[1:]:
        values = [container.get(key) if container else None for container in map(_container, values)]
    return values


def _container(value: Any) -> dict[Any, Any] | None:
    """A map, struct or list, as a dict by key or position."""
    if type(value) is dict and type(next(iter(value), "")) is str:
        return value
    if isinstance(value, str) and value.strip().lower() not in MISSING:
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
