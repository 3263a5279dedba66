"""Tests that benchmark results are saved, and that the docs' tables are generated from them."""

import pytest

from benchmarks import tables
from benchmarks.recording import Method, Recorder, ResultRow, read_rows, write_rows

METHOD = Method("python -m benchmarks.example", "two cores", commit="abc1234", note="One seed.")


@pytest.fixture
def render_table(tmp_path):
    """Returns a function that renders a declaration against two small results files."""
    scores = [
        ResultRow({"log": "shop", "model": "a"}, {"gain": 0.25, "gain_margin": 0.5}, METHOD),
        ResultRow({"log": "news", "model": "a"}, {"gain": -1}, METHOD),
        ResultRow({"log": "news", "model": "b"}, {"gain": None}, METHOD),
    ]
    write_rows(tmp_path / "scores.json", scores)
    write_rows(tmp_path / "logs.json", [ResultRow({"log": "news"}, {"title": "News"}, Method())])
    return lambda declaration: tables.render_table(declaration, tmp_path).splitlines()


@pytest.mark.parametrize("page", tables.list_pages(), ids=lambda page: page.name)
def test_documented_tables_equal_generated_tables(page):
    text = page.read_text(encoding="utf-8")
    assert text == tables.render_page(text), "Run `make docs`."
    assert len(tables.TABLE_PATTERN.findall(text)) == text.count("<!-- table")


def test_rendering_replaces_edited_figure():
    text = (tables.ROOT / "README.md").read_text(encoding="utf-8")
    edited_text = text.replace("| Grocery baskets | ", "| Grocery baskets | 9")
    assert edited_text != text
    assert tables.render_page(edited_text) == text


def test_table_has_joined_values_margins_empty_cells_and_method(render_table):
    assert render_table("scores logs\nLog | {title}\nGain | {gain:+.2f}") == [
        "| Log | Gain |",
        "|---|---|",
        "|  | +0.25 ± 0.50 |",
        "| News | -1.00 |",
        "| News |  |",
        "",
        "- `python -m benchmarks.example`, on two cores, at commit abc1234. One seed.",
    ]


@pytest.mark.parametrize("row_filter", ["model=a", "model!=b"])
def test_table_is_filtered_and_transposed(render_table, row_filter):
    lines = render_table(
        f"scores {row_filter} transposed no_method\nLog | {{log}}\nGain | {{gain}}"
    )
    assert lines == ["| Log | shop | news |", "|---|---|---|", "| Gain | 0.25 ± 0.5 | -1 |"]


def test_unknown_field_is_rejected(render_table):
    with pytest.raises(ValueError, match="gian"):
        render_table("scores\nGain | {gian}")


def test_saving_replaces_only_the_measured_case(tmp_path):
    path = tmp_path / "scores.json"
    stored_rows = [ResultRow({"log": log}, {"gain": 1}, METHOD) for log in ("shop", "news")]
    write_rows(path, stored_rows)

    recorder = Recorder(tmp_path, hardware="a GPU")
    recorder.record("scores", {"log": "shop"}, {"gain": 2})
    recorder.record("scores", {"log": "video"}, {"gain": 3})

    replaced, kept, appended = read_rows(path)
    assert kept == stored_rows[1]
    assert (replaced.case, replaced.values) == ({"log": "shop"}, {"gain": 2})
    assert (appended.case, appended.values) == ({"log": "video"}, {"gain": 3})
    assert replaced.method.hardware == "a GPU"
    assert replaced.method.command.startswith("python ")
    assert "keras" in replaced.method.software
