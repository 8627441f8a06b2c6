"""What a column is for, as far as its name and its values tell."""

import re
from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.data.arrays import is_list
from pipeline.data.fields import is_like_a_number, is_time

# Only names that leave no doubt, best first. They cover ReAgent's, RLlib's and Gymnasium's.
_NAMES = {
    "episode": "mdp_id eps_id episode_id episode trajectory_id trajectory traj_id",
    "order": "sequence_number t step timestep time_step step_index step_number step_id seq seq_no turn",
    "id": "decision_id event_id impression_id request_id",
    "action": "action actions action_taken chosen_action arm treatment",
    "allowed": "possible_actions allowed allowed_actions available_actions legal_actions candidates",
    "reward": "reward rewards",
    "propensity": "action_probability action_prob propensity propensity_score pscore probability prob",
    "policy": "model_version policy_version policy_id policy",
    "terminal": "terminal terminals terminated terminateds is_terminal",
    "truncated": "truncated truncateds timeout timeouts is_truncated",
    "done": "done dones is_done",
    "state": "state_features state obs observation observations shared",
}
_AFTERWARDS = re.compile(
    r"(next|new)_(obs|state|action).*|(.*_)?next_.*|.*_after|(reward|return|outcome|label)s?(_.*)?|q_values|value_targets|advantages"
    r"|action_(logp|dist_inputs)|episode_value|time_diff|metrics"
)
_OUTCOME = re.compile(
    r"(is_|was_)?(click(s|ed)?|conver(sion|sions|ted)|purchased?|bought|revenue|profit|sales|cost|opened|unsubscribed?"
    r"|churn(ed)?|success|survived|died|y)"
)


def plain(name: str) -> str:
    """In snake case."""
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)).strip("_").casefold()


def named_roles(columns: Mapping[str, pa.Array]) -> dict[str, str]:
    """Role: column."""
    by_name = {plain(name): name for name, values in columns.items() if values.null_count < len(values)}
    found = {}
    for role, names in _NAMES.items():
        for name in filter(None, map(by_name.get, names.split())):
            if _fits(role, columns[name]):
                found[role] = name
                break
    return found


def _fits(role: str, values: pa.Array) -> bool:
    if role == "allowed":
        return is_list(values)
    if role == "state":  # Text under this name is more likely a province.
        return bool(pa.types.is_nested(values.type))
    if role in ("reward", "propensity"):
        return is_numeric(values) or pa.types.is_string(values.type)
    return role == "action" or not pa.types.is_nested(values.type)


def is_numeric(values: pa.Array) -> bool:
    kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
    return any(is_kind(values.type) for is_kind in kinds)


def holds_times(name: str, values: pa.Array) -> bool:
    if pa.types.is_string(values.type):
        some = values.drop_null()[:200].to_pylist()
        return bool(some) and all(map(is_time, some))
    named = re.fullmatch(r"(.*_)?(time|timestamp|ts|at|date)(_ms)?", plain(name))
    return bool(
        pa.types.is_temporal(values.type) or (named and is_numeric(values) and (pc.min(values).as_py() or 0) > 1e7)
    )


def holds_pictures(values: pa.Array) -> bool:
    starts = (
        (b"\x89PNG", b"\xff\xd8\xff") if pa.types.is_binary(values.type) else ("iVBORw0KGgo", "/9j/", "data:image/")
    )
    return any(isinstance(x, bytes | str) and x.startswith(starts) for x in values.drop_null()[:1].to_pylist())  # type: ignore[arg-type]


def is_id(name: str) -> bool:
    return bool(re.fullmatch(r"(.*_)?(id|uuid|guid)|user|customer|session|patient|account", plain(name)))


def may_be_action(name: str) -> bool:
    return bool(re.search(r"(^|_)(action|item|product|arm|offer|variant|treatment|choice|chosen)(_|$)", plain(name)))


def is_outcome(name: str) -> bool:
    return bool(_OUTCOME.fullmatch(plain(name)))


def why_not_state(name: str, values: pa.Array) -> str | None:
    """None if it may well be known before the decision, and useful."""
    if values.null_count == len(values):
        return "empty"
    if is_outcome(name) or _AFTERWARDS.fullmatch(plain(name)):
        return "probably known only after the decision"
    numbering = re.fullmatch(r"_c\d+|Unnamed: \d+|__index_level_\d+__|index", name)
    if (numbering or is_id(name)) and not pa.types.is_nested(values.type):
        return "ids or row numbers"
    if pa.types.is_binary(values.type):
        return "bytes"
    if pa.types.is_string(values.type) and len(values) >= 100 and len(values.unique()) > 0.9 * len(values):
        first = values.drop_null()[0].as_py()
        # A whole number here is an id.
        amount = is_like_a_number("".join(first.split())) and not re.fullmatch(r"[\w\s-]*", first)
        return None if amount or is_time(first) else "different in almost every row"
    return None
