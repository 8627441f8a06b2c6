"""Every algorithm through the whole pipeline, with pictures, RLlib's env runners and online training."""

import base64
import io
import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import pipeline
from benchmarks.problems import DATA
from pipeline import driver
from pipeline.algorithms import ALGORITHMS
from pipeline.cluster.workers import Cluster
from pipeline.config import load_config
from pipeline.data.files import dataset_folder
from pipeline.errors import InputError
from pipeline.rollouts import load_rl_module
from pipeline.serving.decider import Decider, policy_folder
from pipeline.serving.pictures import png
from pipeline.serving.values import RequestError
from pipeline.stages.plan import plan
from pipeline.stages.preprocess import preprocess
from pipeline.stages.train import learn
from tests.support import close, needs_data, policyloop, write_lines

pytestmark = pytest.mark.usefixtures("spark")
ROOT, REACH = Path(__file__).parents[1], "benchmarks.reach:Reach-v0"
CHOOSERS = [name for name, forms in ALGORITHMS.items() if "discrete" in forms[0].kinds]
STEERERS = [
    name for name, forms in ALGORITHMS.items() if "continuous" in forms[-1].kinds and name not in ("crr", "reinforce")
]


def collected(folder, simulator, episodes):
    return {
        "name": "sim",
        "output": folder / "out",
        "logs": driver.collect(simulator, folder / "logs", None, episodes, 0, 0)["logs"],
    }


def weights_of(policy):
    return dict(np.load(Path(policy["model"]).with_name("checkpoint.npz")))


@pytest.fixture(scope="module")
def interrupted(spark, ray_cluster, tmp_path_factory):
    """By simulator: a run on two workers, and the same run resumed from half way. Candidates share the workers."""
    results = {}
    for simulator, names in (("CartPole-v1", CHOOSERS), (REACH, STEERERS)):
        candidates = [{"name": name, "algorithm": name, "hidden": [8], "batch_size": 8} for name in names]
        config = collected(tmp_path_factory.mktemp("every"), simulator, 40) | {
            "train": {"workers": 2, "steps": 20, "candidates": candidates}
        }
        config = load_config(config)
        dataset = preprocess(config, dataset_folder(config))
        jobs = plan(config, dataset)
        with Cluster(2, config.output) as cluster:
            cluster.train(partial(whole_then_half, config, dataset, jobs), "cpu")
        results[simulator] = {
            p["name"]: (p, job.folder / "whole.npz")
            for p, job in zip(driver.run(config)["policies"], jobs, strict=True)
        }
    return results


def whole_then_half(config, dataset, jobs, device):
    """Keeps the end of an undisturbed run, and leaves what a run killed at step 10 would."""
    for stop in (20, 10):
        learn(config, dataset, [replace(job, stop=stop) for job in jobs], device)
        for job in jobs if stop == 20 and torch.distributed.get_rank() == 0 else ():
            (job.folder / "checkpoint.npz").rename(job.folder / "whole.npz")
            (job.folder / "checkpoint.previous.npz").unlink(missing_ok=True)
        torch.distributed.barrier()


@pytest.mark.parametrize(
    ("simulator", "name"), [*(("CartPole-v1", name) for name in CHOOSERS), *((REACH, name) for name in STEERERS)]
)
def test_two_workers_resume_export_and_evaluation(interrupted, simulator, name):
    assert {*CHOOSERS, *STEERERS} == set(ALGORITHMS)
    policy, whole = interrupted[simulator][name]
    resumed, wanted = weights_of(policy), dict(np.load(whole))
    assert (policy["resumed_from_step"], policy["steps"]) == (10, 20)
    np.testing.assert_equal(resumed | {"header": 0}, wanted | {"header": 0})
    assert policy["estimate"]["low"] < policy["estimate"]["value"] < policy["estimate"]["high"]
    env = gym.make(simulator)
    (decision,) = Decider(policy_folder(Path(policy["model"]))).decide([{"observation": env.reset(seed=0)[0].tolist()}])
    assert env.action_space.contains(np.array(decision["action"], env.action_space.dtype))
    assert decision["propensity"] > 0


def test_a_policy_loads_as_an_rl_module(interrupted):
    model, env = interrupted["CartPole-v1"]["bc"][0]["model"], gym.make("CartPole-v1")
    seen = env.reset(seed=0)[0]
    output = load_rl_module(model, env.observation_space, env.action_space).forward_inference(
        {"obs": torch.tensor(np.tile(seen, (50, 1)))}
    )
    (decision,) = Decider(policy_folder(Path(model))).decide([{"observation": seen.tolist()}])
    assert set(output["actions"].tolist()) == {0, 1}
    close(
        output["action_logp"].exp(), [decision["probabilities"][str(action)] for action in output["actions"].tolist()]
    )
    other = gym.make("Pendulum-v1")
    with pytest.raises(InputError, match="takes 4 numbers, but the simulator observes 3"):
        load_rl_module(model, other.observation_space, other.action_space)


def test_collect_writes_true_endings_and_ignores_the_number_of_workers(interrupted, tmp_path):
    model = Path(interrupted[REACH]["pisac"][0]["model"])
    for workers in (0, 2):
        driver.collect(REACH, tmp_path / str(workers), model, 52, 1, workers)
    alone, spread = (pd.read_parquet(tmp_path / name) for name in "02")
    pd.testing.assert_frame_equal(alone, spread)
    assert (len(alone), alone.truncated.sum(), alone.terminal.sum()) == (52 * 13, 52, 0)

    done = policyloop("collect", "CartPole-v1", tmp_path / "pole", "--episodes", 5, "--json")
    assert len(done.stderr.splitlines()) == 2, done.stderr
    logs = pd.read_parquet(json.loads(done.stdout)["logs"]["path"])
    assert (
        (logs.terminal == logs.action.isna()).all()
        and logs.terminal.sum() == 5
        and set(logs.propensity.dropna()) == {0.5}
    )
    with pytest.raises(InputError, match="cannot make the simulator 'Nope-v0'"):
        driver.collect("Nope-v0", tmp_path, None, 1, 0, 0)


def test_online_training_and_real_returns_in_the_report(tmp_path):
    candidate = {
        "name": "pg",
        "algorithm": "reinforce",
        "hidden": [32],
        "learning_rate": 0.01,
        "correction": "step",
        "max_ratio": 2,
    }
    train = {
        "workers": 0,
        "steps": 120,
        "candidates": [candidate],
        "online": {"simulator": "CartPole-v1", "rounds": 4, "episodes": 40},
    }
    evaluate = {"simulator": "CartPole-v1", "rollouts": 20, "policies": [{"name": "uniform", "uniform": True}]}
    result = pipeline.run(collected(tmp_path, "CartPole-v1", 50) | {"train": train, "evaluate": evaluate})
    learned, uniform = (policy["rollouts"]["total"] for policy in result["policies"])
    assert learned["low"] > 2 * uniform["high"]
    assert "Returns in CartPole-v1" in Path(result["report"]).read_text()


def test_your_own_algorithm_from_the_docs(tmp_path, monkeypatch):
    page = (ROOT / "docs" / "your-own-algorithm.md").read_text()
    (tmp_path / "my_algorithms.py").write_text(page.split("```python\n")[1].split("```")[0])
    monkeypatch.syspath_prepend(tmp_path)
    path = write_lines(
        tmp_path / "logs.jsonl",
        [{"s": i % 2, "a": i // 2 % 2, "r": int(i % 4 in (0, 3)), "p": 0.5} for i in range(800)],
    )
    logs = {"path": str(path), "state": "s", "action": "a", "reward": "r", "propensity": "p"}
    candidate = {"name": "mine", "algorithm": "my_algorithms:ExpectedSarsa", "temperature": 0.05, "hidden": [16]}
    assert pipeline.run(
        {"name": "own", "output": tmp_path, "logs": logs, "train": {"workers": 0, "candidates": [candidate]}}
    )["promoted"]


def picture_rows(convert):
    pictures = np.random.default_rng(0).integers(0, 256, (6, 5, 4, 3), np.uint8)
    return pictures, [
        {"e": i // 3, "t": i % 3, "cam": convert(picture), "a": i % 2, "r": 0} for i, picture in enumerate(pictures)
    ]


def picture_config(folder, rows, **more):
    logs = {
        "episode": "e",
        "order": "t",
        "state": "cam",
        "images": "cam",
        "action": "a",
        "reward": "r",
        "last_row": "terminal",
    }
    return load_config(
        {
            "name": "pictures",
            "output": folder,
            "logs": {"path": str(write_lines(folder / "logs.jsonl", rows)), **logs},
            **more,
        }
    )


def as_text(picture):
    return base64.b64encode(png(picture)).decode()


@pytest.mark.parametrize("convert", [as_text, np.ndarray.tolist], ids=["png", "arrays"])
def test_each_frame_is_stored_once_and_exactly(tmp_path, convert):
    pictures, rows = picture_rows(convert)
    config = picture_config(tmp_path, rows, train={"candidates": []})
    stored = preprocess(config, dataset_folder(config)).sample(heldout=True, max_rows=9, extra=["episode"])
    np.testing.assert_equal(
        stored.picture[np.argsort(stored.extra["episode"], kind="stable")], pictures.transpose(0, 3, 1, 2)
    )


def test_a_bad_picture_names_its_row(tmp_path):
    pictures, rows = picture_rows(as_text)
    jpeg = io.BytesIO()
    Image.fromarray(pictures[0]).save(jpeg, "JPEG")
    rows[0]["cam"], rows[1]["cam"], rows[5]["cam"] = (
        base64.b64encode(jpeg.getvalue()).decode(),
        rows[1]["cam"][:100],
        as_text(pictures[0, :3]),
    )
    config = picture_config(tmp_path, rows)
    with pytest.raises(InputError) as caught:
        preprocess(config, dataset_folder(config))
    assert 'missing or corrupt, as in {"episode":"0","order":1' in str(caught.value)
    assert 'is 4x3x3 (width, height, channels), but the others are 4x5x3, as in {"episode":"1","order":2' in str(
        caught.value
    )


def test_a_request_gives_its_latest_pictures(interrupted):
    decider = Decider(policy_folder(Path(interrupted[REACH]["pisac"][0]["model"])))
    old, new = (gym.make(REACH).reset(seed=seed)[0] for seed in (0, 1))
    requests = [png(new), [as_text(new)] * 4, [png(old), png(new)], [old.tolist(), old.tolist(), new.tolist()]]
    one, repeated, two, padded = (d["mean"] for d in decider.decide([{"observation": request} for request in requests]))
    assert one == repeated != two == padded
    with pytest.raises(RequestError, match="but the others are 21x21x1"):
        decider.decide([{"observation": png(new[:5])}])


@pytest.mark.parametrize(
    ("logs", "message"),
    [
        ({"terminal": "done"}, "learns from complete episodes"),
        ({"last_row": "terminal", "propensity": "one"}, "they are all 1"),
    ],
)
def test_logs_that_reinforce_cannot_use(tmp_path, logs, message):
    path = write_lines(
        tmp_path / "logs.jsonl",
        [{"e": i // 3, "t": i, "a": i % 2, "r": 1, "p": 0.5, "one": 1, "done": False} for i in range(60)],
    )
    logs = {
        "path": str(path),
        "episode": "e",
        "order": "t",
        "state": "t",
        "action": "a",
        "reward": "r",
        "propensity": "p",
        **logs,
    }
    with pytest.raises(InputError, match=message):
        pipeline.run(
            {
                "name": "x",
                "output": tmp_path,
                "logs": logs,
                "train": {"candidates": [{"name": "x", "algorithm": "reinforce"}]},
            }
        )


@needs_data
def test_reagents_pendulum_is_served_within_its_bounds(tmp_path):
    path = DATA / "reagent_pendulum" / "pendulum_pre_timeline.json.gz"
    overrides = [
        f"logs.path={path}",
        f"output={tmp_path}",
        "train={workers: 0, steps: 200, candidates: [{name: td3, algorithm: td3, hidden: [32], learning_rate: 0.02}]}",
        "evaluate.max_rows=400",
        "gamma=0.9",
    ]
    result = pipeline.run(ROOT / "conf" / "reagent_pendulum.yaml", overrides)
    assert (result["dataset"]["transitions"], result["propensities"], result["promoted"]) == (5970, "fitted", False)
    decisions = Decider(policy_folder(Path(result["policies"][0]["model"])), 0).decide(
        pd.read_json(path, lines=True).to_dict("records")
    )
    assert 1.9 < max(abs(decision["action"]["3"]) for decision in decisions) <= 2
