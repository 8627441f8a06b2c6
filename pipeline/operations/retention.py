"""Clearing old datasets and checkpoints. Only folders that a run has noted as its own are ever deleted."""

from collections.abc import Iterable

from pipeline.config import Config
from pipeline.storage import Location, read_record, remove, write_json


class Retention:
    def __init__(self, config: Config, dataset: str) -> None:
        self.config, self.dataset, self._path = config, dataset, config.output / "retention.json"
        # By dataset, the least recently used first: what it and the runs on it have stored, relative to the output.
        self._uses: dict[str, list[str]] = (read_record(self._path) or {}).get("uses", {})

    def note(self, folders: Iterable[Location]) -> None:
        """Before making them, so that those of a run that fails are cleared too."""
        root = f"{str(self.config.output).rstrip('/')}/"
        names = {str(folder).removeprefix(root) for folder in folders if str(folder).startswith(root)}
        self._uses[self.dataset] = sorted({*self._uses.pop(self.dataset, ()), *names})
        write_json(self._path, {"uses": self._uses})

    def clear(self, needed: Iterable[str]) -> None:
        """`needed` are places that must stay, whatever folder they are in."""
        config, keep = self.config, self.config.nightly.keep
        if not keep or len(self._uses) <= keep:
            return
        old, kept = list(self._uses.items())[:-keep], dict(list(self._uses.items())[-keep:])
        spared = [
            *needed,
            *(path for source in config.logs.sources.values() for path in source.path),
            *(policy.model for policy in config.evaluate.policies if policy.model),
        ]
        spared += [str(config.output / name) for names in kept.values() for name in names]
        for name in {name for _, names in old for name in names}:
            folder = config.output / name
            if not any(f"{place}/".startswith(f"{folder}/") for place in spared):
                remove(folder)
                remove(folder.with_name(f"{folder.name}.partial"))
        self._uses = kept
        write_json(self._path, {"uses": kept})
