"""A commented config for a sample of logs. What the logs do not show is asked, never guessed."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.data.arrays import distinct, encode, is_list, lengths, numbers, present
from pipeline.data.fields import NUMBERS_AS_CATEGORIES, Survey, date_order, is_number, mostly_numbers, natural
from pipeline.data.init import roles
from pipeline.data.init.draft import Draft
from pipeline.data.init.leaks import leaks
from pipeline.data.init.sample import Sample
from pipeline.errors import InputError
from pipeline.schema import Array, Field
from pipeline.serving.values import fold

_TOO_FEW_TO_TRAIN = 25  # Episodes.
_LEAK_ROWS = 20_000


def propose(name: str, sample: Sample, given: Mapping[str, Any]) -> Draft:
    """`given` are settings of `logs` that the user has already chosen."""
    return _Proposal(sample, given).write(name)


class _Proposal:
    def __init__(self, sample: Sample, given: Mapping[str, Any]) -> None:
        self.sample, self.columns, self.given, self.draft = sample, sample.columns, dict(given), Draft()
        spelled = {fold(name): name for name in self.columns}
        chosen = {
            key: spelled[fold(name)] for key, name in given.items() if isinstance(name, str) and fold(name) in spelled
        }
        self.roles = roles.named_roles({n: c for n, c in self.columns.items() if n not in chosen.values()}) | chosen
        self.times = [name for name, values in self.columns.items() if roles.holds_times(name, values)]
        self.time = self.roles.get("time") or max(self.times, key=self._count, default=None)
        self.types: dict[str, str] = {}
        self.episodes = sample.rows

    def write(self, name: str) -> Draft:
        draft, sample = self.draft, self.sample
        draft.note(
            f"From {'all' if sample.whole else 'the first'} {sample.rows:,} rows. docs/logs.md explains each key."
        )
        draft.note("Fill in every TODO, read every CHECK, and then: policyloop run THIS_FILE")
        draft.set("name", name)
        draft.section("logs")
        for key, value in sample.settings.items():
            draft.set(key, value[0] if key == "path" and len(value) == 1 else value)
        for step in (self._episodes, self._action, self._reward, self._optional, self._state):
            step()
        for key, value in list(self.given.items()):
            self._set(key, value)
        if self.types:
            draft.section("features")
            draft.set("types", self.types, "Lists of names. Remove one to read it by position instead.")
        if self.episodes < _TOO_FEW_TO_TRAIN and sample.whole:
            draft.section("train")
            draft.set("candidates", [], "Too few episodes to train on, so only score the policies below.")
        draft.section("evaluate")
        draft.set("policies", [{"name": "uniform", "uniform": True}], "Judged beside the candidates, never promoted.")
        return draft

    def _set(self, key: str, value: object, comment: str = "") -> None:
        self.draft.set(key, self.given.pop(key, value), comment)

    def _role(self, key: str, comment: str = "") -> bool:
        if known := key in self.roles or key in self.given:
            self._set(key, self.roles.get(key), comment)
        return known

    def _count(self, name: str) -> int:
        return len(self.columns[name].unique())

    def _spare(self) -> list[str]:
        return [name for name in self.columns if name not in self.roles.values()]

    def _numbers(self, name: str) -> Array:
        return numbers(self.columns[name], Field((name,), lenient=True))

    def _is_key(self, *names: str) -> bool:
        """Nearly: some rows may have been sent twice."""
        rows = np.column_stack([distinct(self.columns[name])[0] for name in names])
        return len(np.unique(rows, axis=0)) > 0.8 * len(rows)

    def _episodes(self) -> None:
        draft, found = self.draft, self.roles
        scalar_ids = [n for n in self._spare() if roles.is_id(n) and not pa.types.is_nested(self.columns[n].type)]
        owners = [name for name in scalar_ids if not self._is_key(name) and not roles.may_be_action(name)]
        counts_steps = "order" in found and not self._is_key(found["order"])
        in_sequence = counts_steps or not found.keys().isdisjoint(("terminal", "truncated", "done"))
        if in_sequence and "episode" not in found and (order := found.get("order", self.time)):
            fitting = [name for name in owners if self._is_key(name, order)]
            found |= {"episode": fitting[0]} if len(fitting) == 1 else {}
        hint = f" Perhaps {_listed(owners)}." if owners else ""
        if in_sequence and not self._role("episode"):
            question = "Which column groups the rows into episodes? Leave it empty if each row stands alone."
            draft.ask("episode", question + hint)
        elif not in_sequence and not self._role("episode"):
            draft.note("No column names an episode, so each row is one decision on its own (a bandit).")
            draft.note(f"If a decision affects later rows, set episode, order and last_row.{hint}")
            return
        self.episodes = self._count(found["episode"]) if "episode" in found else self.episodes
        if "order" not in found and self.time and "episode" in found and self._is_key(found["episode"], self.time):
            found["order"] = self.time
        if not self._role("order"):
            draft.ask("order", "Which column orders an episode's rows? A number or a time.")
        self._endings()

    def _endings(self) -> None:
        draft, found = self.draft, self.roles
        if "done" in found and "terminal" not in found and "truncated" in found:
            done, cut = (f"CAST(`{found[role].replace('`', '``')}` AS BOOLEAN)" for role in ("done", "truncated"))
            self.given["derive"] = self.given.get("derive", {}) | {"terminal": f"{done} AND NOT coalesce({cut}, false)"}
            found["terminal"] = "terminal"
        elif "done" in found and "terminal" not in found and not self._may_be_a_limit(found["done"]):
            found["terminal"] = found["done"]
        flagged = [self._role("terminal", "Nothing more can be earned."), self._role("truncated", "Recording stopped.")]
        if any(flagged) or self._role("last_row"):
            return
        question = (
            "What does an episode's last row mean? terminal: the process is over, and nothing more can be earned. "
            "truncated: recording stopped while it went on."
        )
        if "done" in found:
            question += f" {found['done']!r} is set on the longest episodes, so it may only be a time limit."
            draft.offer("terminal", found["done"], "Use this instead if it marks a real end.")
        draft.ask("last_row", question)

    def _may_be_a_limit(self, flag: str) -> bool:
        if "episode" not in self.roles:
            return True
        episode = distinct(self.columns[self.roles["episode"]])[0]
        ended = np.bincount(episode)[episode[self._numbers(flag) > 0]]
        return len(ended) < 2 or (ended == ended.max()).sum() >= max(2, 0.05 * len(ended))

    def _action(self) -> None:
        draft, found = self.draft, self.roles
        if not self._role("action"):
            likely = list(filter(roles.may_be_action, self._spare()))
            draft.ask("action", _which("holds the action that was taken", [*filter(roles.is_id, likely)] or likely))
        elif "action" in found and "allowed" not in found and "action_kind" not in self.given:
            values = self.columns[found["action"]]
            fractional = pa.types.is_floating(values.type) and (self._numbers(found["action"]) % 1 > 0).any()
            if pa.types.is_nested(values.type) or (fractional and len(values.unique()) > 50):
                draft.set("action_kind", "continuous")
                draft.note("A policy stays within the logged range, unless you give action_bounds: [low, high].")
            elif fractional:
                draft.ask(
                    "action_kind", "May only the logged amounts be chosen (discrete), or any between (continuous)?"
                )
        if self._bars_only_end_markers():
            draft.offer("allowed", found["allowed"], "Not needed: every decision has the same choice.")
        else:
            self._role("allowed")
        for url, names in self.sample.others.items():
            keys = [name for name in self.columns if fold(name) in names and roles.is_id(name)]
            if keys:
                draft.offer("items", {"path": url, "key": keys[0]}, "If this table describes the actions.")
            else:
                draft.warn(f"{url!r} has other columns than the logs, so it is left out.")

    def _bars_only_end_markers(self) -> bool:
        """As in ReAgent's logs, where an end marker allows nothing even if the episode was only cut off."""
        if "allowed" in self.given or not self.roles.keys() >= {"allowed", "action", "episode"}:
            return False
        allowed, acted = self.columns[self.roles["allowed"]], present(self.columns[self.roles["action"]])
        if pa.types.is_nested(allowed.type.value_type) or lengths(allowed)[~acted].all():
            return False
        return len({frozenset(names or ()) for names in allowed.filter(pa.array(acted)).to_pylist()}) == 1

    def _reward(self) -> None:
        outcomes = [name for name in self._spare() if roles.is_outcome(name) and roles.is_numeric(self.columns[name])]
        if not self._role("reward"):
            self.draft.ask("reward", _which("should be maximised", outcomes) + " To combine columns, use derive.")
        elif outcomes and "metrics" not in self.given:
            self.draft.offer("metrics", outcomes, "Side outcomes to score, and to set guardrails on.")

    def _optional(self) -> None:
        draft, found = self.draft, self.roles
        if not self._role("propensity", "The probability that the logging policy gave to its action."):
            draft.warn(
                "No column gives propensities. They will be fitted, and by default nothing is promoted on those."
            )
        elif "propensity" in found and np.nanmin(self._numbers(found["propensity"]), initial=1) >= 1:
            draft.warn(f"{found['propensity']!r} is never below 1: a placeholder, or a policy that did not explore.")
        if "id" in found and not self._is_key(found["id"]):
            del found["id"]
        self._role("id", "So that a row that is sent twice counts once.")
        self._role("policy", "Which policy made each decision.")
        if self.time and not self._role("time"):
            draft.offer("time", self.time, "For nightly runs, with window: 30d")
        for name in self.times:
            values = self.columns[name]
            try:
                date_order(values.drop_null().to_pylist() if pa.types.is_string(values.type) else [], None, "")
            except InputError:
                if "day_first" not in self.given and "logs.day_first" not in draft.questions:
                    draft.ask("day_first", f"Is 01/02 in {name!r} the first of February (true), or in January (false)?")

    def _state(self) -> None:
        draft, spare = self.draft, self._spare()
        images = [name for name in spare if roles.holds_pictures(self.columns[name])]
        left_out = {name: self._why_not_state(name) for name in spare if name not in images}
        state = [name for name, why in left_out.items() if why is None]
        state = [self.roles["state"]] if "state" in self.roles else state
        for name in state:
            values = self.columns[name]
            if (
                is_list(values)
                and pa.types.is_string(values.type.value_type)
                and np.ptp(lengths(values)[present(values)])
            ):
                self.types[name] = "set"
        for field, role in self._leaks(state):
            alone = len(field.path) == 1 and len(state) > 1
            fate = "It is left out of state." if alone else "Leave it out of state, by listing the other features."
            draft.warn(
                f"{field.name!r} gives away the {role}, so it is a likely leak. {fate} "
                "Keep it only if it was known before the decision."
            )
            state = [name for name in state if not (alone and name == field.path[0])]
        if state or images or "state" in self.given:
            self._set("state", _with_globs(state, self.columns), "Only what was known before the decision.")
        else:
            draft.ask("state", "Which columns were known before the decision?")
        if images:
            self._set("images", images)
        for why in dict.fromkeys(filter(None, left_out.values())):
            draft.note(f"Not in state ({why}): {_listed(name for name in left_out if left_out[name] == why)}")

    def _why_not_state(self, name: str) -> str | None:
        if name == self.time or name in self.sample.partitions:
            return "when or where the row was logged"
        return roles.why_not_state(name, self.columns[name]) or (
            f"beside {self.roles['state']!r}; add any that were known before the decision"
            if "state" in self.roles
            else None
        )

    def _leaks(self, state: list[str]) -> list[tuple[Field, str]]:
        size = min(self.sample.rows, _LEAK_ROWS)
        fields: list[Field] = []
        reward = self.columns.get(self.roles.get("reward", ""))
        texts = reward.drop_null().to_pylist() if reward is not None and pa.types.is_string(reward.type) else []
        quoted = any(map(is_number, texts))
        for name in state:
            try:
                fields += (
                    Survey(self.types, quoted=quoted)
                    .see({(name,): self.columns[name][:size]})
                    .fields([name], self.given.get("day_first"))
                )
            except InputError as error:
                self.draft.warn(str(error))
        for field in fields:
            if mostly_numbers(field.levels or ()):
                self.draft.warn(f"{field.name!r}: {NUMBERS_AS_CATEGORIES}")
        values = encode({(name,): self.columns[name][:size] for name in {str(f.path[0]) for f in fields}}, fields, size)
        found: dict[Field, str] = {}
        for role in ("action", "reward"):
            target = self.columns.get(self.roles.get(role, ""))
            if target is None or pa.types.is_nested(target.type):
                continue
            categorical = role == "action" and not pa.types.is_floating(target.type)
            series = (
                np.where(present(target), distinct(target)[0], np.nan)
                if categorical
                else self._numbers(self.roles[role])
            )
            found |= dict.fromkeys(leaks(values, fields, series[:size], categorical), role)
        return list(found.items())


def _which(does: str, likely: list[str]) -> str:
    hint = f" Perhaps {_listed(likely[:3])}." if likely else ""
    return f"Which column {does}?{hint} Take it out of state if it is there."


def _listed(names: Iterable[str]) -> str:
    every = list(names)
    return ", ".join(map(repr, every[:12])) + ", ..." * (len(every) > 12)


def _with_globs(names: list[str], every: Iterable[str]) -> list[str]:
    """x_1, x_2, x_3 and x_4 become x_*, if that matches nothing else."""
    stems: dict[str, list[str]] = {}
    for name in names:
        stems.setdefault(name.rstrip("0123456789"), []).append(name)
    found = []
    for stem, alike in stems.items():
        exact = len(alike) >= 4 and stem and not set("*?[") & set(stem)
        exact = exact and sum(fold(name).startswith(fold(stem)) for name in every) == len(alike)
        found += [f"{stem}*"] if exact else sorted(alike, key=natural)
    return found
