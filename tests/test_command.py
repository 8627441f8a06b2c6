"""The command as users run it, with its own embedded Spark and Ray."""

import ipaddress
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path

import mlflow
import pandas as pd
import pytest
import requests

from pipeline.demo import simulator
from pipeline.errors import interruptible
from tests.servers import free_port, in_chromium, listening, running, until
from tests.support import POLICYLOOP, close, marked, policyloop

DEMO_SETTINGS = ["train.workers=2", "train.steps=1000"]
ISOLATED = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
CAN_TRACE = (
    all(map(shutil.which, ("unshare", "ip", "strace")))
    and not subprocess.run([*ISOLATED, "strace", "true"], capture_output=True).returncode
)


def environment_without_the_package(folder):
    """Its Python. It borrows the dependencies, but a folder added to the path does not bring an editable install."""
    venv.create(folder, symlinks=True)
    next(folder.glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert subprocess.run([folder / "bin/python", "-I", "-c", "import pipeline"], capture_output=True).returncode
    return folder / "bin/python"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The command, outside the checkout: from a wheel, and from a git URL."""
    folder, checkout = tmp_path_factory.mktemp("installed"), Path(__file__).parents[1]
    for name in ("pipeline", "jobs"):
        shutil.copytree(checkout / name, folder / "source" / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "requirements.txt", "README.md", ".gitignore"):
        shutil.copy(checkout / name, folder / "source")
    commit = "git init -q && git add . && git -c user.name=a -c user.email=a@example.com commit -qm all"
    subprocess.run(commit, shell=True, cwd=folder / "source", check=True)

    def pip(python, *arguments):
        offline = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]
        subprocess.run([python, "-I", "-m", "pip", *arguments, *offline], check=True)

    pip(sys.executable, "wheel", folder / "source", "--wheel-dir", folder)
    for name, source in (("wheel", next(folder.glob("*.whl"))), ("git", f"git+file://{folder}/source")):
        pip(environment_without_the_package(folder / name), "install", "--ignore-installed", source)
    return folder


def outside_the_checkout():
    env, survivors = marked()
    return {name: value for name, value in env.items() if name != "PYTHONPATH"}, survivors


@pytest.fixture(scope="module")
def demo(installed, tmp_path_factory):
    """From the wheel. Two workers, so that they have to meet; under strace, in a network with only loopback."""
    folder, (env, survivors) = tmp_path_factory.mktemp("demo"), outside_the_checkout()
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
    command = [
        *trace * CAN_TRACE,
        installed / "wheel/bin/policyloop",
        "demo",
        *DEMO_SETTINGS,
        "--json",
        "--output",
        folder,
    ]
    done = subprocess.run(command, capture_output=True, text=True, env=env, cwd=installed / "wheel", timeout=600)
    assert done.returncode == 0, done.stderr
    assert not survivors()
    assert not [*installed.glob("wheel/ml*")]  # MLflow's defaults are in the working folder.
    assert len(done.stderr.splitlines()) == 13, done.stderr
    return folder, json.loads(done.stdout)


def test_the_demo_promotes_a_policy_that_is_truly_better(demo):
    _, result = demo
    truth, champion = result["true_values"], result["champion"]["candidate"]
    estimate = next(policy["estimate"] for policy in result["policies"] if policy["name"] == champion)
    assert result["outcome"] == "promoted"
    assert truth["logged"] < estimate["low"] < truth[champion] < estimate["high"]


def test_a_git_install_is_the_same_as_the_wheel(installed, demo):
    """What is stored is keyed by the code, so only the same code finds nothing to do."""
    folder, result = demo
    files = [
        {file.relative_to(root): file.read_bytes() for file in root.glob("[pj]*[!o]/**/*.*") if file.suffix != ".pyc"}
        for root in sorted(installed.glob("*/lib/*/site-packages"))
    ]
    assert files[0] == files[1] and Path("pipeline/report/report.css") in files[0]
    command = [installed / "git/bin/policyloop", "demo", *DEMO_SETTINGS, "--json", "--output", folder]
    again = json.loads(subprocess.check_output(command, env=outside_the_checkout()[0], cwd=installed / "git"))
    assert (again["outcome"], again["true_values"]) == ("unchanged", result["true_values"])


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
    simulator.STATES.rename(columns={"fatigue": "tired"}).to_csv(tmp_path / "requests.csv", index=False)
    misnamed = policyloop("predict", result["champion"]["model"], tmp_path / "requests.csv")
    assert misnamed.stderr == "warning: these are in no request, and so count as missing: fatigue\n"
    missing = policyloop("predict", tmp_path, folder / "requests.jsonl")
    assert (missing.returncode, missing.stderr) == (2, f"error: there is no policyloop model at {tmp_path}\n")


def test_mlflow_serves_the_champion_without_the_package(demo, tmp_path):
    (_, result), port, python = demo, free_port(), environment_without_the_package(tmp_path / "venv")
    script = python.with_name("uvicorn")  # MLflow starts it by name.
    script.write_text(f"#!{python}\nimport uvicorn; uvicorn.main()")
    script.chmod(0o755)
    env = outside_the_checkout()[0] | {
        "MLFLOW_TRACKING_URI": result["tracking_uri"],
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    env["PATH"] = f"{python.parent}:/usr/bin:/bin"
    serve = ["models", "serve", "-m", "models:/notifications@champion", "--env-manager", "local", "--port", port]
    states = simulator.STATES
    bodies = {
        "dataframe_records": simulator.requests(),
        "dataframe_split": states.to_dict("split", index=False),
        "inputs": simulator.requests(),
    }
    with running(python, "-m", "mlflow", *serve, log=tmp_path / "log", env=env, cwd=tmp_path) as server:
        listening(port, server)
        answers = [requests.post(f"http://127.0.0.1:{port}/invocations", json={k: body}) for k, body in bodies.items()]
        by_day = [request for request in simulator.requests() if not request["night"]]  # MLflow needs even lists.
        by_column = requests.post(f"http://127.0.0.1:{port}/invocations", json={"instances": by_day})
        refused = requests.post(f"http://127.0.0.1:{port}/invocations", json={"dataframe_records": [{"fatigue": "x"}]})
    for answer in answers:
        assert answer.ok, answer.text
        decisions = answer.json()["predictions"]
        assert all(d["propensity"] == d["probabilities"][d["action"]] > 0 for d in decisions)
        policy = pd.DataFrame(decision["probabilities"] for decision in decisions)
        close(simulator.true_value(policy.to_numpy(), 0.99), result["true_values"][result["champion"]["candidate"]])
    close(pd.DataFrame(d["probabilities"] for d in by_column.json()["predictions"]), policy[~states.night], atol=1e-5)
    assert (refused.status_code, "must be a number" in refused.text) == (400, True)


def test_the_ui_shows_the_runs_and_the_report_on_loopback(demo, tmp_path):
    (folder, result), port, (env, survivors) = demo, free_port(), marked()
    with running(POLICYLOOP, "ui", folder / "config.yaml", "--port", port, log=tmp_path / "log", env=env) as server:
        listening(port, server)
        site = f"http://127.0.0.1:{port}"
        report = requests.get(f"{site}/get-artifact?path=report.html&run_uuid={result['run_id']}")
        assert report.content == Path(result["report"]).read_bytes()
        connections = [each for process in survivors() for each in process.net_connections()]
        assert {each.laddr.ip for each in connections if each.status == "LISTEN"} == {"127.0.0.1"}
        page = in_chromium(f"{site}/#/experiments/1/runs/{result['run_id']}", tmp_path / "run.png")
    for shown in ("promoted", "gain/value", "notifications", result["reason"][:30]):
        assert shown in page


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
    (said,) = (line for line in done.stderr.splitlines() if not re.fullmatch(r"\w+ (\.\.\.|took .*)|  .*", line))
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


def test_a_refusal_while_spark_is_starting_leaves_nothing_behind(config):
    env, survivors = marked()
    done = policyloop("run", config, "tracking.uri=nonsense://x", env=env)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1), done.stderr
    assert [*config.parent.rglob("spark.log")] and not survivors()


def test_spark_leaves_no_child_process(tmp_path):
    script = f"""
import pathlib, psutil
from pipeline.data.launch import Launch
with Launch(pathlib.Path({str(tmp_path / "spark.log")!r})) as launch:
    spark = launch.session()
    assert psutil.Process().children()
assert not psutil.Process().children()
"""
    subprocess.run([sys.executable, "-c", script], env=marked()[0], check=True, timeout=120)


def test_a_java_that_never_comes_up_is_given_up_on(tmp_path):
    (java := tmp_path / "bin" / "java").parent.mkdir()
    java.write_text("#!/bin/sh\nexec sleep 1000\n")
    java.chmod(0o755)
    script = f"""
from pathlib import Path
from pipeline.data import launch
launch._STARTING_SECONDS = 0.2
with launch.Launch(Path({str(tmp_path / "spark.log")!r})) as spark:
    spark.begin()
"""
    env, survivors = marked()
    subprocess.run([sys.executable, "-c", script], env=env | {"JAVA_HOME": str(tmp_path)}, check=True, timeout=120)
    assert not survivors()


def test_ctrl_c_is_not_hidden_by_a_failure_to_tidy_up():
    def failing_after(first):
        with interruptible():
            try:
                raise first
            finally:
                raise ConnectionError

    with pytest.raises(KeyboardInterrupt):
        failing_after(KeyboardInterrupt)
    with pytest.raises(ConnectionError):
        failing_after(ValueError)


@pytest.mark.parametrize("sign", ["datasets/*", "candidates/*/checkpoint.npz"], ids=["in Spark", "in Ray"])
def test_ctrl_c_leaves_nothing_behind(config, sign):
    env, survivors = marked()
    command = [POLICYLOOP, "run", config, "train.steps=10000000", "train.checkpoint_seconds=0"]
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
        if "checkpoint" in sign:  # First its worker is lost, which it gets over.
            next(each for each in survivors() if each.cmdline()[:1] == ["ray::train"]).kill()
            progress = next(config.parent.glob("candidates/*/progress.json"))
            until(lambda: json.loads(progress.read_text())["resumed_from_step"], process)
        assert len(survivors()) > 1
        os.killpg(process.pid, signal.SIGINT)
        said = process.communicate(timeout=120)[1]
    assert "Traceback" not in said, said
    assert (process.returncode, said.splitlines()[-1]) == (130, "interrupted: the same command resumes from here")
    assert said.count("A worker failed") == ("checkpoint" in sign)
    assert_failed_cleanly(config.parent, survivors)
