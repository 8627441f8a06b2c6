"""`init`: from a stranger's logs to a config that runs."""

import random

import pandas as pd
import pytest

from benchmarks.problems import DATA
from pipeline.config import load_config
from pipeline.data.files import dataset_folder
from pipeline.data.summary import describe
from pipeline.errors import InputError
from pipeline.serving.dsjson import from_dsjson
from pipeline.serving.records import Reader
from pipeline.stages.init import init
from pipeline.stages.preprocess import preprocess
from tests.logs import everything
from tests.support import close, needs_data, write_lines

pytestmark = pytest.mark.usefixtures("spark")


@pytest.fixture
def run(tmp_path):
    def answered(proposal, **answers):
        assert set(proposal["questions"]) == {f"logs.{key}" for key in answers}
        (tmp_path / "config.yaml").write_text(proposal["text"], "utf-8")
        config = load_config(tmp_path / "config.yaml", [f"logs.{key}={value}" for key, value in answers.items()])
        return preprocess(config, dataset_folder(config))

    return answered


def test_it_asks_what_it_cannot_know_and_points_out_leaks(run, tmp_path):
    draw, odd = random.Random(0), ["no", "a: b # c", "007", "line\nbreak"]

    def row(user, turn):
        action, click = draw.choice(["push", "wait"]), draw.random() < 0.3
        after = {
            "click": int(click),
            "dwell": click * draw.uniform(1, 99),
            "template": f"{action} {draw.randint(0, 2)}",
        }
        before = {name: draw.random() for name in (*odd, "x1", "x2", "x3", "x4")}
        return {"User ID": f"{user:03d}", "Step": turn, **before, "Action": action, "pscore": 0.5, **after}

    (tmp_path / "logs").mkdir()
    pd.DataFrame([row(user, turn) for user in range(60) for turn in range(3)]).to_csv(tmp_path / "logs" / "a.csv")
    (tmp_path / "logs" / "README.md").write_text("Not a log.")
    proposal = init(str(tmp_path / "logs"))
    assert list(proposal["questions"]) == ["logs.last_row", "logs.reward"]
    assert "Perhaps 'click'" in proposal["questions"]["logs.reward"]
    with pytest.raises(InputError, match=r"logs\.reward: is required"):
        load_config(proposal["config"])

    proposal = init(str(tmp_path / "logs"), ["logs.reward=click"])
    leaks = [warning.partition(",")[0] for warning in proposal["warnings"]]
    assert leaks == ["'template' gives away the action", "'dwell' gives away the reward"]
    assert proposal["config"]["logs"]["state"] == [*odd, "x*"]
    found = describe(run(proposal, last_row="terminal"))
    assert (found["episodes"], found["transitions"], found["propensity_range"]) == (60, 180, [0.5, 0.5])


def test_ending_flags_without_a_clear_episode_and_unclear_dates_are_asked_about(tmp_path):
    rows = [{"k": i // 2, "when": f"0{1 + i % 2}/03/2025", "action": 0, "reward": i, "done": i % 2} for i in range(8)]
    questions = init(str(write_lines(tmp_path / "a.jsonl", rows)))["questions"]
    assert list(questions) == ["logs.episode", "logs.order", "logs.last_row", "logs.day_first"]


def test_a_users_traits_and_prices_are_state_and_settings_may_be_nested(tmp_path):
    rows = [{"user": {"age": i}, "spend": f"${i * 9.5:,.2f}", "customer": i, "action": i % 2} for i in range(200)]
    given = ["logs.reward=gain", "logs.derive.gain=customer % 7"]
    logs = init(str(write_lines(tmp_path / "a.jsonl", rows)), given)["config"]["logs"]
    assert (logs["state"], logs["derive"]) == (["spend", "user"], {"gain": "customer % 7"})


def test_sample_batches_whose_episodes_span_lines(run, tmp_path):
    def batch(episodes, first):
        steps = range(first, first + len(episodes))
        lists = {"obs": [[i, 0.5] for i in steps], "actions": [i % 2 for i in steps], "rewards": [1.0 for _ in steps]}
        return {"type": "SampleBatch", "eps_id": episodes, "dones": [i in (2, 3) for i in steps], **lists}

    logs = write_lines(tmp_path / "batches.json", [batch([7, 7], 0), batch([7, 8], 2)])
    rows = everything(run(init(str(logs))))
    assert sorted(zip(rows.extra["episode"], rows.extra["ordinal"], rows.state[:, 0], rows.ending, strict=True)) == [
        ("7", 0, 0, 0),
        ("7", 1, 1, 0),
        ("7", 2, 2, 1),
        ("8", 0, 3, 1),
    ]
    with pytest.raises(InputError, match="pickled"):
        init(str(write_lines(logs, [batch([7], 0) | {"obs": "BCJNGGhAjgAAAAAAAABx"}])))


def test_dsjson_is_a_parametric_bandit(run, tmp_path):
    context = {"User": [{"Age": 30}, {"_hidden": 1}], "_multi": [{"_tag": "a", "i": {"x": 1.5}}, {"i": [{"x": 2.5}]}]}
    event = {"_label_cost": -2, "_label_probability": 0.25, "_labelIndex": 1, "p": [0.25, 0.75], "c": context}
    logs = write_lines(tmp_path / "events.json", [event, event | {"_skipLearn": True}])
    dataset = run(init(str(logs)))
    rows, layout = everything(dataset), dataset.manifest.layout
    close([rows.action, rows.propensity, rows.outcome[:, 0], rows.state[0]], [[1], [0.25], [2], [30]])
    close(rows.candidates, [[[1.5], [2.5]]])
    assert layout.dsjson and Reader([vars(field) for field in layout.state]).read([from_dsjson(context)]) == [[30]]
    for events, message in [
        ([{"c": context, "_outcomes": []}], "multi-slot"),
        ([event, event | {"pdrop": 0.5}], "pdrop"),
    ]:
        with pytest.raises(InputError, match=message):
            init(str(write_lines(logs, events)))


@needs_data
@pytest.mark.parametrize(
    ("logs", "answers", "figures"),
    [
        (
            "open_bandit/bts",
            {"action": "item_id", "reward": "click"},
            {"rows": 10_000, "choices": 34, "reward_sum": 69},
        ),
        (
            "reagent_cartpole/cartpole_pre_timeline.json.gz",
            {"last_row": "truncated"},
            {"transitions": 15_942, "episodes": 101, "actions": {"0": 7887, "1": 8062}, "reward_sum": 15_949},
        ),
        ("open_bandit/random", {"action": "item_id", "reward": "click"}, {"rows": 10_000, "reward_sum": 46}),
        *(
            (f"reagent_{name}.json.gz", {"last_row": "truncated"}, {"transitions": transitions, "reward_sum": total})
            for name, transitions, total in [
                ("cartpole/cartpole_post_timeline", 15_942, 15_942),
                ("cartpole/cartpole_training_data", 15_942, 15_942),
                ("pendulum/pendulum_post_timeline", 5970, pytest.approx(-43_338.686553)),
            ]
        ),
        (
            "rllib_samplebatch/cartpole_parquet",
            {"last_row": "truncated"},
            {"rows": 420, "actions": {"0": 213, "1": 207}},
        ),
        ("vw_logs/dsjson_cb.json", {}, {"reward_sum": 12, "actions": {"0": 9, "1": 3, "2": 6, "3": 5}}),
    ],
)
def test_public_logs_give_their_published_figures(run, logs, answers, figures):
    found = describe(run(init(str(DATA / logs)), **answers))
    assert {name: found[name] for name in figures} == figures
