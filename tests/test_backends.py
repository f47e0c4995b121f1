"""The whole pipeline on each set of kernels."""

import pytest

from benchmarks.reference import Reference
from faithsum_fast import Summarizer
from tests.support import DOCUMENTS, assert_agrees, tiny_model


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
    results = Summarizer(model, tokenizer).summarize(documents, method, max_new_tokens=5, **options)
    for document, result in zip(documents, results, strict=True):
        assert_agrees(result, reference.summarize(document, method))
