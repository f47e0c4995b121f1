"""`faithsum compare` with summaries made elsewhere."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from faithsum_fast import Summarizer
from faithsum_fast.cli import main
from faithsum_fast.evaluation.comparison import bootstrap
from faithsum_fast.results.summary import Summary

ROWS = [
    {"id": 7, "document": "The bridge fell. Nobody was hurt.", "reference": "A bridge fell.", "theirs": "It fell."},
    {"id": 8, "document": "Prices rose. Wages did not.", "reference": "Prices rose.", "theirs": "Up. Not all. No."},
]
RIGHT = [{"id": row["id"], "summary": row["reference"]} for row in ROWS]


def write(name, rows):
    Path(name).write_text(rows if isinstance(rows, str) else "".join(json.dumps(row) + "\n" for row in rows), "utf-8")
    return name


def without(name, rows):
    return [{field: value for field, value in row.items() if field != name} for row in rows]


def results(rows):
    return [Summary(number, row, {}, row["reference"], [1]).to_dict() for number, row in enumerate(rows)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(bootstrap, "RESAMPLES", 10)


@pytest.fixture
def no_model(monkeypatch):
    monkeypatch.setattr(Summarizer, "from_pretrained", lambda *_: pytest.fail("a model was loaded"))


def compare(*arguments, rows=ROWS, metrics="rouge"):
    line = ["compare", write("in.jsonl", rows), "-o", "out", "--metrics", metrics, *arguments]
    done, table = CliRunner().invoke(main, line, catch_exceptions=False), Path("out/table.json")
    return done, json.loads(table.read_text()) if table.exists() else None


def values(report, measure="rouge1"):
    return {each["label"]: each["values"][measure]["value"] for each in report["variants"][:-1]}


def test_every_kind_of_file_is_matched(no_model):
    files = {
        "ids.jsonl": (RIGHT[::-1], "id"),
        "order.jsonl": (without("id", RIGHT), "order"),
        "table.csv": ("id,summary\n8,Prices rose.\n7,A bridge fell.\n", "id"),
        "column.csv": ("summary\nA bridge fell.\nPrices rose.\n", "order"),
        "results.jsonl": (results(ROWS[::-1]), "id"),
        "numbered.jsonl": (results(without("id", ROWS)), "order"),
    }
    done, report = compare(*(part for name, (rows, _) in files.items() for part in ("--outside", write(name, rows))))
    assert values(report) == {Path(name).stem: 100 for name in files}
    assert [each["outside"]["matched_by"] for each in report["variants"][:-1]] == [way for _, way in files.values()]
    assert (done.exit_code, report["baseline"], report["timing"]) == (0, "ids", None) and "Model" not in done.stdout


def test_a_changed_file_is_scored_again_and_may_hold_more_than_the_articles(no_model):
    assert values(compare("--outside", write("a.jsonl", RIGHT))[1]) == {"a": 100}
    write("a.jsonl", [RIGHT[0] | {"summary": "Nothing."}, RIGHT[1]])
    assert values(compare("--outside", "a.jsonl", "--articles", "1")[1]) == {"a": 0}


def test_a_column_stands_beside_a_model_without_a_time(model_folder):
    compare("--outside-column", "theirs")
    flags = f"--methods plain --model {model_folder} --max-new-tokens 2 --timed-articles 1"
    done, report = compare("--outside-column", "theirs", *flags.split(), metrics="length")
    assert (done.exit_code, report["baseline"], values(report, "sentence_count")["theirs"]) == (0, "plain", 2)
    assert [each["seconds_per_article"] is None for each in report["variants"]] == [False, True, True]


def test_a_column_may_be_added_to_the_data_or_changed(no_model):
    compare("--outside-column", "theirs")
    rows = [row | {"theirs": row["reference"], "new": "Nothing."} for row in ROWS]
    _, report = compare("--outside-column", "theirs", "--outside-column", "new", rows=rows)
    assert values(report) == {"theirs": 100, "new": 0}


def test_a_column_is_not_its_own_reference(no_model):
    done, _ = compare("--outside-column", "summary", rows=[{"document": "It fell.", "summary": "It fell."}])
    assert done.exit_code == 2 and "there is no `reference`" in done.stderr


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([RIGHT[0], {"id": 8, "summary": " "}], "the summary is empty"),
        ([results(ROWS)[0], Summary(8, ROWS[1], {}, error="no memory").to_dict()], "no memory"),
    ],
)
def test_a_failed_summary_leaves_its_article_out(no_model, rows, cause):
    done, report = compare("--outside", write("a.jsonl", rows))
    assert (done.exit_code, report["left_out"]) == (1, [{"id": 8, "error": f"a: {cause}"}])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (RIGHT[:1], "a.jsonl has no summary for id '8'"),
        ([*RIGHT, RIGHT[0]], "rows 0 and 2 of a.jsonl both have the id '7'"),
        ([*RIGHT, {"id": 9, "summary": "More."}], "has a summary for id '9', which the data lacks"),
        ([RIGHT[0], {"summary": "No id."}], "row 1 of a.jsonl has no id"),
        (without("id", RIGHT)[:1], "has 1 summaries for 2 rows"),
        (without("id", RIGHT * 2), "has 4 summaries for 2 rows"),
        (results(without("id", ROWS[::-1])), "the summary for row 0 is of another document"),
        (results([ROWS[0], ROWS[1] | {"document": "Else."}]), "the summary for id '8' is of another document"),
        (ROWS, "a.jsonl, row 0: there is no `summary`; its fields are: id, document"),
        ([{"summary": 3}], "`summary` must be text, not int"),
        ('{"summary": "Cut\n', "a.jsonl, line 1"),
        ("", "a.jsonl has no rows"),
    ],
)
def test_a_file_that_does_not_match_is_refused(no_model, rows, message):
    done, report = compare("--outside", write("a.jsonl", rows))
    assert (done.exit_code, report) == (2, None) and message in done.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--outside-column ours", "the data has no column `ours`"),
        ("--outside-column theirs --styles brief", "--styles would do nothing"),
        ("--outside lead-3=a.jsonl", "two rows of the table would be named 'lead-3'"),
        ("--outside b=missing.jsonl", "'missing.jsonl' does not exist"),
    ],
)
def test_bad_flags_are_refused(no_model, flags, message):
    write("a.jsonl", RIGHT)
    done, _ = compare(*flags.split())
    assert done.exit_code == 2 and message in done.stderr


@pytest.mark.parametrize(
    ("content", "ending"),
    [(b"id,output\n7,It fell.\n", "seem to be `id`, `output`"), (b"id,summary\n7,Caf\xe9.\n", "save it as UTF-8")],
)
def test_an_unreadable_table_gets_no_advice_that_is_for_the_data(no_model, content, ending):
    Path("a.csv").write_bytes(content)
    done, _ = compare("--outside", "a.csv")
    assert done.exit_code == 2 and done.stderr.strip().endswith(ending)


def test_a_name_stays_text(no_model):
    name, file = "<b>a|b</b> $\\x$ -->\x1b", write("a.jsonl", RIGHT)
    done, _ = compare("--outside", f"{name}={file}", "--outside", f"*{name}={file}")
    assert "| `<b>a\\|b</b> $\\x$ -->\\x1b` " in done.stdout
    assert "## Differences from `<b>a|b</b> $\\x$ -->\\x1b`" in done.stdout
    assert ElementTree.parse("out/chart.svg").getroot().tag.endswith("svg")
