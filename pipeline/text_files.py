"""What reading logs and reading requests share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from fsspec.implementations.local import LocalFileSystem

from pipeline.errors import InputError


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """UTF-8, compressed or not. A failure to read or to parse it within the block names the file."""
    try:
        with LocalFileSystem().open(str(path), "rt", compression="infer", encoding="utf-8-sig") as file:
            yield file
    except (ValueError, OSError, EOFError) as error:
        raise InputError(f"cannot read {path}: {error}") from None


def separator(header: str) -> str:
    return max(",;\t|", key=header.count)
