"""The parts of running unattended that need no training."""

import ast
import json
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import yaml

from pipeline.config import load_config, read_config
from pipeline.errors import InputError
from pipeline.locations import locate
from pipeline.operations import lock, schedule
from pipeline.operations.delivery import Steps, realised_return
from pipeline.operations.kubernetes import kubernetes
from pipeline.operations.retention import Retention
from pipeline.operations.shift import profile_of, shift, unseen
from pipeline.operations.webhook import notify
from pipeline.secrets import redact
from pipeline.storage import atomically, local_copy, read_json, remove, stored, write_json
from tests.servers import http_server, running, until
from tests.support import close, policyloop

BANDIT = {"name": "My offers", "logs": {"path": "logs", "state": "s", "action": "a", "reward": "r", "time": "t"}}
AWKWARD = "logs.where=note like '50%' and x != \"$(touch hacked) `id` {{ 7*7 }}\""


@pytest.fixture(params=["local", "s3"])
def output(request, tmp_path):
    return locate(f"{request.getfixturevalue('s3') if request.param == 's3' else tmp_path}/out put")


def test_a_folder_appears_whole_or_not_at_all(output):
    def publish(*names, fail=False):
        with atomically(output / "model") as draft:
            (draft / "inner").mkdir(parents=True)
            for name in names:
                (draft / name).write_text(name)
            assert not fail

    write_json(output / "model2", {"kept": True})
    with pytest.raises(AssertionError):
        publish("a", fail=True)
    assert not stored(output / "model")
    publish("a", "b")
    publish("a", "inner/c[1]")
    with local_copy(output / "model") as copy:
        assert {file.read_text() for file in copy.rglob("*") if file.is_file()} == {"a", "inner/c[1]"}
    remove(output / "model")
    assert [path.name for path in output.iterdir()] == ["model2"]
    assert read_json(output / "model2") == {"kept": True}


def test_an_upload_that_is_cut_off_is_not_stored(s3, monkeypatch):
    folder = locate(s3) / "model"

    def first_only(sources, targets):
        folder.fs.put_file(sources[0], targets[0])
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt), atomically(folder) as draft:
        patch.setattr(folder.fs, "put", first_only)
        draft.mkdir()
        for name in "ab":
            (draft / name).write_text(name)
    assert (folder.exists(), stored(folder)) == (True, False)


def test_a_live_runs_lock_holds_and_a_dead_ones_does_not(output, tmp_path, monkeypatch):
    hold = (
        "import sys, time, pipeline.locations as l, pipeline.operations.lock as k; k.BEAT_SECONDS = 0.1\n"
        "with k.locked(l.locate(sys.argv[1])): open(sys.argv[2], 'w'); time.sleep(600)"
    )
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.1)
    with running(sys.executable, "-c", hold, output, tmp_path / "held", log=tmp_path / "log") as holder:
        until((tmp_path / "held").exists, holder)
        with pytest.raises(lock.Busy, match="another run is using"), lock.locked(output):
            pass
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.5)
    for _ in range(2):  # After a killed run, and after one that finished.
        with lock.locked(output) as confirm:
            confirm()


def test_of_runs_that_start_together_one_gets_the_lease(s3, monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.1)
    output, outcomes, everyone = locate(s3) / "out", [], threading.Barrier(4)

    def contend():
        try:
            with lock.locked(output):
                outcomes.append("held")
                everyone.wait(120)
        except lock.Busy:
            outcomes.append("refused")
            everyone.wait(120)

    threads = [threading.Thread(target=contend) for _ in range(4)]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    assert sorted(outcomes) == ["held", "refused", "refused", "refused"]

    with lock.locked(output) as confirm:
        (output / ".lock" / "99").write_text("a run that took this one for dead")
        with pytest.raises(lock.Busy):
            confirm()


def test_retention_clears_only_what_old_runs_alone_have_noted(output):
    def night(dataset, *names, keep):
        logs = f"logs.path={output}/datasets/logs/2025.parquet"
        retention = Retention(load_config(BANDIT, [f"output={output}", logs, f"nightly.keep={keep}"]), dataset)
        retention.note(output / name for name in names)
        for name in names:
            write_json(output / name / "file", {})
        retention.clear([f"{output}/candidates/registered/model"])
        return {f"{path.parent.parent.name}/{path.parent.name}" for path in output.glob("*/*/file")}

    write_json(output / "datasets/unknown/file", {})
    spared = {"datasets/logs", "datasets/shared", "candidates/registered"}
    night("1", "datasets/1", "candidates/1", *spared, keep="null")
    assert len(night("2", "datasets/2", keep="null")) == 7
    assert night("10", "datasets/10", "datasets/shared", keep=2) == spared | {
        "datasets/2",
        "datasets/10",
        "datasets/unknown",
    }


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("at http://ann:p@ss/w0rd@host:5000/x", "at http://host:5000/x"),
        ("https://token@host/x and postgresql://a:b@db/c", "https://host/x and postgresql://db/c"),
        ("jdbc:x://db;user=ann;password=w0rd;y=1", "jdbc:x://db;user=ann;password=***;y=1"),
        ("OPTIONS (user 'ann', password 'w0 rd')", "OPTIONS (user 'ann', password '***')"),
        ("https://h/f?X-Amz-Signature=abc&a=1", "https://h/f?X-Amz-Signature=***&a=1"),
        ("it said from-the-environment, and from-the-config", "it said ***, and ***"),
        ("http://host:5000/a@b models:/x@champion /home/ann", None),
    ],
)
def test_credentials_are_redacted(text, shown, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "from-the-environment")
    monkeypatch.setenv("PWD", "/home/ann")
    load_config(BANDIT | {"cluster": {"spark_conf": {"spark.hadoop.fs.s3a.secret.key": "from-the-config"}}})
    assert redact(text) == (shown or text)


@pytest.mark.parametrize(
    "override", ["output=s3://ann:w0/rd@bucket/x", "seed=http://ann:w0/rd@" + "x" * 80, "nightly.webhook=ftp://h/w0/rd"]
)
def test_a_refusal_does_not_quote_a_credential(override):
    with pytest.raises(InputError) as refusal:
        load_config(BANDIT, [override])
    assert "w0/rd" not in str(refusal.value)


def test_a_webhook_is_retried_and_its_failure_is_only_a_warning(capsys):
    bodies = []
    with http_server(lambda *request: bodies.append(json.loads(request[3])) or (503, b"")) as address:
        notify(
            load_config(BANDIT, [f"nightly.webhook=http://{address}/T0KEN"]), {"outcome": "failed", "reason": "<!here>"}
        )
    assert [body["text"] for body in bodies] == ["My offers: failed. &lt;!here&gt;"] * 3
    assert capsys.readouterr().err == "warning: the webhook failed (RetryError).\n"


def test_realised_returns_allow_for_episodes_that_are_cut_short():
    """Each step earns 1 and ends the episode with chance 0.2, so with gamma 0.9 the value is 1 / (1 - 0.72)."""
    random, covered = np.random.default_rng(0), 0
    for _ in range(600):
        length, watched = random.geometric(0.2, 500), random.geometric(0.1, 500)
        user = np.repeat(np.arange(500), np.minimum(length, watched))
        step, ones = np.arange(len(user)) - np.searchsorted(user, user), np.ones(len(user))
        found = realised_return(Steps(step, ones, 0.9 * (step + 1 < length[user]), ones, user), 0.95)
        covered += found["low"] < 1 / 0.28 < found["high"]
    assert 0.92 < covered / 600 < 0.98
    assert found["high"] - found["low"] < 0.6
    cut = realised_return(
        Steps(*np.array([[0, 1, 0, 1], [1, 2, 3, 4]]), np.full(4, 0.5), np.ones(4), np.array([0, 0, 1, 1])), 0.95
    )
    close([cut["value"], cut["unseen"]], [2 + 0.5 * 3, 0.25])


def test_a_shift_is_told_from_chance_and_from_the_calendar():
    random = np.random.default_rng(0)
    everyone, day = np.ones(7000, bool), np.arange(7000) % 7
    profile = profile_of(random.normal(size=7000), everyone, day, categories=False)
    assert not profile.by_day and profile_of((day > 4).astype(float), everyone, day, categories=False).by_day
    assert max(shift(profile, random.normal(size=size)) for size in (1, 3, 10, 100, 1000) for _ in range(50)) < 0.35
    assert 0.25 < shift(profile, random.normal(1, size=1000)) < 0.45  # The true distance is 0.38.
    for broken in (random.normal(4, size=1000), random.normal(size=1000) / 100, np.zeros(1000), np.full(1000, np.nan)):
        assert shift(profile, broken) > 0.7
    episode = np.arange(1000)
    assert unseen(profile, random.normal(1, size=1000), 1000) < 0
    for odd in (100, np.nan):
        close(unseen(profile, np.where(episode < 400, odd, 0), 1000), 0.38, atol=0.03)


@pytest.fixture
def config_file(tmp_path):
    (tmp_path / "it's 100%.yaml").write_text(yaml.safe_dump(BANDIT))
    return tmp_path / "it's 100%.yaml"


def test_the_cron_line_runs_in_crons_bare_environment(config_file, tmp_path):
    done = policyloop("schedule", config_file, AWKWARD, "--at", "30 2 * * mon")
    assert done.stdout.startswith("30 2 * * mon ") and done.stdout.count("\n") == 1
    command = done.stdout.split(" ", 5)[5]
    assert "%" not in command.replace(r"\%", "")
    bare = {"PATH": "/usr/bin:/bin", "HOME": str(tmp_path)}
    night = subprocess.run(
        ["sh", "-c", command.replace(r"\%", "%")], env=bare, cwd=tmp_path, capture_output=True, text=True
    )
    assert (night.returncode, night.stderr[:9]) == (3, "blocked: ")  # There are no logs for yesterday.
    (recorded,) = tmp_path.glob("runs/My offers/artifacts/*/artifacts/config.yaml")
    assert yaml.safe_load(recorded.read_text())["logs"]["where"] == AWKWARD.partition("=")[2]


def test_the_airflow_dag_keeps_text_as_text(config_file):
    tree = ast.parse(schedule.airflow(load_config(config_file), config_file, [AWKWARD], "0 3 * * *"))
    (command,) = (ast.literal_eval(node.value) for node in tree.body if isinstance(node, ast.Assign))
    assert command[-3:] == ["run", str(config_file), AWKWARD]
    assert os.access(command[-4], os.X_OK)


def test_the_cronjob_starts_a_ray_job_with_the_same_config(config_file, tmp_path):
    def objects(*overrides):
        text = kubernetes(
            load_config(config_file, overrides), read_config(config_file, overrides), "0 3 * * *", "our:1"
        )
        return {each["kind"]: each for each in yaml.safe_load_all(text)}

    remote = (
        "output=s3://b/out",
        "logs.path=s3://b/logs",
        "tracking.uri=http://mlflow:5000",
        "train.workers=4",
        AWKWARD,
    )
    found = objects(*remote, "train.device=cuda")
    files, pod = found["ConfigMap"]["data"], found["CronJob"]["spec"]["jobTemplate"]["spec"]["template"]["spec"]
    assert {each["metadata"]["name"] for each in found.values()} == {pod["serviceAccountName"], "policyloop-my-offers"}
    (tmp_path / "mounted.yaml").write_text(files["config.yaml"])
    assert load_config(tmp_path / "mounted.yaml") == load_config(config_file, [*remote, "train.device=cuda"])
    job = yaml.safe_load(files[pod["containers"][0]["args"][-1].removeprefix("/etc/policyloop/")])["spec"]
    assert job["entrypoint"] == "policyloop run /etc/policyloop/config.yaml cluster.ray=auto --date yesterday"
    (group,) = job["rayClusterSpec"]["workerGroupSpecs"]
    (node,) = group["template"]["spec"]["containers"]
    assert (group["replicas"], node["image"], node["resources"]["limits"]["nvidia.com/gpu"]) == (4, "our:1", 1)
    with pytest.raises(InputError, match="must be URLs"):
        objects()
    for secret in ("tracking.uri=http://ann:w0rd@mlflow", "nightly.webhook=https://hooks/abc"):
        with pytest.raises(InputError, match="holds a credential"):
            objects(*remote, secret)
