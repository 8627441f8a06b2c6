"""A config being written: its settings with their comments, and what the user must still say."""

import re
from dataclasses import dataclass, field
from textwrap import wrap
from typing import Any

import yaml


@dataclass
class Draft:
    lines: list[str] = field(default_factory=list)
    questions: dict[str, str] = field(default_factory=dict)  # By setting.
    warnings: list[str] = field(default_factory=list)
    indent: str = ""

    def section(self, name: str) -> None:
        self.lines.append(f"{name}:")
        self.indent = "  "

    def note(self, comment: str) -> None:
        self.lines += (f"{self.indent}# {line}" for line in wrap(comment, 108, break_on_hyphens=False))

    def warn(self, warning: str) -> None:
        self.warnings.append(warning)
        self.note(f"CHECK: {warning}")

    def set(self, key: str, value: object, comment: str = "") -> None:
        self._add(f"{key}: {_spelled(value)}", comment)

    def offer(self, key: str, value: object, comment: str) -> None:
        """A setting that is commented out."""
        self._add(f"# {key}: {_spelled(value)}", comment)

    def ask(self, key: str, question: str) -> None:
        """A setting with no value."""
        self.questions[f"logs.{key}"] = question
        self.note(f"TODO: {question}")
        self.lines.append(f"{self.indent}{key}:")

    def _add(self, setting: str, comment: str) -> None:
        self.lines.append(f"{self.indent}{setting:38}  # {comment}" if comment else f"{self.indent}{setting}")

    @property
    def text(self) -> str:
        return "\n".join(self.lines) + "\n"


def _spelled(value: Any) -> str:
    """On one line. Names from the logs stay text, whatever they hold."""
    if isinstance(value, list):
        return f"[{', '.join(map(_spelled, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_spelled(key)}: {_spelled(item)}" for key, item in value.items()) + "}"
    if not isinstance(value, str):
        return str(value).lower()
    if re.fullmatch(r"[A-Za-z_/][\w./-]*", value) and yaml.safe_load(value) == value:
        return value
    return yaml.safe_dump(value, default_style='"', allow_unicode=True, width=1 << 30).strip()
