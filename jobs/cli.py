"""The `policyloop` command. The stack is imported inside each command, so that `--help` is instant."""

import json
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from pipeline.errors import InputError, PipelineError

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


@contextmanager
def _one_message() -> Iterator[None]:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # A scheduler's stop cleans up as Ctrl-C does.
    try:
        yield
    except PipelineError as error:
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(error.exit_status) from None
    except KeyboardInterrupt:
        print("interrupted: the same command resumes from here", file=sys.stderr)
        raise typer.Exit(130) from None


def _show(produce: Callable[[], dict[str, Any]], as_json: bool) -> None:
    with _one_message(), redirect_stdout(sys.stderr):
        result = produce()
    if as_json:
        print(json.dumps(result, allow_nan=False))
    else:
        from pipeline.report.summary import print_summary

        print_summary(result)


def _up_to(stage: Literal["preprocess", "train", "evaluate", "promote"]) -> Callable[..., None]:
    def command(config: ConfigFile, overrides: Overrides = None, date: Date = None, as_json: AsJson = False) -> None:
        def produce() -> dict[str, Any]:
            from pipeline.config import load_config

            loaded = load_config(config, [*(overrides or ()), *[f"date={date}"] * bool(date)])
            from pipeline import driver

            return driver.run(loaded, stage)

        _show(produce, as_json)

    return command


app.command("run", help="Preprocess, train, evaluate and promote, skipping what is done.")(_up_to("promote"))
app.command("preprocess", help="Turn the logs into a Petastorm dataset.")(_up_to("preprocess"))
app.command("train", help="Go as far as training the candidates.")(_up_to("train"))
app.command("evaluate", help="Go as far as the verdicts and the report; promote nothing.")(_up_to("evaluate"))
app.command("promote", help="Act on the verdicts, first running any stage that has not run.")(_up_to("promote"))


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

    _show(produce, as_json)


def _model_folder(model: str, config: Path | None, scratch: Path) -> Path:
    if ":/" not in model:
        return Path(model).absolute()
    from pipeline.config import load_config
    from pipeline.tracking import fetch_model, tracking_uri

    return fetch_model(model, tracking_uri(load_config(config) if config else None), scratch)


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

        with tempfile.TemporaryDirectory() as scratch:
            folder = _model_folder(model, config, Path(scratch)) if model else None
            return driver.collect(simulator, output, folder, episodes, seed, workers)

    _show(produce, as_json)


@app.command()
def predict(
    model: Annotated[str, typer.Argument(help="A model's folder, or an MLflow URI such as models:/NAME@champion.")],
    requests: Annotated[Path, typer.Argument(help="JSON lines, CSV or Parquet.")],
    config: Registry = None,
    seed: Annotated[int | None, typer.Option(help="Make the draws repeatable.", min=0)] = None,
) -> None:
    """Print a decision for each request, as JSON lines."""
    from pipeline.export.requests import read_requests
    from pipeline.export.serving import Decider, RequestError, policy_folder

    with _one_message(), tempfile.TemporaryDirectory() as scratch:
        folder = _model_folder(model, config, Path(scratch))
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
    sys.stdout.writelines(lines)


@app.command()
def approve(
    config: ConfigFile,
    version: Annotated[int, typer.Option(help="The challenger that you reviewed.")],
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Make the challenger champion, unless the champion has changed since it was judged."""
    from pipeline import driver
    from pipeline.config import load_config

    _show(lambda: driver.approve(load_config(config, overrides or ()), version), as_json)


@app.command()
def ui(config: ConfigFile, overrides: Overrides = None, host: str = "127.0.0.1", port: int = 5000) -> None:
    """Serve the MLflow UI for this config's runs."""
    from pipeline.config import load_config
    from pipeline.tracking import serve_ui

    with _one_message():
        serve_ui(load_config(config, overrides or ()), host, port)


def main(*command: str) -> None:
    app([*command, *sys.argv[1:]], prog_name="policyloop")


if __name__ == "__main__":
    main()
