"""Logs to a dataset, on a real Spark."""

import gzip
import json
import random
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from petastorm import make_batch_reader

from benchmarks.problems import DATA
from pipeline.config import load_config
from pipeline.core.transitions import Discounting, transitions
from pipeline.data import writer
from pipeline.data.files import dataset_folder
from pipeline.errors import InputError
from pipeline.schema import Ending
from pipeline.serving.records import Reader
from pipeline.stages.preprocess import preprocess
from tests import logs as logs_for_tests
from tests.logs import everything, step
from tests.support import close, needs_data

pytestmark = pytest.mark.usefixtures("spark")


@pytest.fixture
def build(tmp_path):
    return partial(logs_for_tests.build, tmp_path)


def test_format_order_files_and_resent_rows_do_not_change_the_dataset(build, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_PART_BYTES", 10_000)
    draw = random.Random(0)
    rows = [
        step(
            f"{e:03d}",
            t * t,
            s={"n": draw.choice([None, draw.random() * 9]), "c": draw.choice(["NA", "é", "a,b"])},
            a=a,
            ok=[a, "y"],
            r=draw.random(),
            m=draw.choice([None, 2]),
            p=0.5,
            done=t == e % 12 and e % 2 == 0,
        )
        for e in range(40)
        for t in range(e % 12 + 1)
        for a in draw.choice("xyz")
    ]
    mapping = {"allowed": "ok", "metrics": "m", "propensity": "p"}
    resent = draw.sample(rows + rows[:7], len(rows) + 7)
    folder = tmp_path / "odd name [1]"
    for day, piece in enumerate((resent[:100], resent[100:])):
        (folder / f"day={day}").mkdir(parents=True)
        pq.write_table(pa.Table.from_pylist(piece), folder / f"day={day}" / "part.parquet")
    sheet = pd.DataFrame(resent).assign(s=lambda f: f.s.map(json.dumps))
    (tmp_path / "csv").mkdir()
    sheet[:50].to_csv(
        tmp_path / "csv" / "a.csv.gz", index=False, sep=";", decimal=",", encoding="utf-8-sig", lineterminator="\r\n"
    )
    sheet[50:].iloc[:, ::-1].rename(columns=str.upper).to_csv(
        tmp_path / "csv" / "b.csv", index=False, sep=";", decimal=","
    )

    clean, *others = (build(source, mapping) for source in (rows, folder, tmp_path / "csv"))
    found = everything(clean)
    by_key = {(row["e"], row["t"]): row for row in rows}
    wanted = [by_key.pop(key) for key in zip(found.extra["episode"], found.extra["sequence_number"], strict=True)]
    assert not by_key
    layout = clean.manifest.layout
    assert [layout.actions[index] for index in found.action] == [row["a"] for row in wanted]
    close(found.outcome, [[row["r"], row["m"] or 0] for row in wanted])
    close(found.allowed, [[name in row["ok"] for name in "xyz"] for row in wanted])
    close(found.extra["ordinal"], np.sqrt(found.time))
    close(
        found.ending,
        [
            (row["t"] == (int(row["e"]) % 12) ** 2) * (Ending.TERMINAL if row["done"] else Ending.RUNNING)
            for row in wanted
        ],
    )
    close(found.extra["time_diff"], np.where(found.ending, 1, 2 * found.extra["ordinal"] + 1))
    # Serving reads the same records into the same numbers.
    close(found.state, Reader([vars(field) for field in layout.state]).read(wanted))
    assert [(feature.type, feature.presence) for feature in layout.state_features] == [
        ("enum", False),
        ("continuous", True),
    ]
    assert len(clean.manifest.parts) > 3
    assert all(pq.read_metadata(clean.folder / part.name).num_row_groups == 1 for part in clean.manifest.parts)
    for other in others:
        assert other.manifest.counts == clean.manifest.counts | {"duplicate_rows": 7}
        assert other.manifest.layout.state_features == layout.state_features
        np.testing.assert_equal(vars(everything(other)), vars(found))
    with (
        pytest.warns(UserWarning, match="make_reader"),
        make_batch_reader(clean.url) as reader,
    ):  # It has a stored schema.
        assert sum(len(batch.reward) for batch in reader) == len(rows)


REFUSED = {
    "same episode and order": [step("", 0), step("", 0, r=2)],
    "rows follow an ending": [step("", 0, done=True), step("", 1)],
    "or an end marker": [step("", 0, a=None, r=0), step("", 1)],
    "end marker (a row with no action) has a reward": [step("", 0), step("", 1, a=None)],
    "action is not among logs.actions": [step("", 0, a="q")],
    "not among the allowed ones": [step("", 0, ok=["y"])],
    "allows no action": [step("", 0), step("", 1, a=None, r=0, ok=[])],
    "reward is not a finite": [step("", 0, r=None)],
    "metric m is not a finite": [step("", 0, m=float("inf"))],
    "propensity is not in (0, 1]": [step("", 0, p=0)],
    "feature is infinite": [step("", 0, s=float("-inf"))],
    "both terminal and truncated": [step("", 0, done=True, cut=True)],
    "order is missing": [step("", None)],
}


def test_bad_episodes_are_set_aside_whole_with_their_reasons(build, tmp_path):
    good = [step("good", 0, p=0.5, m=1, ok=["x"]), step("good", 1, a=None, r=None, ok=[], done=True), step("short", 0)]
    rows = good + [row | {"e": reason} for reason, bad in REFUSED.items() for row in bad]
    mapping = {
        "allowed": "ok",
        "actions": ["x", "y"],
        "metrics": "m",
        "propensity": "p",
        "truncated": "cut",
        "reward_bonus": {"x": 0.5},
    }
    with pytest.raises(InputError, match=r"13 of 15 episodes cannot be used.*allows 0.1%"):
        build(rows, mapping)
    assert not list((tmp_path / "out" / "datasets").iterdir())

    dataset = build(rows, mapping | {"max_rejected": 0.9})
    counts = dataset.manifest.counts
    assert [counts[k] for k in ("rows", "transitions", "episodes_without_transition", "rejected_rows")] == [
        3,
        1,
        1,
        len(rows) - 3,
    ]
    assert sorted(everything(dataset).outcome[:, 0]) == [0, 1.5, 1.5]
    (file,) = (tmp_path / "out" / "rejected" / dataset.folder.name).glob("*.json")
    aside = [json.loads(line) for line in file.read_text().splitlines()]
    assert len(aside) == len(rows) - 3
    assert all(row["episode"] in row["reason"] for row in aside)


def test_equal_bandit_rows_are_separate_decisions_unless_they_have_an_id(build):
    rows = [{"id": i // 2, "s": 1, "a": 3, "r": 0} for i in range(400)]
    mapping = {"state": "s", "action": "a", "reward": "r"}
    apart, keyed = build(rows, base=mapping).manifest, build(rows, {"id": "id"}, base=mapping).manifest
    assert (apart.counts["episodes"], apart.counts["duplicate_rows"]) == (400, 0)
    assert (keyed.counts["episodes"], keyed.counts["duplicate_rows"]) == (200, 200)
    assert 50 < apart.split(heldout=True)[0].rows < 110


def test_odd_names_large_ids_maps_and_times(build, tmp_path):
    big, name = 2**62, "a.b `c' -d"
    table = pa.table(
        {
            "e": [big + i // 2 for i in range(60)],
            "t": pd.to_datetime(["2025-01-01T12:00+02:00", "2025-01-01T10:30+00:00"] * 30, utc=True),
            name: [big + i % 2 for i in range(60)],
            "sparse": pa.array([[(7, 1.5)] if i else [(8, 2.0)] for i in range(60)], pa.map_(pa.int32(), pa.float64())),
            "list": [[1.0, 2.0][: 1 + i % 2] for i in range(60)],
            "a": [1.0, 10.0, 2.0] * 20,
            "r": [0] * 60,
        }
    )
    pq.write_table(table, tmp_path / "logs.parquet")
    logs = {"state": [name, "sparse", "l*"], "terminal": None, "last_row": "terminal"}
    dataset = build(tmp_path / "logs.parquet", logs)
    manifest, rows = dataset.manifest, everything(dataset)
    assert (manifest.counts["episodes"], manifest.timed, manifest.left_out) == (30, True, ("sparse.8",))
    assert manifest.layout.state[0].levels == (str(big), str(big + 1))
    assert manifest.layout.actions == ("1", "2", "10")
    close(rows.time, [0, 1800] * 30)
    records = sorted(table.to_pylist(), key=lambda row: list(rows.extra["episode"]).index(str(row["e"])))
    close(rows.state, Reader([vars(field) for field in manifest.layout.state]).read(records))


def test_state_order_globs_and_ids_written_as_doubles(build):
    rows = [{"z": 1, "x10": 1, "x2": 20240100.0 + i % 5, "click": i % 2, "a": 0} for i in range(50)]
    mapping = {"state": ["z", "*"], "action": "a", "reward": "r", "derive": {"r": "2 * click"}}
    layout = build(rows, base=mapping).manifest.layout
    assert [field.name for field in layout.state] == ["z", "x2", "x10"]  # Not what the reward is made from.
    assert len(layout.state_features[1].values) == 5


def test_requests_are_read_as_the_logs_were(build):
    rows = [{"n": "unknown" if i == 0 else str(i / 2), "c": i % 2 == 0, "k": 3.0, "a": 0, "r": 0} for i in range(50)]
    types = {"n": "continuous", "c": "category", "k": "category"}
    layout = build(
        rows, base={"state": list(types), "action": "a", "reward": "r"}, features={"types": types}
    ).manifest.layout
    found = Reader([vars(field) for field in layout.state]).read([{"n": "unknown", "c": "True", "k": "3.0"}])
    close(found, [[np.nan, layout.state[1].levels.index("true"), 0]])


def test_parametric_candidates_are_padded_and_the_action_is_found_among_them(build):
    offers = [[{"price": 1.5, "kind": "a"}, {"price": 2.5, "kind": "b"}], [{"price": 4.0}]]
    rows = [step("one", t, ok=offer, a=offer[-1], done=t == 1) for t, offer in enumerate(offers)]
    found = everything(build(rows, {"allowed": "ok"}))
    assert (list(found.action), found.allowed.tolist()) == ([1, 0], [[True, True], [True, False]])
    close(found.candidates, [[[0, 1.5], [1, 2.5]], [[np.nan, 4], [np.nan, np.nan]]])


@pytest.mark.parametrize(
    ("rows", "logs", "message"),
    [
        ([], {}, "the logs are empty"),
        ([step(1, 0)], {"reward": "rr"}, "logs.reward: the logs have no column 'rr'. Did you mean 'r'"),
        ([step(1, 0)], {"state": "z*"}, "no column matches"),
        ([step(1, 0)], {"where": "r > 5"}, "logs.where leaves none of the 1 rows"),
        ([step(1, 0)], {"derive": {"r": "nope + 1"}}, "logs.derive.r: .*nope"),
        ([step(1, 0)], {"derive": {"r": "r / 0"}}, "Division by zero"),
        ([step(1, 0)], {}, "no transition"),
        ([step(1, 0, a=0.5), step(1, 1, a=1.5)], {}, "Set logs.action_kind"),
        ([step(1, 0, a=3.0, done=True)], {"action_bounds": [0, 1]}, r"outside \[0, 1\]"),
        ([step(i, 0, s=i + 0.5 if i else "oops") for i in range(30)], {}, "holds numbers, but also 'oops'"),
    ],
)
def test_bad_logs_name_the_cause(build, rows, logs, message):
    with pytest.raises(InputError, match=message):
        build(rows, logs)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", json.dumps(step(1, 0)) + '\n{"e": 2, "t"'),
        ("a.csv", "e,t,s,a,r,done\n1,0,1,x,1,true\n2,0,1"),
        ("a.parquet", "not parquet"),
        ("a.json.gz", "not gzip"),
    ],
)
def test_a_damaged_file_is_an_input_error(build, tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=r"cannot read .*" + name):
        build(tmp_path / name)


@needs_data
@pytest.mark.parametrize(("name", "count"), [("cartpole", 15_942), ("pendulum", 5_970)])
def test_transitions_match_reagents_timeline(tmp_path, name, count):
    folder = DATA / f"reagent_{name}"
    overrides = [f"logs.path={folder}/{name}_pre_timeline.json.gz", f"output={tmp_path}"]
    config = load_config(Path(__file__).parents[1] / "conf" / f"reagent_{name}.yaml", overrides)
    dataset = preprocess(config, dataset_folder(config))
    rows, layout = everything(dataset), dataset.manifest.layout
    steps = transitions(rows, Discounting(0.99))
    with gzip.open(folder / f"{name}_post_timeline.json.gz") as file:
        theirs = {(row["mdp_id"], row["sequence_number"]): row for row in map(json.loads, file)}
    assert len(steps.row) == len(theirs) == dataset.manifest.counts["transitions"] == count

    for row, following, reward, gap in zip(
        steps.row, steps.next_row, steps.outcome[:, 0], steps.time_diff, strict=True
    ):
        wanted = theirs.pop((rows.extra["episode"][row], rows.extra["sequence_number"][row]))
        assert (reward, gap, rows.extra["ordinal"][row] + 1) == (
            wanted["reward"],
            wanted["time_diff"],
            wanted["sequence_number_ordinal"],
        )
        for at, prefix in ((row, ""), (following, "next_")):
            assert list(rows.state[at]) == [
                np.float32(wanted[f"{prefix}state_features"][f.path[1]]) for f in layout.state
            ]
            if name == "pendulum":
                assert {"3": rows.action[at, 0]} == wanted[f"{prefix}action"]
            else:
                assert (layout.actions[rows.action[at]] if rows.acted[at] else None) == wanted.get(f"{prefix}action")
                assert list(np.array(layout.actions)[rows.allowed[at]]) == wanted[f"possible_{prefix}actions"]
