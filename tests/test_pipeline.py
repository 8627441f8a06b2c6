"""Whole runs from Python, on a real Spark and MLflow. Training stays in this process unless Ray is the point."""

import json
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest

import pipeline
from benchmarks import problems
from pipeline import driver, oversight
from pipeline.config import load_config
from pipeline.demo import simulator
from pipeline.demo.run import served_policy
from pipeline.errors import InputError, PipelineError
from pipeline.serving.decider import Decider, policy_folder
from pipeline.serving.values import RequestError
from pipeline.tracking.store import Store
from pipeline.training.learner import Learner
from tests.support import DEMO, close, needs_data, write_lines

pytestmark = pytest.mark.usefixtures("spark")
SMALL = "hidden: [64], learning_rate: 0.003"


def notifications(folder, *overrides, users=8000, seed=0):
    logs = folder / f"logs-{users}-{seed}.parquet"
    if not logs.exists():
        simulator.simulate(users, seed).to_parquet(logs)
    base = [
        f"logs.path={logs}",
        f"output={folder}/out put",
        "train.workers=0",
        "train.steps=500",
        "promote.guardrails={}",
    ]
    return load_config(
        DEMO,
        [
            *base,
            "evaluate.policies=[]",
            "evaluate.segment=null",
            f"train.candidates=[{{name: q, algorithm: dqn, {SMALL}}}]",
            *overrides,
        ],
    )


def decide(policy, requests):
    return Decider(policy_folder(Path(policy["model"])), seed=0).decide(requests)


def test_nights_of_approval_promotion_and_repeats(tmp_path):
    careful = f"train.candidates=[{{name: careful, algorithm: dqn, exploration: 0.8, {SMALL}}}]"
    config = notifications(tmp_path, careful, "promote.approval=manual")
    assert driver.run(config, "evaluate")["champion"] is None
    first = driver.run(config)
    assert (first["outcome"], first["promoted"], first["champion"], first["attempt"]) == (
        "awaiting_approval",
        False,
        None,
        1,
    )
    assert first["seconds"] == {"preprocess": 0, "train": 0, "evaluate": 0}
    with pytest.raises(InputError, match="version 1 is awaiting approval"):
        oversight.approve(config, 2)
    assert oversight.approve(config, 1)["champion"]["candidate"] == "careful"
    assert driver.run(config)["outcome"] == "unchanged"

    waiting = driver.run(notifications(tmp_path, "promote.approval=manual"))
    assert (waiting["challenger"]["version"], waiting["incumbent"]["name"], waiting["attempt"]) == (2, "champion", 1)
    blocked = driver.run(notifications(tmp_path, "promote.guardrails={unsubscribed: {max: 0}}", "evaluate.holdout=0.3"))
    assert (blocked["outcome"], blocked["champion"]["version"], blocked["attempt"]) == ("guardrail_failed", 1, 2)
    assert any("Only 20% of the episodes" in note for note in blocked["notes"])
    promoted = driver.run(notifications(tmp_path))
    assert (promoted["outcome"], promoted["promoted"], promoted["champion"]["version"]) == ("promoted", True, 3)
    with pytest.raises(InputError, match="the champion has changed"):
        oversight.approve(config, 2)
    again = driver.run(notifications(tmp_path, "promote.approval=manual"))  # As that message advises.
    assert (again["outcome"], again["champion"]["version"]) == ("no_gain", 3)
    assert "acts exactly as the incumbent" in again["reason"]

    (policy,) = promoted["policies"]
    truth = [simulator.true_value(served_policy(r["policies"][0]["model"]), 0.99) for r in (first, promoted)]
    assert 0 < policy["gain"]["low"] < truth[1] - truth[0] < policy["gain"]["high"]
    client = mlflow.MlflowClient(promoted["tracking_uri"], promoted["tracking_uri"])
    version = client.get_model_version_by_alias("notifications", "champion")
    close(float(version.tags["gain/low"]), policy["gain"]["low"])
    parent, child = client.get_run(promoted["run_id"]), client.get_run(version.run_id)
    assert (parent.info.status, child.info.status, child.data.tags["verdict"]) == ("FINISHED", "FINISHED", "better")
    assert child.data.tags["mlflow.parentRunId"] == promoted["run_id"]
    assert parent.inputs.dataset_inputs and parent.data.params["gamma"] == "0.99" and parent.data.tags["code_version"]
    assert {"config.yaml", "report.html", "result.json"} <= {
        file.path for file in client.list_artifacts(parent.info.run_id)
    }
    for curve in ("loss/q", "heldout_loss/q"):
        assert [point.step for point in client.get_metric_history(child.info.run_id, curve)] == list(range(20, 501, 20))

    # The champion, judged as a named model, is exactly as good as itself.
    again = driver.run(
        notifications(
            tmp_path, "train.candidates=[]", "evaluate.policies=[{name: same, model: 'models:/notifications/3'}]"
        )
    )
    close(again["policies"][0]["gain"]["value"], 0, atol=1e-4)
    assert (again["outcome"], again["champion"]["version"]) == ("no_gain", 3)


def test_a_run_that_is_cut_off_fails_in_mlflow_and_resumes_to_the_same_policy(tmp_path, monkeypatch):
    settings = ("train.pool_mb=0.2", "train.checkpoint_seconds=0", "train.steps=200")
    config, advance = notifications(tmp_path, *settings, users=500), Learner.advance

    def cut_off(learner, until):
        if learner.step >= 120:
            raise KeyboardInterrupt
        advance(learner, until)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Learner, "advance", cut_off)
        driver.run(config)
    tracker = Store(config)
    assert {run.info.status for run in tracker.client.search_runs([tracker.experiment])} == {"FAILED"}
    (resumed,) = driver.run(config, "train")["policies"]
    assert {run.info.status for run in tracker.client.search_runs([tracker.experiment])} == {"FINISHED"}

    soft = notifications(tmp_path, *settings, f"output={tmp_path}/other", "train.heldout_curves=false", users=500)
    (whole,) = driver.run(soft, "train")["policies"]
    assert (resumed["resumed_from_step"], whole["resumed_from_step"]) == (120, 0)
    found, wanted = (np.load(Path(policy["model"]).with_name("checkpoint.npz")) for policy in (resumed, whole))
    assert all(np.array_equal(found[name], wanted[name]) for name in found if name != "header")


@pytest.mark.usefixtures("ray_cluster")
def test_ray_workers_with_fewer_row_groups_than_workers(tmp_path):
    """Three workers share one file, through pools that are too small for it. Evaluation ignores their number."""
    policies = "evaluate.policies=[{name: uniform, uniform: true}, {name: push, constant: push}]"
    spread = driver.run(
        notifications(tmp_path, "train.workers=3", "train.steps=300", "train.pool_mb=0.3", policies, users=1500),
        "evaluate",
    )
    model = spread["policies"][0]["model"]
    assert len(list(Path(spread["dataset"]["urls"][0].removeprefix("file://")).glob("train-*"))) == 1
    assert simulator.true_value(served_policy(model), 0.99) > 1.2 * simulator.true_value(simulator.LOGGING_POLICY, 0.99)

    alone = ("train.candidates=[]", "evaluate.max_rows=4000", f"evaluate.policies=[{{name: q, model: '{model}'}}]")
    results = [
        driver.run(notifications(tmp_path, f"train.workers={workers}", *alone, users=1500)) for workers in (0, 2)
    ]
    one, two = (pd.json_normalize(result["policies"]).select_dtypes("number") for result in results)
    pd.testing.assert_frame_equal(one, two, rtol=1e-4, atol=1e-6)  # The number of BLAS threads changes rounding.
    assert results[0]["policies"][0]["estimate"]
    assert 2000 < results[0]["heldout"]["transitions"] <= 4000

    diverging = "train.candidates=[{name: wild, algorithm: dqn, hidden: [], learning_rate: 1e30}]"
    with pytest.raises(PipelineError, match=r"^candidate 'wild': the q loss is not finite"):
        driver.run(notifications(tmp_path, "train.workers=2", diverging, users=1500))


def test_parametric_actions_with_a_reward_model(tmp_path):
    random = np.random.default_rng(0)

    def row(count):
        offer = [{"size": round(random.normal(), 3), "kind": str(random.choice(["a", "b"]))} for _ in range(count)]
        taste, taken = int(random.choice([-1, 1])), offer[random.integers(count)]
        return {
            "taste": taste,
            "offer": offer,
            "item": taken,
            "p": 1 / count,
            "r": taste * taken["size"],
            "b": taken["kind"] == "b",
        }

    path = write_lines(tmp_path / "logs.jsonl", [row(int(random.integers(1, 4))) for _ in range(2000)])
    logs = {
        "path": str(path),
        "state": "taste",
        "action": "item",
        "allowed": "offer",
        "reward": "r",
        "metrics": "b",
        "propensity": "p",
    }
    train = {
        "workers": 0,
        "candidates": [
            {
                "name": "q",
                "algorithm": "dqn",
                "hidden": [32, 32],
                "learning_rate": 0.01,
                "reward_model": True,
                "exploration": 0.1,
            }
        ],
    }
    result = pipeline.run({"name": "items", "output": tmp_path / "out", "logs": logs, "train": train})
    assert result["outcome"] == "promoted"
    offer = [{"size": size, "kind": "b"} for size in (0, -1, 1, 0.2, 0.1)]  # More than any row had.
    many, one = decide(result["policies"][0], [{"taste": -1, "offer": offer}, {"taste": 1, "offer": offer[:1]}])
    close(many["probabilities"], [0.02, 0.92, 0.02, 0.02, 0.02])
    close([many["predicted"]["reward"], many["predicted"]["b"]], [[0, 1, -1, -0.2, -0.1], [1] * 5], atol=0.15)
    assert (one["action"], one["propensity"]) == (offer[0], 1)
    assert decide(result["policies"][0], [{"taste": 1, "offer": offer[:1]}])[0]["probabilities"] == [1]
    with pytest.raises(RequestError, match="allows no action"):
        decide(result["policies"][0], [{"taste": 1, "offer": []}])
    with pytest.raises(RequestError, match="'taste' must be a number, not 'sweet'"):
        decide(result["policies"][0], [{"taste": "sweet", "offer": offer}])
    with pytest.raises(RequestError, match="none of the state columns"):
        decide(result["policies"][0], [{"flavour": 1, "offer": offer}])


def test_a_model_is_judged_by_what_it_would_serve_on_changed_logs(tmp_path):
    def config(name, actions, **more):
        rows = [{"s": i % 3, "u": 1, "a": actions[i % 2], "r": i % 2 + i % 5, "p": 0.5} for i in range(1000)]
        path = tmp_path / f"{name}.jsonl"
        logs = {
            "path": str(path if path.exists() else write_lines(path, rows)),
            "state": "s",
            "action": "a",
            "reward": "r",
            "propensity": "p",
        }
        return {"name": name, "output": tmp_path / name, "logs": logs, "train": {"workers": 0, "candidates": []}} | more

    bc = {"workers": 0, "steps": 10, "candidates": [{"name": "bc", "algorithm": "bc", "hidden": []}]}
    (old,) = driver.run(load_config(config("old", "xy", train=bc)), "train")["policies"]
    judge = {"policies": [{"name": "old", "model": old["model"]}]}
    (judged,) = pipeline.run(config("new", "xz", evaluate=judge))["policies"]
    close([*judged["action_mix"], judged["weights"]["unsupported_share"]], [0.5, 0, 0.5, 0.5], atol=0.05)
    assert judged["verdict"] == "cannot_tell"
    with pytest.raises(InputError, match="has seen some that are now held out"):
        pipeline.run(config("old", "xy", evaluate=judge), ["logs.state=[s, u]"])


def test_continuous_actions_keep_their_own_units(tmp_path):
    problem = problems.Steering()
    rows = problem.draw(3000, seed=0)
    frame = pd.DataFrame(
        {"e": rows.episode, "t": rows.time, "x": rows.state[:, 0], "r": rows.outcome[:, 0], "p": rows.propensity / 5}
    )
    frame.assign(a=[{"dose": 5 + 5 * a} for a in rows.action[:, 0]]).to_parquet(tmp_path / "logs.parquet")
    logs = {
        "episode": "e",
        "order": "t",
        "state": "x",
        "action": "a",
        "reward": "r",
        "propensity": "p",
        "last_row": "terminal",
    }
    policies = [{"name": "uniform", "uniform": True}, {"name": "still", "constant": {"dose": 5}, "bandwidth": 0.4}]
    result = pipeline.run(
        {
            "name": "doses",
            "output": tmp_path / "out",
            "gamma": problem.gamma,
            "logs": {"path": str(tmp_path / "logs.parquet"), "action_bounds": {"dose": [0, 10]}, **logs},
            "train": {"workers": 0, "candidates": [{"name": "bc", "algorithm": "bc", "hidden": [32]}]},
            "evaluate": {"policies": policies, "holdout": 0.5},
        }
    )
    assert result["propensities"] == "logged"
    for policy, truth in zip(result["policies"], (problem.logging, (0, 1e3), (0, 0.4)), strict=True):
        assert policy["estimate"]["low"] < problem.value(truth, 100_000) < policy["estimate"]["high"]
        assert policy["other_bandwidths"]["double"]
    decisions = decide(result["policies"][0], [{"x": 1.0}] * 4000)
    doses, densities = np.array([(d["action"]["dose"], d["propensity"]) for d in decisions]).T
    assert doses.min() >= 0 and doses.max() <= 10
    close(decisions[0]["mean"]["dose"], 4, atol=0.4)
    close(np.mean(((doses > 2) & (doses < 6)) / densities), 4, rtol=0.05)  # True of a density over doses.


def test_histories_that_never_end_and_policies_in_columns(tmp_path):
    random, shape = np.random.default_rng(0), (400, 23)
    action = random.choice(["on", "off"], shape).ravel()
    frame = pd.DataFrame(
        {
            "user": np.repeat(range(400), 23),
            "day": np.tile(pd.date_range("2025-01-01", periods=23).astype(str), 400),
            "a": action,
            "p": 0.5,
        }
    )
    frame = frame.assign(s=random.normal(size=len(frame)), r=(action == "on") + random.normal(size=len(frame)))
    frame.assign(whole='{"on": 0.75, "off": 0.25}', logged=np.where(action == "on", 0.75, 0.25)).to_csv(
        tmp_path / "logs.csv", index=False
    )
    config = {
        "name": "endless",
        "output": tmp_path / "out",
        "gamma": 1,
        "logs": {
            "path": str(tmp_path / "logs.csv"),
            "episode": "user",
            "order": "day",
            "state": "s",
            "action": "a",
            "reward": "r",
            "propensity": "p",
            "last_row": "truncated",
        },
        "train": {"workers": 0, "candidates": []},
        "evaluate": {"policies": [{"name": "whole", "column": "whole"}, {"name": "one", "column": "logged"}]},
    }
    with pytest.raises(InputError, match=r"Set evaluate\.horizon"):
        pipeline.run(config)
    for horizon in (5, "5d"):
        result = pipeline.run(config, [f"evaluate.horizon={horizon}"])
        assert result["heldout"] == {"transitions": 8000, "episodes": 1600, "users": 400, "truncated_share": 0}
        assert "window of 5" in result["unit"]
        for policy in result["policies"]:
            assert 3.3 < policy["estimate"]["low"] < 3.75 < policy["estimate"]["high"] < 4.2


@needs_data
def test_open_bandit_gives_the_published_figures(tmp_path):
    overrides = [f"logs.path={problems.DATA}/open_bandit/bts/men.csv.gz", f"output={tmp_path}", "train.workers=0"]
    result = pipeline.run(Path(__file__).parents[1] / "conf" / "open_bandit.yaml", overrides)
    uniform = result["policies"][0]
    close([uniform["estimates"][name]["value"] for name in ("ips", "snips")], [0.00300863, 0.00318942], atol=0)
    close([result["logged"]["value"], uniform["effective_sample_size"]], [0.0069, 655.71])
    assert (result["dataset"]["rows"], result["propensities"]) == (10_000, "logged")
    assert json.loads(json.dumps(result, allow_nan=False))["outcome"] == "no_gain"
