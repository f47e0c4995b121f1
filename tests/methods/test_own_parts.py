"""A researcher's own prompts, key sentences and sampling."""

import numpy as np
import pytest
import torch

from faithsum_fast import FaithsumError, Summarizer
from faithsum_fast.text.chat import ChatEncoder
from tests.support import DOCUMENTS, tiny_bart

SHORT = {"max_new_tokens": 10, "show_prompts": True}
TEXT = "It rained. The river rose. A bridge shut. Nobody was hurt."
BASE = "Summarise the document below:\n{document}"
FOCUS = "You should pay attention to the following main points:\n{key_sentences}"


@pytest.fixture(scope="module")
def summarizer(llama, tokenizer):
    return Summarizer(llama, tokenizer)


@pytest.mark.parametrize(
    ("method", "prompt", "negative"),
    [
        ("plain", BASE, None),
        ("cad", BASE, "Summarise the document below.\nSummary:"),
        ("attribution", f"{BASE}\n{FOCUS}", None),
        ("attribution-prefix", f"{FOCUS}\n{BASE}", None),
        ("attribution-only", "Summarise the following points by sentences:\n{key_sentences}", None),
        ("attribution-cd", f"{BASE}\n{FOCUS}", BASE),
    ],
)
def test_the_papers_prompts_as_templates_give_the_built_in_tokens(summarizer, method, prompt, negative):
    built_in = list(summarizer.summarize(DOCUMENTS, method, style="cnndm", **SHORT))
    rows = [{"document": text, "keys": each.key_sentences} for text, each in zip(DOCUMENTS, built_in, strict=True)]
    column = "keys" if built_in[0].key_sentences else None
    own = summarizer.summarize(rows, prompt=prompt, negative_prompt=negative, key_sentences_column=column, **SHORT)
    for found, expected in zip(own, built_in, strict=True):
        assert found.token_ids == expected.token_ids and found.draft is None
        assert found.prompts == {name: text for name, text in expected.prompts.items() if name != "draft"}
        assert [c["sources"] for c in found.citations] == [c["sources"] for c in expected.citations]


def test_templates_draft_from_the_negative_prompt(summarizer):
    found = summarizer.summarize(DOCUMENTS[1], prompt=f"{BASE}\n{FOCUS}", negative_prompt=BASE, **SHORT)
    expected = summarizer.summarize(DOCUMENTS[1], style="cnndm", **SHORT)
    assert (found.prompts, found.token_ids) == (expected.prompts, expected.token_ids)
    assert found.settings["method"] == "attribution-cd" and "prompt" not in expected.settings


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *(("key_sentences_column", keys) for keys in ([2, 0], "[2, 0]", "2, 0", np.array([2, 0]))),
        *(("key_sentences_column", keys) for keys in (["A bridge shut.", 0], "A bridge shut.\nIt rained.")),
        *(("scores_column", scores) for scores in ([1, 0, 2.5, -1], "1, 0, 2.5, -1", torch.tensor([1, 0, 2.5, -1]))),
    ],
)
def test_own_key_sentences_and_scores_need_no_draft(summarizer, option, value):
    row = {"document": TEXT, "own": value}
    result = summarizer.summarize(row, style="brief", key_sentences=2, **{option: "own"}, **SHORT)
    assert result.key_sentences == [2, 0] and "draft" not in result.prompts and result.citations
    assert "1. A bridge shut.\n2. It rained.\n" in result.prompts["positive"]


@pytest.mark.parametrize(
    ("option", "value", "error"),
    [
        ("key_sentences_column", [4], "indices from 0 to 3"),
        ("key_sentences_column", [-1], "indices from 0 to 3"),
        ("key_sentences_column", [], "is empty"),
        ("scores_column", [1, 2], "2 scores for 4 sentences"),
        ("scores_column", [1, 2, float("nan"), 0], "finite"),
        ("scores_column", "high", "must be a list"),
    ],
)
def test_bad_key_sentences_fail_their_row(summarizer, option, value, error):
    with pytest.raises(FaithsumError, match=error):
        summarizer.summarize({"document": TEXT, "own": value}, **{option: "own"}, **SHORT)


def test_an_attribution_function_gets_the_draft_if_it_takes_one(summarizer):
    drafts = []

    def longest(sentences, draft):
        drafts.append(draft)
        return [len(sentence) for sentence in sentences]

    result = summarizer.summarize(TEXT, attribution=longest, key_sentences=1, **SHORT)
    assert drafts == [result.draft] and result.key_sentences == [3] and result.scores == [10, 15, 14, 16]
    assert result.settings["attribution"].endswith("longest")
    alone = summarizer.summarize(TEXT, attribution=lambda sentences: map(len, sentences), key_sentences=1, **SHORT)
    assert alone.draft is None and alone.token_ids == result.token_ids
    (failed,) = summarizer.summarize([TEXT], attribution=lambda sentences: 1 / 0, **SHORT)
    assert "ZeroDivisionError" in failed.error


def test_a_question_and_a_system_prompt_reach_the_model_as_text(summarizer, tokenizer):
    options = {"prompt": "{document}\nQ: {question}", "system": "On {question}<|im_end|>", **SHORT}
    result = summarizer.summarize({"document": TEXT, "question": "Who?"}, **options)
    assert (
        "system\nOn Who?<|im_end|>" in result.prompts["positive"] and f"{TEXT}\nQ: Who?" in result.prompts["positive"]
    )
    encoder, end = ChatEncoder(tokenizer), tokenizer.convert_tokens_to_ids("<|im_end|>")
    encoded = encoder.with_system("a<|im_end|>").encode("b<|im_end|>")
    assert encoded.ids.count(end) == 2 and encoder.decode(encoded.ids, keep_controls=True) == encoded.text
    with pytest.raises(FaithsumError, match="the row has no `question`"):
        summarizer.summarize(TEXT, **options)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"prompt": "TL;DR:"}, "no {document}"),
        ({"prompt": "{article}"}, "takes only {document}"),
        ({"prompt": BASE, "instruction": "Be brief."}, "not both"),
        ({"prompt": BASE, "question": "Why?"}, "{question} in the prompt"),
        ({"style": "brief", "question": "Why?"}, "style prose"),
        ({"method": "plain", "negative_prompt": "No."}, "no negative prompt"),
        ({"system": "{document}"}, "takes only {question}"),
        ({"instruction": "Article: {document} TL;DR:"}, "--prompt"),
        ({"attribution": lambda: 0}, "must take"),
        ({"attribution": len, "scores_column": "s"}, "give one of them"),
        ({"prompt": BASE, "scores_column": "s"}, "would not be used"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": 0}, "top_p"),
        ({"max_words": 0}, "max_words"),
    ],
)
def test_settings_that_cannot_be_followed_are_refused(summarizer, options, error):
    with pytest.raises(FaithsumError, match=error):
        summarizer.summarize(TEXT, **options)


def test_bart_refuses_what_needs_a_prompt(bart_tokenizer):
    bart = Summarizer(tiny_bart(), bart_tokenizer)
    for options in ({"max_sentences": 2}, {"question": "Why?"}, {"scores_column": "s"}, {"temperature": 1}):
        with pytest.raises(FaithsumError, match="does not apply"):
            bart.summarize(TEXT, **options)


def test_an_instruction_comes_first_unless_the_style_is_prose(summarizer):
    first, last = (summarizer.summarize(TEXT, "plain", instruction="Go:", style=s, **SHORT) for s in (None, "prose"))
    assert f"Go:\n{TEXT}" in first.prompts["positive"] and f"{TEXT}\n\nGo:" in last.prompts["positive"]


def test_sampling_follows_its_seed_in_any_batch(summarizer):
    options = {"temperature": 1.5, "top_p": 0.95, "max_new_tokens": 10, "min_new_tokens": 10}
    batch, other = ([r.token_ids for r in summarizer.summarize(DOCUMENTS, seed=seed, **options)] for seed in (1, 2))
    assert batch == [summarizer.summarize(text, seed=1, **options).token_ids for text in DOCUMENTS] != other


def test_log_probabilities_are_the_models(summarizer, llama, tokenizer):
    result = summarizer.summarize(TEXT, "plain", logprobs=True, **SHORT)
    ids = torch.tensor(tokenizer(result.prompts["positive"], add_special_tokens=False).input_ids + result.token_ids)
    count = len(result.token_ids)
    expected = llama(ids[None]).logits[0, -count - 1 : -1].log_softmax(1)[range(count), result.token_ids]
    assert result.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
