"""The command as users run it, with its own embedded Spark and Ray."""

import ipaddress
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
import uuid
from contextlib import suppress
from pathlib import Path

import mlflow
import pandas as pd
import psutil
import pytest

from pipeline.demo import simulator
from tests.support import POLICYLOOP, close, policyloop

ISOLATED = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
CAN_TRACE = (
    all(map(shutil.which, ("unshare", "ip", "strace")))
    and not subprocess.run([*ISOLATED, "strace", "true"], capture_output=True).returncode
)


def marked():
    """An environment without the switches that this process has set, and a way to list what inherits it."""
    mark = uuid.uuid4().hex
    clean = {
        k: v
        for k, v in os.environ.items()
        if not re.match("ORT_|RAY_|SPARK_|PYSPARK_|MLFLOW_|GLOO_|PYTEST_|DO_NOT_TRACK|CI$", k)
    }

    def survivors():
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                found += [process] * (process.environ().get("TEST_MARK") == mark)
        return found

    return clean | {"TEST_MARK": mark}, survivors


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """Two workers, so that they have to meet; under strace, in a network namespace with only loopback."""
    folder, (env, survivors) = tmp_path_factory.mktemp("demo"), marked()
    trace = [
        *ISOLATED,
        "strace",
        "-f",
        "-qq",
        "--seccomp-bpf",
        "-e",
        "trace=connect,bind,listen",
        "-e",
        "signal=none",
        "-o",
        folder / "trace",
    ]
    command = [*trace * CAN_TRACE, POLICYLOOP, "demo", "train.workers=2", "--json", "--output", folder]
    done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=600)
    assert done.returncode == 0, done.stderr
    assert not survivors()
    assert len(done.stderr.splitlines()) == 6, done.stderr
    return folder, json.loads(done.stdout)


def test_the_demo_promotes_a_policy_that_is_truly_better(demo):
    _, result = demo
    truth, champion = result["true_values"], result["champion"]["candidate"]
    estimate = next(policy["estimate"] for policy in result["policies"] if policy["name"] == champion)
    assert result["outcome"] == "promoted"
    assert truth["logged"] < estimate["low"] < truth[champion] < estimate["high"]


@pytest.mark.skipif(not CAN_TRACE, reason="needs strace and network namespaces")
def test_an_embedded_run_uses_loopback_only(demo):
    calls = (demo[0] / "trace").read_text().splitlines()
    addresses = [
        (line, re.search(r'inet_(?:addr|pton)\([^"]*"(?:::ffff:)?([^"]+)"', line))
        for line in calls
        if "AF_INET" in line
    ]
    outside = [line for line, found in addresses if not ipaddress.ip_address(found[1]).is_loopback]
    assert len(addresses) > 50
    assert not outside


def test_predict_by_folder_and_by_uri(demo, tmp_path):
    folder, result = demo
    simulator.STATES.to_csv(tmp_path / "requests.csv", index=False, sep=";", encoding="utf-8-sig")
    by_folder = policyloop("predict", result["champion"]["model"], folder / "requests.jsonl", "--seed", 0)
    by_uri = policyloop(
        "predict",
        "models:/notifications@champion",
        tmp_path / "requests.csv",
        "--seed",
        0,
        "--config",
        folder / "config.yaml",
    )
    assert (by_folder.stdout, by_folder.stderr) == (by_uri.stdout, by_uri.stderr)
    for line, request in zip(by_folder.stdout.splitlines(), simulator.requests(), strict=True):
        decision = json.loads(line)
        assert {action for action, p in decision["probabilities"].items() if p} == set(request["allowed"])
        assert decision["propensity"] == decision["probabilities"][decision["action"]]
        assert decision["model_version"].startswith(result["champion"]["candidate"])
    missing = policyloop("predict", tmp_path, folder / "requests.jsonl")
    assert (missing.returncode, missing.stderr) == (2, f"error: there is no policyloop model at {tmp_path}\n")


def test_the_model_loads_in_mlflow_without_the_package(demo):
    folder, result = demo
    script = """
import json, sys
sys.modules.update(dict.fromkeys(["pipeline", "jobs", "ray", "pyspark", "petastorm"]))
import mlflow.pyfunc, pandas
print(json.dumps(mlflow.pyfunc.load_model(sys.argv[1]).predict(pandas.read_json(sys.argv[2], lines=True))))
"""
    done = subprocess.run(
        [sys.executable, "-c", script, result["champion"]["model"], folder / "requests.jsonl"],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    policy = pd.DataFrame(decision["probabilities"] for decision in json.loads(done.stdout))
    close(simulator.true_value(policy.to_numpy(), 0.99), result["true_values"][result["champion"]["candidate"]])


def test_the_ui_serves_the_report_on_loopback(demo):
    folder, result = demo
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env, survivors = marked()
    server = subprocess.Popen(
        [POLICYLOOP, "ui", folder / "config.yaml", "--port", str(port)],
        env=env,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    url, page = f"http://127.0.0.1:{port}/get-artifact?path=report.html&run_uuid={result['run_id']}", None
    try:
        for _ in range(300):
            with suppress(OSError):
                page = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).read()
                break
            time.sleep(0.2)
        assert page == Path(result["report"]).read_bytes()
        assert {c.laddr.ip for process in survivors() for c in process.net_connections() if c.status == "LISTEN"} == {
            "127.0.0.1"
        }
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def test_online_training_on_an_embedded_ray(tmp_path):
    """Spark starts and stops while Ray runs, and must not take it down."""
    assert policyloop("collect", "CartPole-v1", tmp_path / "logs", "--episodes", 20).returncode == 0
    env, survivors = marked()
    settings = (
        f"logs.path={tmp_path}/logs",
        f"output={tmp_path}",
        "train.workers=1",
        "train.steps=20",
        "train.online.rounds=2",
    )
    done = policyloop(
        "train", Path(__file__).parents[1] / "conf" / "cartpole_online.yaml", *settings, "--json", env=env
    )
    assert done.returncode == 0, done.stderr
    (policy,) = json.loads(done.stdout)["policies"]
    assert (policy["steps"], policy["resumed_from_step"], survivors()) == (20, 0, [])


@pytest.fixture
def config(tmp_path):
    simulator.simulate(100, seed=0).to_parquet(tmp_path / "logs.parquet")
    return shutil.copy(Path(simulator.__file__).with_name("notifications.yaml"), tmp_path / "config.yaml")


def assert_failed_cleanly(folder, survivors):
    assert not survivors()
    assert not [*folder.rglob("*.partial"), *folder.rglob("result.json"), *folder.rglob("*.onnx")]
    client = mlflow.MlflowClient(f"sqlite:///{folder}/mlflow.db")
    assert {
        run.info.status for run in client.search_runs([client.get_experiment_by_name("notifications").experiment_id])
    } == {"FAILED"}


@pytest.mark.parametrize(
    ("override", "variables", "status", "message"),
    [
        ("logs.reward=click", {}, 2, "error: logs.reward: the logs have no column 'click'. Did you mean 'clicked'?"),
        ("seed=0", {"JAVA_HOME": "/nowhere"}, 2, "error: Spark needs Java 17 or 21"),
        (
            "train={workers: 0, candidates: [{name: a, algorithm: dqn, hidden: [], learning_rate: 1e30}]}",
            {},
            1,
            "error: candidate 'a': the q loss is not finite",
        ),
    ],
)
def test_a_failure_is_one_message(config, override, variables, status, message):
    env, survivors = marked()
    done = policyloop("run", config, override, "--json", env=env | variables)
    (said,) = (line for line in done.stderr.splitlines() if not re.fullmatch(r"\w+ (\.\.\.|took .*)", line))
    assert (done.returncode, done.stdout) == (status, "")
    assert said.startswith(message)
    assert_failed_cleanly(config.parent, survivors)


def test_a_bad_config_fails_before_anything_starts(config):
    done = subprocess.run([sys.executable, "-m", "jobs.train", config, "train.step=1"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (
        2,
        "error: bad config: train: unknown key 'step'. Did you mean 'steps'?\n",
    )
    assert not (config.parent / "mlflow.db").exists()


@pytest.mark.parametrize("sign", ["datasets/*.partial", "candidates/*/progress.json"], ids=["in Spark", "in Ray"])
def test_ctrl_c_leaves_nothing_behind(config, sign):
    env, survivors = marked()
    command = [POLICYLOOP, "run", config, "train.steps=10000000"]
    with subprocess.Popen(
        command,
        env=env,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and not list(config.parent.glob(sign)):
            time.sleep(0.02)
        assert len(survivors()) > 1
        os.killpg(process.pid, signal.SIGINT)
        said = process.communicate(timeout=120)[1]
    assert (process.returncode, said.splitlines()[-1]) == (130, "interrupted: the same command resumes from here")
    assert "Traceback" not in said
    assert_failed_cleanly(config.parent, survivors)
