import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from faithsum_fast import Summarizer
from faithsum_fast.cli.evaluate import evaluate
from faithsum_fast.evaluation.scoring import Evaluator, Example, corpus_values
from tests.support import DOCUMENTS

ROW = {"document": "A storm closed the harbour. It reopened.", "summary": "A storm hit.", "reference": "A storm came."}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Evaluates the rows. Gives the command's result, and what it wrote."""
    monkeypatch.chdir(tmp_path)

    def run(rows, *arguments, start="", end="\n"):
        lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
        (tmp_path / "in.jsonl").write_bytes((start + "".join(line + end for line in lines)).encode())
        done = CliRunner().invoke(evaluate, ["in.jsonl", "-o", "out.json", *arguments], catch_exceptions=False)
        written = tmp_path / "out.json"
        return done, json.loads(written.read_text()) if written.exists() else None

    return run


def test_the_table_and_the_file(run):
    rows = [ROW | {"id": "a"}, {"sentences": ["One two.", "Three."], "summary": "", "reference": "One."}]
    done, report = run(rows, "--stem")
    scored = Evaluator(stem=True).score([Example(**ROW), Example("One two. Three.", "", "One.")])
    assert (done.exit_code, done.stderr) == (0, "")
    assert report == {
        "format": 1,
        "settings": {"metrics": ["rouge", "fragments", "novelty", "length"], "stem": True, "dtype": None},
        "models": {},
        "notes": [],
        "scored": 2,
        "failed": 0,
        "corpus": corpus_values(scored),
        "rows": [{"id": "a", "values": scored[0], "error": None}, {"id": 1, "values": scored[1], "error": None}],
    }
    lines = [line.split() for line in done.stdout.splitlines()]
    assert ["rouge1", "33.33"] in lines and ["words", "1.50"] in lines and "with stemming" in done.stdout
    assert run([rows[0], "", rows[1]], "--stem", "--overwrite", start="\ufeff", end="\r\n")[1] == report
    assert CliRunner().invoke(evaluate, ["--stem"], input="\n".join(map(json.dumps, rows))).stdout == done.stdout


def test_our_own_results(run, llama, tokenizer):
    summarizer, given = Summarizer(llama, tokenizer), {"document": DOCUMENTS[2], "summary": "Hundreds died."}
    inputs = [given, given | {"reference": "Many died."}, {"id": "bad", "document": ""}]
    results = list(summarizer.summarize(inputs, method="plain", max_new_tokens=8))
    cited = summarizer.cite(given, attribution="attention")
    rows = [result.to_dict() | {"summary": "Hundreds died."} for result in (*results[:2], cited)]
    done, report = run([*rows, results[2].to_dict(), rows[0] | {"format": 2}], "--metrics", "rouge")
    assert (done.exit_code, report["scored"], report["failed"]) == (1, 2, 3)
    assert [row["values"]["rouge1"] for row in report["rows"][:2]] == [100, 50]
    assert "no `reference`" in report["rows"][2]["error"]  # a cited summary is not its own reference
    assert "row bad: the row had already failed: the document is empty" in done.stderr
    assert "has format 2" in done.stderr and "2 scored, 3 failed" in done.stdout


def result(summary, **settings):
    return {"format": 1, "input": ROW, "summary": summary, "settings": settings}


@pytest.mark.parametrize(
    ("first", "second", "labels"),
    [
        (result("One.", method="plain"), result("One two.", method="cad", alpha=1), ["method plain", "method cad"]),
        (result("One.", method="cad", alpha=1), result("One two.", method="cad", alpha=2), ["alpha 1", "alpha 2"]),
        (ROW | {"summary": "One."}, ROW | {"summary": "One two."}, ["in.jsonl", "b.jsonl"]),
    ],
)
def test_two_systems_get_a_score_each(run, tmp_path, first, second, labels):
    (tmp_path / "b.jsonl").write_text(json.dumps(second))
    done, report = run(["{oops", first], "b.jsonl", "--metrics", "length")
    assert report["groups"] == [
        {"label": labels[n - 1], "rows": [n], "corpus": {"words": n, "sentence_count": 1}} for n in (1, 2)
    ]
    assert ["words", "1.00", "2.00"] in map(str.split, done.stdout.splitlines()) and f"(2) {labels[1]}" in done.stdout


def test_parts_of_one_corpus_are_pooled(run, tmp_path):
    (tmp_path / "b.jsonl").write_text(json.dumps(ROW | {"document": "Another."}))
    assert "groups" not in run([ROW], "b.jsonl", "--metrics", "length")[1]


def test_rouge_says_when_it_cannot_read_the_letters(run):
    russian = dict.fromkeys(ROW, "Мост закрыли на ремонт.")
    english = ROW | {"summary": "The storm shut a café and then the harbour for most of the day."}
    done, report = run([russian, english], "--metrics", "rouge")
    assert "means little for 1 of the 2 summaries" in report["notes"][0] and report["notes"][0] in done.stdout


def test_bad_rows_are_reported_and_left_out(run):
    bad = {
        "line 2: not valid JSON": "{oops",
        "has no `summary`": ROW | {"summary": None},
        "`reference` must be text, not list": ROW | {"reference": ["One.", "Two."]},
        "no `document` or `sentences`": {"summary": "One."},
        "`settings` are damaged": result("One.") | {"settings": None},
        "lone surrogate": ROW | {"summary": "\ud800"},
        "row \\x1b[2J: there is no `reference`, which is needed for rouge": ROW | {"id": "\x1b[2J", "reference": ""},
    }
    done, report = run([ROW, *bad.values()])
    assert (done.exit_code, report["corpus"]) == (1, report["rows"][0]["values"])
    assert all(message in line for message, line in zip(bad, done.stderr.splitlines(), strict=True))


def test_rows_without_references(run):
    rows = [ROW | {"reference": None}] * 3
    done, report = run(rows, "--metrics", "rouge, length")
    assert (done.exit_code, done.stdout, report) == (2, "", None)
    assert done.stderr == "Error: row 0 and 2 more: there is no `reference`, which is needed for rouge\n"
    done, report = run(rows)
    assert (done.exit_code, report["settings"]["metrics"]) == (0, ["fragments", "novelty", "length"])
    assert "Note: rouge is left out" in done.stdout


def test_the_output_names_the_models(run, model_folder):
    done, report = run([ROW], "--metrics", "copied,positions", "--copy-tokenizer", model_folder)
    assert report["models"] == {"copied": model_folder, "positions": model_folder}
    assert f"copied: {model_folder}" in done.stdout


def test_refusals_touch_no_file(run, tmp_path):
    (tmp_path / "out.json").write_text('"mine"')
    for rows, arguments, message in [
        ([ROW], [], "out.json exists"),
        ([ROW], ["--overwrite", "-o", "in.jsonl"], "is also an input"),
        ([ROW], ["--overwrite", "--metrics", "bleu"], "unknown metric 'bleu'"),
        ([ROW], ["--overwrite", "--metrics", ""], "at least one metric"),
        ([ROW], ["--overwrite", "--metrics", "summac", "--summac-model", str(tmp_path)], "cannot load the model"),
        ([], ["--overwrite"], "the input has no rows"),
    ]:
        done, report = run(rows, *arguments)
        assert (done.exit_code, report) == (2, "mine") and message in done.stderr


def test_help_waits_for_no_heavy_import():
    code = "import sys, faithsum_fast.cli.evaluate; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "click" in loaded and not {"torch", "transformers", "numpy", "nltk", "spacy", "openai"} & set(loaded)
