"""The registered model: its versions, the evidence on each, and which of them is champion."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException
from mlflow.utils.file_utils import local_file_uri_to_path
from mlflow.utils.uri import is_local_uri

from pipeline.errors import InputError, require
from pipeline.tracking.store import Store, every, flat

NO_CHAMPION = "none"


@dataclass(frozen=True)
class Version:
    number: int
    model: str  # What `predict` takes.
    run_id: str
    tags: dict[str, str]

    @property
    def rolled_back(self) -> bool:
        return "rolled_back" in self.tags

    def estimate(self, name: str) -> dict[str, float] | None:
        tags = {part: self.tags.get(f"{name}/{part}") for part in ("value", "low", "high")}
        return {part: float(str(text)) for part, text in tags.items()} if all(tags.values()) else None


def named(version: Version | None) -> dict[str, Any] | None:
    """As in a result."""
    if version is None:
        return None
    return {"version": version.number, "model": version.model, "candidate": version.tags.get("candidate", "")}


def label(version: Version | None) -> str:
    return str(version.number) if version else NO_CHAMPION


class Registry:
    def __init__(self, store: Store) -> None:
        self.store, self.name = store, store.name

    def champion(self) -> Version | None:
        return self._aliased("champion")

    def challenger(self) -> Version | None:
        return self._aliased("challenger")

    def versions(self) -> list[Version]:
        """The newest first."""
        found = every(partial(self.store.client.search_model_versions, f"name = '{self.name}'"))
        return sorted(map(self._describe, found), key=lambda version: -version.number)

    def champions(self) -> list[Version]:
        """The versions that are champion, or have been."""
        versions = self.versions()
        reigned = {label(self.champion()), *(version.tags.get("beat_version") for version in versions)}
        return [version for version in versions if label(version) in reigned or version.rolled_back]

    def register(self, run_id: str, beaten: Version | None, evidence: Mapping[str, Any], reason: str) -> Version:
        """Make a version of a run's model, unless an interrupted promotion already has."""
        client = self.store.client
        if self._aliases() is None:
            client.create_registered_model(self.name)
        for version in self.versions():
            if (version.run_id, version.tags.get("beat_version")) == (run_id, label(beaten)):
                return version
        source = f"{client.get_run(run_id).info.artifact_uri}/model"
        tags = {"beat_version": label(beaten), **{name: str(value) for name, value in flat(evidence)}}
        return self._describe(client.create_model_version(self.name, source, run_id, tags, description=reason))

    def tag(self, version: Version, values: Mapping[str, Any]) -> None:
        for name, value in flat(values):
            self.store.client.set_model_version_tag(self.name, label(version), name, str(value))

    def set_alias(self, alias: str, version: Version) -> None:
        self.store.client.set_registered_model_alias(self.name, alias, label(version))

    def approve(self, number: int) -> Version:
        challenger, champion = self.challenger(), self.champion()
        if challenger is None or challenger.number != number:
            waiting = f"version {challenger.number} is" if challenger else "no version is"
            raise InputError(f"version {number} of {self.name} is not the challenger: {waiting} awaiting approval.")
        require(
            label(champion) in (challenger.tags["beat_version"], label(challenger)),
            f"the champion has changed since version {number} was judged (then: {challenger.tags['beat_version']}, "
            f"now: {label(champion)}), so its evidence no longer holds. Run again to challenge the new one.",
        )
        self.set_alias("champion", challenger)
        self.store.client.delete_registered_model_alias(self.name, "challenger")
        return challenger

    def roll_back(self) -> tuple[Version, Version]:
        """Returns the champion that was, and the one that is."""
        champion = self.champion()
        if champion is None:
            raise InputError(f"{self.name} has no champion to roll back.")
        beaten = champion.tags.get("beat_version", NO_CHAMPION)
        previous = next((version for version in self.versions() if label(version) == beaten), None)
        if previous is None:
            why = "is the first champion" if beaten == NO_CHAMPION else f"replaced version {beaten}, which was deleted"
            raise InputError(f"there is nothing to go back to: version {champion.number} of {self.name} {why}.")
        self.tag(champion, {"rolled_back": True})  # First, so that no run can see it deposed and still eligible.
        self.set_alias("champion", previous)
        return champion, previous

    def _aliases(self) -> Mapping[str, str] | None:
        try:
            return dict(self.store.client.get_registered_model(self.name).aliases)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None

    def _aliased(self, alias: str) -> Version | None:
        number = (self._aliases() or {}).get(alias)
        return self._describe(self.store.client.get_model_version(self.name, number)) if number else None

    def _describe(self, found: ModelVersion) -> Version:
        local = is_local_uri(found.source, is_tracking_or_registry_uri=False)
        model = local_file_uri_to_path(found.source) if local else f"models:/{self.name}/{found.version}"
        return Version(int(found.version), model, str(found.run_id), dict(found.tags))
