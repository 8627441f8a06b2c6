"""When to promote, and where a run happens and is recorded."""

import os
import re
from fnmatch import fnmatchcase
from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PositiveInt,
    field_validator,
    model_validator,
)

from pipeline.config.section import Duration, Names, Section, Share
from pipeline.errors import require
from pipeline.secrets import SENSITIVE, remember


def _spelled(value: object) -> object:
    return str(value).lower() if isinstance(value, bool) else value


class Guardrail(Section):
    max: float | None = None
    min: float | None = None
    max_increase: float | None = None
    max_decrease: float | None = None

    @model_validator(mode="after")
    def _has_a_limit(self) -> Self:
        require(bool(self.model_dump(exclude_none=True)), "give max, min, max_increase or max_decrease")
        return self


class Promote(Section):
    confidence: float = Field(0.95, ge=0.5, lt=1)
    approval: Literal["auto", "manual"] = "auto"
    guardrails: dict[str, Guardrail] = {}
    allow_fitted_propensities: bool = False


class Tracking(Section):
    uri: str | None = None
    wait: Duration = "1m"


class Cluster(Section):
    """What is left out is embedded: started for the run, on this machine."""

    spark: str | None = None  # A master's URL.
    spark_conf: dict[str, Annotated[str, BeforeValidator(_spelled)]] = {}
    ray: str | None = None  # host:port or auto; or for `submit` alone, the dashboard's URL.
    shared_paths: bool = False
    cpus_per_worker: PositiveInt = 1
    restarts: int = Field(3, ge=0)
    wait: Duration = "5m"
    forward_env: Names = []

    def forwarded(self) -> dict[str, str]:
        return {
            name: value for name, value in os.environ.items() if any(fnmatchcase(name, p) for p in self.forward_env)
        }

    @model_validator(mode="after")
    def _hide(self) -> Self:
        remember(*(value for key, value in self.spark_conf.items() if re.search(SENSITIVE, key)))
        return self


class Nightly(Section):
    """A check that is set to null is not made."""

    max_age: Annotated[int, Field(ge=0)] | None = 0  # Days from the newest logs to `date`.
    max_volume_change: Annotated[float, Field(gt=1)] | None = 4
    max_shift: Share | None = 0.7
    max_unseen: Share | None = 0.25
    may_shift: Names = []
    keep: PositiveInt | None = None
    webhook: str | None = Field(None, validate_default=True)

    @field_validator("webhook")
    @classmethod
    def _secret_url(cls, given: str | None) -> str | None:
        url = given or os.environ.get("POLICYLOOP_WEBHOOK")
        remember(url)
        require(not url or re.match(r"https?://\w", url) is not None, "must be an http:// or https:// URL")
        return url
