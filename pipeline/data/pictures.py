"""Picture columns, decoded once and checked as they pass through Spark. A row stores its frame as raw bytes."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pandas as pd
from pyspark.sql import Column
from pyspark.sql import functions as F

from pipeline.data.arrays import Path
from pipeline.data.frames import limit_batches
from pipeline.data.values import Table
from pipeline.errors import require
from pipeline.schema import Field, Picture
from pipeline.serving.pictures import read_picture
from pipeline.serving.values import RequestError

_SURVEYED = 200


def survey_pictures(table: Table, paths: Sequence[Path]) -> tuple[Picture, ...]:
    """Each column's size is the commonest in its first rows."""
    pictures = []
    for path in paths:
        limit_batches(table.frame.sparkSession, 256)
        shapes: Counter[tuple[int, ...]] = Counter()
        for (value,) in table.frame.select(table.at(path).column).dropna().take(_SURVEYED):
            with suppress(RequestError):
                shapes[read_picture(value).shape] += 1
        require(
            bool(shapes),
            f"logs.images: {Field(path).name!r} holds no PNG or JPEG bytes, and no nested arrays of bytes.",
        )
        pictures.append(Picture(path, *shapes.most_common(1)[0][0]))
    sizes = {f"{picture.width}x{picture.height}" for picture in pictures}
    require(len(sizes) <= 1, f"logs.images: the columns must have one size, but have {' and '.join(sorted(sizes))}.")
    return tuple(pictures)


def decoded(table: Table, pictures: Sequence[Picture]) -> Column:
    """A struct of `bytes` (every column's channels, then rows, then columns) and the `problem`, if any."""

    def decode(*columns: pd.Series) -> pd.DataFrame:
        rows: list[tuple[bytes, str | None]] = []
        for values in zip(*columns, strict=True):
            try:
                frames = [read_picture(value, picture.shape) for value, picture in zip(values, pictures, strict=True)]
                rows.append((np.concatenate(frames).tobytes(), None))
            except RequestError as error:
                rows.append((b"", str(error)))
        return pd.DataFrame(rows, columns=["bytes", "problem"])

    in_batches = F.pandas_udf(decode, "bytes binary, problem string")  # type: ignore[call-overload]
    result: Column = in_batches(*(table.at(picture.path).column for picture in pictures))
    return result
