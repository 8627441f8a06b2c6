"""Stored things appear whole or not at all, are keyed by their ingredients, and carry a format version.

A location is on a file system or in an object store. There, a folder cannot appear in one step, so a marker
stands beside it while it is being written or removed: ask `stored`, not `exists`, whether a folder is there.
"""

import functools
import hashlib
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, Union

from pipeline.errors import Damaged, require

if TYPE_CHECKING:  # Learners write checkpoints on machines that have only torch.
    from upath import UPath

Location: TypeAlias = Union[Path, "UPath"]  # A local `UPath` is a `Path`.
FORMAT_VERSION = 1


@functools.cache
def code_digest() -> str:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:12]


def key_of(*ingredients: object) -> str:
    """A name that changes when any ingredient, or this package's code, does."""
    text = json.dumps([code_digest(), ingredients], sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def stored(path: Location) -> bool:
    return path.exists() and (isinstance(path, Path) or not _partial(path).exists())


def remove(path: Location) -> None:
    if isinstance(path, Path):
        if path.is_dir() and not path.is_symlink():
            doomed = path if path.suffix == ".partial" else _partial(path)
            if doomed != path:  # Were this cut off, half a folder would pass for a whole one.
                remove(doomed)
                path.rename(doomed)
            shutil.rmtree(doomed)
        path.unlink(missing_ok=True)
    elif path.exists():
        with _marked(path):
            _clear(path)


@contextmanager
def atomically(path: Location) -> Iterator[Path]:
    """Yield a local place to make a file or folder, which replaces `path` if the block succeeds."""
    if isinstance(path, Path):
        draft = Path(_partial(path))
        path.parent.mkdir(parents=True, exist_ok=True)
        remove(draft)  # A killed run may have left one.
        try:
            yield draft
            if path.is_dir():
                shutil.rmtree(path)
            draft.replace(path)
        finally:
            remove(draft)
        return
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch, path.name)
        yield draft
        if draft.is_file():
            return path.fs.put_file(str(draft), path.path)
        files = [file for file in draft.rglob("*") if file.is_file()]
        with _marked(path):
            _clear(path)
            path.fs.put([*map(str, files)], [f"{path.path}/{file.relative_to(draft)}" for file in files])


@contextmanager
def local_copy(path: Location) -> Iterator[Path]:
    """The file or folder itself if it is local, or else a copy that lasts as long as the block."""
    if isinstance(path, Path):
        yield Path(path)
        return
    if not stored(path):
        raise FileNotFoundError(f"there is nothing at {path}")
    with tempfile.TemporaryDirectory() as scratch:
        copy, files = Path(scratch, path.name), path.fs.find(path.path)
        path.fs.get(files, [f"{copy}{file.removeprefix(path.path)}" for file in files])
        yield copy


def _partial(path: Any) -> Any:
    return path.with_name(f"{path.name}.partial")


@contextmanager
def _marked(path: "UPath") -> Iterator[None]:
    """The marker stays if the block fails."""
    _partial(path).write_bytes(b"")
    yield
    _partial(path).unlink()


def _clear(path: "UPath") -> None:
    with suppress(FileNotFoundError):
        path.fs.rm(path.path, recursive=True)


def read_bytes(path: Location) -> bytes:
    """In one request. An object's own `read_bytes` takes several, and fails if it is replaced between them."""
    return path.read_bytes() if isinstance(path, Path) else bytes(path.fs.cat_file(path.path))


def write_json(path: Location, record: dict[str, Any]) -> None:
    with atomically(path) as draft:
        draft.write_text(json.dumps({"format_version": FORMAT_VERSION, **record}, allow_nan=False), "utf-8")


def read_json(path: Location) -> dict[str, Any]:
    try:
        record: dict[str, Any] = json.loads(read_bytes(path))
        version = record.pop("format_version")
    except (ValueError, KeyError, AttributeError, TypeError):
        raise Damaged(f"{path} is damaged.") from None
    check_format(version, path)
    return record


def read_record(path: Location) -> dict[str, Any] | None:
    """For what can be made again: None if it is missing or damaged."""
    with suppress(FileNotFoundError, Damaged):
        return read_json(path)
    return None


def check_format(version: int, path: Location) -> None:
    require(
        version <= FORMAT_VERSION,
        f"{path} has format version {version}, but this policyloop reads up to {FORMAT_VERSION}. Upgrade it.",
    )
