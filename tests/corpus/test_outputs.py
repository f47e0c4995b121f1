"""No run destroys an input or another run's output."""

import json
import sys

import pytest
from click.testing import CliRunner

from faithsum_fast.cli import main
from faithsum_fast.corpus import distributed
from faithsum_fast.corpus.workers import RunSpec
from faithsum_fast.evaluation.scoring import Evaluator

ROW = json.dumps({"document": "A storm came. Ferries stopped.", "summary": "A storm.", "n": 1e999}) + "\n"


@pytest.fixture
def summarize(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.jsonl").write_text(ROW)
    return f"summarize --model {model_folder} --method plain --max-new-tokens 2".split()


def faithsum(*arguments, **options):
    return CliRunner().invoke(main, arguments, catch_exceptions=False, **options)


def before(monkeypatch, owner, name, action):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: (action(), original(*arguments))[1])


@pytest.mark.parametrize("flag", ["-o", "--html"])
def test_a_file_that_another_run_wrote_while_this_one_loaded_is_kept(summarize, tmp_path, monkeypatch, flag):
    before(monkeypatch, RunSpec, "load", lambda: (tmp_path / "out").write_text("theirs"))
    done = faithsum(*summarize, "in.jsonl", flag, "out")
    assert (done.exit_code, (tmp_path / "out").read_text()) == (2, "theirs") and "after this run began" in done.stderr


def test_so_is_one_that_was_written_during_scoring(summarize, tmp_path, monkeypatch):
    before(monkeypatch, Evaluator, "attempt", lambda: (tmp_path / "out").write_text("theirs"))
    done = faithsum("evaluate", "in.jsonl", "--metrics", "length", "-o", "out")
    assert (done.exit_code, (tmp_path / "out").read_text()) == (2, "theirs") and "words" in done.stdout


@pytest.mark.parametrize("command", [["summarize"], ["cite"], ["evaluate"], ["prom", "prepare"]], ids=" ".join)
def test_standard_input_may_not_be_the_output(summarize, tmp_path, monkeypatch, capsys, command):
    with (tmp_path / "in.jsonl").open() as redirected, pytest.raises(SystemExit, match="2"):
        monkeypatch.setattr(sys, "stdin", redirected)
        main([*command, "--input-format", "jsonl", "-o", "in.jsonl", "--overwrite"])
    assert (tmp_path / "in.jsonl").read_text() == ROW and "is also an input" in capsys.readouterr().err


def test_piped_json_lines_give_valid_rows_that_can_be_resumed(summarize, tmp_path):
    rows, output = ROW.replace("Infinity", "1e999") * 2, tmp_path / "out.jsonl"
    assert faithsum(*summarize, "-o", "out.jsonl", input=rows).exit_code == 0
    first, second = output.read_text().splitlines(keepends=True)
    assert json.loads(second, parse_constant=pytest.fail)["input"]["n"] is None
    output.write_text(first.replace('"n": null', '"n": Infinity'))  # as 0.1.0 wrote it
    assert "Going on after 1 rows" in faithsum(*summarize, "-o", "out.jsonl", "--resume", input=rows).stderr


def test_ctrl_c_while_loading(summarize, tmp_path, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    before(monkeypatch, RunSpec, "load", interrupt)
    before(monkeypatch, Evaluator, "attempt", interrupt)
    for command in (summarize, ["evaluate"]):
        assert faithsum(*command, "in.jsonl", "-o", "out").exit_code == 130 and not (tmp_path / "out").exists()


@pytest.mark.parametrize(("quota", "pinned", "cores"), [(3, 64, 3), (64, 2, 2)])
def test_a_local_ray_keeps_to_the_containers_quota(monkeypatch, quota, pinned, cores):
    utils = pytest.importorskip("ray._private.utils")
    monkeypatch.setattr(utils, "_get_docker_cpus", lambda: quota)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(pinned), raising=False)
    assert distributed.usable_cores() == cores
