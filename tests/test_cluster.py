"""Two Ray nodes that ask for a token, a Spark master and worker, MLflow and S3, in a network of their own."""

import json
import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import mlflow
import psutil
import pyspark
import pytest
import requests

from pipeline.locations import locate
from pipeline.processes import environment
from pipeline.storage import read_json
from tests import servers
from tests.outcomes import assert_same_run, files_holding
from tests.servers import BIN, S3_SECRET, running, until
from tests.support import POLICYLOOP, policyloop, small_config

TOKEN, PASSWORD, STEPS = "ray-token-1a2b3c", "pass-4d5e6f", 1600
HEAD, DASHBOARD, MASTER = "127.0.0.2:6379", "http://127.0.0.1:8265", "spark://127.0.0.1:7077"
LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "SPARK_LOCAL_IP": "127.0.0.1",
    "SPARK_LOCAL_HOSTNAME": "localhost",
    "SPARK_HOME": pyspark.__path__[0],
}
AUTHORISED = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": TOKEN}


@contextmanager
def ray_node(folder, address, *options):
    """It has no S3 credentials of its own. Given 127.0.0.1, Ray would look for an outward address instead."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    env |= AUTHORISED | {"HOME": str(folder), "AWS_EC2_METADATA_DISABLED": "true", "TEST_NODE": f"{folder} {address}"}
    env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0" if "--head" in options else "1"  # Or it refuses to join.
    common = ["--num-cpus=1", f"--node-ip-address={address}", "--object-store-memory=100000000"]
    with running(BIN / "ray", "start", *common, *options, log=folder / "ray.log", env=env, cwd=folder) as node:
        assert node.wait() == 0, (folder / "ray.log").read_text()
        yield


def nodes_alive():
    answer = requests.get(f"{DASHBOARD}/api/v0/nodes", headers={"Authorization": f"Bearer {TOKEN}"})
    return answer.ok and sum(node["state"] == "ALIVE" for node in answer.json()["data"]["result"]["result"])


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    (folder / "ray_bootstrap_config.yaml").write_text("{}")  # Keeps the head from asking for cloud metadata.
    with ExitStack() as stack:
        start = stack.enter_context
        start(servers.private_network())
        start(environment(**LOOPBACK, **servers.s3_variables(9000)))
        bucket, scratch = start(servers.s3_server(9000)), start(tempfile.TemporaryDirectory(dir="/tmp"))
        start(
            ray_node(
                folder, "127.0.0.2", "--head", "--dashboard-host=127.0.0.1", "--port=6379", f"--temp-dir={scratch}"
            )
        )
        spark = (Path(pyspark.__path__[0], "bin", "spark-class"), "org.apache.spark.deploy.{}")
        for role, options in (
            ("master.Master", ["-h", "127.0.0.1"]),
            ("worker.Worker", ["-d", folder / "spark", MASTER]),
        ):
            start(running(spark[0], spark[1].format(role), *options, log=folder / "spark.log"))
        server = start(servers.mlflow_server(folder, 5000, artifacts=f"{bucket}/mlflow"))
        second = start(ExitStack())
        second.enter_context(ray_node(folder, "127.0.0.3", f"--address={HEAD}"))
        until(lambda: nodes_alive() == 2)
        config = small_config(folder, train={"workers": 2, "steps": STEPS, "checkpoint_seconds": 0})
        locate(f"{bucket}/logs/all.parquet").write_bytes((folder / "logs.parquet").read_bytes())
        remote = [
            f"output={bucket}/out",
            f"logs.path={bucket}/logs",
            f"tracking.uri=http://ann:{PASSWORD}@127.0.0.1:5000",
            f"cluster={{ray: '{DASHBOARD}', spark: '{MASTER}', forward_env: 'AWS_*'}}",
        ]
        yield SimpleNamespace(**locals())


def workers_on(node):
    every = psutil.process_iter(["cmdline", "environ"], ad_value=())
    on_it = (each for each in every if each.info["environ"] and each.info["environ"].get("TEST_NODE") == node)
    return [each for each in on_it if "RayTrainWorker" in " ".join(each.info["cmdline"])]


def test_a_submitted_run_outlives_a_worker_and_a_node_and_matches_the_embedded_one(site):
    output, said = locate(f"{site.bucket}/out"), site.folder / "submit.log"

    def progress():
        return next(map(read_json, output.glob("candidates/*/progress.json")), {"step": 0})

    def train_on():
        goal = progress()["step"] + 300
        until(lambda: progress()["step"] >= goal, job)

    command = [POLICYLOOP, "submit", site.config, *site.remote, "--json"]
    with (
        said.open("w") as log,
        subprocess.Popen(command, env=os.environ | AUTHORISED, stdout=subprocess.PIPE, stderr=log) as job,
    ):
        try:
            train_on()
            (worker,) = workers_on(f"{site.folder} 127.0.0.2")  # The other is on the second node.
            worker.kill()
            until(lambda: progress()["resumed_from_step"], job)
            train_on()
            site.second.close()
            site.second.enter_context(ray_node(site.folder, "127.0.0.4", f"--address={HEAD}"))
            printed = job.communicate(timeout=900)[0]
        finally:
            job.kill()
            print(said.read_text())
    submitted = json.loads(printed)
    assert (job.returncode, submitted["job"]["status"], submitted["outcome"]) == (0, "SUCCEEDED", "promoted")
    assert said.read_text().count("A worker failed") == 2 and "evaluate took" in said.read_text()
    assert submitted["policies"][0]["resumed_from_step"] >= 600
    assert any((site.folder / "spark").glob("app-*/0")), "the Spark worker ran no executor"

    embedded = json.loads(policyloop("run", site.config, "--json").stdout)
    assert_same_run(submitted, embedded, mlflow.MlflowClient(site.server, site.server))

    output.fs.get(output.drive, str(site.folder / "bucket"), recursive=True)
    shutil.copytree(Path(site.scratch, "session_latest", "logs"), site.folder / "ray")
    (site.folder / "printed").write_bytes(printed)
    assert not files_holding(site.folder, TOKEN, PASSWORD, S3_SECRET)


@pytest.mark.parametrize(
    ("command", "overrides", "variables", "message"),
    [
        ("submit", ["output=here"], AUTHORISED, "set cluster.shared_paths: true"),
        ("submit", [], AUTHORISED | {"RAY_AUTH_TOKEN": "wrong"}, "did not accept a token"),
        ("run", [f"cluster.ray={HEAD}", "train.device=cuda"], AUTHORISED, "each with 1 GPU, but Ray can have 0"),
        ("run", ["cluster.ray=127.0.0.1:1"], AUTHORISED, "cannot reach Ray"),
    ],
)
def test_what_cannot_work_fails_before_any_stage(site, command, overrides, variables, message):
    done = policyloop(command, site.config, *site.remote, "seed=1", *overrides, env=os.environ | variables)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
    assert "Traceback" not in done.stderr and " ...\n" not in done.stderr
