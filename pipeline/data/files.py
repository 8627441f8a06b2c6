"""Finding the files that a config names, and the dataset that they make. Nothing here starts Spark for files."""

import glob
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.config import Config
from pipeline.config.logs import Source
from pipeline.errors import Blocked, InputError, require
from pipeline.locations import locate
from pipeline.storage import Location, key_of
from pipeline.text_files import reading


class NoLogsError(InputError):
    pass


class File(NamedTuple):
    url: str
    size: int
    version: str  # It changes when the file does.

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


def dataset_folder(config: Config) -> Location:
    try:
        contents = [versions(config, key) for key in config.logs.sources]
    except NoLogsError as error:
        raise no_logs(config, str(error)) from None
    settings = config.model_dump(include={"logs": True, "features": True, "evaluate": {"segment"}})
    date = config.date if config.logs.time else None
    return config.output / "datasets" / key_of(contents, settings, config.holdout, config.policy_columns, date)


def no_logs(config: Config, message: str) -> Exception:
    """On a given night, missing logs are an outage rather than a mistake in the config."""
    return Blocked(message) if config.date else InputError(message)


def versions(config: Config, key: str) -> list[File]:
    """What changes when the source that the setting `key` describes does."""
    source = config.logs.sources[key]
    if source.path:
        return log_files(source, key)
    return [File(key, *import_module("pipeline.data.sources").digest(config, key))]


def log_files(source: Source, key: str = "logs") -> list[File]:
    """As in Spark, names in a folder that start with `_` or `.` are not data. A table or a query has no files."""
    found: set[File] = set()
    for pattern in source.path:
        with reading(pattern):
            matches = list(_remote(pattern) if "://" in pattern else _local(pattern))
        if not matches and not locate(pattern).exists():
            raise NoLogsError(f"{key}.path: there is nothing at {pattern}")
        found.update(matches)
    files = sorted(file for file in found if file.size and file.name[0] != "." and file.name != "_SUCCESS")
    if source.path and not files:
        raise NoLogsError(f"the {key} are empty: there is no file with content at {', '.join(source.path)}")
    return files


def _hidden(below: str) -> bool:
    return any(name[:1] in (".", "_") for name in below.split("/"))


def _local(pattern: str) -> Iterator[File]:
    matches = [pattern] if Path(pattern).exists() else glob.glob(pattern, recursive=True)  # noqa: PTH207
    for match in map(Path, matches):
        inside = (path for path in match.rglob("*") if not _hidden(str(path.relative_to(match))))
        for path in filter(Path.is_file, inside if match.is_dir() else [match]):
            stat = path.stat()
            yield File(str(path), stat.st_size, str(stat.st_mtime_ns))


def _remote(pattern: str) -> Iterator[File]:
    place, scheme = locate(pattern), pattern.partition("://")[0]
    require(scheme not in ("http", "https"), f"{pattern}: logs cannot be listed over HTTP. Download them first.")
    system: Any = place.fs
    is_pattern = glob.has_magic(place.path) and not place.exists()
    matches = system.glob(place.path, detail=True) if is_pattern else {place.path: {"type": "directory"}}
    for match, about in matches.items():
        inside = system.find(match, detail=True) if about["type"] == "directory" else {match: about}
        for path, info in inside.items():
            if not _hidden(path.removeprefix(match)):
                version = next((info[k] for k in ("ETag", "etag", "mtime", "LastModified") if k in info), "")
                yield File(system.unstrip_protocol(path), int(info["size"]), str(version))
