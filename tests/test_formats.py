"""What is stored keeps opening.

format_1.zip is from a run of release 0.1.0 on `simulate(150, 0)`, less the paths of its source files.
"""

import json
import zipfile
from pathlib import Path

import mlflow.pyfunc
import numpy as np
import pytest
import torch

from pipeline.algorithms import ALGORITHMS
from pipeline.core.transitions import Discounting
from pipeline.data.reader import Dataset
from pipeline.demo import simulator
from pipeline.errors import InputError
from pipeline.export.model import Model
from pipeline.report.summary import print_summary
from pipeline.schema import Rows
from pipeline.storage import FORMAT_VERSION, read_json, read_record
from pipeline.training import checkpoint
from pipeline.training.learner import Learner, Schedule, build
from pipeline.training.pool import describe
from tests.support import close, policyloop, write_lines


@pytest.fixture
def old(tmp_path):
    zipfile.ZipFile(Path(__file__).with_name("format_1.zip")).extractall(tmp_path)
    return tmp_path


def all_rows(dataset):
    return Rows.join([dataset.read(part) for part in dataset.manifest.parts])


def learner_for(folder):
    dataset, dqn, discounting = Dataset.open(folder / "dataset"), ALGORITHMS["dqn"][0], Discounting(0.99)
    algorithm = build(
        dqn, dqn.Settings(hidden=(4,)), describe(dataset.manifest.layout, all_rows(dataset), discounting), 0
    )
    return Learner(algorithm, Schedule(steps=40, batch_size=256, discounting=discounting, seed=0), torch.device("cpu"))


def test_a_released_dataset_and_result_open_whole(old, capsys):
    rows, logs = all_rows(Dataset.open(old / "dataset")), simulator.simulate(150, 0)
    assert (len(rows), rows.episode[-1] + 1) == (len(logs), 150)
    close([*rows.outcome.sum(0), rows.propensity.sum()], logs[["clicked", "unsubscribed", "probability"]].sum())
    print_summary(read_json(old / "result.json"))
    assert f"{len(logs):,} rows in 150 episodes" in capsys.readouterr().out


def test_a_released_checkpoint_opens_whole(old):
    learner = learner_for(old)
    notes = checkpoint.restore(old / "checkpoint.npz", learner)
    checkpoint.save(old / "again.npz", learner, notes)
    then, now = np.load(old / "checkpoint.npz"), np.load(old / "again.npz")
    assert (learner.step, notes["curves"][-1][0]) == (40, 40)
    assert all(np.array_equal(then[name], now[name]) for name in then if name != "header")


def test_a_released_model_serves_and_can_be_judged(old):
    wanted = [list(each.values()) for each in json.loads((old / "probabilities.json").read_text())]
    simulator.STATES.to_json(old / "requests.jsonl", orient="records", lines=True)
    ours = map(json.loads, policyloop("predict", old / "model", old / "requests.jsonl").stdout.splitlines())
    for decisions in (ours, mlflow.pyfunc.load_model(old / "model").predict(simulator.STATES)):
        close([list(decision["probabilities"].values()) for decision in decisions], wanted)
    dataset = Dataset.open(old / "dataset")
    close(Model(old / "model").policy(all_rows(dataset), dataset.manifest.layout).sum(1), 1)


def test_a_newer_format_is_refused(old):
    def renumber(text):
        return json.dumps(json.loads(text) | {"format_version": FORMAT_VERSION + 1})

    learner, arrays = learner_for(old), dict(np.load(old / "checkpoint.npz"))
    np.savez(old / "checkpoint.npz", **arrays | {"header": renumber(str(arrays["header"]))})
    for file in (old / "dataset/_manifest.json", old / "result.json", old / "model/artifacts/policy/policy.json"):
        file.write_text(renumber(file.read_text()))
    for opening in (
        lambda: Dataset.open(old / "dataset"),
        lambda: checkpoint.restore(old / "checkpoint.npz", learner),
        lambda: read_record(old / "result.json"),
        lambda: Model(old / "model"),
    ):
        with pytest.raises(InputError, match=f"has format version {FORMAT_VERSION + 1}.*Upgrade"):
            opening()
    refused = policyloop("predict", old / "model", write_lines(old / "requests.jsonl", [{"fatigue": 1}]))
    assert (refused.returncode, "newer policyloop" in refused.stderr) == (2, True)


def test_damage_anywhere_in_a_checkpoint_gives_the_one_before(old):
    learner, path = learner_for(old), old / "checkpoint.npz"
    checkpoint.restore(path, learner)
    checkpoint.save(path, learner, {"newest": True})
    whole, wanted = path.read_bytes(), dict(np.load(path))
    outcomes = set()
    for at in range(0, len(whole), 37):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0xFF]) + whole[at + 1 :])
        outcomes.add("newest" in checkpoint.restore(path, learner))  # A flipped time stamp does no harm.
        checkpoint.save(old / "again.npz", learner, {})
        found = np.load(old / "again.npz")
        assert all(np.array_equal(found[name], wanted[name]) for name in wanted if name != "header")
    assert outcomes == {True, False}
