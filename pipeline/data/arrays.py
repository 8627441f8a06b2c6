"""The single values within nested Arrow columns, and the floats that they are stored as."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.data.limits import MAX_FIELDS
from pipeline.errors import InputError, require
from pipeline.schema import UNSEEN, Array, Field
from pipeline.serving.values import RequestError, number, text

Path = tuple[str | int, ...]
Columns = Mapping[Path, pa.Array]
TOO_MANY_FIELDS = f"the logs hold more than {MAX_FIELDS:,} features, the limit."


class Leaf(NamedTuple):
    path: Path
    rows: Array | slice  # Those that have a place for it.
    values: pa.Array


class Elements(NamedTuple):
    """Of all the lists, or maps, in a column."""

    row: Array
    position: Array
    values: pa.Array


def merged(batches: Sequence[pa.RecordBatch]) -> dict[str, pa.Array]:
    return {name: pa.concat_arrays([batch[name] for batch in batches]) for name in batches[0].schema.names}


def unbundled(bundle: pa.StructArray, paths: Sequence[Path]) -> Columns:
    """From `Table.bundle`."""
    return dict(zip(paths, bundle.flatten(), strict=False))


def is_list(array: pa.Array) -> bool:
    return bool(pa.types.is_list(array.type))


def lengths(lists: pa.Array) -> Array:
    return np.asarray(np.diff(lists.offsets.to_numpy()) * present(lists))


def present(array: pa.Array) -> Array:
    return np.asarray(array.is_valid().to_numpy(zero_copy_only=False))


def elements(lists: pa.Array) -> Elements:
    sizes = lengths(lists)
    row = np.repeat(np.arange(len(lists)), sizes)
    position = np.arange(len(row)) - (np.cumsum(sizes) - sizes)[row]
    return Elements(row, position, lists.values.take(lists.offsets.to_numpy()[row] + position))


def leaves(columns: Columns, is_set: Callable[[Path], bool] = lambda _: False) -> Iterator[Leaf]:
    """Structs by field, maps by key, and lists by position, or by the names that they hold if they are sets."""

    def within(path: Path, rows: Array | slice, array: pa.Array) -> Iterator[Leaf]:
        if pa.types.is_struct(array.type):
            for field, child in zip(array.type, array.flatten(), strict=True):
                yield from within((*path, field.name), rows, child)
        elif not pa.types.is_nested(array.type):
            require(not pa.types.is_binary(array.type), f"{Field(path).name!r} holds bytes, which cannot be a feature.")
            yield Leaf(path, rows, array)
        else:
            for key, owners, values in _children(array, is_list(array) and is_set(path)):
                yield from within((*path, key), owners if isinstance(rows, slice) else rows[owners], values)

    for path, array in columns.items():
        yield from within(path, slice(None), array)


def _children(array: pa.Array, as_set: bool) -> Iterator[tuple[str | int, Array | slice, pa.Array]]:
    sizes = lengths(array)
    longest = int(sizes.max(initial=0))
    require(longest <= MAX_FIELDS, TOO_MANY_FIELDS)
    if is_list(array) and not as_set and pa.types.is_floating(array.type.value_type) and (sizes == longest).all():
        matrix = array.flatten().to_numpy(zero_copy_only=False).reshape(len(array), longest)
        for index, series in enumerate(transposed(matrix)):  # An embedding needs no sorting.
            yield index, slice(None), pa.array(series)
        return
    row, groups, values = elements(array)
    keys: Sequence[str | int | None] = range(longest)
    if as_set:
        (groups, keys), values = names(values), pa.array(np.ones(len(row), np.float32))
    elif not is_list(array):
        coded = values.field(0).dictionary_encode()
        groups, keys, values = coded.indices.to_numpy(), [*map(str, coded.dictionary.to_pylist())], values.field(1)
    require(len(keys) <= MAX_FIELDS + 1, TOO_MANY_FIELDS)
    order = np.argsort(groups.astype(np.int16), kind="stable")
    edges, row, values = np.searchsorted(groups[order], np.arange(len(keys) + 1)), row[order], values.take(order)
    for key, start, end in zip(keys, edges, edges[1:], strict=False):
        if key is not None and end > start:
            yield key, row[start:end], values[start:end]


def transposed(matrix: Array) -> Array:
    """A contiguous copy, made in tiles that stay in the cache."""
    result = np.empty(matrix.shape[::-1], matrix.dtype)
    for row in range(0, matrix.shape[0], 1024):
        for column in range(0, matrix.shape[1], 1024):
            result[column : column + 1024, row : row + 1024] = matrix[row : row + 1024, column : column + 1024].T
    return result


def distinct(values: pa.Array) -> tuple[Array, list[object]]:
    """Each value's index among the distinct ones, of which the last is None."""
    if pa.types.is_null(values.type):
        return np.zeros(len(values), int), [None]
    coded = values.dictionary_encode()
    return coded.indices.fill_null(len(coded.dictionary)).to_numpy(), [*coded.dictionary.to_pylist(), None]


def names(values: pa.Array) -> tuple[Array, list[str | None]]:
    """As `distinct`, but spelled as serving spells them. Two may be spelled alike."""
    index, found = distinct(values)
    return index, [text(value) for value in found]


def codes(values: pa.Array, known: Iterable[str]) -> Array:
    """Each value's position in `known`: UNSEEN if it is not there, and NaN if it is missing."""
    (index, found), place = names(values), {name: position for position, name in enumerate(known)}
    return np.asarray(np.array([np.nan if name is None else place.get(name, UNSEEN) for name in found])[index])


def numbers(values: pa.Array, field: Field) -> Array:
    """NaN where missing. Times are in seconds."""
    if pa.types.is_string(values.type):
        (index, found), about = distinct(values), vars(field)
        try:
            return np.asarray(np.array([number(value, about) for value in found])[index])
        except RequestError as error:
            raise InputError(f"in the logs, {error}") from None
    if pa.types.is_date(values.type) or pa.types.is_timestamp(values.type):
        values = pc.divide(values.cast(pa.timestamp("us")).cast(pa.int64()).cast(pa.float64(), safe=False), 1e6)
    if not pa.types.is_floating(values.type):
        values = values.cast(pa.float64(), safe=False)
    return np.asarray(values.to_numpy(zero_copy_only=False))


def encode(columns: Columns, fields: Sequence[Field], size: int, dtype: type = np.float32) -> Array:
    """[size, len(fields)], NaN where missing."""
    place = {field.path: index for index, field in enumerate(fields)}
    sets = {field.path[:-1] for field in fields if field.member}
    matrix: Array = np.full((len(fields), size), np.nan, dtype)
    with np.errstate(over="ignore"):  # What a float32 cannot hold becomes infinite, and is refused as such.
        for path, rows, values in leaves(columns, sets.__contains__):
            if (index := place.get(path)) is not None:
                levels = fields[index].levels
                matrix[index, rows] = numbers(values, fields[index]) if levels is None else codes(values, levels)
    return transposed(matrix)
