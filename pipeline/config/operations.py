"""When to promote, and where a run happens and is recorded."""

from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    model_validator,
)

from pipeline.config.section import Section
from pipeline.errors import require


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


class Cluster(Section):
    """What is left out is embedded: started for the run, on this machine."""

    spark: str | None = None  # A master's URL.
    spark_conf: dict[str, Annotated[str, BeforeValidator(_spelled)]] = {}
    ray: str | None = None  # host:port or auto; or for `submit` alone, the dashboard's URL.
