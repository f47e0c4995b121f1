"""The scripts that compare two checkouts. A stand-in checkout starts at once, where a real one imports torch."""

import pytest

from benchmarks.harness.checkouts import THIS_CHECKOUT
from benchmarks.speed import against_release, start_up

RELEASE = THIS_CHECKOUT / "tests/release/0.1.0"
STAND_IN = """
from types import SimpleNamespace

class Summarizer:
    from_pretrained = classmethod(lambda cls, model, dtype: cls())
    seen = set()

    def clear_cache(self):
        self.seen = set()

    def summarize(self, documents, method, **options):
        for text in documents:
            error = "cached" if text in self.seen else None
            yield SimpleNamespace(id=0, error=error, token_ids=[{token}], settings={settings})
            self.seen.add(text)
"""


def stand_in(folder, token="1", command="", settings=()):
    (package := folder / "faithsum_fast").mkdir(parents=True)
    (package / "__init__.py").write_text(STAND_IN.format(token=token, settings=settings))
    (package / "__main__.py").write_text(command)
    (package / "_C.any.so").touch()
    return folder


@pytest.mark.parametrize(
    ("token", "status", "row"), [("1", 0, "3 of 3 |  |"), ("'coins' not in text", 1, "2 of 3 | 2 |")]
)
def test_tokens_are_compared_and_every_round_starts_with_no_cache(tmp_path, monkeypatch, capsys, token, status, row):
    monkeypatch.setattr(against_release, "THIS_CHECKOUT", stand_in(tmp_path / "ours"))
    theirs = stand_in(tmp_path / "theirs", token)
    assert against_release.main([str(theirs), str(RELEASE / "stories.jsonl"), "--rounds", "2"]) == status
    table = capsys.readouterr().out
    assert f"| cad | {row}" in table and "\n| 32 | " in table and "\n| 1 | " in table


def test_punkt_is_asked_of_a_version_only_if_it_has_the_option(tmp_path, monkeypatch):
    ours = stand_in(tmp_path / "ours", "options.get('splitter') == 'punkt'", settings={"splitter": "sentencex"})
    monkeypatch.setattr(against_release, "THIS_CHECKOUT", ours)
    theirs = stand_in(tmp_path / "theirs", "'splitter' not in options")
    assert against_release.main([str(theirs), str(RELEASE / "stories.jsonl"), "--rounds", "0"]) == 0


def test_a_folder_with_no_build_is_refused(tmp_path, capsys):
    with pytest.raises(SystemExit):
        against_release.main([str(tmp_path), str(RELEASE / "stories.jsonl")])
    assert "not a checkout with a built extension" in capsys.readouterr().err


def test_start_up_reports_each_side_and_never_times_a_failure(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(start_up, "THIS_CHECKOUT", stand_in(tmp_path / "ours"))
    monkeypatch.setattr(start_up, "BASELINE", "pass")
    start_up.main(["--rounds", "1", "--against", str(stand_in(tmp_path / "theirs"))])
    rows = capsys.readouterr().out.splitlines()[2:]
    assert [row.split(" | ")[0] for row in rows] == ["| pass", "| ours", "| theirs"]
    with pytest.raises(SystemExit, match="no such model"):
        start_up.main(["--against", str(stand_in(tmp_path / "broken", command="raise SystemExit('no such model')"))])
