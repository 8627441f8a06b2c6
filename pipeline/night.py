"""The stages in order. Each is skipped if its output is stored, so a run resumes where it was cut off."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from importlib import import_module
from typing import Any

from pipeline.cluster.workers import Cluster
from pipeline.console import stage
from pipeline.data.reader import Dataset
from pipeline.data.summary import describe
from pipeline.evaluation.judge import judge
from pipeline.evaluation.sample import FOLDS, LOGGED
from pipeline.evaluation.verdict import Rules
from pipeline.export.model import Model, is_whole
from pipeline.operations.retention import Retention
from pipeline.report.html import write_report
from pipeline.serving.decider import policy_folder
from pipeline.stages import delivered, standing
from pipeline.stages.champion import current_champion, version_in
from pipeline.stages.checks import LEARNED_FROM, check_logs, describe_data
from pipeline.stages.evaluate import CHAMPION, load_sample, reference_policies, unseen_share
from pipeline.stages.plan import Job, plan, preferred_candidate
from pipeline.stages.promote import is_backfill, last_day, objection, promote
from pipeline.stages.record import Record
from pipeline.stages.results import Result, caveats, describe_evaluation, describe_training
from pipeline.stages.shelf import Shelf
from pipeline.stages.train import train
from pipeline.storage import atomically, local_copy, read_json, read_record, remove, write_json
from pipeline.tracking.models import save_pyfunc
from pipeline.tracking.registry import Registry, Version, named


@dataclass
class Night:
    """One config on one state of the logs."""

    record: Record
    cluster: Cluster
    retention: Retention
    models: Mapping[str, Model]  # Of `evaluate.policies`.
    champion: Version | None  # When this command started.
    seconds: dict[str, float]
    confirm_lock: Callable[[], None]

    def __post_init__(self) -> None:
        self.store, self.config, self.folder = self.record.store, self.record.config, self.record.folder
        self.registry, self.shelf, self.patiently = Registry(self.store), Shelf(self.store), self.store.patiently
        exporter = ["torch._dynamo", "onnxscript"] * (self.config.train.workers == 1)
        self.cluster.warm_up([train.__module__, load_sample.__module__, judge.__module__, *exporter], FOLDS)

    def go(self, dataset: Dataset, until: str) -> Result:
        config, record, first = self.config, self.record, self._first_champion()
        record.follow(dataset, [])
        check_logs(config, dataset, first)
        jobs = plan(config, dataset, first)
        references = reference_policies(config, dataset.manifest.layout, self.models)
        self.retention.note(job.folder for job in jobs)
        record.follow(dataset, jobs)
        self._train(dataset, jobs)
        self.patiently(partial(self._log_models, jobs))
        result: Result = {
            "dataset": describe(dataset),
            "tracking_uri": self.store.shown,
            "run_id": record.run.id,
            "policies": [describe_training(job, record.children[job.name].id) for job in jobs],
            "seconds": self.seconds,
        }
        if until == "train":
            self.patiently(partial(record.finish, result))
            return result

        evaluation = self._evaluation(dataset, jobs, references)
        result |= describe_evaluation(config, dataset, result["policies"], evaluation)
        if winner := next((job for job in jobs if job.name == evaluation["winner"]), None):
            result |= self.patiently(partial(self._act, dataset, result, winner, version_in(evaluation), until))
        result |= self.patiently(partial(self._standing, result, evaluation))
        curves = {job.name: read_json(job.progress)["curves"] for job in jobs}
        report = self.folder / "report.html"
        result["report"] = str(report)
        write_report(report, config, dataset.manifest, result, curves)
        self.patiently(partial(record.finish, result, report))
        if until == "promote":
            write_json(self.folder / "result.json", result)  # Last: from here on, a repeat does nothing.
        return result

    def _model_of(self, version: Version) -> Model:
        self.retention.note([self.shelf.place_of(version)])
        return self.shelf.model_of(version)

    def _first_champion(self) -> Model | None:
        """The champion when this run first started. Candidates may start from it, so a resumed run keeps it."""
        path = self.folder / "start.json"
        if not (start := read_record(path)):
            write_json(path, start := {"champion": self.champion and asdict(self.champion)})
        champion = version_in(start)
        return self._model_of(champion) if champion else None

    def _train(self, dataset: Dataset, jobs: list[Job]) -> None:
        config = self.config

        def fit(data: Dataset, some: list[Job]) -> None:
            self.cluster.train(partial(train, config, data, some), config.train.device)

        if pending := [job for job in jobs if not (is_whole(job.policy) and read_record(job.progress))]:
            for job in pending:
                remove(job.model)
                remove(job.policy)
            bars = {job.name: job.schedule.steps for job in jobs}
            with stage("train", self.seconds, bars) as show, self.record.live(show):
                if config.train.online:
                    for job in pending:
                        simulate().train_online(config, dataset, job, fit, self.cluster.map)
                else:
                    fit(dataset, pending)
        if unpackaged := [job for job in jobs if not is_whole(job.model)]:
            learned_from = describe_data(config, dataset)
            for job in unpackaged:
                with local_copy(job.policy) as policy, atomically(job.model) as draft:
                    save_pyfunc(policy, draft)
                    write_json(policy_folder(draft) / LEARNED_FROM, learned_from)

    def _log_models(self, jobs: list[Job]) -> None:
        self.record.sync()
        for job in jobs:
            self.record.children[job.name].model(job.model)

    def _evaluation(self, dataset: Dataset, jobs: list[Job], references: dict[str, Any]) -> Result:
        path = self.folder / "evaluation.json"
        champion, evaluation = self.patiently(partial(current_champion, self.store)), read_record(path)
        if evaluation:
            winner = self.record.children.get(evaluation["winner"])
            # It may have been cut off between moving the alias and writing the result.
            if named(version_in(evaluation)) == named(champion) or (
                winner and champion and champion.run_id == winner.id
            ):
                return evaluation
        with stage("evaluate", self.seconds):
            evaluation = self._evaluate(dataset, jobs, references, champion)
        write_json(path, evaluation)
        return evaluation

    def _evaluate(
        self, dataset: Dataset, jobs: list[Job], references: dict[str, Any], champion: Version | None
    ) -> Result:
        config, layout, spread = self.config, dataset.manifest.layout, self.cluster.map
        policies = {**{job.name: Model(job.policy).policy for job in jobs}, **references}
        earlier = dict(self.models)
        if champion:
            earlier[CHAMPION] = self._model_of(champion)
            earlier[CHAMPION].check_fits(layout, f"the champion (version {champion.number})")
            policies[CHAMPION] = earlier[CHAMPION].policy
        share, about_the_split = unseen_share(config, earlier)
        attempt = partial(self.record.attempt, champion, counts=not is_backfill(config, champion))
        rules = Rules(
            candidates=[job.name for job in jobs],
            preferred=preferred_candidate(config),
            incumbent=CHAMPION if champion else LOGGED,
            confidence=config.promote.confidence,
            attempt=self.patiently(attempt) if jobs else 1,
            guardrails={m: rail.model_dump(exclude_none=True) for m, rail in config.promote.guardrails.items()},
            allow_fitted=config.promote.allow_fitted_propensities,
        )
        load = partial(load_sample, config, dataset, policies, share)
        judged = judge(load, list(policies), layout.outcomes, rules, spread, partial(load, bare=True))
        if config.evaluate.simulator:
            playable = {job.name: job.policy for job in jobs} | {name: model.source for name, model in earlier.items()}
            for name, folder in (playable | {p.name: None for p in config.evaluate.policies if p.uniform}).items():
                judged["policies"][name]["rollouts"] = simulate().true_returns(config, folder, spread)
        return {
            **judged,
            "rules": asdict(rules),
            "notes": caveats(dataset, jobs, earlier) + about_the_split,
            "champion": champion and asdict(champion),
            "realised": self._realised(dataset),
        }

    def _realised(self, dataset: Dataset) -> Result:
        config = self.config
        past = self.patiently(self.registry.champions) if config.logs.policy else []
        spellings = {v.number: [str(v.number), *filter(None, [v.tags.get("model_version")])] for v in past}
        return self.cluster.map(lambda _: delivered.measure(config, dataset, spellings), [0])[0] if past else {}

    def _act(self, dataset: Dataset, result: Result, winner: Job, beaten: Version | None, until: str) -> Result:
        """Returns what changes in the result."""
        config, model = self.config, Model(winner.policy)
        if why := objection(config, self.registry, model, beaten):
            return {"outcome": "no_gain", "reason": f"{result['reason']} It is not promoted, because {why}."}
        if until != "promote":
            return {"outcome": None, "reason": f"{result['reason']} The promote stage has not run yet."}
        self.confirm_lock()
        policy = next(policy for policy in result["policies"] if policy["name"] == winner.name)
        day = last_day(config, dataset.manifest.days)
        return promote(config, self.registry, result, policy, beaten, date=day, digest=model.digest)

    def _standing(self, result: Result, evaluation: Result) -> Result:
        if champion := current_champion(self.store):
            self._model_of(champion)  # The next night can then start during an outage.
        terms = {"unit": result["unit"], "gamma": str(self.config.gamma)}
        standing.note_realised(self.registry, evaluation["realised"], terms, is_backfill(self.config, champion))
        past = standing.delivered(self.registry)
        short = [each for each in past if each["shortfall"] and champion and each["version"] == champion.number]
        notes = ["The champion earns less than was estimated. `policyloop rollback` restores the one before."] * len(
            short
        )
        return {"champion": named(champion), "delivered": past, "notes": notes + result["notes"]}


def simulate() -> Any:
    """RLlib takes seconds to import, so only runs with a simulator do."""
    return import_module("pipeline.stages.simulate")
