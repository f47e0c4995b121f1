"""Holds this commit to every pinned release: its answers, its stored files and its interface. Additions are allowed."""

import json
import shutil
from pathlib import Path

import pytest

from faithsum_fast import Summarizer
from faithsum_fast.profiling.report import as_markdown
from tests.release import probes
from tests.release.probes import differences, faithsum

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.json"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name, indirect=True)


def read(path):
    text = Path(path).read_text("utf-8")
    return [json.loads(line) for line in text.splitlines()] if str(path).endswith(".jsonl") else json.loads(text)


def name_of(case):
    shown = {name: value for name, value in case["options"].items() if name not in ("max_new_tokens", "checker")}
    return "-".join([case["model"], case["call"], *(f"{name}={value}" for name, value in shown.items())])


@pytest.fixture
def release(request, uncalibrated, tmp_path, monkeypatch):
    """Works in a copy of the release's folder, whose `assets` holds the user's calibrations."""
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    yield request.param
    # A model whose fingerprint had changed would have been calibrated again, under a new name.
    heads = "assets/faithsum_fast/heads/*"
    assert {path.name for path in tmp_path.glob(heads)} == {path.name for path in request.param.glob(heads)}


def rerun(name, more=""):
    line, status = read("commands.json")[name]
    done = faithsum(f"{line} {more}")
    assert done.exit_code == status, done.output


@pytest.mark.parametrize("way", ["loaded", "from_pretrained"])
@pytest.mark.parametrize(
    ("release", "case"),
    [pytest.param(r, c, id=f"{r.name}-{name_of(c)}") for r in RELEASES for c in read(r / "answers.jsonl")],
    indirect=["release"],
)
def test_answers_are_the_releases(release, case, way):
    if way == "loaded":
        summarizer = Summarizer(*probes.transformers_model(case["model"]))
    else:
        summarizer = Summarizer.from_pretrained(case["model"], dtype="float32", device="cpu")
    rows = [row for row in read("stories.jsonl") if row["id"] in {result["id"] for result in case["results"]}]
    # Today's names for the release's defaults. Its results say which style it took, if any.
    recorded = case["results"][0]["settings"]
    case = case | {"options": {"style": recorded.get("style"), "checking": "entailment"} | case["options"]}
    assert list(differences(case["results"], probes.answers(summarizer, case, rows))) == []


@each_release
@pytest.mark.parametrize(("command", "file"), [("summarize", ".jsonl"), ("cite", ".jsonl"), ("evaluate", ".json")])
def test_commands_write_what_they_did(release, command, file):
    rerun(command, "--overwrite" + " --style brief --checking entailment" * (command != "evaluate"))
    assert list(differences(read(release / (command + file)), read(command + file))) == []


@each_release
@pytest.mark.parametrize(("command", "begun"), [("summarize", "unfinished.jsonl"), ("cite", "cite.jsonl")])
def test_a_file_that_the_release_began_is_resumed(release, command, begun):
    output, stored = Path(f"{command}.jsonl"), Path(begun).read_bytes()
    output.write_bytes(stored)
    rerun(command, "--resume --html page.html")
    assert output.read_bytes().startswith(stored[: stored.rindex(b"\n")])
    assert list(differences(read(release / output), read(output))) == []
    assert "harbour" in Path("page.html").read_text("utf-8")


@each_release
def test_a_comparison_is_reopened_and_extended(release):
    def work():
        return {
            path: path.read_bytes() for path in [*Path("compare/summaries").iterdir(), Path("compare/scores.jsonl")]
        }

    mark = Path("compare/comparison.json")
    mark.write_text(mark.read_text("utf-8").replace("FOLDER", str(Path.cwd())), "utf-8")
    before, table = work(), read("compare/table.json")
    del table["hardware"]
    for variant in table["variants"]:
        del variant["seconds_per_article"]
    rerun("compare")
    assert work() == before and list(differences(table, read("compare/table.json"))) == []
    rerun("compare", "--articles 4")
    assert all(new.startswith(before[path]) and new != before[path] for path, new in work().items())


@each_release
def test_a_calibration_is_read_by_name_and_made_again(release, caplog):
    path, stored = next((p, read(p)) for p in Path("assets").rglob("heads/*.json") if read(p)["model"] == "llama")
    result = Summarizer.from_pretrained("llama", "bfloat16", "cpu").cite(read("stories.jsonl")[0], heads=path)
    assert result.settings["heads"] == stored["heads"] and "was made for" not in caplog.text
    assert faithsum("calibrate stories.jsonl --model llama --dtype float32 --device cpu -o again.json").exit_code == 0
    again = read("again.json")
    assert sorted(again.pop("heads")) == sorted(stored.pop("heads")) and list(differences(stored, again)) == []


def fields(value, where=""):
    """The path of every field in a JSON value."""
    if isinstance(value, dict):
        return {path for name, each in value.items() for path in (f"{where}.{name}", *fields(each, f"{where}.{name}"))}
    return {path for each in value for path in fields(each, where)} if isinstance(value, list) else set()


@each_release
def test_profiles_are_drawn_and_keep_their_fields(release):
    for kind in ("estimate", "profile"):
        assert "attribution-cd" in as_markdown(read(f"{kind}/profile.json"))
    rerun("estimate", "--overwrite")
    assert fields(read(release / "estimate/profile.json")) - fields(read("estimate/profile.json")) == set()


def positional(parameters):
    return [name for name, kind, _ in parameters if kind.startswith("POSITIONAL")]


@each_release
def test_public_names_keep_their_parameters(release):
    pinned, signatures = read("interface.json")["signatures"], probes.signatures()
    assert pinned.keys() - signatures.keys() == set()
    for name, old in pinned.items():
        new = signatures[name]
        assert positional(new)[: len(positional(old))] == positional(old), name
        old_kinds, new_kinds = ({k if k.startswith("VAR") else (n, k) for n, k, _ in each} for each in (old, new))
        assert old_kinds <= new_kinds, name
        assert {n for n, _, required in new if required} <= {n for n, _, required in old if required}, name


@each_release
def test_keywords_are_still_taken(release):
    summarizer = Summarizer(*probes.transformers_model("llama"))
    for call, keywords in read("interface.json")["keywords"].items():
        assert [name for name in (*keywords, "alhpa") if not probes.accepts(summarizer, call, name)] == ["alhpa"]


@each_release
def test_commands_keep_their_flags_and_choices(release):
    pinned, flags = read("interface.json")["flags"], probes.flags()
    assert pinned.keys() - flags.keys() == set()
    for command, old in pinned.items():
        new = flags[command]
        assert old.keys() - new.keys() == set(), command
        arguments = [name for name in old if not name.startswith("-")]
        assert [name for name in new if not name.startswith("-")][: len(arguments)] == arguments, command
        for flag, now in new.items():
            was = old.get(flag, now | {"required": False})
            assert now["values"] == was["values"] and now["required"] <= was["required"], (command, flag)
            assert [each for each in now["choices"] if each in was["choices"]] == was["choices"], (command, flag)
