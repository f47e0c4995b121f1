"""Stored work goes on with its own settings, after defaults have changed and settings have been added."""

import json
from dataclasses import fields

import pytest
from click.testing import CliRunner

from faithsum_fast.attribution import heads
from faithsum_fast.cli import main
from faithsum_fast.corpus.resuming import WHEN_ABSENT
from faithsum_fast.evaluation.comparison import bootstrap
from faithsum_fast.methods.settings import Settings
from tests.support import DOCUMENTS, tiny_bart

ROWS = [{"body": text, "summary": text[:60]} for text in (DOCUMENTS[0], DOCUMENTS[2], DOCUMENTS[3])]
FIRST_RELEASE = """method attribution heads attention_layers style instruction key_sentences alpha alpha_floor
dola_layers repetition_penalty max_new_tokens min_new_tokens preset num_beams length_penalty no_repeat_ngram_size
early_stopping long citations check checker show_prompts"""
COMPARE = "compare in.jsonl --metrics length --timed-articles 0"


@pytest.fixture
def first(model_folder, tmp_path, monkeypatch):
    """The flags of a first run."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(bootstrap, "RESAMPLES", 10)
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return f"--model {model_folder} --dtype float32 --document-column body"


@pytest.fixture
def defaults(monkeypatch):
    def change(**values):
        now = zip(fields(Settings), Settings.__init__.__defaults__, strict=True)
        monkeypatch.setattr(Settings.__init__, "__defaults__", tuple(values.get(f.name, value) for f, value in now))

    change(max_new_tokens=4)
    return change


@pytest.fixture
def upgrade(defaults, monkeypatch):
    def run():
        defaults(method="cad", attribution="attention", style="xsum", instruction="Be brief:", key_sentences=1)
        defaults(max_new_tokens=7, repetition_penalty=1.5)
        monkeypatch.setattr(heads, "stored", lambda _: heads.Calibration("better", "", [[1, 1]], 0))

    return run


def faithsum(line, status=0):
    done = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert done.exit_code == status, done.stderr
    return done.stderr


def rows_in(path):
    """Without the scores, whose last digits depend on the batch."""
    return [json.loads(line) | {"scores": None} for line in path.read_bytes().splitlines()]


def cut(path):
    """Leaves one row, and returns all that there were."""
    whole = rows_in(path)
    path.write_bytes(path.read_bytes().splitlines(keepends=True)[0])
    return whole


@pytest.mark.parametrize("command", ["summarize", "summarize --no-citations", "summarize --preset paper", "cite"])
def test_a_file_resumes_with_its_own_settings(first, upgrade, tmp_path, command):
    faithsum(f"{command} in.jsonl -o out.jsonl {first}")
    whole = cut(tmp_path / "out.jsonl")
    upgrade()
    faithsum(f"{command.split()[0]} in.jsonl -o out.jsonl --resume")
    assert rows_in(tmp_path / "out.jsonl") == whole
    faithsum(f"{command} in.jsonl -o new.jsonl {first}")
    assert rows_in(tmp_path / "new.jsonl")[0]["settings"]["key_sentences"] == 1


def test_stored_settings_win_over_a_checkpoints_own(first, bart_tokenizer, tmp_path):
    for part in (tiny_bart(), bart_tokenizer):
        part.save_pretrained("bart")
    faithsum(f"summarize in.jsonl -o out.jsonl {first} --model bart --num-beams 3 --max-new-tokens 5")
    whole = cut(tmp_path / "out.jsonl")
    faithsum("summarize in.jsonl -o out.jsonl --resume")
    assert rows_in(tmp_path / "out.jsonl") == whole


def test_a_flag_that_differs_is_refused_even_at_its_default(first, tmp_path):
    faithsum(f"summarize in.jsonl -o out.jsonl {first} --no-citations")
    whole = cut(tmp_path / "out.jsonl")
    other = {"format": 1, "model": "m", "fingerprint": "0", "heads": [[1, 1]], "statements": 1}
    (tmp_path / "heads.json").write_text(json.dumps(other))
    for flags, message in [
        ("--citations", "citations was False and is now True"),
        ("--check", "check was False and is now True"),
        ("--preset paper", "preset was None and is now 'paper'"),
        ("--revision v2", "revision was None and is now 'v2'"),
        ("--document-column summary", "is now {'document': 'summary'}"),
        ("--heads heads.json", "is now [[1, 1]]"),
    ]:
        assert message in faithsum(f"summarize in.jsonl -o out.jsonl --resume {flags}", 2)
    assert rows_in(tmp_path / "out.jsonl") == whole[:1]


def test_a_setting_that_the_file_lacks_keeps_the_old_behaviour(first, upgrade, tmp_path, monkeypatch):
    faithsum(f"summarize in.jsonl -o out.jsonl {first}")
    whole = cut(path := tmp_path / "out.jsonl")
    path.write_text(path.read_text("utf-8").replace('"key_sentences": 3, ', ""), "utf-8")
    assert "key_sentences" not in rows_in(path)[0]["settings"]
    monkeypatch.setitem(WHEN_ABSENT, "key_sentences", 3)
    upgrade()
    assert "was 3 and is now 1" in faithsum("summarize in.jsonl -o out.jsonl --resume --key-sentences 1", 2)
    faithsum("summarize in.jsonl -o out.jsonl --resume")
    assert rows_in(path)[1:] == whole[1:]


def test_every_later_setting_says_what_its_absence_means():
    assert {each.name for each in fields(Settings)} <= {*FIRST_RELEASE.split(), *WHEN_ABSENT}


@pytest.mark.parametrize("preset", ["", "--preset paper-main"])
def test_a_comparison_resumes_and_grows_with_its_own_settings(first, upgrade, tmp_path, preset):
    both = "--methods attribution,attribution-cd --attributions heads"
    faithsum(f"{COMPARE} -o whole {first} {preset} {both}")
    faithsum(f"{COMPARE} -o out {first} {preset} --methods attribution --attributions heads --articles 1")
    upgrade()
    faithsum(f"{COMPARE} -o out {both}")
    for name in ("attribution_heads", "attribution-cd_heads_0.5"):
        assert rows_in(tmp_path / f"out/summaries/{name}.jsonl") == rows_in(tmp_path / f"whole/summaries/{name}.jsonl")
    assert (tmp_path / "out/comparison.json").read_text() == (tmp_path / "whole/comparison.json").read_text()
    assert "key_sentences was 3 and is now 1" in faithsum(f"{COMPARE} -o out {both} --key-sentences 1", 2)


@pytest.mark.parametrize(
    "command", ["summarize -o out.jsonl", f"{COMPARE} --methods plain -o out".replace("in.jsonl", "")]
)
def test_a_folder_goes_on_with_the_files_that_the_release_knew(model_folder, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(bootstrap, "RESAMPLES", 10)
    (tmp_path / "in").mkdir()
    for name in ("a.txt", "b.html", "c.txt"):
        (tmp_path / "in" / name).write_text(f"It fell in {name}. Many fled.")
    faithsum(f"{command} in --plain-files --splitter punkt --model {model_folder} --max-new-tokens 2")
    path = next(tmp_path.glob("out*/summaries/plain.jsonl"), tmp_path / "out.jsonl")
    rows = [json.loads(line) for line in path.read_bytes().splitlines()]
    assert [row["id"] for row in rows] == ["in/a.txt", "in/c.txt"]
    del rows[0]["settings"]["splitter"]
    path.write_text(json.dumps(rows[0]) + "\n")
    faithsum(f"{command} in" + " --resume" * command.startswith("summarize"))
    assert [row["id"] for row in rows_in(path)] == ["in/a.txt", "in/c.txt"]
