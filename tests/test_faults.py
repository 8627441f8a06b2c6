"""One run meets each fault in turn. The same command resumes it, to end as an undisturbed run does."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

import mlflow
import numpy as np
import pytest

from pipeline import oversight
from pipeline.config import load_config
from pipeline.storage import read_json
from tests.outcomes import assert_same_run, files_holding
from tests.servers import Relay, free_port, http_server, mlflow_server, until
from tests.support import POLICYLOOP, marked, policyloop, small_config

PASSWORD, STEPS = "pass-9d8c7b", 3000
# Runs a command with the folder on a disk that has room for a little more, and keeps what the command leaves there.
SMALL_DISK = """
mv "$0" "$0.kept" && mkdir "$0" && mount -t tmpfs -o size=4m none "$0" && mv "$0.kept"/* "$0" || exit 99
head -c $(( $(stat -f -c '%a * %S' "$0") - 16384 )) /dev/zero > "$0/ballast"
"$@"; status=$?
rm "$0/ballast" && mv "$0"/* "$0.kept" && umount "$0" && rmdir "$0" && mv "$0.kept" "$0"
exit $status
"""
UNSHARE = ["unshare", "--mount", "--map-root-user"]


class Story(SimpleNamespace):
    """The tests of this file run in order, each on what the one before has left."""

    @contextmanager
    def start(self):
        env, survivors = marked()
        with (self.folder / "said.log").open("a") as log:
            self.process = subprocess.Popen([POLICYLOOP, "run", self.config], env=env, stdout=log, stderr=log)
        try:
            yield self.process
        finally:
            self.process.kill()
            self.process.wait()
            until(lambda: not survivors())

    def file(self, pattern):
        return next(self.output.glob(pattern), None)

    def progress(self):
        file = self.file("candidates/*/progress.json")
        return read_json(file) if file else {"step": 0}

    def train_on(self, steps):
        goal = self.progress()["step"] + steps
        until(lambda: self.progress()["step"] >= goal, self.process)

    def said(self):
        return (self.folder / "said.log").read_text()

    def versions(self):
        return self.client.search_model_versions("name = 'notifications'")

    def champion(self):
        return self.client.get_registered_model("notifications").aliases.get("champion")


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    with mlflow_server(folder, free_port()) as server, http_server(relay := Relay(server)) as address:
        tracking = {"uri": f"http://ann:{PASSWORD}@{address}", "wait": "2s"}
        config = small_config(folder, train={"workers": 0, "steps": STEPS, "checkpoint_seconds": 0}, tracking=tracking)
        yield Story(
            folder=folder, output=folder / "out", config=config, relay=relay, client=mlflow.MlflowClient(server, server)
        )


def test_killed_while_preprocessing(story):
    with story.start() as process:
        until(lambda: story.file("diagnostics/spark.log"), process)
        process.send_signal(signal.SIGSTOP)
        overlapping = policyloop("run", story.config)
    assert "preprocess took" not in story.said()
    assert (overlapping.returncode, overlapping.stderr[:27]) == (1, "error: another run is using")


def test_killed_while_training(story):
    with story.start():
        story.train_on(500)
    assert 500 <= story.progress()["step"] < STEPS


@pytest.mark.skipif(
    not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"]).returncode, reason="needs a mount namespace"
)
def test_a_full_disk(story):
    before = story.progress()["step"]
    command = [*UNSHARE, "sh", "-c", SMALL_DISK, story.output / "candidates", POLICYLOOP, "run", story.config]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr.splitlines()[-1][:21]) == (1, "error: a disk is full")
    assert "Traceback" not in done.stderr
    assert story.progress()["resumed_from_step"] >= before and not story.file("**/*.partial")


def test_a_damaged_checkpoint_and_dataset_file(story):
    earlier = json.loads(str(np.load(story.file("candidates/*/checkpoint.previous.npz"))["header"]))["step"]
    for file in (story.file("candidates/*/checkpoint.npz"), story.file("datasets/*/train-*.parquet")):
        content, written = file.read_bytes(), file.stat().st_mtime_ns
        file.write_bytes(content[: len(content) // 2] + bytes(64) + content[len(content) // 2 + 64 :])
        os.utime(file, ns=(written, written))  # As a failing disk would leave it.
    with story.start():
        story.train_on(200)
    assert "Making it again" in story.said()
    assert story.progress()["resumed_from_step"] == earlier > 0


def test_mlflow_goes_down_during_training(story):
    with story.start() as process:
        story.train_on(100)
        story.relay.down = True
        assert story.progress()["step"] < STEPS
        assert process.wait() == 1
    assert story.progress()["step"] == STEPS and story.file("candidates/**/policy.onnx")
    status = oversight.status(load_config(story.config))
    assert status["champion"] is None and "cannot use MLflow" in status["runs"][0]["reason"]


def test_killed_while_evaluating_having_started_during_the_outage(story):
    already = story.said().count("MLflow is down")
    story.config.write_text(story.config.read_text().replace("wait: 2s", "wait: 10m"))
    with story.start() as process:
        until(lambda: story.said().count("MLflow is down") > already, process)
        story.relay.down = False
        until(lambda: story.said().endswith("evaluate ...\n"), process)
    story.config.write_text(story.config.read_text().replace("wait: 10m", "wait: 2s"))
    assert not story.file("results/*/evaluation.json")


def test_mlflow_goes_down_during_promotion(story):
    story.relay.after["model-versions/create"] = lambda: setattr(story.relay, "down", True)
    with story.start() as process:
        assert process.wait() == 1
    story.relay.down = False
    assert (len(story.versions()), story.champion()) == (1, None)


def test_killed_while_promoting(story):
    with story.start() as process:
        story.relay.after["registered-models/alias"] = process.kill
        assert process.wait() == -signal.SIGKILL
    requests = story.folder / "requests.jsonl"
    requests.write_text('{"segment": "reader", "fatigue": 0, "night": false}')
    served = policyloop("predict", "models:/notifications@champion", requests, "--config", story.config)
    assert json.loads(served.stdout)["propensity"] > 0


def test_it_ends_as_an_undisturbed_run_does(story):
    finished, undisturbed = (
        json.loads(policyloop("run", story.config, "--json", *overrides).stdout)
        for overrides in ([], [f"output={story.folder}/calm", "tracking.uri=null"])
    )
    assert (finished["outcome"], finished["attempt"], finished["champion"]["version"]) == ("promoted", 1, 1)
    assert len(story.versions()) == 1
    assert_same_run(finished, undisturbed, story.client)
    runs = story.client.search_runs([story.client.get_run(finished["run_id"]).info.experiment_id])
    assert [run.info.status for run in runs] == ["FINISHED"] * 2
    history = oversight.status(load_config(story.config))["runs"]
    assert [run["outcome"] for run in history[:6]] == ["promoted", "killed", "failed", "killed", "failed", "killed"]
    assert files_holding(story.folder, PASSWORD) == [story.config]
