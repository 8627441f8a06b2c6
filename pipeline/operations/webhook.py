"""Telling someone how a run ended."""

import html
from collections.abc import Mapping
from typing import Any

import requests
from requests.adapters import HTTPAdapter, Retry

from pipeline.config import Config
from pipeline.console import console


def notify(config: Config, result: Mapping[str, Any]) -> None:
    """A failure to do so does not fail the run."""
    if not config.nightly.webhook:
        return
    message = {key: result.get(key) for key in ("outcome", "reason", "champion", "run_id", "report")}
    shortfalls = [each["version"] for each in result.get("delivered") or () if each["shortfall"]]
    text = f"{config.name}{f' {config.date}' * bool(config.date)}: {result['outcome']}. {result['reason']}"
    text += "".join(f" Version {number} earns less than was estimated." for number in shortfalls)
    message |= {"name": config.name, "date": config.date and str(config.date), "shortfalls": shortfalls}
    message["text"] = html.escape(text, quote=False)  # What Slack and its like show. They read < and > as markup.
    retry = Retry(total=2, backoff_factor=0.5, allowed_methods=None, status_forcelist=(429, 500, 502, 503, 504))
    with requests.Session() as session:
        session.mount("http://", HTTPAdapter(max_retries=retry))
        session.mount("https://", HTTPAdapter(max_retries=retry))
        try:
            session.post(config.nightly.webhook, json=message, timeout=10).raise_for_status()
        except requests.RequestException as error:
            # Its message would quote the URL, which is the credential.
            cause = type(error).__name__ if error.response is None else f"status {error.response.status_code}"
            console.print(f"warning: the webhook failed ({cause}).")
