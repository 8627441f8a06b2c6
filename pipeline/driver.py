"""The stages in order. Each is skipped if its output is stored, so a run resumes where it was cut off."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from pipeline.cluster import Cluster
from pipeline.config import Config
from pipeline.console import stage
from pipeline.data.reader import Dataset
from pipeline.errors import InputError, PipelineError
from pipeline.evaluation.judge import judge
from pipeline.evaluation.sample import LOGGED
from pipeline.evaluation.verdict import Rules
from pipeline.export.model import Model
from pipeline.report.html import write_report
from pipeline.stages.curves import Curves
from pipeline.stages.evaluate import CHAMPION, load_sample, reference_policies, unseen_share
from pipeline.stages.plan import Job, plan
from pipeline.stages.preprocess import dataset_folder, preprocess, stored_dataset
from pipeline.stages.promote import promote
from pipeline.stages.results import Result, caveats, describe_dataset, describe_evaluation, describe_training
from pipeline.stages.train import train
from pipeline.storage import key_of, read_json, write_json
from pipeline.tracking import Champion, Run, Tracker, fetch_model, save_pyfunc, without_credentials

Stage = Literal["preprocess", "train", "evaluate", "promote"]


def run(config: Config, until: Stage = "promote") -> Result:
    seconds = dict.fromkeys(("preprocess", "train", "evaluate"), 0.0)
    data = dataset_folder(config)
    with _lock(config), tempfile.TemporaryDirectory() as scratch:
        if until == "preprocess":
            return {"dataset": describe_dataset(_dataset(config, data, seconds)), "seconds": seconds}
        night = _Night(config, data, seconds, Path(scratch))
        if repeated := night.unchanged():
            return repeated
        with (
            night.tracker.run(night.folder) as tracked,
            Cluster(config.train.workers, config.output / "diagnostics" / "ray") as cluster,
        ):
            return night.go(tracked, cluster, until)


def collect(simulator: str, folder: Path, model: Path | None, episodes: int, seed: int, workers: int) -> Result:
    from pipeline.rollouts import Rollouts

    with Cluster(workers, folder / "_ray") as cluster, stage("collect", {}):
        return dict(_simulate().collect(Rollouts(simulator, model, episodes, seed), folder.absolute(), cluster.map))


def _simulate() -> Any:
    """RLlib takes seconds to import, so only runs with a simulator do."""
    return import_module("pipeline.stages.simulate")


def approve(config: Config, version: int) -> Result:
    with _lock(config):
        return {"champion": Tracker(config).approve(version)._asdict()}


@contextmanager
def _lock(config: Config) -> Iterator[None]:
    """The system releases it if this process dies."""
    try:
        config.output.mkdir(parents=True, exist_ok=True)
        held = FileLock(config.output / ".lock").acquire(timeout=0)
    except Timeout:
        raise PipelineError(f"another run is using {config.output}. Wait for it to end.") from None
    except OSError as error:
        raise InputError(f"output: cannot write to {config.output}: {error.strerror}") from None
    with held:
        yield


def _dataset(config: Config, folder: Path, seconds: dict[str, float]) -> Dataset:
    if dataset := stored_dataset(folder):
        return dataset
    with stage("preprocess", seconds):
        return preprocess(config, folder)


class _Night:
    """One config on one state of the logs."""

    def __init__(self, config: Config, data: Path, seconds: dict[str, float], scratch: Path) -> None:
        self.config, self.data, self.seconds, self.scratch = config, data, seconds, scratch
        self.tracker = Tracker(config)
        self.models = {p.name: self._fetch(p.model) for p in config.evaluate.policies if p.model}
        versions = [model.description["version"] for model in self.models.values()]
        self.folder = config.output / "results" / key_of(data.name, config.model_dump(), self.tracker.uri, versions)

    def go(self, run: Run, cluster: Cluster, until: Stage) -> Result:
        config = self.config
        dataset = _dataset(config, self.data, self.seconds)
        run.dataset(config.name, dataset.url, dataset.manifest.counts)
        jobs = plan(config, dataset, self._first_champion())
        references = reference_policies(config, dataset.manifest.layout, self.models)
        children = {job.name: self.tracker.child(run, self.folder, i, job.name) for i, job in enumerate(jobs)}
        self._train(dataset, jobs, children, cluster)
        result: Result = {
            "dataset": describe_dataset(dataset),
            "tracking_uri": without_credentials(self.tracker.uri),
            "run_id": run.id,
            "policies": [describe_training(job, children[job.name].id) for job in jobs],
            "seconds": self.seconds,
        }
        if until == "train":
            return result

        champion, stored = self.tracker.champion(), self.folder / "evaluation.json"
        evaluation = read_json(stored) if stored.exists() else None
        # It may have been cut off between moving the alias and writing the result.
        registered = evaluation and evaluation["winner"] and self.tracker.version_of(children[evaluation["winner"]])
        if evaluation and champion and champion.version == registered:
            champion = Champion(**evaluation["champion"]) if evaluation["champion"] else None
        if evaluation is None or evaluation["champion"] != _named(champion):
            with stage("evaluate", self.seconds):
                evaluation = self._evaluate(dataset, jobs, references, champion, run, cluster)
            write_json(stored, evaluation)
        result |= describe_evaluation(config, dataset, result["policies"], evaluation)

        winner = evaluation["winner"]
        if winner and until == "promote":
            result |= promote(self.tracker, result, winner, children[winner], champion)
        elif winner:
            result |= {"outcome": None, "reason": f"{result['reason']} The promote stage has not run yet."}
        result |= {"champion": _named(self.tracker.champion()), "report": str(self.folder / "report.html")}
        curves = {job.name: read_json(job.progress)["curves"] for job in jobs}
        write_report(self.folder / "report.html", config, dataset.manifest, result, curves)
        self._track(run, children, result)
        if until == "promote":
            write_json(self.folder / "result.json", result)
            run.file(self.folder / "result.json")
        return result

    def _first_champion(self) -> Model | None:
        """The champion when this run first started. Candidates may start from it, so a resumed run keeps it."""
        record = self.folder / "start.json"
        if not record.exists():
            write_json(record, {"champion": _named(self.tracker.champion())})
        champion = read_json(record)["champion"]
        return self._fetch(champion["model"]) if champion else None

    def unchanged(self) -> Result | None:
        """The result of this same run, if it has finished and no other run has made a champion since."""
        if not (self.folder / "result.json").exists():
            return None
        result, champion = read_json(self.folder / "result.json"), self.tracker.champion()
        its_own = [result[key]["version"] for key in ("champion", "challenger") if result.get(key)]
        if champion and champion.version not in its_own:
            return None
        reason = f"Nothing has changed since an earlier run, whose outcome was {result['outcome']}: {result['reason']}"
        now = {"champion": _named(champion), "seconds": self.seconds}
        return result | now | {"outcome": "unchanged", "reason": reason, "promoted": False}

    def _train(self, dataset: Dataset, jobs: list[Job], children: dict[str, Run], cluster: Cluster) -> None:
        config = self.config
        for job in jobs:
            children[job.name].params({"algorithm": job.algorithm, **asdict(job.settings), **asdict(job.schedule)})
        curves = Curves(jobs, children)

        def fit(data: Dataset, some: list[Job]) -> None:
            cluster.train(partial(train, config, data, some), config.train.device)

        if pending := [job for job in jobs if not job.policy.exists()]:
            bars = {job.name: job.schedule.steps for job in jobs}
            with stage("train", self.seconds, bars) as show, curves.live(show):
                if config.train.online:
                    for job in pending:
                        _simulate().train_online(config, dataset, job, fit, cluster.map)
                else:
                    fit(dataset, pending)
        curves.forward()
        for job in jobs:
            if not job.model.exists():
                save_pyfunc(job.policy, job.model)
            children[job.name].model(job.model)

    def _evaluate(
        self,
        dataset: Dataset,
        jobs: list[Job],
        references: dict[str, Any],
        champion: Champion | None,
        run: Run,
        cluster: Cluster,
    ) -> Result:
        config, layout = self.config, dataset.manifest.layout
        policies = {**{job.name: Model(job.policy).policy for job in jobs}, **references}
        earlier = dict(self.models)
        if champion:
            earlier[CHAMPION] = self._fetch(champion.model)
            earlier[CHAMPION].check_fits(layout, f"the champion (version {champion.version})")
            policies[CHAMPION] = earlier[CHAMPION].policy
        share, about_the_split = unseen_share(config, earlier)
        rules = Rules(
            candidates=[job.name for job in jobs],
            incumbent=CHAMPION if champion else LOGGED,
            confidence=config.promote.confidence,
            attempt=self.tracker.attempt(run, champion) if jobs else 1,
            guardrails={m: rail.model_dump(exclude_none=True) for m, rail in config.promote.guardrails.items()},
            allow_fitted=config.promote.allow_fitted_propensities,
        )
        load = partial(load_sample, config, dataset, policies, share)
        judged = judge(load, list(policies), layout.outcomes, rules, cluster.map)
        if config.evaluate.simulator:
            playable = {job.name: job.policy for job in jobs} | {name: model.folder for name, model in earlier.items()}
            for name, folder in (playable | {p.name: None for p in config.evaluate.policies if p.uniform}).items():
                judged["policies"][name]["rollouts"] = _simulate().true_returns(config, folder, cluster.map)
        return {
            **judged,
            "rules": asdict(rules),
            "notes": caveats(dataset, jobs, earlier) + about_the_split,
            "champion": _named(champion),
        }

    def _track(self, run: Run, children: dict[str, Run], result: Result) -> None:
        run.tags(
            **{key: result[key] for key in ("outcome", "chosen", "propensities")},
            **{"mlflow.note.content": result["reason"]},
        )
        run.metrics({key: result[key] for key in ("dataset", "logged", "seconds")})
        for policy in result["policies"]:
            run.metrics({"policies": {policy["name"]: {key: policy[key] for key in ("estimate", "gain")}}})
            if child := children.get(policy["name"]):
                child.metrics(policy)
                child.tags(verdict=policy["verdict"], reason=policy["reason"], estimator=policy["estimator"])
        run.file(self.folder / "report.html")

    def _fetch(self, reference: str) -> Model:
        return Model(fetch_model(reference, self.tracker.uri, self.scratch / key_of(reference)))


def _named(champion: Champion | None) -> dict[str, Any] | None:
    return champion._asdict() if champion else None
