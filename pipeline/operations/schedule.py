"""A scheduler's entry for a config. Each runs the day before, in UTC, if the logs have times."""

import os
import re
import shlex
import shutil
import sysconfig
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.config import Config
from pipeline.errors import InputError, require
from pipeline.secrets import redact

# A scheduler starts with an environment of its own, in which a run would quietly go somewhere else.
_CARRIED = (
    "JAVA_HOME",
    "PYTHONPATH",
    "MLFLOW_TRACKING_URI",
    "RAY_ADDRESS",
    "RAY_AUTH_MODE",
    "AWS_ENDPOINT_URL",
    "AWS_PROFILE",
    "AWS_DEFAULT_REGION",
)
_DAG = '''"""Runs policyloop each night. For Airflow 3."""

import datetime
import subprocess

from airflow.sdk import dag, task

COMMAND = {command!r}


@dag(
    dag_id={name!r},
    schedule={when!r},
    start_date=datetime.datetime(2025, 1, 1, tzinfo=datetime.timezone.utc),
    catchup=False,
    max_active_runs=1,
)
def nightly():
    # A retry resumes a run that failed, and looks again at logs that were late.
    @task(retries=2, retry_delay=datetime.timedelta(minutes=30))
    def run(data_interval_end=None):
{body}

    run()


nightly()
'''
_DATED = """\
        end = data_interval_end or datetime.datetime.now(datetime.timezone.utc)
        day = end.astimezone(datetime.timezone.utc).date() - datetime.timedelta(days=1)
        subprocess.run([*COMMAND, "--date", str(day)], check=True)"""
_UNDATED = "        subprocess.run(COMMAND, check=True)"


def cron(config: Config, file: Path, overrides: Sequence[str], when: str) -> str:
    line = shlex.join([*_command(config, file, overrides), *date_option(config)])
    require(not re.search(r"[\n\r\\]", line), "a cron line cannot hold a line break or a backslash.")
    return f"{checked(when)} " + line.replace("%", r"\%") + "\n"


def airflow(config: Config, file: Path, overrides: Sequence[str], when: str) -> str:
    command, body = _command(config, file, overrides), _DATED if date_option(config) else _UNDATED
    return _DAG.format(command=command, name=slug(config), when=checked(when), body=body)


def date_option(config: Config) -> list[str]:
    return ["--date", "yesterday"] if config.logs.time else []


def slug(config: Config) -> str:
    """Short enough for the names that KubeRay derives from it."""
    return f"policyloop-{re.sub('[^a-z0-9]+', '-', config.name.lower())}"[:40].rstrip("-")


def checked(when: str) -> str:
    require(
        re.fullmatch(r"[\d*,/-]+( [\d*,/-]+){2}( [\w*,/-]+){2}", when, re.ASCII) is not None,
        f"--at must be a cron expression such as '0 3 * * *', not {when!r}.",
    )
    return when


def variables(names: Sequence[str] = _CARRIED) -> dict[str, str]:
    return {name: os.environ[name] for name in names if os.environ.get(name)}


def refuse_credentials(texts: Mapping[str, Any]) -> None:
    for name, text in texts.items():
        require(
            redact(str(text)) == str(text),
            f"{name} holds a credential, which the printed entry would show. Give that to the scheduler as a variable: "
            "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or POLICYLOOP_WEBHOOK.",
        )


def _command(config: Config, file: Path, overrides: Sequence[str]) -> list[str]:
    program = shutil.which("policyloop", path=sysconfig.get_path("scripts")) or shutil.which("policyloop")
    if not program:
        raise InputError("the policyloop command is not installed, so a scheduler could not start it.")
    carried = variables()
    if java := shutil.which("java"):
        carried["PATH"] = os.pathsep.join(dict.fromkeys([str(Path(java).parent), "/usr/bin", "/bin"]))
    refuse_credentials(carried | {override.partition("=")[0]: override for override in overrides})
    verb = "submit" if (config.cluster.ray or carried.get("RAY_ADDRESS", "")).startswith("http") else "run"
    return [
        "env",
        *(f"{name}={value}" for name, value in carried.items()),
        program,
        verb,
        str(file.absolute()),
        *overrides,
    ]
