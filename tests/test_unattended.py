"""Nights in a row on dated logs, with each champion making the next day's decisions."""

import json
from pathlib import Path
from types import SimpleNamespace

import mlflow
import numpy as np
import pandas as pd
import pytest

from pipeline import driver, oversight
from pipeline.config import load_config
from pipeline.errors import InputError
from pipeline.report.summary import print_summary
from pipeline.serving.decider import Decider, policy_folder
from tests.servers import http_server, in_chromium
from tests.support import close, policyloop

OFFERS, KINDS = ("a", "b", "c"), np.arange(3)
CHANCE = 0.1 + 0.7 * np.eye(3)  # Of a sale, by kind of customer and offer.
UNIFORM = np.full((3, 3), 1 / 3)


def served(champion):
    decisions = Decider(policy_folder(Path(champion["model"]))).decide([{"kind": k, "spend": 0} for k in KINDS])
    return np.array([list(decision["probabilities"].values()) for decision in decisions]), decisions[0]["model_version"]


def value(policy, chance=CHANCE):
    return (policy * chance).sum(1).mean()


class Shop(SimpleNamespace):
    """The tests of this file run in order, each on what the one before has left."""

    def log(self, day, policy, made_by, rows=3000, chance=CHANCE, **changes):
        random = np.random.default_rng(day)
        kind = random.choice(KINDS, rows)
        offer = random.multinomial(1, policy[kind]).argmax(1)
        frame = pd.DataFrame({"id": 10**6 * day + np.arange(rows), "kind": kind, "spend": random.normal(size=rows)})
        frame = frame.assign(at=pd.Timestamp(2025, 3, day, 12), offer=np.array(OFFERS)[offer], p=policy[kind, offer])
        frame = frame.assign(sold=1 * (random.random(rows) < chance[kind, offer]), made_by=made_by, **changes)
        (self.folder / "logs" / f"day=2025-03-{day:02}").mkdir(parents=True, exist_ok=True)
        frame.to_csv(self.folder / "logs" / f"day=2025-03-{day:02}" / "0.csv", index=False)

    def config(self, *overrides):
        return load_config(self.folder / "config.yaml", overrides)

    def night(self, day, *overrides):
        self.results[day] = driver.run(self.config(f"date=2025-03-{day:02}", *overrides))
        return self.results[day]


@pytest.fixture(scope="module")
def shop(spark, tmp_path_factory):
    folder, heard = tmp_path_factory.mktemp("nights"), []
    logs = {"path": "logs", "id": "id", "time": "at", "window": "3d", "state": ["kind", "spend"], "action": "offer"}
    logs |= {"reward": "sold", "propensity": "p", "policy": "made_by"}
    candidate = {"name": "q", "algorithm": "dqn", "hidden": [16], "learning_rate": 0.01, "exploration": 0.1}
    with http_server(lambda *request: heard.append(json.loads(request[3])) or (200, b"")) as address:
        config = {"name": "shop", "output": ".", "logs": logs, "nightly": {"webhook": f"http://{address}/hook"}}
        config["train"] = {"workers": 0, "steps": 300, "candidates": [candidate]}
        (folder / "config.yaml").write_text(json.dumps(config))
        yield Shop(folder=folder, heard=heard, results={})


def test_a_night_promotes_and_its_repeat_does_nothing(shop):
    def stored():
        return {
            file: file.stat().st_mtime_ns for file in shop.folder.rglob("*") if file.is_file() and file.name != ".lock"
        }

    shop.log(1, UNIFORM, "rules")
    shop.log(2, UNIFORM, "rules")
    assert shop.night(2, "train.candidates.0.exploration=0.6")["outcome"] == "promoted"
    before = stored()
    assert shop.night(2, "train.candidates.0.exploration=0.6")["outcome"] == "unchanged"
    assert stored() == before
    assert [(m["date"], m["outcome"], m["champion"]["version"]) for m in shop.heard] == [
        ("2025-03-02", "promoted", 1),
        ("2025-03-02", "unchanged", 1),
    ]
    with pytest.raises(InputError, match="is the first champion"):
        oversight.rollback(shop.config())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (None, "The logs are stale"),
        ({"rows": 200}, "they have 200 rows a day, and the champion's had 3,000"),
        ({"spend": 50.0}, "Features have shifted from the champion's data: spend ("),
    ],
)
def test_bad_logs_block_the_night(shop, changes, cause):
    if changes:
        shop.log(3, UNIFORM, "rules", **changes)
    result = shop.night(3)
    assert (result["outcome"], result["champion"]["version"], result["seconds"]["train"]) == ("blocked", 1, 0)
    assert cause in result["reason"] == shop.heard[-1]["reason"]
    assert mlflow.MlflowClient(result["tracking_uri"]).get_run(result["run_id"]).data.tags["outcome"] == "blocked"


def test_missing_logs_give_exit_status_3(shop):
    done = policyloop("run", shop.folder / "config.yaml", "--date", "2025-02-01", "--json")
    assert (done.returncode, json.loads(done.stdout)["outcome"]) == (3, "blocked")


def test_logs_that_mix_policies_are_judged_rightly_and_show_what_was_delivered(shop):
    first, version = served(shop.results[2]["champion"])
    shop.log(3, first, version)
    shop.log(4, first, "1")  # By its number in the registry.
    result = shop.night(4)
    assert (result["outcome"], result["propensities"], result["champion"]["version"]) == ("promoted", "logged", 2)
    second, (policy,), (new, old) = served(result["champion"])[0], result["policies"], result["delivered"]
    for estimate, truth in (
        (result["logged"], (value(UNIFORM) + 2 * value(first)) / 3),
        (result["incumbent"]["estimate"], value(first)),
        (policy["estimates"]["ips"], value(second)),
        (policy["gain"], value(second) - value(first)),
        (old["realised"], value(first)),
    ):
        assert estimate["low"] < truth < estimate["high"] < estimate["low"] + 0.2
    assert old["estimate"] == shop.results[2]["policies"][0]["estimate"]
    assert (old["episodes"], old["shortfall"], new["realised"]) == (6000, False, None)


def test_a_shortfall_is_flagged_and_old_nights_are_cleared(shop, capsys, tmp_path):
    second, version = served(shop.results[4]["champion"])
    shop.log(5, second, version, chance=CHANCE / 2)
    logs = sorted(shop.folder.glob("logs/*/*"))
    result = shop.night(5, "nightly.keep=2")
    status = oversight.status(shop.config())
    assert status["delivered"] == result["delivered"] and status["champion"] == result["champion"]
    flagged = {past["version"]: past for past in status["delivered"] if past["shortfall"]}
    assert list(flagged) == shop.heard[-1]["shortfalls"] == [2]
    close(flagged[2]["realised"]["value"], value(second) / 2, atol=0.03)
    assert [run["outcome"] for run in status["runs"]] == ["no_gain", "promoted", *["blocked"] * 4, "promoted"]
    print_summary(status)
    assert "SHORTFALL" in capsys.readouterr().out

    made = {day: Path(r["policies"][0]["model"]) for day, r in shop.results.items() if r["policies"]}
    assert {day: model.exists() for day, model in made.items()} == {2: False, 4: True, 5: True}
    assert not Path(shop.results[2]["dataset"]["urls"][0].removeprefix("file://")).exists()
    assert all(
        Path(url.removeprefix("file://")).exists() for day in (4, 5) for url in shop.results[day]["dataset"]["urls"]
    )
    assert sorted(shop.folder.glob("logs/*/*")) == logs
    assert "SHORTFALL" in in_chromium(f"file://{result['report']}", tmp_path / "delivered.png")


def test_a_rolled_back_model_is_not_promoted_again(shop):
    back = json.loads(policyloop("rollback", shop.folder / "config.yaml", "--json").stdout)
    assert (back["champion"], back["rolled_back"]["version"]) == (shop.results[2]["champion"], 2)
    assert served(back["champion"])[0].max() < 0.7  # Retention has left it whole.
    repeat, retried = shop.night(5), shop.night(4)  # New logs have arrived since night 4, so it is trained again.
    assert (repeat["outcome"], repeat["champion"]["version"]) == ("unchanged", 1)
    assert (retried["policies"][0]["verdict"], retried["promoted"], retried["champion"]["version"]) == (
        "better",
        False,
        1,
    )
    assert "version 2, which was rolled back" in retried["reason"]


def test_a_backfill_does_not_displace_a_newer_champion(shop):
    result = shop.night(1)
    assert (result["policies"][0]["verdict"], result["promoted"], result["champion"]["version"]) == ("better", False, 1)
    assert "this is a backfill" in result["reason"]
