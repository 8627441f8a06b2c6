"""The connection to MLflow, and what is done when it is lost."""

import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any, TypeVar

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from requests import RequestException
from sqlalchemy.exc import OperationalError

from pipeline.config import Config
from pipeline.config.section import seconds
from pipeline.console import console
from pipeline.errors import InputError, PipelineError, is_full_disk, require
from pipeline.processes import environment
from pipeline.secrets import redact, remember_password, without_credentials

T = TypeVar("T")
# MLflow's own would hold one call to a dead server for four minutes.
_HTTP = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1", "MLFLOW_HTTP_REQUEST_TIMEOUT": "30"}


class Unavailable(PipelineError):
    """MLflow does not answer, but may later."""


def tracking_uri(config: Config | None) -> str:
    uri = (config and config.tracking.uri) or os.environ.get("MLFLOW_TRACKING_URI")
    if config and not uri:
        require(
            not config.output.protocol,
            f"MLflow's database cannot be kept in {config.output}. Set tracking.uri or MLFLOW_TRACKING_URI.",
        )
        uri = f"sqlite:///{config.output}/mlflow.db"
    require(bool(uri), "a model URI needs --config, or MLFLOW_TRACKING_URI, to say where it is registered.")
    remember_password(str(uri))
    return str(uri)


@contextmanager
def session(uri: str) -> Iterator[None]:
    with environment(**{name: os.environ.get(name, value) for name, value in _HTTP.items()}), explained(uri):
        yield


@contextmanager
def explained(uri: str) -> Iterator[None]:
    """MLflow's failures leave the block as `Unavailable` if they may pass, or else as `InputError`."""
    try:
        yield
    except (MlflowException, RequestException, OperationalError) as error:
        said = f"cannot use MLflow at {without_credentials(uri)}: {_cause(error)}"
        if is_full_disk(error):
            raise PipelineError(said) from None
        refused = isinstance(error, MlflowException) and error.get_http_status_code() in {*range(400, 429)} - {408}
        raise (InputError if refused else Unavailable)(said) from None


class Store:
    """Connects when first used. Use it within `session`."""

    def __init__(self, config: Config) -> None:
        self.config, self.name, self.uri = config, config.name, tracking_uri(config)
        self.shown = without_credentials(self.uri)

    @cached_property
    def client(self) -> MlflowClient:
        return MlflowClient(self.uri, self.uri)

    @cached_property
    def experiment(self) -> str:
        if found := self.client.get_experiment_by_name(self.name):
            require(
                found.lifecycle_stage == "active",
                f"the MLflow experiment {self.name!r} was deleted: restore it, or change name.",
            )
            return str(found.experiment_id)
        # A server places artifacts itself. A database would put them in ./mlruns.
        location = None if self.uri.startswith(("http", "databricks")) else (self.config.output / "artifacts").as_uri()
        kind = {"mlflow.experimentKind": "custom_model_development"}
        return self.client.create_experiment(self.name, location, kind)

    @contextmanager
    def session(self) -> Iterator["Store"]:
        with session(self.uri):
            yield self

    def explained(self) -> AbstractContextManager[None]:
        return explained(self.uri)

    def patiently(self, step: Callable[[], T]) -> T:
        """`step` must be safe to repeat."""
        wait, started = self.config.tracking.wait, None
        while True:
            try:
                with self.explained():
                    return step()
            except Unavailable as error:
                if started is None:
                    console.print(f"MLflow is down. Waiting up to {wait} for it.")
                    started = time.monotonic()
                if time.monotonic() - started > seconds(wait):
                    raise Unavailable(f"{error}. The work so far is stored: the same command resumes.") from None
                time.sleep(1)


def _cause(error: BaseException) -> str:
    """The innermost, which is the one that says what happened."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return " ".join(redact(str(error)).split())[:300]


def key(name: str) -> str:
    """One that MLflow accepts."""
    return re.sub(r"[^\w /-]", "_", name).replace("//", "/_")[:250].strip("/")


def flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from flat(value, f"{prefix}{name}/")
        elif value is not None:
            yield key(f"{prefix}{name}"), value


def every(search: Callable[..., Any]) -> Iterator[Any]:
    """The items on every page of a search."""
    page = search()
    yield from page
    while page.token:
        page = search(page_token=page.token)
        yield from page
