"""`quantize=`, by every way in."""

import copy
import json
import pickle

import pytest
import torch
from click.testing import CliRunner
from transformers import LlamaConfig

from faithsum_fast import ContextCiter, FaithsumError, Summarizer, generate, pipeline
from faithsum_fast.calls.shared import engine_for
from faithsum_fast.checking.classifier import PairClassifier
from faithsum_fast.cli import main
from faithsum_fast.methods.table import METHODS
from faithsum_fast.models.pretrained import load_model
from faithsum_fast.models.sizes import weight_bytes
from faithsum_fast.ops.backend import TWIN, use_backend
from faithsum_fast.ops.products import QUANTIZATIONS
from faithsum_fast.ops.quantised import QuantisedLinear
from faithsum_fast.profiling.stand_ins import LLAMA_8B
from tests.checking.test_checking import PAIRS, classifier_parts
from tests.support import DOCUMENTS, tiny_bart, tiny_model

SHORT = {"max_new_tokens": 5}
each_kind = pytest.mark.parametrize("quantize", QUANTIZATIONS)


def first_logits(model, quantize):
    ids, options = torch.tensor([[1, 50, 60, 70, 80, 2]]), {"output_logits": True, "return_dict_in_generate": True}
    return generate(model, ids, max_new_tokens=1, num_beams=1, quantize=quantize, **options).logits[0]


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2", "gemma2", "bart"])
@pytest.mark.parametrize(("quantize", "least", "most"), [("int8", 1e-4, 0.1), ("int4", 2e-3, 0.7)])
def test_logits_are_near_the_exact_ones_and_equal_the_twins(family, quantize, least, most):
    model = tiny_bart() if family == "bart" else tiny_model(family)
    exact, rounded = first_logits(model, None), first_logits(model, quantize)
    assert least < (rounded - exact).norm() / exact.norm() < most
    with use_backend(TWIN):
        assert (first_logits(model, quantize) - rounded).norm() < 0.5 * (rounded - exact).norm()


def test_a_real_model_stays_close(smol):
    model, tokenizer = smol
    ids, options = tokenizer(DOCUMENTS[0], return_tensors="pt").input_ids, {"output_logits": True, "max_new_tokens": 1}
    exact, rounded = (
        generate(model, ids, quantize=each, return_dict_in_generate=True, **options).logits[0].log_softmax(-1)
        for each in (None, "int8")
    )
    assert 0 < (exact.exp() * (exact - rounded)).sum() < 0.03


@each_kind
def test_every_method_runs_alike_by_name_cached_and_on_a_loaded_model(model_folder, llama, tokenizer, quantize):
    first, cached = (Summarizer.from_pretrained(model_folder, "float32", "cpu", quantize=quantize) for _ in range(2))
    others = [
        cached,
        pickle.loads(pickle.dumps(cached)),
        copy.deepcopy(Summarizer(llama, tokenizer, quantize=quantize)),
    ]
    for method in set(METHODS) - {"verified"}:
        expected = first.summarize(DOCUMENTS[0], method, **SHORT)
        assert expected.settings["quantize"] == quantize
        for other in others:
            found = other.summarize(DOCUMENTS[0], method, **SHORT)
            assert (found.token_ids, found.scores) == (expected.token_ids, expected.scores)
    exact = Summarizer.from_pretrained(model_folder, "float32", "cpu").summarize(DOCUMENTS[0], **SHORT)
    assert "quantize" not in exact.settings and exact.scores != first.summarize(DOCUMENTS[0], **SHORT).scores


@pytest.mark.parametrize("tied", [False, True])
def test_the_size_from_the_config_is_the_loaded_models(tied, tokenizer, tmp_path):
    module, sizes = tiny_model("mistral", tie_word_embeddings=tied), []
    for part in (module, tokenizer):
        part.save_pretrained(tmp_path)
    for quantize in (None, *QUANTIZATIONS, *QUANTIZATIONS):  # the second time from the disk cache
        loaded = load_model(tmp_path, "bfloat16", "cpu", quantize=quantize).model
        assert weight_bytes(module.config, torch.bfloat16, False, quantize) == (loaded.weight_bytes, 0)
        assert loaded.tapeable and loaded.quantize == quantize
        sizes.append(loaded.weight_bytes)
    assert 0.6 * sizes[0] > sizes[1] > sizes[2]


def test_an_8b_model_takes_half_and_a_third():
    config = LlamaConfig(**LLAMA_8B)
    exact, eight, four = (weight_bytes(config, torch.bfloat16, True, each)[0] for each in (None, *QUANTIZATIONS))
    assert eight < 0.51 * exact and four < 0.35 * exact


@pytest.mark.parametrize("family", ["bart", "roberta"])
def test_the_checker(family, tmp_path, llama, tokenizer, monkeypatch):
    for part in classifier_parts(family):
        part.save_pretrained(tmp_path)
    exact, rounded = (
        PairClassifier.load(tmp_path, "float32", "cpu", each).probabilities(PAIRS) for each in (None, "int8")
    )
    assert 0 < abs(exact - rounded).max() < 0.1
    summarizer = Summarizer(llama, tokenizer, quantize="int8")
    monkeypatch.setattr(
        QuantisedLinear, "__init__", lambda *args, real=QuantisedLinear.__init__: made.append(real(*args))
    )
    made = []
    assert "support" in summarizer.summarize(DOCUMENTS[0], "verified", checker=tmp_path, **SHORT).citations[0] and made


def test_the_other_drop_ins(llama, tokenizer):
    def used(call):
        engine_for(llama, "int8").clear_cache()
        call()
        return engine_for(llama, "int8").scheduler.cache.slots.used > 0 == engine_for(llama).scheduler.cache.slots.used

    assert used(lambda: pipeline(model=llama, tokenizer=tokenizer, quantize="int8")(DOCUMENTS[0], max_length=3))
    citer = ContextCiter(
        llama, tokenizer, DOCUMENTS[0], "Why?", generate_kwargs=SHORT, num_ablations=4, quantize="int8"
    )
    assert used(citer.get_attributions)


def test_the_command_records_it_and_resumes_with_it(model_folder, tmp_path, monkeypatch):
    def faithsum(*arguments):
        return CliRunner().invoke(
            main, ["summarize", "in.jsonl", "-o", "out.jsonl", *arguments], catch_exceptions=False
        )

    monkeypatch.chdir(tmp_path)
    rows = [json.dumps({"document": text}) + "\n" for text in DOCUMENTS[:2]]
    (tmp_path / "in.jsonl").write_text(rows[0])
    assert faithsum("--model", model_folder, "--quantize", "int8", "--max-new-tokens", "3").exit_code == 0
    (tmp_path / "in.jsonl").write_text("".join(rows))
    assert faithsum("--resume").exit_code == 0
    written = map(json.loads, (tmp_path / "out.jsonl").read_bytes().splitlines())
    assert [row["settings"]["quantize"] for row in written] == ["int8"] * 2
    assert faithsum("--model", model_folder, "--max-new-tokens", "3", "--overwrite").exit_code == 0
    assert "quantize was None" in faithsum("--resume", "--quantize", "int8").stderr


def test_an_unknown_kind_is_refused(model_folder, llama, tokenizer):
    with pytest.raises(FaithsumError, match="unknown quantize 'int3'"):
        Summarizer.from_pretrained(model_folder, quantize="int3")
    with pytest.raises(FaithsumError, match="unknown quantize True"):
        Summarizer(llama, tokenizer, quantize=True)
