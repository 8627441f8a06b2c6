"""Training with no tuning: the default candidates, grids, budgets and warm starts."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

import pipeline
from benchmarks import problems
from benchmarks.training import learned_value, learner_for
from pipeline import driver
from pipeline.algorithms.pessimistic import Pessimistic
from pipeline.config import load_config
from pipeline.core.landmarks import Cells
from pipeline.core.stacking import Scales, of_other_half, of_own_half
from pipeline.errors import InputError
from pipeline.evaluation.verdict import Rules, decide
from pipeline.export.graph import Serving, export
from pipeline.serving.decider import GRAPH, Decider, policy_folder
from pipeline.training.graphs import alone
from tests.support import close, needs_data

LOGS = {"path": "logs.parquet", "state": "s", "action": "a", "reward": "r", "propensity": "p"}


def served(policy, requests):
    decisions = Decider(policy_folder(Path(policy["model"]))).decide(requests)
    return pd.DataFrame(decision["probabilities"] for decision in decisions)


def test_each_of_a_few_states_gets_a_cell_of_its_own():
    states, cells = torch.tensor([[0.0, 0], [0, 1], [5, 5]]), Cells(8, 2)
    cells.place(states[[0] * 100 + [1, 2]])
    assert sorted(cells(states).tolist()) == [0, 1, 2]
    assert cells(states + 0.1).tolist() == cells(states).tolist()


def test_a_row_always_falls_in_the_same_half():
    world = problems.bandit()
    rows = world.draw(100, 0)
    learner, _ = learner_for(
        "pessimistic", rows, world.layout(rows), 1, steps=20, batch_size=63, options={"capture": False}
    )
    seen = []
    learner.update = lambda batch, step: seen.append(batch.row) or ()
    learner.advance(20)
    first, second = (set(half.flatten().tolist()) for half in torch.stack(seen).chunk(2, 1))
    assert (len(first | second), first & second) == (100, set())
    by_half = torch.tensor([[1, 2], [3, 4]])
    assert (of_own_half(by_half).tolist(), of_other_half(by_half).tolist()) == ([1, 4], [2, 3])


def test_the_standard_error_comes_from_training_rows_only():
    scales, advantage = Scales(SimpleNamespace(step_scale=1, transitions=100)), torch.tensor([[1.0, 5.0]])
    for _ in range(200):
        alone(scales.measure(advantage, torch.tensor([0.25])))
        with torch.no_grad():
            alone(scales.measure(100 * advantage, torch.tensor([0.25])))
    close([scales.error, scales.spread], [1, 3])  # The mean of 1 and 5 is uncertain by 2, and sqrt(0.25) * 2 is 1.


@pytest.mark.parametrize("world", [problems.masked(), problems.Steering()], ids=["discrete", "continuous"])
def test_the_policy_does_not_depend_on_units(world):
    rows, policies = world.draw(300, 0), []
    for each in (
        rows,
        replace(rows, outcome=1024 * rows.outcome, state=rows.state * np.float32([-4096, 1, 1][: rows.state.shape[1]])),
    ):
        layout = world.layout(each)
        first = replace(
            layout.state_features[0],
            type="continuous",
            mean=each.state[:, 0].mean(),
            std=np.sign(each.state[:, 0].sum()) * each.state[:, 0].std(),
        )
        layout = replace(layout, state_features=(first, *layout.state_features[1:]))
        learner, pool = learner_for("pessimistic", each, layout, world.gamma, steps=50, batch_size=64, temperature=1)
        learner.advance(50)
        policies.append(learner.algorithm.policy(pool.observe(torch.arange(100))))
    close(policies[0], policies[1].detach(), atol=1e-3)


@pytest.mark.parametrize(
    ("world", "algorithm", "change"),
    [(problems.masked(), "pessimistic", {"temperature": 1.0}), (problems.Steering(), "td3", {"exploration": 0.5})],
    ids=["another policy", "the same policy"],
)
def test_a_policy_exports_the_same_alone_as_beside_others(tmp_path, world, algorithm, change):
    """A model that was rolled back is known by its bytes."""
    rows = world.draw(200, 0)
    learner, _ = learner_for(algorithm, rows, world.layout(rows), 0.9, steps=20, batch_size=64, hidden=[8])
    learner.advance(20)
    own = learner.algorithm.settings
    for servings in ({"other": replace(own, **change), "beside": own}, {"alone": own}):
        export(learner.algorithm, world.layout(rows), rows, [Serving(s, tmp_path / n, {}) for n, s in servings.items()])
    other, beside, apart = ((tmp_path / name / GRAPH).read_bytes() for name in ("other", "beside", "alone"))
    assert (beside == apart, other == beside) == (True, algorithm == "td3")
    assert Path(pipeline.__file__).parent.as_posix().encode() not in other


def test_a_subclass_is_served_by_its_own_policy():
    class Indifferent(Pessimistic):
        def policy(self, seen):
            return 0 * super().policy(seen) + 0.5

    world = problems.bandit()
    rows = world.draw(100, 0)
    _, pool = learner_for("pessimistic", rows, world.layout(rows), 1, steps=1, batch_size=8)
    algorithm = Indifferent(Pessimistic.Settings(), pool.problem)
    (served,) = algorithm.policy_for_each(pool.observe(torch.arange(3)), [algorithm.settings])
    assert (served == 0.5).all()


def test_it_stays_with_a_good_logging_policy_that_never_explores():
    world = problems.masked()
    world = replace(world, logging=world.best())
    value = learned_value(world, 500, "pessimistic", steps=400, batch_size=256, caution=0.25, exploration=0)
    assert value > 0.98 * world.value(world.logging)


def test_the_preferred_candidate_is_chosen_unless_another_clearly_leads_it():
    def chosen(verdict="cannot_tell", lead=-0.1):
        policies = {
            "near": {"gain": {"value": 3, "low": 2}, "verdict": "cannot_tell", "lead": {"low": lead}},
            "far": {"gain": {"value": 1, "low": -5}, "verdict": verdict},
        }
        policies = {name: policy | {"guardrails": {}, "reason": ""} for name, policy in policies.items()}
        return decide(policies, Rules(candidates=["near", "far"], preferred="far"))["chosen"]

    assert (chosen(), chosen(lead=0.1), chosen(verdict="worse")) == ("far", "near", "near")


def test_a_grid_stands_for_its_points():
    def candidates(**candidate):
        config = load_config({"name": "n", "logs": LOGS, "train": {"candidates": [{"algorithm": "cql", **candidate}]}})
        return {each.name: (each.settings.alpha, each.settings.hidden) for each in config.train.candidates}

    assert candidates(grid={"alpha": [0.1, 2], "hidden": [[8, 8]]}) == {
        "cql-alpha=0.1-hidden=[8,8]": (0.1, (8, 8)),
        "cql-alpha=2-hidden=[8,8]": (2, (8, 8)),
    }
    for wrong, message in [
        ({"grid": {"alpha": 1}}, "must give a list"),
        ({"grid": {"alfa": [1]}}, "Did you mean 'alpha'"),
        ({"grid": {"alpha": [1]}, "alpha": 2}, "both in its grid and outside"),
        ({"grid": {"alpha": list(range(99)), "draws": list(range(99))}}, "9,801 points"),
    ]:
        with pytest.raises(InputError, match=message):
            candidates(**wrong)


@pytest.mark.usefixtures("spark")
def test_default_candidates_share_a_fit_and_a_later_night_starts_from_the_champion(tmp_path):
    def night(name, actions, columns, **train):
        random = np.random.default_rng(0)
        logs = pd.DataFrame(random.normal(size=(4000, 3)), columns=["x", "old", "new"])
        logs = logs.assign(a=random.choice(actions, 4000), p=1 / len(actions), id=range(4000))
        logs["r"] = np.where(logs.a == "up", logs.x, np.where(logs.a == "down", -logs.x, -0.2)) + random.normal(
            size=4000
        )
        logs.to_parquet(path := tmp_path / f"{name}.parquet")
        mapping = LOGS | {"path": str(path), "state": columns, "id": "id"}
        return load_config({"name": "n", "output": tmp_path / "out", "logs": mapping, "train": {"workers": 0, **train}})

    requests = [{"x": x} for x in (-2, -1, 1, 2)]
    first = driver.run(night("first", ["down", "gone", "up"], ["old", "x"]))
    assert (first["chosen"], first["champion"]["candidate"]) == ("bold", "bold")
    assert len(list((tmp_path / "out").rglob("checkpoint.npz"))) == 1
    right = [
        served(policy, requests)[["down", "up"]].to_numpy()[range(4), [0, 0, 1, 1]] for policy in first["policies"]
    ]
    assert 1 / 3 < right[0].mean() < right[1].mean() <= right[2].mean()
    close(right[2], [0.95 + 0.05 / 3] * 4)

    # One step that changes nothing, after a feature and an action have each been replaced.
    still = {"name": "still", "algorithm": "pessimistic", "learning_rate": 1e-9, "steps": 1}
    changed = ("second", ["a new one", "down", "up"], ["x", "new"])
    warm, other = driver.run(
        night(
            *changed,
            start_from="champion",
            candidates=[still, {**still, "name": "other", "hidden": [8], "learning_rate": 0.01}],
        ),
        "train",
    )["policies"]
    assert (warm["started_from"], other["started_from"]) == (first["policies"][2]["model_version"], None)
    assert served(warm, requests).idxmax(axis=1).tolist() == ["down", "down", "up", "up"]

    # The champion has trained on episodes that a larger held-out share would hold.
    wider = night(*changed, start_from="champion", candidates=[{**still, "learning_rate": 0.01}])
    wider.evaluate.holdout = 0.5
    assert driver.run(wider, "train")["policies"][0]["started_from"] is None

    endless = {"name": "endless", "algorithm": "dqn", "hidden": [8], "steps": 10**9}
    (cut,) = driver.run(night(*changed, budget_minutes=0.02, candidates=[endless]), "train")["policies"]
    assert 10 <= cut["steps"] < 10**6


@pytest.mark.usefixtures("spark")
def test_an_item_that_was_never_logged_is_judged_by_its_features(tmp_path):
    random = np.random.default_rng(0)
    items = pd.DataFrame(
        {"a": range(32), "size": [*np.linspace(-1, 1, 30), 0.97, -0.97], "shade": random.choice(["x", "y"], 32)}
    )
    logs = pd.DataFrame({"s": random.choice([-1, 1], 5000), "a": random.integers(30, size=5000), "p": 1 / 30})
    logs.assign(
        r=logs.s * items["size"].to_numpy()[logs.a] + random.normal(size=5000), offer=[list(range(30))] * 5000
    ).to_parquet(tmp_path / "logs.parquet")
    items.to_csv(tmp_path / "items.csv", index=False)
    mapping = {
        "path": str(tmp_path / "logs.parquet"),
        "allowed": "offer",
        "items": {"path": str(tmp_path / "items.csv"), "key": "a", "features": ["size", "shade"]},
    }
    result = pipeline.run({"name": "n", "output": tmp_path / "out", "logs": LOGS | mapping, "train": {"workers": 0}})
    assert result["outcome"] == "promoted"
    chosen = served(result["champion"], [{"s": s, "offer": [10, 20, 30, 31]} for s in (1, -1)])
    assert chosen.idxmax(axis=1).tolist() == ["30", "31"]


@needs_data
@pytest.mark.usefixtures("spark")
def test_open_bandit_with_its_items_promotes_nothing_on_69_clicks(tmp_path):
    folder = problems.DATA / "open_bandit" / "bts"
    logs = {
        "path": str(folder / "men.csv.gz"),
        "state": ["user_feature_*", "position"],
        "action": "item_id",
        "reward": "click",
        "propensity": "propensity_score",
        "items": {"path": str(folder / "item_context.csv"), "key": "item_id", "features": ["item_*"]},
    }
    result = pipeline.run({"name": "n", "output": tmp_path, "logs": logs, "train": {"workers": 0}})
    assert (result["outcome"], len(result["policies"])) == ("no_gain", 3)
    close(served(result["policies"][0], [{"position": 1}]).sum(axis=1), [1])
