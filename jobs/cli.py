"""The `policyloop` command. The stack is imported inside each command, so that `--help` is instant."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from jobs.init import init
from jobs.output import one_message, show
from pipeline.errors import InputError, require

if TYPE_CHECKING:
    from pipeline.config import Config

app = typer.Typer(
    help="Decision logs in, a provably better policy out.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="The YAML file that describes the run.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as train.steps=500.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
Date = Annotated[str | None, typer.Option(help="The last day of logs to use, in UTC: 2025-01-31, today or yesterday.")]
Registry = Annotated[Path | None, typer.Option("--config", help="Look a model URI up where this config tracks.")]
_BATCH = 4096


def _load(config: Path, overrides: list[str] | None) -> "Config":
    from pipeline.config import load_config

    return load_config(config, overrides or ())


def _drive(action: str, config: Path, overrides: list[str] | None, *arguments: object) -> dict[str, Any]:
    loaded = _load(config, overrides)  # First, so that a mistake in it is reported before the stack is imported.
    return dict(resolve_name(f"pipeline.{action}")(loaded, *arguments))


def _and(overrides: list[str] | None, settings: dict[str, str | None]) -> list[str]:
    """Options that stand for settings."""
    return [*(overrides or ()), *(f"{key}={json.dumps(value)}" for key, value in settings.items() if value is not None)]


def _up_to(stage: str) -> Any:
    def command(config: ConfigFile, overrides: Overrides = None, date: Date = None, as_json: AsJson = False) -> None:
        show(lambda: _drive("driver:run", config, _and(overrides, {"date": date}), stage), as_json)

    return command


app.command("run", help="Preprocess, train, evaluate and promote, skipping what is done.")(_up_to("promote"))
app.command("preprocess", help="Turn the logs into a Petastorm dataset.")(_up_to("preprocess"))
app.command("train", help="Go as far as training the candidates.")(_up_to("train"))
app.command("evaluate", help="Go as far as the verdicts and the report; promote nothing.")(_up_to("evaluate"))
app.command("promote", help="Act on the verdicts, first running any stage that has not run.")(_up_to("promote"))
app.command()(init)


@app.command()
def demo(
    overrides: Overrides = None,
    output: Annotated[Path, typer.Option(help="Where the logs and the run go.")] = Path("runs/demo"),
    as_json: AsJson = False,
) -> None:
    """Run on simulated logs, and show each estimate beside the true value."""

    def produce() -> dict[str, Any]:
        from pipeline.demo.run import run_demo

        return run_demo(output, overrides or ())

    show(produce, as_json)


@contextmanager
def _model_folder(model: str, config: Path | None) -> Iterator[Path]:
    from pipeline.locations import in_mlflow, locate
    from pipeline.storage import local_copy, stored

    if in_mlflow(model):
        from pipeline.tracking.models import downloaded
        from pipeline.tracking.store import session, tracking_uri

        uri = tracking_uri(_load(config, None) if config else None)
        with session(uri), downloaded(model, uri) as folder:
            yield folder
    else:
        require(stored(locate(model)), f"there is no policyloop model at {locate(model)}")
        with local_copy(locate(model)) as folder:
            yield folder


@app.command()
def collect(
    simulator: Annotated[str, typer.Argument(help="A Gymnasium id, such as CartPole-v1, or module:id.")],
    output: Annotated[Path, typer.Argument(help="A folder. Other policies' and seeds' logs in it are kept.")],
    model: Annotated[str | None, typer.Option(help="A model's folder or MLflow URI. Default: uniform.")] = None,
    episodes: Annotated[int, typer.Option(min=1)] = 100,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    workers: Annotated[int, typer.Option(min=0, help="0 runs in this process, and any more on Ray.")] = 0,
    config: Registry = None,
    as_json: AsJson = False,
) -> None:
    """Roll a policy out in a simulator, write logs, and print the settings that read them."""

    def produce() -> dict[str, Any]:
        from pipeline import driver

        with _model_folder(model, config) if model else nullcontext() as folder:
            return driver.collect(simulator, output, folder, episodes, seed, workers)

    show(produce, as_json)


@app.command()
def predict(
    model: Annotated[str, typer.Argument(help="A model's folder, or an MLflow URI such as models:/NAME@champion.")],
    requests: Annotated[Path, typer.Argument(help="JSON lines, CSV or Parquet.")],
    config: Registry = None,
    seed: Annotated[int | None, typer.Option(help="Make the draws repeatable.", min=0)] = None,
) -> None:
    """Print a decision for each request, as JSON lines."""
    from pipeline.export.requests import read_requests
    from pipeline.serving.decider import Decider, policy_folder
    from pipeline.serving.values import RequestError

    with one_message(), _model_folder(model, config) as folder:
        records = read_requests(requests)
        try:
            decider = Decider(policy_folder(folder), seed)
            lines = [
                json.dumps(d, default=str) + "\n"
                for at in range(0, len(records), _BATCH)
                for d in decider.decide(records[at : at + _BATCH])
            ]
        except RequestError as error:
            raise InputError(str(error)) from None
    if records and (lacking := decider.lacking(records)):
        print(f"warning: these are in no request, and so count as missing: {', '.join(lacking[:20])}", file=sys.stderr)
    sys.stdout.writelines(lines)


@app.command()
def approve(
    config: ConfigFile,
    version: Annotated[int, typer.Option(help="The challenger that you reviewed.")],
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Make the challenger champion, unless the champion has changed since it was judged."""
    show(lambda: _drive("oversight:approve", config, overrides, version), as_json)


@app.command()
def rollback(config: ConfigFile, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Go back to the previous champion. The model that is rolled back is not promoted again."""
    show(lambda: _drive("oversight:rollback", config, overrides), as_json)


@app.command()
def status(config: ConfigFile, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Show the champion, whether each has delivered, and how the latest runs ended."""
    show(lambda: _drive("oversight:status", config, overrides), as_json)


@app.command()
def submit(
    config: ConfigFile,
    overrides: Overrides = None,
    date: Date = None,
    address: Annotated[str | None, typer.Option(help="Ray's dashboard. Default: cluster.ray, or RAY_ADDRESS.")] = None,
    wait: Annotated[bool, typer.Option(help="Follow the job's log, and exit as it does.")] = True,
    as_json: AsJson = False,
) -> None:
    """Send the run, with this code, to a Ray cluster."""

    def produce() -> dict[str, Any]:
        from pipeline.cluster import submit as jobs_api
        from pipeline.config import read_config

        given = read_config(config, _and(overrides, {"date": date, "cluster.ray": address}))
        return jobs_api.submit(given, config.absolute().parent, Path(__file__).parent, wait=wait)

    show(produce, as_json)


@app.command()
def schedule(
    config: ConfigFile,
    overrides: Overrides = None,
    kind: Annotated[Literal["cron", "kubernetes", "airflow"], typer.Option("--format", "--for")] = "cron",
    at: Annotated[str, typer.Option(help="A cron expression.")] = "0 3 * * *",
    image: Annotated[str | None, typer.Option(help="For Kubernetes: the image built from the Dockerfile.")] = None,
    as_json: AsJson = False,
) -> None:
    """Print a cron line, a Kubernetes CronJob or an Airflow DAG that runs this config nightly."""
    from pipeline.config import read_config
    from pipeline.operations.kubernetes import kubernetes
    from pipeline.operations.schedule import airflow, cron

    with one_message():
        loaded = _load(config, overrides)
        if kind == "kubernetes":
            entry = kubernetes(loaded, read_config(config, overrides or ()), at, image)
        else:
            entry = (cron if kind == "cron" else airflow)(loaded, config, overrides or (), at)
    sys.stdout.write(json.dumps({"format": kind, "entry": entry}) + "\n" if as_json else entry)


@app.command()
def ui(config: ConfigFile, overrides: Overrides = None, host: str = "127.0.0.1", port: int = 5000) -> None:
    """Serve the MLflow UI for this config's runs."""
    from pipeline.tracking.ui import serve_ui

    with one_message():
        serve_ui(_load(config, overrides), host, port)


def main(*command: str) -> None:
    app([*command, *sys.argv[1:]], prog_name="policyloop")


if __name__ == "__main__":
    main()
