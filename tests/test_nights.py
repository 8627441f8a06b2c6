"""Logs with a time: the window, nights that build only what is new, and outcomes that arrive later."""

import os
import random
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from petastorm import make_batch_reader

from pipeline import driver
from pipeline.data.files import dataset_folder
from pipeline.errors import Blocked, Damaged, InputError
from pipeline.operations.retention import Retention
from pipeline.schema import Ending
from pipeline.stages.preprocess import stored_dataset
from pipeline.storage import write_json
from tests.logs import BANDIT, build, config_for, everything, step, write_parquet
from tests.support import close, write_lines

pytestmark = pytest.mark.usefixtures("spark")
NIGHTLY = {"time": "at", "window": "3d", "allowed": "ok", "policy": "by", "terminal": None, "last_row": "terminal"}


def at(day, hour=12):
    return datetime(2025, 1, 1, tzinfo=UTC) + timedelta(days=day - 1, hours=hour)


def one_day(day):
    """Each day has an action, a level and a feature of its own, and one episode that crosses its midnight."""
    draw = random.Random(day)

    def row(e, t, hour):
        state = [("x", draw.gauss(0, 3)), (f"only{day}", 1.5 + t)]
        known = {"at": at(day, hour), "by": f"v{day}", "c": draw.choice(["same", f"day{day}"]), "r": draw.random()}
        action = draw.choice(["x", f"new{day}"])
        return step(e, t, s=dict(state), a=action, ok=draw.choice([None, [action, "x"]]), **known)

    return [row(f"{day}-{e}", t, 12) for e in range(30) for t in range(2)] + [
        row(f"late{day}", 0, 23.9),
        row(f"late{day - 1}", 1, 0.1),
    ]


def same(ours, theirs):
    unplaced = {"parts": (), "segments": (), "indexes": ()}
    assert replace(ours.manifest, **unplaced) == replace(theirs.manifest, **unplaced)
    extra = ["continued", "made_by", "day"]
    np.testing.assert_equal(vars(everything(ours, extra)), vars(everything(theirs, extra)))


def test_retention_clears_what_a_failed_night_left(tmp_path):
    for day in (1, 2):
        write_parquet(tmp_path / "logs" / f"{day}.parquet", [row | {"r": np.inf} for row in one_day(day)])
    config = config_for(tmp_path, tmp_path / "logs", NIGHTLY, nightly={"keep": 1})
    write_json(config.output / "datasets/unknown/file", {})
    with pytest.raises(InputError, match="cannot be used"):
        driver.run(config, "preprocess")
    assert sorted(path.name[:5] for path in config.output.glob("datasets/*")) == ["2025-", "2025-", "index", "unkno"]
    (later := Retention(config, "later")).note([])
    later.clear([])
    assert [path.name for path in config.output.glob("datasets/*")] == ["unknown"]


def test_a_night_builds_what_is_new_and_equals_a_rebuild(tmp_path):
    logs, mapping = tmp_path / "logs", NIGHTLY | {"state": ["s", "c"]}
    for day in range(1, 5):
        write_parquet(logs / f"ds={day}" / "a.parquet", one_day(day))
    first = build(tmp_path, logs, mapping | {"window": "4d"}, date="2025-01-04")
    assert list(first.manifest.days.values()) == [62] * 4

    # The window moves on, and a row that is sent again arrives with the new day.
    write_parquet(logs / "ds=5" / "a.parquet", one_day(5))
    write_parquet(logs / "ds=5" / "b.parquet", one_day(4)[:1])
    night = build(tmp_path, logs, mapping | {"window": "4d"})
    kept = set(night.manifest.segments) & set(first.manifest.segments)
    assert [name[:10] for name in kept] == ["2025-01-03"]
    same(night, build(tmp_path, logs, mapping | {"window": "4d"}, output=tmp_path / "rebuilt", date="2025-01-05"))

    manifest, rows = night.manifest, everything(night, ["continued", "made_by"])
    counts, layout = manifest.counts, manifest.layout
    assert [counts[k] for k in ("rows", "duplicate_rows", "filtered_rows", "episodes")] == [248, 1, 62, 125]
    assert layout.actions == ("new2", "new3", "new4", "new5", "x")
    assert [field.name for field in layout.state] == ["s.only2", "s.only3", "s.only4", "s.only5", "s.x", "c"]
    logged = {(row["e"], row["t"]): row for day in range(2, 6) for row in one_day(day)}
    wanted = [logged[key] for key in zip(rows.extra["episode"], rows.extra["sequence_number"], strict=True)]
    assert [layout.actions[action] for action in rows.action] == [row["a"] for row in wanted]
    assert [layout.state[-1].levels[int(code)] for code in rows.state[:, -1]] == [row["c"] for row in wanted]
    assert list(rows.extra["made_by"]) == [row["by"] for row in wanted]
    close(rows.allowed, [[row["ok"] is None or name in row["ok"] for name in layout.actions] for row in wanted])
    assert manifest.continued and list(rows.extra["episode"][rows.extra["continued"]]) == ["late1"]
    assert set(night.newest(10, ["made_by"]).extra["made_by"]) == {"v5"}
    assert all(folder.exists() for folder in night.folders if folder != night.rejected)
    for url in night.urls[:1]:
        with pytest.warns(UserWarning, match="make_reader"), make_batch_reader(url) as reader:
            assert sum(len(batch.reward) for batch in reader) == 63

    # A sample is the first episodes by draw, from every day.
    sample, training = (night.sample(heldout=False, max_rows=n, extra=["draw", "day"]) for n in (41, 999))
    assert 39 < len(sample) <= 41 and sample.ending[-1] and len(set(sample.extra["day"])) == 4
    close(sample.extra["draw"], np.sort(training.extra["draw"])[: len(sample)])

    # Damage that keeps a file's size and time is found on reading, and only its day is built again.
    part = next(part for part in manifest.parts if "01-03" in part.name)
    file, other = night.folder / part.name, night.folder / next(p.name for p in manifest.parts if "01-05" in p.name)
    before, untouched = file.stat(), other.stat().st_mtime_ns
    file.write_bytes(file.read_bytes().replace(b"PAR1", b"PAR2", 1))
    assert stored_dataset(night.folder) is None
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(Damaged):
        night.read(part)
    healed = build(tmp_path, logs, mapping | {"window": "4d"})
    np.testing.assert_equal(vars(everything(healed, ["continued", "made_by"])), vars(rows))
    assert other.stat().st_mtime_ns == untouched

    # In a backfill, an episode that is known to go on has not ended.
    rows = everything(build(tmp_path, logs, mapping, date="2025-01-02"))
    assert list(rows.extra["episode"][rows.ending == Ending.RUNNING]) == ["late2"]
    with pytest.raises(Blocked, match=r"no rows from 2025-01-07 .* newest is from 2025-01-05"):
        build(tmp_path, logs, mapping, date="2025-01-09")
    with pytest.raises(Blocked, match="nothing at"):
        dataset_folder(config_for(tmp_path, tmp_path / "absent", mapping, date="2025-01-09"))


def test_days_that_disagree_on_a_column_are_built_together(tmp_path):
    logs, mapping = tmp_path / "logs", {"time": "ds", "max_rejected": 0.5}
    write_parquet(logs / "ds=20250101" / "a.parquet", [{"s": i % 3, "a": 1, "r": 0} for i in range(30)])
    write_parquet(logs / "ds=never" / "a.parquet", [{"s": 1, "a": 1, "r": 0}])
    assert build(tmp_path, logs, mapping, BANDIT).manifest.layout.state[0].levels is None
    write_parquet(logs / "ds=20250102" / "a.parquet", [{"s": "high", "a": 1, "r": 0}] * 30)
    night = build(tmp_path, logs, mapping, BANDIT)
    assert night.manifest.layout.state[0].levels == ("0", "1", "2", "high")
    assert sorted(everything(night).state[:, 0]) == [0] * 10 + [1] * 10 + [2] * 10 + [3] * 30
    assert night.manifest.days == {"2025-01-01": 30, "2025-01-02": 30}
    assert "logs.time is missing" in (night.rejected / "rows.json").read_text()


def test_late_outcomes_count_within_their_wait_and_younger_decisions_are_left_out(tmp_path):
    decisions = [
        {"id": f"{day:02d}{i}", "at": at(day).timestamp() * 1e3, "s": 1, "a": i} for day in (1, 4, 5) for i in (0, 1)
    ]
    logs, late = write_parquet(tmp_path / "logs.parquet", decisions), tmp_path / "late"
    late.mkdir()
    (late / "a.csv").write_text(
        "decision,when,clicked,quit\n"
        "010,2025-01-01 13:00,1,false\n010,2025-01-01 13:00,1,false\n"  # Sent twice.
        "010,2025-01-02 13:00,1,true\n"
        "011,2025-01-03 12:01,1,false\n"  # After its wait.
        "040,2025-01-05 13:00,1,false\n"
    )
    mapping = {
        "id": "id",
        "time": "at",
        "state": "*",
        "metrics": "quit",
        "derive": {"r": "clicked - 5 * quit"},
        "outcomes": {"path": str(late), "key": "decision", "time": "when", "wait": "2d"},
    }

    def rewards(dataset):
        rows = everything(dataset)
        return dict(zip(rows.extra["episode"], rows.outcome.tolist(), strict=True))

    early = build(tmp_path, logs, mapping, BANDIT)
    assert rewards(early) == {"010": [-3, 1], "011": [0, 0]}
    assert [early.manifest.counts[name] for name in ("pending_rows", "filtered_rows")] == [4, 4]
    assert [field.name for field in early.manifest.layout.state] == ["s"]

    write_lines(late / "b.jsonl", [{"decision": "041", "when": "2025-01-06T14:00+02:00", "clicked": 2, "quit": False}])
    later = build(tmp_path, logs, mapping, BANDIT)
    assert rewards(later) == {"010": [-3, 1], "011": [0, 0], "040": [1, 0], "041": [2, 0]}
    assert early.manifest.segments[0] == later.manifest.segments[0]

    with pytest.raises(InputError, match="no outcome's 'clicked' is the 'id' of any decision"):
        build(
            tmp_path,
            logs,
            {"id": "id", "reward": "outcome_count", "outcomes": {"path": str(late / "b.jsonl"), "key": "clicked"}},
            BANDIT,
        )
