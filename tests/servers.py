"""Real servers on loopback, and ways to wait for them and to break them."""

import ctypes
import logging
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import boto3
import fsspec.asyn
import pytest
import requests
from moto.server import ThreadedMotoServer

from pipeline.processes import no_survivors

BIN = Path(sys.executable).parent
S3_SECRET = "s3-secret-0f1e2d"
_NEW_NETWORK = 0x40000000


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def until(happened, process=None):
    """The deadline only keeps a broken test from hanging."""
    deadline = time.monotonic() + 600
    while True:
        ended = process and process.poll() is not None
        with suppress(OSError):
            if found := happened():
                return found
        assert not ended, "the process ended first"
        assert time.monotonic() < deadline
        time.sleep(0.05)


def listening(port, process=None):
    until(lambda: socket.create_connection(("127.0.0.1", port)).close() or True, process)


@contextmanager
def running(*command, log, env=None, **options):
    """Ends it, and whatever it has started."""
    with no_survivors() as mark, Path(log).open("ab") as output:
        variables = {**(env or os.environ), **mark}
        process = subprocess.Popen([*map(str, command)], stdout=output, stderr=output, env=variables, **options)
        yield process
    process.wait()


@contextmanager
def private_network():
    """This thread, and what it starts, has only a loopback of its own."""
    libc = ctypes.CDLL(None)
    if sys.platform != "linux":
        pytest.skip("needs network namespaces")
    with Path("/proc/thread-self/ns/net").open() as outside:
        if libc.unshare(_NEW_NETWORK):
            pytest.skip("needs a network namespace: run as root, or under `unshare --map-root-user --net`")
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            fsspec.asyn.reset_after_fork()  # Its thread belongs to the network that it was started in.
            yield
        finally:
            fsspec.asyn.reset_after_fork()
            assert libc.setns(outside.fileno(), _NEW_NETWORK) == 0


def s3_variables(port):
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "s3-user-3c4b5a",
        "AWS_SECRET_ACCESS_KEY": S3_SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


@contextmanager
def s3_server(port):
    """Yields a new bucket's URL. `s3_variables` must be set."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server, bucket = ThreadedMotoServer("127.0.0.1", port, verbose=False), uuid.uuid4().hex
    server.start()
    try:
        boto3.Session().client("s3").create_bucket(Bucket=bucket)
        yield f"s3://{bucket}"
    finally:
        fsspec.get_filesystem_class("s3").clear_instance_cache()  # An instance keeps its endpoint.
        server.stop()


@contextmanager
def mlflow_server(folder, port, artifacts=None):
    store = [
        "--backend-store-uri",
        f"sqlite:///{folder}/server.db",
        "--artifacts-destination",
        artifacts or folder / "served",
    ]
    env = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    command = [BIN / "mlflow", "server", "--port", port, "--workers", 1, *store]
    with running(*command, log=folder / "mlflow.log", env=env, cwd=folder) as process:
        listening(port, process)
        yield f"http://127.0.0.1:{port}"


@contextmanager
def http_server(respond):
    """`respond(method, path, headers, body)` gives a status and a body, or None to drop the connection."""

    class Handler(BaseHTTPRequestHandler):
        def handle_any(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if answer := respond(self.command, self.path, dict(self.headers), body):
                with suppress(OSError):  # The client may have been killed.
                    self.send_response(answer[0])
                    self.end_headers()
                    self.wfile.write(answer[1])

        do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = handle_any

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Relay:
    """Stands before a server, so that a test can cut it off, or act, at a chosen request."""

    def __init__(self, server):
        self.server, self.down, self.after = server, False, {}

    def __call__(self, method, path, headers, body):
        if self.down:
            return None
        answer = requests.request(method, self.server + path, headers=headers, data=body)
        for ending in [ending for ending in self.after if path.endswith(ending)]:
            self.after.pop(ending)()
        return None if self.down else (answer.status_code, answer.content)


def in_chromium(url, screenshot):
    """The page once its scripts have run. `--basetemp` says where the screenshots go."""
    if not shutil.which("chromium"):
        pytest.skip("needs Chromium")
    quiet = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags = [f"--{flag}" for flag in f"{quiet} disable-sync no-proxy-server dump-dom".split()]
    flags += ["--no-sandbox"] * (os.geteuid() == 0) + ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    flags += [f"--screenshot={screenshot}", "--window-size=1500,1400", "--virtual-time-budget=20000"]
    command = ["chromium", *flags, f"--user-data-dir={screenshot.with_suffix('')}", url]
    page = subprocess.run(command, capture_output=True, text=True, timeout=300).stdout
    assert screenshot.stat().st_size > 10_000
    return page
