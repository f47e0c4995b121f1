"""The whole pipeline on each set of kernels."""

import pytest
import torch

from faithsum_fast import Summarizer
from faithsum_fast.prom import PromForConditionalGeneration
from faithsum_fast.reference.methods import Reference
from tests.support import DOCUMENTS, assert_agrees, tiny_bart, tiny_model


@pytest.mark.parametrize(
    ("family", "method", "options"),
    [
        ("llama", "attribution-cd", {}),
        ("mistral", "adacad", {"repetition_penalty": 1.2}),
        ("qwen3", "dola", {"dola_layers": [0, 1], "min_new_tokens": 2}),
    ],
    ids=["attribution-cd", "adacad", "dola"],
)
def test_tokens_are_the_references(device, tokenizer, family, method, options):
    model, documents = tiny_model(family, device=device), [DOCUMENTS[2] + " It is short. So is this.", "One. Two."]
    reference = Reference(model, tokenizer, max_new_tokens=5, **options)
    results = Summarizer(model, tokenizer).summarize(
        documents, method, attribution="attention", style="brief", max_new_tokens=5, **options
    )
    for document, result in zip(documents, results, strict=True):
        assert_agrees(result, reference.summarize(document, method))


def test_proms_beams_are_its_plain_forms(device, bart_tokenizer):
    model, text = PromForConditionalGeneration.from_bart(tiny_bart(device)), "One. Two. It is short."
    options = {"num_beams": 2, "max_new_tokens": 5, "min_new_tokens": 4}
    expected = model.generate(torch.tensor([[1, *bart_tokenizer(text).input_ids, 2]], device=device), **options)
    assert Summarizer(model, bart_tokenizer).summarize(text, **options).token_ids == expected[0, 1:].tolist()
