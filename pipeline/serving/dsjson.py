"""Vowpal Wabbit's events."""

from collections.abc import Iterator, Mapping
from typing import Any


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
