import json
from xml.etree import ElementTree

import numpy as np
import pytest
from click.testing import CliRunner

from faithsum_fast import Summarizer
from faithsum_fast.attribution import heads
from faithsum_fast.cli import main
from faithsum_fast.cli.compare import BORROWED
from faithsum_fast.evaluation.comparison import bootstrap, summaries
from faithsum_fast.evaluation.comparison.folder import Earlier, Log
from faithsum_fast.evaluation.comparison.scores import score
from faithsum_fast.evaluation.comparison.variants import Grid, Variant, located
from faithsum_fast.evaluation.scoring import METRICS, Example
from faithsum_fast.methods.settings import Settings
from tests.support import DOCUMENTS, recorded_steps, tiny_bart, tiny_model

ROWS = [{"document": text, "reference": text[:80]} for text in (DOCUMENTS[0], DOCUMENTS[2], DOCUMENTS[3])]
SMALL = ("--methods", "plain,attribution-cd", "--metrics", "rouge,length", "--timed-articles", "0")


@pytest.fixture
def compare(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(bootstrap, "RESAMPLES", 50)

    def run(*arguments, rows=ROWS, folder="out"):
        (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        options = ["-o", folder, "--dtype", "float32", "--max-new-tokens", "6"]
        options += [] if "--models" in arguments else ["--model", model_folder]
        done = CliRunner().invoke(main, ["compare", "in.jsonl", *options, *arguments], catch_exceptions=False)
        table = tmp_path / folder / "table.json"
        return done, json.loads(table.read_text()) if table.exists() else None

    return run


def test_the_grid_has_each_variants_own_summaries(compare, llama, tokenizer, tmp_path):
    grid = "--methods plain,cad,attribution --attributions heads,attention --alphas 0.5,2 --timed-articles 1"
    done, report = compare(*grid.split(), "--metrics", "length")
    labels = ["plain", "cad, α 0.5", "cad, α 2.0", "attribution, heads", "attribution, attention", "lead-3"]
    assert (done.exit_code, [each["label"] for each in report["variants"]]) == (0, labels)
    assert done.stdout == (tmp_path / "out/table.md").read_text("utf-8")
    assert ElementTree.parse(tmp_path / "out/chart.svg").getroot().tag.endswith("svg")
    for variant in report["variants"][:-1]:
        options = {name: variant[name] for name in ("method", "attribution", "alpha")}
        alone = list(Summarizer(llama, tokenizer).summarize(ROWS, max_new_tokens=6, **options))
        lines = (tmp_path / f"out/summaries/{variant['name']}.jsonl").read_bytes().splitlines()
        assert [json.loads(line)["token_ids"] for line in lines] == [each.token_ids for each in alone]
        assert variant["values"]["words"]["value"] == pytest.approx(np.mean([len(str(s).split()) for s in alone]))
        assert variant["seconds_per_article"] > 0


def token_ids(path):
    return [json.loads(line)["token_ids"] for line in path.read_bytes().splitlines()]


def test_a_dimension_is_added_to_the_work_that_is_there(compare, llama, tokenizer, tmp_path):
    _, first = compare(*SMALL, "--style", "brief")
    before = {path: path.read_bytes() for path in tmp_path.glob("out/summaries/*")}
    done, report = compare(*SMALL, "--styles", "xsum,brief")
    assert [(each["name"], each["label"]) for each in report["variants"]] == [
        ("plain_xsum", "plain, xsum"),
        ("attribution-cd_heads_0.5_xsum", "attribution-cd, heads, α 0.5, xsum"),
        ("plain", "plain, brief"),
        ("attribution-cd_heads_0.5", "attribution-cd, heads, α 0.5, brief"),
        ("lead-3", "lead-3"),
    ]
    assert "## Differences from plain, xsum" in done.stdout and "style `" not in done.stdout
    assert before == {path: path.read_bytes() for path in before}
    alone = Summarizer(llama, tokenizer).summarize(ROWS, max_new_tokens=6, style="xsum", method="attribution-cd")
    assert token_ids(tmp_path / "out/summaries/attribution-cd_heads_0.5_xsum.jsonl") == [s.token_ids for s in alone]
    with recorded_steps() as steps:
        done, one = compare(*SMALL, "--styles", "xsum")
        assert compare(*SMALL)[1] == first
    assert not steps and "style `xsum`" in done.stdout
    assert [one["variants"][0][field] for field in ("name", "label")] == ["plain_xsum", "plain"]


def test_models_and_quantisations_are_loaded_once_each_and_alone(
    compare, model_folder, tokenizer, tmp_path, monkeypatch
):
    for part in (tiny_model("llama", num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1), tokenizer):
        part.save_pretrained("my <b>")
    loaded, load = [], Summarizer.from_pretrained

    def loading(*arguments):
        assert all(each._source is None for each in loaded)
        loaded.append(load(*arguments))
        return loaded[-1]

    monkeypatch.setattr(Summarizer, "from_pretrained", loading)
    flags = ("--methods", "plain", "--metrics", "length", "--timed-articles", "1")
    compare(*flags, rows=ROWS[:1])
    monkeypatch.setattr(heads, "stored", lambda _: heads.Calibration("later", "", [[0, 1]], 0))
    lists = ("--models", f"{model_folder},my <b>", "--quantizations", "none,int8", "--baseline", "my <b>, int8")
    done, report = compare(*flags, *lists, rows=ROWS[:1])
    assert (done.exit_code, len(loaded), report["baseline"]) == (0, 4, "plain, my <b>, int8"), done.stderr
    assert "## Differences from `plain, my <b>, int8`" in done.stdout
    for variant in report["variants"][:-1]:
        row = json.loads((tmp_path / f"out/summaries/{variant['name']}.jsonl").read_bytes())
        alone = load(variant["model"], "float32", quantize=variant["quantize"])
        assert row["token_ids"] == alone.summarize(ROWS[0], "plain", max_new_tokens=6).token_ids
        assert row["settings"].get("quantize") == variant["quantize"]
        # The folder's model goes on with its stored heads, and the new one has its own.
        assert (row["settings"]["heads"] == [[0, 1]]) == (variant["model"] == "my <b>")
        assert variant["seconds_per_article"] > 0


def stored(tmp_path, variant):
    return json.loads((tmp_path / f"out/summaries/{variant['name']}.jsonl").read_bytes())


def test_own_prompts_run_as_in_summarize_and_an_edited_one_runs_again(compare, llama, tokenizer, tmp_path):
    texts = {
        "prompt": "{document}\nMind `this`: {key_sentences}",
        "negative_prompt": "{document}",
        "system": "Be true.",
    }
    flags = [part for name, text in texts.items() for part in (f"--{name.replace('_', '-')}s", f"*mine*={text}")]
    flags += ["--metrics", "length", "--timed-articles", "0"]
    done, report = compare(*flags, "--prompts", "short={document} In short:", rows=ROWS[:1])
    labels = [f"attribution-cd, heads, α 0.5, {name}" for name in (Settings.style, "*mine*")] + ["plain, short"]
    assert [each["label"] for each in report["variants"][:-1]] == labels and report["baseline"] == labels[0]
    assert "Prompt `*mine*`: " in done.stdout and "prompt `` {document} Mind `this`: {key_sentences} ``" in done.stdout
    alone = Summarizer(llama, tokenizer).summarize(ROWS[0], max_new_tokens=6, **texts)
    assert stored(tmp_path, report["variants"][1])["token_ids"] == alone.token_ids
    _, edited = compare(*flags, "--prompts", "short={document} Briefly:", rows=ROWS[:1])
    assert stored(tmp_path, edited["variants"][2])["settings"]["prompt"] == "{document} Briefly:"
    with recorded_steps() as steps:
        assert compare(*flags, "--prompts", "short={document} In short:", rows=ROWS[:1])[1] == report
    assert not steps


def test_a_prompt_gets_only_the_options_that_its_method_uses():
    prompts = {"a": {"prompt": "{document} {key_sentences}", "negative_prompt": "Sum up:"}}
    entries = Grid(["plain", "cad"], ["heads"], [0.5], prompts=prompts).entries({"model": "m", "style": "brief"})
    assert [(each.label, each.variant.negative_prompt) for each in entries] == [
        ("plain, brief", None),
        ("cad, α 0.5, brief", None),
        ("plain, heads, a", None),
        ("cad, heads, α 0.5, a", "Sum up:"),
    ]


def test_an_added_style_has_its_own_default_length(compare, model_folder, tmp_path):
    compare(*SMALL, "--methods", "plain", "--style", "brief", rows=ROWS[:1])
    mark = tmp_path / "out/comparison.json"
    mark.write_text(
        mark.read_text().replace('"max_new_tokens": 6', '"max_new_tokens": null')
    )  # as if 6 were the default
    earlier = Earlier.read(tmp_path / "out", {})
    for style, inherits in (("brief", True), ("prose", False)):
        variant = Variant("dola", style=style, model=located(model_folder))
        options = earlier.options_for(variant, {"method": "dola"})
        assert (options.settings.style, "max_new_tokens" in options.inherited) == (style, inherits)


def test_the_writing_flags_reach_every_variant_and_a_later_one(compare, tmp_path):
    flags = {"max_sentences": 2, "max_words": 30, "system": "Be true.", "temperature": 0.7, "top_p": 0.9, "seed": 3}
    given = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    compare(*SMALL, *given, "--bullets", rows=ROWS[:1])
    done, report = compare(*SMALL, "--methods", "plain", "--styles", "prose,brief", rows=ROWS[:1])
    assert done.exit_code == 0, done.stderr
    for variant in report["variants"][:-1]:
        assert (flags | {"bullets": True}).items() <= stored(tmp_path, variant)["settings"].items()
    assert {*BORROWED} <= {option.name for option in main.get_command(None, "compare").params}


def test_bart_joins_a_folder_as_it_runs_alone(compare, bart_tokenizer, model_folder, tmp_path):
    for part in (tiny_bart(), bart_tokenizer):
        part.save_pretrained("bart")
    compare(*SMALL, "--methods", "plain", rows=ROWS[:1])
    done, report = compare(*SMALL, "--methods", "plain", "--models", f"{model_folder},bart", rows=ROWS[:1])
    alone = Summarizer.from_pretrained("bart", "float32").summarize(ROWS[0], max_new_tokens=6)
    row = stored(tmp_path, report["variants"][1])
    assert (done.exit_code, row["token_ids"], row["settings"]) == (0, alone.token_ids, alone.settings)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--styles brief --style xsum", "--styles and --style cannot be given together"),
        ("--quantizations none,int3", "'int3' is not one of"),
        ("--prompts {document}", "write NAME=TEXT"),
        ("--prompts a={document} --prompts a=x{document}", "the name 'a' is given twice"),
        ("--prompts a={document} --prompts b={document}", "the prompts 'a' and 'b' are the same"),
        ("--styles xsum --prompts xsum={document}", "a prompt is named 'xsum', as a style is"),
        ("--prompts a=Summarise.", "a: the prompt has no {document}"),
        ("--question Who? --question Why?", "takes one --question"),
        ("--methods plain --baseline cad", "no row of the table matches --baseline 'cad'; the rows are: plain; lead-3"),
    ],
)
def test_bad_lists_are_refused_before_any_work(compare, tmp_path, flags, message):
    done, _ = compare(*flags.split())
    assert done.exit_code == 2 and message in done.stderr and not (tmp_path / "out").exists()


def test_a_stopped_run_resumes_to_the_unbroken_result(compare, tmp_path):
    _, whole = compare(*SMALL, folder="whole")
    compare(*SMALL, "--articles", "2")
    for name in ("summaries/plain.jsonl", "scores.jsonl"):  # as a kill leaves them
        path = tmp_path / "out" / name
        path.write_bytes(path.read_bytes()[:-20])
    assert compare(*SMALL)[1] == whole
    with recorded_steps() as steps:
        assert compare(*SMALL)[1] == whole
    assert not steps


def test_a_folder_is_never_mixed_or_taken_over(compare, tmp_path):
    _, first = compare(*SMALL)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").write_text("mine")
    for (done, report), message in [
        (compare(*SMALL, "--style", "xsum"), "is now 'xsum'): name another folder, or compare with them by --styles"),
        (compare(*SMALL, rows=ROWS[::-1]), "row 0 differs"),
        (compare(*SMALL, folder="mine"), "such as notes.txt"),
    ]:
        assert done.exit_code == 2 and message in done.stderr and report in (first, None)
    assert [path.name for path in (tmp_path / "mine").iterdir()] == ["notes.txt"]


def test_a_bad_row_is_left_out_of_every_figure(compare):
    _, clean = compare(*SMALL, rows=ROWS[:2], folder="clean")
    done, report = compare(*SMALL, rows=[ROWS[0], {"document": ""}, {"document": "No reference."}, ROWS[1]])
    assert (done.exit_code, [each["id"] for each in report["left_out"]]) == (1, [1, 2])
    assert report["variants"] == clean["variants"]


@pytest.mark.parametrize(("preset", "count"), [("paper-main", 5), ("paper-ablation", 16)])
def test_presets_lay_out_the_papers_tables(compare, monkeypatch, preset, count):
    monkeypatch.setattr("faithsum_fast.attribution.generative.NEW_TOKENS", 4)
    monkeypatch.setattr(summaries, "LEAD_SENTENCES", 1)
    rows = [{"document": "It fell. Many died.", "reference": "It fell."}]
    done, report = compare("--preset", preset, "--metrics", "rouge", "--timed-articles", "0", rows=rows)
    assert (done.exit_code, len(report["variants"]), report["settings"]["style"]) == (0, count + 1, "cnndm")
    assert report["variants"][-1]["values"]["rouge1"]["value"] == 100


def test_the_users_text_stays_text_in_the_notes(compare):
    rows = [{"document": "Мост закрыли. Ремонт займёт месяц.", "reference": "Мост закрыли."}]
    done, _ = compare(*SMALL, "--instruction", "Say `less` and ``more``", rows=rows)
    assert "instruction ``` Say `less` and ``more`` ```" in done.stdout and "rouge reads only a-z" in done.stdout


def test_scores_of_an_older_edition_of_a_metric_are_not_reused(tmp_path, monkeypatch):
    log, articles = Log(tmp_path / "scores.jsonl"), {0: [Example("It fell.", "It fell.")]}
    log.add([{"metric": "fragments", "model": None}, articles[0][0]], values={"density": 9})
    assert score(log, "fragments", {}, articles) == {0: [{"density": 9}]}
    monkeypatch.setitem(METRICS, "fragments", METRICS["fragments"]._replace(edition=2))
    assert score(log, "fragments", {}, articles)[0][0]["density"] == 2


def test_intervals_are_paired():
    base = np.random.default_rng(0).normal(50, 10, 400)
    scored = [[{"x": float(value)} for value in values] for values in (base, base + 1)]
    (values, _), (_, differences) = bootstrap.estimates(scored, 0)
    assert values["x"]["high"] - values["x"]["low"] == pytest.approx(2 * 1.96 * base.std() / 20, rel=0.1)
    assert differences["x"] == pytest.approx({"value": 1, "low": 1, "high": 1})
