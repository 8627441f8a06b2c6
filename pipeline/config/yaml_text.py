"""YAML as people write it."""

import re
from typing import Any

import yaml

from pipeline.errors import InputError


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, and keeps words such as `no` and ids such as `007` as text."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen: list[object] = []
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
            seen.append(key.value)
        return super().construct_mapping(node, deep)

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        if isinstance(value, str) and re.fullmatch(r"(?i)yes|no|on|off|0\d+|\d+[:-][\d:-]+", value):
            return "tag:yaml.org,2002:str"
        return str(super().resolve(kind, value, implicit))


def parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:  # Its own message quotes the line, which may hold a password.
        line = f" on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        pasted = "\xa0".encode() in (text.encode() if isinstance(text, str) else text)
        hint = ". It has no-break spaces, as text copied from a web page does: retype them." * pasted
        raise InputError(f"{origin} is not valid YAML{line}: {error.problem}{hint}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{origin} is not valid YAML in UTF-8: {' '.join(str(error).split())}") from None
