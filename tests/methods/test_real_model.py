"""On real weights. benchmarks/quality/agreement.py does the same on many articles."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from faithsum_fast import Summarizer, generate
from faithsum_fast.reference.methods import Reference
from tests.support import ARTICLES, SMOL, assert_agrees, opening


def test_methods_give_the_references_tokens(smol):
    summarizer, reference, document = Summarizer(*smol), Reference(*smol, max_new_tokens=12), opening(3, 5)
    draft = reference.draft(document)
    for method in ("plain", "cad", "adacad", "dola", "attribution", "attribution-cd"):
        result = summarizer.summarize(document, method, attribution="attention", style="brief", max_new_tokens=12)
        assert_agrees(result, reference.summarize(document, method, draft=draft))


def test_bfloat16_errs_at_most_twice_as_much_as_transformers(smol):
    exact, half = smol[0], AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.bfloat16)
    ids = Reference(*smol).encode(Reference(*smol).base(ARTICLES[2]))
    out = generate(half, ids, max_new_tokens=16, do_sample=False, return_dict_in_generate=True, output_logits=True)
    with torch.no_grad():
        expected, theirs = (m(out.sequences[:, :-1]).logits[0, ids.shape[1] - 1 :].float() for m in (exact, half))
    ours, theirs = (torch.cat(out.logits) - expected).abs(), (theirs - expected).abs()
    for name, error in (("ours", ours), ("transformers", theirs)):
        print(f"bf16 logit error, {name}: mean {error.mean():.3f}, most {error.max():.3f}")
    assert ours.mean() <= 2 * theirs.mean() and ours.max() <= 2 * theirs.max()


def test_a_cut_brief_summary_ends_on_a_whole_sentence(smol):
    result = Summarizer(*smol).summarize(ARTICLES[3], "plain", style="brief", max_new_tokens=70, min_new_tokens=70)
    generated = smol[1].decode(result.token_ids).strip()
    assert result.summary.endswith(".") and generated.startswith(result.summary) and generated != result.summary
    assert result.finish_reason == "length" and "unfinished last sentence was dropped" in result.warnings[0]


@pytest.mark.parametrize("source", ["heads", "contextcite", "contextcite-cached"])
def test_cite_finds_the_evidence(smol, source):
    document = "The mayor opened a library. A storm closed the harbour on Friday. Ticket prices rose by 4%."
    result = Summarizer(*smol).cite(
        document, "The harbour was closed by a storm. Prices rose by 4%.", attribution=source
    )
    assert [citation["sources"][0] for citation in result.citations] == [1, 2]
