"""Logits that are not finite are an error for their row, and for no other."""

from copy import deepcopy

import pytest
import torch

from faithsum_fast import FaithsumError, Summarizer
from faithsum_fast.engine.requests import Generate, Rule, Score, Search, single
from tests.engine.test_engine import assert_no_leak
from tests.engine.test_speculation import RULES
from tests.support import DOCUMENTS, new_engine, prepare, run_on, tiny_model

BAD = 599  # a token whose embedding is infinite


@pytest.mark.parametrize("overlap", [False, True])
def test_the_other_rows_are_unharmed(llama, overlap):
    """They share a prefix with the rows that fail, and those compute it."""
    broken = deepcopy(llama)
    broken.get_input_embeddings().weight.data[BAD] = torch.inf
    good = [Generate([5, 6, 7 + n], 5, negative=[5] if r.alpha else None, rule=r) for n, r in enumerate(RULES.values())]
    bad = [Generate([5, 6, BAD, 7], 5, negative=[5] if rule.alpha else None, rule=rule) for rule in RULES.values()]
    bad += [Generate([5, 6], 5, negative=[BAD], rule=RULES["contrast"]), Score([5, 6], [BAD, 7])]
    bad += [Search(Generate([5, BAD], 5, beams=2))]
    sampling = {"rule": Rule(temperature=1.0, top_p=0.9), "logprobs": True}
    bad.insert(0, Generate([5, 6, BAD], 5, **sampling))
    good.append(Generate([5, 6, 7], 5, **sampling))
    engine = new_engine(prepare(broken), overlap=overlap, overhead_rows=0)
    quota = engine.quota()
    for batch in (bad[:7], bad[7:]):  # steps with a score or a beam search in them never run ahead
        handles = [engine.submit(single(request), quota) for request in (*batch, *good)]
        while engine.step():
            pass
        assert all("`--dtype`" in str(handle.exception(0)) for handle in handles[: len(batch)])
        expected = run_on(new_engine(prepare(llama)), map(single, good))
        assert [handle.result(0) for handle in handles[len(batch) :]] == expected
    assert_no_leak(engine)


def test_a_wrong_guess_that_overflows_is_no_error(llama):
    broken, request = deepcopy(llama), Generate([5, 6, 7], 5, draft_hint=[BAD] * 4)
    broken.get_input_embeddings().weight.data[BAD] = torch.inf
    found, expected = (run_on(new_engine(prepare(each)), [single(request)]) for each in (broken, llama))
    assert found == expected


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_float16_that_overflows(tokenizer, quantize):
    model = tiny_model("llama", torch.float16)
    weight = model.model.layers[0].mlp.down_proj.weight.data
    weight.copy_(weight.sign() * 60_000)
    summarizer = Summarizer(model, tokenizer, quantize)
    assert all("`--dtype`" in result.error for result in summarizer.summarize(DOCUMENTS[:2], max_new_tokens=3))
    with pytest.raises(FaithsumError, match="not finite"):
        summarizer.cite(DOCUMENTS[0], "A summary.")
