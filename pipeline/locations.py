"""From what a user writes to a path on a file system or in an object store."""

import os
import re
from pathlib import Path

import fsspec
from upath import UPath

from pipeline.errors import InputError, require


def locate(given: object, base: Path = Path()) -> UPath:
    """A relative path starts at `base`. The text of the result locates the same place from anywhere."""
    text = str(given).removeprefix("file://")
    scheme, is_url, rest = text.partition("://")
    if not is_url:
        return UPath(os.path.normpath(base.absolute() / Path(text).expanduser()), protocol="")
    require(
        not re.match(r"[^/@]*:.*@", rest),
        f"a {scheme}:// URL must not hold credentials, since it is shown and recorded. "
        "Give them in the environment (for S3: AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY).",
    )
    try:
        fsspec.get_filesystem_class(scheme)
    except (ValueError, ImportError) as error:
        raise InputError(f"cannot use {scheme}:// URLs: {error}") from None
    # Other processes write here too, so a cached listing would be wrong.
    return UPath(text.rstrip("/"), use_listings_cache=False)


def in_mlflow(model: str) -> bool:
    """Whether a reference to a model is for MLflow to resolve, rather than a location."""
    return model.startswith(("models:/", "runs:/", "mlflow-artifacts:/", "dbfs:/", "http://", "https://"))
