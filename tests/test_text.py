"""Text as people and spreadsheets write it. Logs and requests share this code, so it needs no Spark."""

import json
import math
from datetime import UTC, datetime

import pandas as pd
import pyarrow as pa
import pytest

from pipeline import text_files
from pipeline.errors import InputError
from pipeline.export import cells
from pipeline.export.requests import read_requests
from pipeline.schema import Field
from pipeline.serving.records import Reader
from pipeline.serving.values import RequestError, instant
from pipeline.text_files import Style
from tests.support import close


def typed(file, style=Style()):  # noqa: B008
    table = pa.concat_tables(map(pa.table, cells.blocks(str(file), style)))
    columns = {name: table[name].combine_chunks() for name in table.column_names}
    readings = cells.readings({name: cells.kinds(column) for name, column in columns.items()}, style.decimal)
    return {name: cells.typed(column, readings[name]).to_pylist() for name, column in columns.items()}


@pytest.mark.parametrize(
    "text",
    [
        "id,n,x,city\n007,1200,-1234.5,Zürich\n9,3,,NA\n",
        "\ufeffid;n;x;city\r\n007;1.200;-1.234,5;Zürich\r\n;;;\r\n9;3;n/a;NA",
        "Spend by user\n\nExported,2025-01-31\n"
        'id , n, x, city\n007, "1,200", "\u22121,234.5", "Zu\u0308rich"\n  \n9,3,NaN,NA',
        "id,n,x,city\n,-,kg,\n007,1200,-1234.5,Zürich\n9,3,,NA\n",
        "sep=\t\rid\tn\tx\tcity\r007\t1\xa0200\t-1.2345e3\tZürich\t\rid\tn\tx\tcity\r9\t+3\t\tNA\r",
    ],
)
def test_spellings_of_one_table(tmp_path, text):
    (tmp_path / "a.csv").write_bytes(text.encode())
    assert typed(tmp_path / "a.csv") == {
        "id": ["007", "9"],
        "n": [1200, 3],
        "x": [-1234.5, None],
        "city": ["Zürich", "NA"],
    }


def test_a_first_row_of_words_is_kept_unless_it_can_only_be_units(tmp_path):
    (tmp_path / "a.csv").write_text("x,y,city\n-,-,Bern\n1,2,Chur\n")
    assert typed(tmp_path / "a.csv")["city"] == ["Bern", "Chur"]


def test_totals_under_requests_get_no_decision(tmp_path):
    (tmp_path / "a.csv").write_text("plan,x\nfree,1\npaid,2\nTotal,3\n")
    with pytest.raises(InputError, match="'Total', and so looks like totals"):
        read_requests(tmp_path / "a.csv")
    (tmp_path / "a.csv").write_text("plan,x\ntotal,1\ntotal,2\n")
    assert len(read_requests(tmp_path / "a.csv")) == 2


def test_an_ambiguous_number_stays_text_until_a_setting_says(tmp_path):
    (tmp_path / "a.csv").write_text(f"x;big\n1,200;{2**62 + 1}\n3;\n")
    assert typed(tmp_path / "a.csv") == {"x": ["1,200", "3"], "big": [2**62 + 1, None]}
    assert [typed(tmp_path / "a.csv", Style(decimal=mark))["x"][0] for mark in ".,"] == [1200, 1.2]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "a,b\né,1".encode("cp1252"), "not utf-8 text"),
        ("a.csv", b"a,b\n1,2\n1,2,3\n", "line 3 has 3 cells"),
        ("a.csv", b'a,b\n1,"2\n3,4\n', "a quote is never closed"),
        ("a.csv", b"a,A\n1,2\n", "two columns are named 'a'"),
        ("a.jsonl", b'{"a": 1}\n{"a": 2}{"a": 3}\n', "line 2 is not JSON"),
        ("a.json", b"[1]", "item 1 is not a JSON object"),
        ("a.jsonl", b'{"a": "' + b"x" * 2000 + b'"}', "line 1 is over .* the limit"),
        ("a.csv.gz", b"not gzip", "cannot read"),
    ],
)
def test_a_bad_file_names_the_cause(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(text_files, "MAX_LINE", 1000)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_requests(tmp_path / name)


@pytest.mark.parametrize(
    ("spelled", "order"),
    [
        ("2025-02-01T12:00:00+02:00", None),
        ("2025/02/01 10:00", None),
        ("01.02.2025 10:00", None),
        ("01/02/2025 10:00", "day_first"),
        ("2/1/25 10:00 AM", "month_first"),
        ("1 Feb 2025 12:00 UTC+2", None),
        ("Sat, 01 Feb 2025 10:00:00 GMT", None),
        ("February 1, 2025 10:00", None),
    ],
)
def test_spellings_of_one_instant(spelled, order):
    assert instant(spelled, order) == datetime(2025, 2, 1, 10, tzinfo=UTC).timestamp()


def test_what_is_no_instant():
    unsure = [("01/02/2025", None), ("13/02/2025", "month_first"), ("1 Feb 2025 10:00 CST", None), ("1e-10", None)]
    assert [instant(*each) for each in unsure] == [None] * 4


def test_requests_give_the_same_numbers_however_they_come(tmp_path):
    fields = [
        Field(("x",)),
        Field(("plan",), ("NA", "é")),
        Field(("m", "k")),
        Field(("v", 1)),
        Field(("at",), dates="plain"),
    ]
    reader = Reader([vars(field) for field in fields])
    records = [
        {"x": 1.5, "plan": "é", "m": {"k": 2, "new": 1}, "v": [0, 3], "at": "1970-01-02"},
        {"x": None, "plan": "new", "m": {}, "v": [0], "at": None},
        {"x": 2, "plan": "NA", "m": None, "v": None, "at": "1970-01-01T01:00+01:00"},
    ]
    wanted = [[1.5, 1, 2, 3, 86_400], [math.nan, -1, *[math.nan] * 3], [2, 0, math.nan, math.nan, 0]]
    frame = pd.DataFrame(records)
    frame.rename(columns=str.upper).to_csv(tmp_path / "a.csv", sep=";", decimal=",", index=False)
    (tmp_path / "a.json").write_text(json.dumps(records, indent=2))
    for requests in (records, frame, read_requests(tmp_path / "a.csv"), read_requests(tmp_path / "a.json")):
        close(reader.read(requests), wanted)
    for request, message in [({"x": 1e39}, "'x' is infinite"), ({"at": "45000"}, "'at' must be a time")]:
        with pytest.raises(RequestError, match=message):
            reader.read([request])
