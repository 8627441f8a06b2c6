"""Logs as they really are, on a real Spark: formats, features, items, limits, and seeded properties."""

import json
import random
from datetime import UTC, date, datetime
from decimal import Decimal

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from pipeline.data import writer
from pipeline.data.limits import MAX_EPISODE_BYTES
from pipeline.data.summary import describe, in_words
from pipeline.errors import InputError
from pipeline.locations import locate
from pipeline.serving.records import Reader
from pipeline.serving.values import RequestError
from tests.logs import BANDIT, build, everything, step, write_parquet
from tests.support import close

pytestmark = pytest.mark.usefixtures("spark")


def reference(rows):
    """The accepted rows by episode, and how many rows were duplicate, rejected and filtered."""
    kept = [row for row in rows if row["keep"]]
    distinct = {tuple(row.items()): row for row in kept}.values()
    episodes = {}
    for row in sorted(distinct, key=lambda row: row["t"]):
        episodes.setdefault(row["e"], []).append(row)
    good = {
        name: steps
        for name, steps in episodes.items()
        if len({row["t"] for row in steps}) == len(steps)
        and not any(row["done"] for row in steps[:-1])
        and all(row["r"] is not None and 0 < row["p"] <= 1 for row in steps)
    }
    return good, [len(kept) - len(distinct), len(distinct) - sum(map(len, good.values())), len(rows) - len(kept)]


def random_logs(draw):
    def row(e, t):
        state = {"s": draw.choice([None, draw.randint(-99, 99) / 8]), "c": draw.choice(["é", "a;b", '"q"', "NA"])}
        flaws = {
            "r": None if draw.random() < 0.02 else draw.randint(0, 9) / 4,
            "p": 2.0 if draw.random() < 0.02 else 0.5,
        }
        return step(e, t, **state, **flaws, a=draw.choice("xyz"), done=draw.random() < 0.08, keep=draw.random() < 0.95)

    ids = [draw.choice([f"{e:04d}", str(2**62 + e)]) for e in range(60)]
    rows = [row(e, t) for e in ids for t in draw.sample(range(120), draw.randint(1, 6))]
    return rows + [old | {"s": 100.0} for old in draw.sample(rows, 5)]


def scatter(rows, folder, draw):
    """Shuffled, with some rows sent again, over files of every format."""
    rows = draw.sample(rows + draw.choices(rows, k=20), len(rows) + 20)
    endings = draw.sample(["parquet", "jsonl.gz", "json", "csv.bz2", "tsv", "ndjson.xz", "csv.zst"], 7)
    for index, ending in enumerate(endings):
        frame, file = pd.DataFrame(rows[index::7]), folder / f"part={index % 2}" / f"{index}.{ending}"
        if ending == "parquet":
            write_parquet(file, rows[index::7])
            continue
        file.parent.mkdir(parents=True, exist_ok=True)
        text = frame.to_json(orient="records", lines=ending != "json")
        text = text if "json" in ending else frame.to_csv(index=False, sep="\t" if ending == "tsv" else ";")
        with pa.output_stream(file) if ending == "csv.zst" else fsspec.open(file, "wb", compression="infer") as out:
            out.write(text.encode())
    return rows


@pytest.mark.parametrize("seed", range(2))
def test_any_order_split_format_and_resending_gives_the_reference_dataset(tmp_path, seed):
    draw = random.Random(seed)
    rows = random_logs(draw)
    sent = scatter(rows, tmp_path / "scattered", draw)
    mapping = {"state": ["s", "c"], "propensity": "p", "where": "keep", "max_rejected": 1}
    plain = build(tmp_path, write_parquet(tmp_path / "plain.parquet", rows), mapping)
    dataset = build(tmp_path, tmp_path / "scattered", mapping)
    found, layout, counts = everything(dataset), dataset.manifest.layout, dataset.manifest.counts
    assert layout == plain.manifest.layout
    np.testing.assert_equal(vars(found), vars(everything(plain)))

    episodes, aside = reference(sent)
    assert [counts[f"{kind}_rows"] for kind in ("duplicate", "rejected", "filtered")] == aside and all(aside)
    assert counts["rows"] + sum(aside) == len(sent)
    wanted = [row for name in dict.fromkeys(found.extra["episode"]) for row in episodes.pop(name)]
    assert not episodes
    assert list(found.extra["sequence_number"]) == [row["t"] for row in wanted]
    assert [layout.actions[action] for action in found.action] == [row["a"] for row in wanted]
    close(found.state, [[row["s"], layout.state[1].levels.index(row["c"])] for row in wanted])
    close(found.outcome[:, 0], [row["r"] for row in wanted])
    close(found.ending == 1, [row["done"] for row in wanted])


def test_features_as_they_come_give_serving_the_same_numbers(tmp_path):
    draw, odd = random.Random(0), 'a.b "c" `d\'-e'

    def row(i):
        return {
            "id": i,
            odd: {"in.ner": {"flag": i % 3 == 0, "huge": draw.lognormvariate(40, 9)}, "rare": 1.5 if i < 3 else None},
            "embedding": [draw.gauss(0, 1) for _ in range(3)],
            "basket": [{"price": Decimal(i) / 4, "kind": draw.choice("ab")}] * (i % 3),
            "tags": draw.sample(["new", "sale", "é"], i % 4),
            "seen": datetime(2025, 1, 1 + i % 28, tzinfo=UTC),
            "born": date(1980 + i % 30, 1, 1),
            "joined": f"{1 + i % 28:02d}/03/2024",
            "word": f"w{i}" if i % 2 else "common",
            "constant": 7,
            "a": i % 2,
            "r": 0,
        }

    table = pa.Table.from_pylist([row(i) for i in range(300)])
    maps = pa.array(
        [[(f"k{i % 5}", float(i))] if i % 7 else None for i in range(300)], pa.map_(pa.string(), pa.float64())
    )
    logs = write_parquet(tmp_path / "a.parquet", table := table.append_column("sparse", maps))
    dataset = build(tmp_path, logs, {"state": "*", "id": "id"}, BANDIT, features={"types": {"tags": "set"}})
    layout, rows, records = dataset.manifest.layout, everything(dataset), table.to_pylist()
    reader, names = Reader([vars(field) for field in layout.state]), [field.name for field in layout.state]
    requests = [records[int(name)] for name in rows.extra["episode"]]
    for spelled in (
        requests,
        json.loads(json.dumps([r | {"sparse": dict(r["sparse"] or ())} for r in requests], default=str)),
    ):
        np.testing.assert_array_equal(rows.state, reader.read(spelled))
    first = dict(zip(names, rows.state[list(rows.extra["episode"]).index("3")], strict=True))
    assert first["joined"] == np.float32(datetime(2024, 3, 4, tzinfo=UTC).timestamp())
    assert [first[name] for name in ("tags.new", "tags.é", "sparse.k3", f"{odd}.in.ner.flag")] == [1, 1, 3, 1]
    assert dataset.manifest.left_out == (f"{odd}.rare",)
    new = dict(zip(names, reader.read([{"word": "never seen", "sparse": {"k9": 1}, "tags": ["x"]}])[0], strict=True))
    assert new.pop("word") == -1 and np.isnan(list(new.values())).all()


def test_items_from_a_table_and_logs_from_a_query(spark, tmp_path):
    spark.range(40).selectExpr("id % 3 AS s", "id % 2 * 5 AS a", "1 AS r", "'v1' AS by").createOrReplaceTempView(
        "decisions"
    )
    (tmp_path / "items.csv").write_text(",a,price,kind\n0,0,1.5,hat\n1,7,,shoe\n2,12,4.5,hat\n")
    mapping = {
        "query": "SELECT * FROM decisions WHERE s < 2",
        "policy": "by",
        "items": {"path": str(tmp_path / "items.csv"), "key": "a"},
    }
    dataset = build(tmp_path, None, mapping, BANDIT)
    layout = dataset.manifest.layout
    assert (layout.kind, layout.actions) == ("discrete", ("0", "5", "7", "12"))
    assert layout.items == ((0, 1.5), (None, None), (1, None), (0, 4.5))
    assert [(f.type, f.mean, f.presence) for f in layout.action_features] == [
        ("enum", 0, True),
        ("continuous", 3, True),
    ]
    assert list(everything(dataset, ["made_by"]).extra["made_by"]) == ["v1"] * 27
    assert "discrete, 4: '5' 14, '0' 13" in in_words(describe(dataset))

    spark.range(5).selectExpr("0 AS s", "0 AS a", "1 AS r", "'v2' AS by").createOrReplaceTempView("decisions")
    assert build(tmp_path, None, mapping, BANDIT).manifest.counts["rows"] == 5


def test_logs_and_output_in_an_object_store(tmp_path, s3):
    rows = [
        step(f"{e}", t, s=e / 3, at=datetime(2025, 1, 1 + e % 2, tzinfo=UTC), done=t == 1)
        for e in range(30)
        for t in (0, 1)
    ]
    write_parquet(tmp_path / "logs" / "k=a b" / "a.parquet", rows[:40])
    pd.DataFrame(rows[40:]).astype({"at": str}).to_csv(tmp_path / "logs" / "b.csv", index=False)
    for name in ("k=a b/a.parquet", "b.csv"):
        (locate(s3) / "logs" / name).write_bytes((tmp_path / "logs" / name).read_bytes())
    mapping = {"time": "at", "state": ["s", "k"]}
    remote, local = (
        build(tmp_path, f"{s3}/logs", mapping, output=f"{s3}/out"),
        build(tmp_path, tmp_path / "logs", mapping),
    )
    assert remote.manifest.layout == local.manifest.layout and remote.manifest.layout.state[1].levels == ("a b",)
    assert len(remote.urls) == 2 and all(url.startswith(f"{s3}/out/datasets/") for url in remote.urls)
    np.testing.assert_equal(vars(everything(remote)), vars(everything(local)))


def test_thousands_of_features_and_actions_and_one_long_episode(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_WORTH_A_GLANCE", 0)
    size = 5000
    table = {
        "e": [min(i, 400) for i in range(size)],
        "t": range(size),
        "s": pa.array([[(i, 1.0)] for i in range(size)], pa.map_(pa.int32(), pa.float32())),
        "v": [[0.5, i][: 1 + (i == size - 1)] for i in range(size)],  # The first rows do not show how long it gets.
        "a": [f"item {i}" for i in range(size)],
        "ok": [[f"item {i}", "item 0"] for i in range(size)],
        "r": [0] * size,
    }
    logs = write_parquet(tmp_path / "a.parquet", pa.table(table))
    dataset = build(tmp_path, logs, {"state": ["s", "v"], "allowed": "ok", "terminal": None, "last_row": "terminal"})
    layout, rows = dataset.manifest.layout, everything(dataset)
    assert (len(layout.state), layout.choices, dataset.manifest.counts["longest_episode"]) == (size + 2, size, 4600)
    assert list(np.nanargmax(rows.state[:, :size], 1)) == list(rows.extra["sequence_number"])
    assert np.nansum(rows.state[:, -1]) == size - 1
    assert rows.allowed[np.arange(size), rows.action].all() and rows.allowed.sum() == 2 * size - 1


@pytest.mark.parametrize("name", ["a.parquet", "a.csv", "a.jsonl"])
def test_over_a_thousand_columns(spark, tmp_path, name):
    values = np.random.default_rng(0).integers(4000, size=(30, 1100)) / 4 + 0.125
    frame = pd.DataFrame(values).add_prefix("x").assign(a="x", r=range(30))
    write = {"a.parquet": frame.to_parquet, "a.csv": frame.to_csv}.get(name)
    write(tmp_path / name) if write else frame.to_json(tmp_path / name, orient="records", lines=True)
    rows = everything(build(tmp_path, tmp_path / name, {"state": "x*"}, BANDIT))
    close(rows.state[rows.outcome[:, 0].argsort()], values)
    assert spark.conf.get("spark.sql.codegen.factoryMode") == "FALLBACK"  # The caller's session is left as it was.


@pytest.mark.parametrize(("reward", "amounts"), [("1", True), (1, False), ("yes", False)])
def test_whole_numbers_in_text_are_amounts_where_the_reward_is_text_too(tmp_path, reward, amounts):
    rows = [step(i, 0, s={"n": str(7 * i), "zip": f"0{i}"}, r=reward, done=True) for i in range(30)]
    dataset = build(tmp_path, rows)
    assert [field.levels is None for field in dataset.manifest.layout.state] == [amounts, False]
    assert sorted(everything(dataset).state[:, 0]) == [i * (7 if amounts else 1) for i in range(30)]


def test_percentages_prices_and_words_for_flags_give_the_plain_numbers(tmp_path):
    def spelled(i):
        euros = f"{1000.25 * i:,.2f} €".translate(str.maketrans(",.", ".,"))
        state = {"a": f"{i / 2}%", "b": f"-${500 * i:,}", "c": euros, "d": [True, 0, 1, False][i % 4]}
        return step(i, 0, s=state, r=["Yes", "no"][i % 2], done=True)

    rows = [spelled(i) for i in range(30)]
    dataset, plain = build(tmp_path, rows), [[i / 200, -500 * i, 1000.25 * i, 1 - i % 2] for i in range(30)]
    stored, reader = everything(dataset), Reader([vars(field) for field in dataset.manifest.layout.state])
    close(sorted(stored.state.tolist()), plain)
    close(stored.outcome[:, 0], stored.state[:, 3])
    close(reader.read(rows), plain)
    close(reader.read([{"s": dict(zip("abcd", row, strict=True))} for row in plain]), plain)
    with pytest.raises(RequestError, match=r"'s\.c' must be a number"):
        reader.read([{"s": {"c": "12.50 €"}}])


def test_flags_in_one_file_and_numbers_in_another_are_one_column(tmp_path):
    write_parquet(tmp_path / "logs" / "a.parquet", [step(0, 0, s=True, r=False, done=True)])
    write_parquet(tmp_path / "logs" / "b.parquet", [step(1, 0, s=0, r=2.5, done=1)])
    rows = everything(build(tmp_path, tmp_path / "logs"))
    assert sorted(zip(rows.state[:, 0], rows.outcome[:, 0], strict=True)) == [(0, 2.5), (1, 0)]
    write_parquet(tmp_path / "logs" / "c.parquet", [step(2, 0, s=[1])])
    with pytest.raises(InputError, match="disagree on what 's' holds: array<bigint> and bigint and boolean"):
        build(tmp_path, tmp_path / "logs")


def test_a_timelines_end_marker_keeps_the_other_features(tmp_path):
    row = {"mdp_id": "a", "sequence_number": 0, "time_diff": 1, "state_features": 1.5, "next_state_features": 2.5}
    row |= {"transaction_value": 9.5, "action": "x", "reward": 1}
    logs = {"episode": "mdp_id", "order": "sequence_number", "state": ["state_features", "transaction_value"]}
    rows = everything(
        build(tmp_path, [row], base=logs | {"action": "action", "reward": "reward", "last_row": "truncated"})
    )
    assert (rows.state.tolist(), rows.acted.tolist()) == ([[1.5, 9.5], [2.5, 9.5]], [True, False])


def nested(depth):
    return {"x": nested(depth - 1)} if depth else 1


@pytest.mark.parametrize(
    ("rows", "logs", "message"),
    [
        (lambda: [step(1, 0, s=[0.5] * 20_001)], {}, "more than 20,000 features"),
        (lambda: [step(i, 0, s={f"key {i}": 1}) for i in range(41_000)], {}, "more than 20,000 features"),
        (lambda: [step(i, 0, a=i) for i in range(20_000)], {}, "over 19,999 different values"),
        (lambda: [step(1, 0, a=0, ok=[{"x": 1}] * 20_000)], {"allowed": "ok"}, "1 to 19,999 candidates"),
        (lambda: [step(1, 0, s=nested(40))], {}, "nested more than 32 deep"),
        (
            lambda: [step(1, t, s=[0.5] * 20_000 if t == 0 else None) for t in range(MAX_EPISODE_BYTES // 80_000)],
            {},
            "the episode '1' has over 13,",
        ),
        (lambda: [step(1, f"0{t}/02/2025") for t in (1, 2)], {}, "Set logs.day_first"),
        (lambda: [step(i, 0, a="push" if i else "Push") for i in range(30)], {}, "'Push' in 1 rows and 'push' in 29"),
        (lambda: [step(1, 0, s={"x": 1}), step(1, 1, s=2)], {}, "nested in only some rows"),
        (lambda: [step(i, 0, s=f"{'$€'[i % 2]}{i}") for i in range(30)], {}, r"holds numbers, but also '\$0'"),
        (lambda: [step(i, 0, s=f"$1,{100 + i}") for i in range(30)], {}, r"holds numbers, but also '\$1,100'"),
    ],
)
def test_limits_and_ambiguities_are_refused_by_name(tmp_path, rows, logs, message):
    with pytest.raises(InputError, match=message):
        build(tmp_path, rows(), logs)
