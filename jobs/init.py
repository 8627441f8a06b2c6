"""`policyloop init LOGS`."""

import json
import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from jobs.output import one_message


def init(
    logs: Annotated[str, typer.Argument(metavar="LOGS", help="A file, folder, glob or URL.")],
    settings: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="What you know, such as logs.reward=click.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the config, its questions and its warnings.")] = False,
) -> None:
    """Look at logs, and print a commented config for them."""
    with one_message(), redirect_stdout(sys.stderr):
        from pipeline.stages.init import init as propose

        result = propose(logs, settings or ())
    print(json.dumps(result) if as_json else result["text"].rstrip())
    if result["questions"] and not as_json:
        print(f"Before it runs, fill in: {', '.join(result['questions'])}", file=sys.stderr)
