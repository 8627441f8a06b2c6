from html.parser import HTMLParser

import pytest

import pipeline
from pipeline.report.summary import print_summary
from pipeline.report.words import interval
from tests.servers import in_chromium
from tests.support import write_lines

MARKUP = "<script>document.title='hacked'</script><img src=x> [bold]{{ 7*7 }} $x$"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *(name for name, _ in attributes)}

    def handle_data(self, text):
        self.text += text


@pytest.fixture(scope="module")
def result(spark, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    rows = [
        {
            f"f{MARKUP}": i % 7 or None,
            "g": f"s{MARKUP}",
            "a": ["b", f"a{MARKUP}"][i % 2],
            "r": i % 2 + i % 5,
            f"m{MARKUP}": i % 3,
            "p": 0.5,
        }
        for i in range(600)
    ]
    logs = {"state": "f*", "action": "a", "reward": "r", "propensity": "p", "metrics": f"m{MARKUP}"}
    return pipeline.run(
        {
            "name": "report",
            "output": folder / "out",
            "logs": {"path": str(write_lines(folder / "logs.jsonl", rows)), **logs},
            "train": {"workers": 0, "steps": 50, "candidates": [{"name": f"c{MARKUP}", "algorithm": "dqn"}]},
            "evaluate": {"segment": "g"},
            "promote": {"guardrails": {f"m{MARKUP}": {"max": 5}}},
        }
    )


def test_the_report_is_self_contained_and_names_stay_text(result, capsys):
    with open(result["report"], encoding="utf-8") as file:  # noqa: PTH123
        page = Page(file.read())
    assert not page.tags & {"script", "img", "link", "src", "href"}
    assert all(f"{role}{MARKUP}" in page.text for role in "fsamc")
    sections = [
        "Promoted",
        "Gain over",
        "Estimates by",
        "Guardrails",
        "Gain by g",
        "How the actions",
        "Support in",
        "Learning curves",
        "Data quality",
    ]
    assert sorted(sections, key=page.text.index) == sections
    print_summary(result)
    assert f"c{MARKUP}" in capsys.readouterr().out


def test_the_report_opens_in_chromium(result, tmp_path):
    page = in_chromium(f"file://{result['report']}", tmp_path / "report.png")
    assert "<title>report: Promoted</title>" in page
    assert interval(result["policies"][0]["gain"], signed=True) in Page(page).text


@pytest.mark.parametrize(
    ("estimate", "text"),
    [
        ((0.003189, 0.00171, 0.0049), "0.00319 (0.00171 to 0.00490)"),
        ((-1452.3, -1455.1, -1449.9), "-1,452.3 (-1,455.1 to -1,449.9)"),
        ((0, 0, 0), "0 (0 to 0)"),
    ],
)
def test_intervals_show_the_digits_that_differ(estimate, text):
    assert interval(dict(zip(("value", "low", "high"), estimate, strict=True))) == text
