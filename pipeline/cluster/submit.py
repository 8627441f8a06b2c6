"""Sending a run to a cluster through Ray's Jobs API, and following it."""

import json
import logging
import os
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ray.exceptions import AuthenticationError
from ray.job_submission import JobStatus, JobSubmissionClient

from pipeline.cluster.existing import check_reachable, shipping
from pipeline.config import Config, load_config
from pipeline.config.section import seconds
from pipeline.console import console
from pipeline.errors import InputError, PipelineError
from pipeline.processes import environment
from pipeline.secrets import redact, remember_password

RESULT = "policyloop result: "  # Starts the line of the job's log that holds it.
_ORDER = "order.json"
# A node that has our Python uses it: if it was started without activating that environment, `python` is another.
_ENTRYPOINT = 'P={}; "$P" -P -c "import ray" 2>/dev/null || P=python; exec "$P" -P -m jobs.submitted'


def submit(given: Mapping[str, Any], base: Path, code: Path, *, wait: bool) -> dict[str, Any]:
    """`given` is a config's contents, and `code` the package of entry points. Returns the run's result, and `job`."""
    config = load_config(given, base=base)
    with _client(config) as client, tempfile.TemporaryDirectory() as bundle:
        entry_points = shutil.copytree(code, Path(bundle, code.name), ignore=shutil.ignore_patterns("__pycache__"))
        # In a file, since Ray logs a job's command and variables, and these may hold credentials.
        (entry_points / _ORDER).write_text(json.dumps(_order(given, base, config), default=str))
        job = client.submit_job(
            entrypoint=_ENTRYPOINT.format(shlex.quote(sys.executable)),
            runtime_env=shipping(config, entry_points),
            metadata={"name": config.name},
        )
    console.print(f"submitted as {job}")
    if not wait:
        return {"job": {"id": job, "status": "PENDING"}}
    try:
        result = _follow(client, job, seconds(config.cluster.wait))
    except KeyboardInterrupt:
        client.stop_job(job)
        raise
    info = client.get_job_info(job)
    if result is None:
        error = InputError if info.driver_exit_code == InputError.exit_status else PipelineError
        # If the command ran, it has said why.
        why = f": {info.message}" if info.driver_exit_code is None else f" with status {info.driver_exit_code}."
        raise error(f"the job {job} {'was stopped' if info.status == JobStatus.STOPPED else 'failed'}{why}")
    return result | {"job": {"id": job, "status": info.status.value}}


def _order(given: Mapping[str, Any], base: Path, config: Config) -> dict[str, Any]:
    """What the config takes from this machine's clock and environment is settled here."""
    uri = config.tracking.uri or os.environ.get("MLFLOW_TRACKING_URI")
    remember_password(uri or "")
    settled = {
        "date": config.date,
        "tracking": config.tracking.model_dump() | {"uri": uri},
        "nightly": config.nightly.model_dump(),
        "cluster": config.cluster.model_dump() | {"ray": "auto"},
    }
    return {"config": {**given, **settled}, "base": base, "variables": config.cluster.forwarded()}


def ordered_config(code: Path) -> Config:
    """Within the job."""
    order = json.loads((code / _ORDER).read_bytes())
    os.environ.update(order["variables"])
    return load_config(order["config"], base=Path(order["base"]))


@contextmanager
def _client(config: Config) -> Iterator[JobSubmissionClient]:
    address = config.cluster.ray or os.environ.get("RAY_API_SERVER_ADDRESS") or os.environ.get("RAY_ADDRESS")
    if not address:
        raise InputError("say where to submit: set cluster.ray, or RAY_ADDRESS, to a URL such as http://head:8265.")
    remember_password(address)
    check_reachable(address)
    logging.getLogger("ray").setLevel(logging.ERROR)
    logging.getLogger("ray.dashboard.modules.dashboard_sdk").setLevel(logging.ERROR)
    try:
        # Ray prefers the first to the address that it is given. The second keeps a stray .gitignore from hiding code.
        with environment(RAY_API_SERVER_ADDRESS=address, RAY_RUNTIME_ENV_IGNORE_GITIGNORE="1"):
            yield JobSubmissionClient(address)
    except AuthenticationError:
        raise InputError(
            f"Ray at {address} did not accept a token. Set RAY_AUTH_MODE=token, and RAY_AUTH_TOKEN to the cluster's."
        ) from None
    except OSError as error:
        raise InputError(f"cannot submit to Ray at {address}: {error}") from None


def _follow(client: JobSubmissionClient, job: str, patience: float) -> dict[str, Any] | None:
    """Show the job's log until it ends. Polling, unlike Ray's stream, outlasts a dropped connection."""
    shown, heard, result = 0, time.monotonic(), None
    while True:
        try:
            ended, log = client.get_job_status(job).is_terminal(), client.get_job_logs(job)
        except (OSError, RuntimeError) as error:
            if time.monotonic() - heard > patience:
                raise PipelineError(f"lost touch with the job {job}, which may still be running: {error}") from None
        else:
            lines, heard = log.split("\n")[:-1], time.monotonic()
            for line in lines[shown:]:
                if line.startswith(RESULT):
                    result = json.loads(line.removeprefix(RESULT))
                else:
                    console.print(redact(line))
            shown = max(shown, len(lines))
            if ended:
                return result
        time.sleep(1)
