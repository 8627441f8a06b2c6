"""Logs to a first config."""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pipeline.config import read_config
from pipeline.config.logs import Logs, Source
from pipeline.config.section import refuse_unknown
from pipeline.config.yaml_text import parse_yaml
from pipeline.data.files import log_files
from pipeline.data.init.propose import propose
from pipeline.data.init.sample import take_sample
from pipeline.data.launch import Launch
from pipeline.data.spark import spark_session
from pipeline.errors import InputError
from pipeline.locations import locate


def init(logs: str, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """`overrides` are settings of `logs`, such as logs.reward=click."""
    given = read_config({}, [override.removeprefix("logs.") for override in overrides])
    refuse_unknown(given, [key for key in Logs.model_fields if key != "path"])
    try:
        reading = {key: value for key, value in given.items() if key in Source.model_fields}
        source = Source.model_validate({"path": str(locate(logs)), **reading})
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"logs.{'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
    log_files(source)  # A wrong path need not wait for Spark.
    with tempfile.TemporaryDirectory() as scratch, spark_session(Launch(Path(scratch, "spark.log"))) as spark:
        sample = take_sample(spark, source)
    draft = propose(_name(source.path[0]), sample, given)
    return {
        "config": parse_yaml(draft.text, "the config"),
        "text": draft.text,
        "questions": draft.questions,
        "warnings": draft.warnings,
    }


def _name(path: str) -> str:
    stems = (re.sub(r"[^\w-]+", "_", part.partition(".")[0]).strip("_-") for part in reversed(path.split("/")))
    return next(filter(None, stems), "policy")[:100]
