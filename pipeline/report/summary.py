"""The closing summary of a command."""

from collections.abc import Iterable, Mapping
from typing import Any

import yaml
from rich import box
from rich.console import Console
from rich.table import Column, Table

from pipeline.report.words import OUTCOMES, VERDICTS, delivery, interval

_SHOWN = 10


def print_summary(result: Mapping[str, Any]) -> None:
    """Shows whichever parts the result has."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 120

    def say(text: str, style: str = "") -> None:
        console.print(text, style=style, soft_wrap=True)

    if "logs" in result:  # A comment and settings, so that it can start a config.
        say(f"# {result['episodes']:,} episodes, {result['steps']:,} steps, mean return {interval(result['return'])}")
        say(yaml.safe_dump({"logs": result["logs"]}, sort_keys=False, default_flow_style=None).rstrip())
    if data := result.get("dataset"):
        say(
            f"{data['rows']:,} rows in {data['episodes']:,} episodes ({data['duplicate_rows']:,} "
            f"duplicate and {data['rejected_rows']:,} rejected rows left out)"
        )
        say(f"Dataset: {data['urls'][0]}" + (f"\nRejected rows: {data['rejected']}" if data["rejected"] else ""))
    if job := result.get("job"):
        say(f"Job {job['id']}: {job['status']}")
    if result.get("outcome") == "blocked":
        say("Blocked: nothing was trained.", "bold")
    elif "outcome" in result:
        console.print(_table(result))
        say(f"Judged on {result['heldout']['episodes']:,} held-out episodes.")
        for policy in result["policies"]:  # The table alone would seem to contradict itself.
            puzzling = policy["verdict"] == "cannot_tell" and policy["gain"] and policy["gain"]["low"] > 0
            if puzzling and policy["reason"] not in result["reason"]:
                say(f"{policy['name']}: {policy['reason']}")
        for note in result["notes"]:
            say(f"Note: {note}")
        say(f"{OUTCOMES[result['outcome']]}. {result['reason']}", "bold")
        say(f"Report: {result['report']}")
    else:
        for policy in result.get("policies", ()):
            say(
                f"{policy['name']}: {policy['steps']:,} steps at "
                f"{policy['updates_per_second']:,.0f} a second; {policy['model']}"
            )
    if champion := result.get("champion"):
        say(f"Champion: version {champion['version']} ({champion['candidate']}), {champion['model']}")
    elif "runs" in result:
        say("There is no champion yet.")
    if "runs" in result and (challenger := result["challenger"]):
        say(f"Awaiting approval: version {challenger['version']} ({challenger['candidate']})")
    if deposed := result.get("rolled_back"):
        say(f"Rolled back: version {deposed['version']} ({deposed['candidate']})")
    champions = result.get("delivered", ())
    if any("runs" in result or each["realised"] for each in champions):
        rows = [
            (
                str(c["version"]),
                c["candidate"],
                c["date"],
                interval(c["estimate"]),
                interval(c["realised"]),
                delivery(c),
            )
            for c in champions[:_SHOWN]
        ]
        console.print(_plain(("version", "candidate", "logs up to", "estimated", "realised", ""), rows))
    if runs := result.get("runs"):
        keys = ("started", "date", "stage", "outcome", "reason")
        console.print(_plain(keys, [[run[key] for key in keys] for run in runs[:_SHOWN]]))


def _plain(headers: Iterable[str], rows: Iterable[Iterable[str | None]]) -> Table:
    table = Table(*(Column(header, overflow="fold") for header in headers), box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*row)
    return table


def _table(result: Mapping[str, Any]) -> Table:
    incumbent, truth = result["incumbent"], result.get("true_values", {})
    truth = truth or {
        p["name"]: p["rollouts"]["discounted"]["value"] for p in (incumbent, *result["policies"]) if "rollouts" in p
    }
    headers = [
        "policy",
        f"{result['unit']} ({result['confidence']:.0%} interval)",
        f"gain over {incumbent['name']}",
        "verdict",
    ]
    table = _plain(headers + ["true value"] * bool(truth), ())
    for policy in (incumbent, *result["policies"]):
        judged = (
            ["", ""] if policy is incumbent else [interval(policy["gain"], signed=True), VERDICTS[policy["verdict"]]]
        )
        known = [f"{truth[policy['name']]:.3f}"] if policy["name"] in truth else []
        table.add_row(policy["name"], interval(policy["estimate"]), *judged, *known)
    return table
