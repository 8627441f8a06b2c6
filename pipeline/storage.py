"""Stored things appear whole or not at all, are keyed by their ingredients, and carry a format version."""

import functools
import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pipeline.errors import require

FORMAT_VERSION = 1


@functools.cache
def code_digest() -> str:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:12]


def key_of(*ingredients: object) -> str:
    """A name that changes when any ingredient, or this package's code, does."""
    text = json.dumps([code_digest(), ingredients], sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    path.unlink(missing_ok=True)


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yield a place to make a file or folder, which is moved to `path` if the block succeeds."""
    draft = path.with_name(f"{path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    remove(draft)  # A killed run may have left one.
    try:
        yield draft
        draft.replace(path)
    finally:
        remove(draft)


def write_json(path: Path, record: dict[str, Any]) -> None:
    with atomically(path) as draft:
        draft.write_text(json.dumps({"format_version": FORMAT_VERSION, **record}, allow_nan=False), "utf-8")


def read_json(path: Path) -> dict[str, Any]:
    record: dict[str, Any] = json.loads(path.read_bytes())
    check_format(record.pop("format_version"), path)
    return record


def check_format(version: int, path: Path) -> None:
    require(
        version <= FORMAT_VERSION,
        f"{path} has format version {version}, but this policyloop reads up to {FORMAT_VERSION}. Upgrade it.",
    )
