"""Every method and source against plain transformers, on tiny random models."""

import pytest
import torch

from faithsum_fast import FaithsumError, Summarizer
from faithsum_fast.methods.table import GUIDED
from faithsum_fast.reference.formulas import lasso_scores
from faithsum_fast.reference.methods import Reference, attention_implementation, best
from faithsum_fast.reference.tuned import TunedReference
from faithsum_fast.text.sentences import split_sentences
from tests.support import ADAPTED_FAMILIES, DOCUMENTS, OWN_FAMILIES, assert_agrees, tiny_model

ENDS = [2, *range(300, 340)]  # so that some passes stop early


def compare(model, tokenizer, methods, source="attention", documents=DOCUMENTS, **options):
    options = {"max_new_tokens": 10} | options
    summarizer, reference = Summarizer(model, tokenizer), Reference(model, tokenizer, **options)
    drafts = [reference.draft(document, source) if set(methods) & set(GUIDED) else None for document in documents]
    for method in methods:
        results = list(summarizer.summarize(documents, method, attribution=source, **{"style": "brief"} | options))
        for document, draft, result in zip(documents, drafts, results, strict=True):
            assert_agrees(result, reference.summarize(document, method, source, draft), source)
    return results


@pytest.mark.parametrize("family", [*OWN_FAMILIES, *ADAPTED_FAMILIES])
def test_each_family(tokenizer, family):
    methods = ["plain", "cad", "dola", "attribution", "attribution-cd"]
    compare(tiny_model(family), tokenizer, methods, documents=DOCUMENTS[:3], dola_layers=[0, 1])


@pytest.mark.parametrize("source", ["attention", "contextcite", "contextcite-cached"])
def test_each_guided_method_with_each_source(llama, tokenizer, source):
    compare(llama, tokenizer, GUIDED, source, DOCUMENTS[1:3])


def test_cached_ablations_under_a_window(tokenizer):
    compare(tiny_model("mistral"), tokenizer, ["attribution"], "contextcite-cached", DOCUMENTS[3:])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"alpha": -0.5, "alpha_floor": 0.0},
        {"alpha": 2.0, "alpha_floor": 0.6, "key_sentences": 50},
        {"repetition_penalty": 1.5, "max_new_tokens": 30},
        {"min_new_tokens": 6},
        {"max_new_tokens": 1},
        {"attention_layers": "last", "key_sentences": 1},
    ],
    ids=str,
)
def test_options(tokenizer, options):
    compare(tiny_model("llama", eos_token_id=ENDS), tokenizer, ["plain", "cad", "adacad", "attribution-cd"], **options)


@pytest.mark.parametrize(("layers", "tied"), [("low", False), ("low", True), ("high", False), ([1, 6, 99], True)])
def test_dola(tokenizer, layers, tied):
    model = tiny_model("llama", num_hidden_layers=12, tie_word_embeddings=tied)
    compare(model, tokenizer, ["dola"], dola_layers=layers, repetition_penalty=1.2)


def test_a_stop_is_told_from_a_cut(tokenizer):
    results = compare(tiny_model("llama", eos_token_id=ENDS), tokenizer, ["plain"], documents=[*DOCUMENTS, *"abcdef"])
    assert {result.finish_reason for result in results} == {"stop", "length"}
    for result in results:
        assert (result.finish_reason == "stop") == (result.token_ids[-1] in ENDS)
        assert (result.finish_reason == "length") == any("cut at the limit of 10" in note for note in result.warnings)


def test_a_tokenizer_with_no_template_gets_the_bare_prompt(llama, tokenizer, monkeypatch):
    monkeypatch.setattr(tokenizer, "chat_template", None)
    compare(llama, tokenizer, ["attribution-cd"])


@pytest.mark.parametrize("method", GUIDED)
def test_generative_quotes_guide_each_method(llama, tokenizer, monkeypatch, method):
    document = DOCUMENTS[1]
    quotes = [document[slice(*split_sentences(document)[3])], "Nothing like this was said."]
    # A random model lists nothing, so its listing is replaced.
    monkeypatch.setattr("faithsum_fast.attribution.generative.NEW_TOKENS", 2)
    monkeypatch.setattr("faithsum_fast.attribution.generative.parse", lambda *_: (quotes, "Its own summary."))
    result = Summarizer(llama, tokenizer).summarize(
        document, method, attribution="generative", style="brief", max_new_tokens=8
    )
    assert result.token_ids == Reference(llama, tokenizer, max_new_tokens=8).guided(document, method, quotes).tokens
    assert result.quotes == [{"text": quotes[0], "source": 3}, {"text": quotes[1], "source": None}]
    assert (result.key_sentences, result.scores, result.draft) == ([3], [0, 0, 0, 1, 0, 0, 0], "Its own summary.")


def test_generative_with_no_list_is_plain_and_says_so(llama, tokenizer, monkeypatch):
    monkeypatch.setattr("faithsum_fast.attribution.generative.NEW_TOKENS", 2)
    summarizer = Summarizer(llama, tokenizer)
    result = summarizer.summarize(DOCUMENTS[0], attribution="generative", max_new_tokens=8)
    assert result.token_ids == summarizer.summarize(DOCUMENTS[0], "plain", max_new_tokens=8).token_ids
    assert "listed no key sentences" in result.warnings[0]


@pytest.mark.parametrize(
    ("method", "penalty"), [("cad", 1.2), ("dola", 1.2), ("attribution-cd", 1.2), ("attribution", 1.0)]
)
def test_the_papers_preset(llama, tokenizer, method, penalty):
    result = Summarizer(llama, tokenizer).summarize(DOCUMENTS[0], method, preset="paper", max_new_tokens=30)
    reference = Reference(llama, tokenizer, length="", repetition_penalty=penalty, max_new_tokens=30)
    assert_agrees(result, reference.summarize(DOCUMENTS[0], method))
    assert (result.settings["style"], result.settings["repetition_penalty"]) == ("cnndm", penalty)


def test_prompts_are_shown_as_rendered(llama, tokenizer):
    result = Summarizer(llama, tokenizer).summarize(
        "A {doc}.", "cad", style="xsum", show_prompts=True, max_new_tokens=1
    )
    wrap = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n".format
    assert result.prompts == {
        "positive": wrap("Summarise the document below in one sentence:\nA {doc}."),
        "negative": wrap("Summarise the document below in one sentence.\nSummary:"),
    }


SUMMARY = "A crane fell in Mecca. Many people were hurt."


def test_cite_by_attention(llama, tokenizer):
    reference, document = Reference(llama, tokenizer), DOCUMENTS[1]
    prompt, reply = reference.encode(reference.base(document)), tokenizer(SUMMARY).input_ids
    with attention_implementation(llama, "eager"):
        layers = llama(torch.cat([prompt, torch.tensor([reply])], 1), output_attentions=True).attentions
    rows, first = torch.stack(layers).mean((0, 1, 2))[prompt.shape[1] :], len(tokenizer(SUMMARY[:22]).input_ids)
    result = Summarizer(llama, tokenizer).cite(document, SUMMARY, attribution="attention", style="brief")
    assert result.scores == pytest.approx(reference.sentence_scores(document, rows), rel=1e-4)
    assert [{"span": each["span"], "sources": each["sources"]} for each in result.citations] == [
        {"span": [0, 22], "sources": best(reference.sentence_scores(document, rows[:first]), 3)},
        {"span": [23, 45], "sources": best(reference.sentence_scores(document, rows[first:]), 3)},
    ]


@pytest.mark.parametrize("source", ["contextcite", "contextcite-cached"])
def test_cite_by_ablation(llama, tokenizer, source):
    masks, log_odds = Reference(llama, tokenizer).ablate(DOCUMENTS[1], tokenizer(SUMMARY).input_ids, source)
    result = Summarizer(llama, tokenizer).cite(DOCUMENTS[1], SUMMARY, attribution=source, style="brief")
    assert result.scores == pytest.approx(lasso_scores(masks, log_odds), abs=1e-3)
    first = len(tokenizer(SUMMARY[:22]).input_ids)
    assert result.citations[1]["sources"] == best(lasso_scores(masks, log_odds[:, first:]), 3)


def test_cite_needs_a_summary_and_a_source_that_reads_one(llama, tokenizer):
    with pytest.raises(FaithsumError, match="no `summary`"):
        Summarizer(llama, tokenizer).cite("Some text.", " ")
    with pytest.raises(FaithsumError, match="generative"):
        Summarizer(llama, tokenizer).cite("Some text.", "Text.", attribution="generative")


def test_the_tuned_reference_does_the_references_work(tokenizer):
    model = tiny_model("llama", eos_token_id=ENDS)
    options = {"max_new_tokens": 10, "min_new_tokens": 2}
    for document, tuned in zip(
        DOCUMENTS, TunedReference(model, tokenizer, **options).summarize_all(DOCUMENTS), strict=True
    ):
        usual = Reference(model, tokenizer, **options).summarize(document, "attribution-cd")
        assert (tuned.tokens, tuned.scores) == (usual.tokens, pytest.approx(usual.scores, rel=1e-4))
