"""Keeping credentials out of whatever is shown or recorded."""

import os
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

SENSITIVE = r"(?i:secret|passw|pwd\b|token|credential|signature|(?:access|account|api|private)[._-]?key)"
_USER = re.compile(r"(?<=://)(?:[^/\s@:]*:(?!\d+/)[^\s'\"]*|[^/\s]*)@")  # A password may hold an unescaped / or @.
_PARAMETER = re.compile(rf"([?&;](?:[\w.-]*{SENSITIVE}[\w.-]*|sig)=)[^&;\s'\"]+")
_QUOTED = re.compile(r"(?i)((?:password|secret)['\"]?\s*[=:]?\s*)('[^']*'|\"[^\"]*\")")  # As in a query's options.
_SHORTEST = 6  # Hiding a shorter value wherever it occurs would garble messages, and so give it away.
_known: set[str] = set()


def without_credentials(text: str) -> str:
    """With its URLs still usable by someone who has credentials of their own."""
    return _PARAMETER.sub(r"\1***", _USER.sub("", text))


def remember(*secrets: str | None) -> None:
    _known.update(filter(None, secrets))


def remember_password(url: str) -> None:
    """Libraries quote the parts of a URL, too."""
    if user := _USER.search(url):
        password = user[0].removesuffix("@").split(":", 1)[-1]
        remember(password, unquote(password))


def redact(text: str) -> str:
    """For people to read: also without the values of sensitive variables and settings."""
    variables = {
        value
        for name, value in os.environ.items()
        if re.search(SENSITIVE, name) and not re.search("^(OLD)?PWD$|_(FILE|PATH)$", name)
    }
    text = _QUOTED.sub(r"\1'***'", without_credentials(text))
    for secret in sorted(_known | variables, key=len, reverse=True):
        text = text.replace(secret, "***") if len(secret) >= _SHORTEST else text
    return text


def redacted(value: Any, clean: Callable[[str], str] = redact) -> Any:
    if isinstance(value, dict):
        return {key: redacted(item, clean) for key, item in value.items()}
    if isinstance(value, list):
        return [redacted(item, clean) for item in value]
    return clean(value) if isinstance(value, str) else value
