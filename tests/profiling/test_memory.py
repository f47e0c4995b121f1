"""The budget, running out of memory, and `faithsum profile`."""

import json

import pytest
import torch
from click.testing import CliRunner
from transformers import AutoConfig, AutoTokenizer

from faithsum_fast import Summarizer
from faithsum_fast.cli import main
from faithsum_fast.engine.replay import Recordings
from faithsum_fast.kvcache import budget
from faithsum_fast.methods.tasks import SUMMARIZE
from faithsum_fast.models.sizes import model_config_of, weight_bytes
from faithsum_fast.options import Options
from faithsum_fast.profiling.estimate import Estimator
from faithsum_fast.profiling.plan import OURS, REFERENCE, Plan
from faithsum_fast.profiling.point import measure
from faithsum_fast.profiling.random_models import TINY
from faithsum_fast.profiling.report import as_markdown
from faithsum_fast.summarizer import prepare_method
from tests.support import DOCUMENTS, opening, recorded_steps, tiny_model


def faithsum(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), input="Text.", catch_exceptions=False)


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "4096"}),
        ("4:memory:/outside\n3:cpu:/", {"memory/memory.limit_in_bytes": "4096"}),
    ],
)
def test_the_containers_limit_is_the_default(tmp_path, monkeypatch, line, files):
    for name, text in (files | {"own": line}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(budget, "CGROUPS", tmp_path)
    monkeypatch.setattr(budget, "OWN_CGROUPS", tmp_path / "own")
    assert budget.host_memory() == 4096


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_sizes_from_a_config_are_the_loaded_models(tokenizer, tmp_path, family):
    model = tiny_model(family, hidden_size=256, intermediate_size=512)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    consumed, options = Summarizer.from_pretrained(tmp_path, "float32", "cpu"), {"max_new_tokens": 4}
    loaded = prepare_method(consumed, Options.parse(SUMMARIZE, {})).engine.model
    assert model_config_of(model.config) == loaded.config
    assert weight_bytes(model.config, torch.float32, False) == (pytest.approx(loaded.weight_bytes, rel=0.01), 0)
    expected = Summarizer(model, AutoTokenizer.from_pretrained(tmp_path)).summarize(DOCUMENTS[0], **options)
    assert consumed.summarize(DOCUMENTS[0], **options).scores == expected.scores


def test_what_cannot_fit_is_refused_before_any_work(model_folder, llama, tokenizer, monkeypatch):
    done = faithsum("summarize", "--model", model_folder, "--memory", "100MiB", "--device", "cpu")
    assert done.exit_code == 2 and "no room for the model" in done.stderr and "Python and torch" in done.stderr
    summarizer, options = Summarizer(llama, tokenizer), {"max_new_tokens": 8, "show_prompts": True}
    draft = len(tokenizer(summarizer.summarize(DOCUMENTS[1], "plain", **options).prompts["positive"]).input_ids)
    monkeypatch.setattr(budget.Footprint, "cache_tokens", lambda *_: draft + 20)  # the second pass needs more
    with recorded_steps() as steps:
        (result,) = summarizer.summarize([DOCUMENTS[1]], "attribution-cd", **options)
    assert "raise `memory`" in result.error and not steps


def test_documents_survive_a_device_that_runs_out(tokenizer, monkeypatch, caplog):
    summarizer = Summarizer(tiny_model("llama", device="cuda" if torch.cuda.is_available() else "cpu"), tokenizer)
    texts, forward = [*DOCUMENTS, opening(4, 22), *DOCUMENTS], Recordings.forward
    expected = [result.token_ids for result in summarizer.summarize(texts, max_new_tokens=4, style="brief")]

    def limited(self, step):
        if len(step.tokens) > 300 or step.positions.max() > 1000:
            torch.empty(2**60, dtype=torch.uint8, device=step.keys[0].device)
        return forward(self, step)

    monkeypatch.setattr(Recordings, "forward", limited)
    results = list(summarizer.summarize(texts, max_new_tokens=4, style="brief"))
    assert "ran out of memory on this input alone" in results.pop(4).error and "Going on with a batch" in caplog.text
    assert [result.token_ids for result in results] == expected[:4] + expected[5:]


def test_an_estimate_needs_no_weights_and_no_gpu(tmp_path):
    command = [
        "profile",
        "--config",
        "llama-3.1-8b",
        "--lengths",
        "1k,8k,32k,128k",
        "--no-reference",
        "--device",
        "cuda",
    ]
    done = faithsum(*command, "--estimate", "--memory", "24GiB", "-o", tmp_path)
    report = json.loads((tmp_path / "profile.json").read_text())
    short, *_, longest = report["points"]
    assert [point["outcome"] for point in report["points"]] == ["fits"] * 3 + ["does not fit"]
    assert short["components"]["weights"] == 2 * 8_030_261_248 and longest["components"]["cache"] > 128_000 * 2**17
    assert longest["peak_bytes"] < 40 * 2**30 and 32_000 < min(report["longest"].values()) < 128_000
    assert done.stdout.startswith("Estimated, not measured") and {p["kind"] for p in report["points"]} == {"estimate"}
    assert "add --overwrite" in faithsum(*command, "--estimate", "-o", tmp_path).stderr


def test_a_model_whose_text_config_is_nested(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        "gemma3", text_config=TINY, vision_config=vision | {"image_size": 28, "patch_size": 14}, mm_tokens_per_image=4
    )
    config.save_pretrained(tmp_path)
    plan = Plan(str(tmp_path), True, "float32", "cpu", "attention", 2, None, "")
    assert Estimator(plan).components("plain", 1000)["cache"] == pytest.approx(1050 * 512, rel=0.1)
    assert [measure(plan, side, "plain", 50, None)["outcome"] for side in (OURS, REFERENCE)] == ["done", "done"]


def test_a_reference_that_runs_out_is_a_point(tmp_path):
    tiny_model("llama", max_position_embeddings=20_000).config.save_pretrained(tmp_path)
    options = (
        "--method attribution-cd --lengths 12k,13k,30k --new-tokens 2 --memory 1500MiB --device cpu --dtype float32"
    )
    done = faithsum("profile", "--config", tmp_path / "config.json", *options.split(), "-o", tmp_path)
    report = json.loads((tmp_path / "profile.json").read_text())
    outcomes = ["done", "done", "past the context", "out of memory", "not tried", "past the context"]
    assert (done.exit_code, [point["outcome"] for point in report["points"]]) == (0, outcomes)
    ours = report["points"][0]
    assert {"loading", "draft prefill", "draft decoding", "summary decoding"} <= set(ours["phases"])
    assert sum(ours["components"].values()) == pytest.approx(ours["peak_bytes"], rel=0.01)
    assert ours["components"]["cache"] == pytest.approx(12_000 * 512, rel=0.1)
    assert done.stdout == as_markdown(report) + "\n" and (tmp_path / "profile.svg").stat().st_size
