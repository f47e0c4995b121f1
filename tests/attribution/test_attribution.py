from dataclasses import replace

import numpy as np
import pytest
import torch

from faithsum_fast import FaithsumError
from faithsum_fast.attribution import contextcite, generative
from faithsum_fast.engine.sampler import log_odds
from faithsum_fast.methods.dola import candidate_layers
from tests.support import prepare


def test_worked_example_of_contextcite():
    masks = contextcite.ablation_masks(4)
    assert masks[:3].astype(int).tolist() == [[1, 1, 1, 1], [0, 1, 0, 0], [0, 0, 1, 0]]
    assert masks.sum(0).tolist() == [31, 34, 32, 28]
    weights, bias = contextcite.fit(masks, 3.0 * masks[:, 0] + masks[:, 2] - 5, tokens=10)
    assert [*weights, bias] == pytest.approx([2.835833, 0, 0.835912, 0, -4.838437], abs=1e-5)

    logits = torch.tensor([[2.0, 1, 0], [0, 3, 0]])
    odds = log_odds(lambda rows: logits[rows], [0, 1], [0, 1], logit_rows=1)
    assert odds.tolist() == pytest.approx([0.686738, 2.306853], abs=1e-5)
    assert contextcite.span_log_odds(odds[None].numpy()) == pytest.approx([0.426337], abs=1e-5)


def test_a_certain_response_has_finite_log_odds():
    assert contextcite.span_log_odds(np.array([[40.0]], np.float32)) == pytest.approx([40])


@pytest.mark.parametrize(
    ("output", "quotes"),
    [
        ("Key Sentences:\n1. One.\n 2.Two.\n- Three.\n* Four.\nSummary: S", ["One.", "Two.", "Three."]),
        ("Key Sentences:\n1. a, 2. b, 3. c, 4. d\nSummary:\nS", ["a", "b", "c"]),
        ("1. It fell on May 2. It broke. 2. Many died.\nSummary: S", ["It fell on May 2. It broke.", "Many died."]),
        ("**Key Sentences:**\n1.\n2. Two.\nSummary: S", ["Two."]),
        ("Summary: S", []),
    ],
)
def test_parsing_a_listing(output, quotes):
    assert generative.parse(output, 3) == (quotes, "S")


def test_a_listing_with_no_summary_is_empty():
    assert generative.parse("1. One.\n2. Two.", 3) == ([], "")


def test_quotes_find_their_sentences():
    sentences = [
        "The crane fell.",
        "Officials said that the crane fell on Friday, in a storm.",
        "At least 107 people died.",
    ]
    expected = {
        "The crane fell.": 0,
        '"the crane fell"': 0,
        "the crane fell on Friday": 1,
        "At least 107 people have died.": 2,
        "At least 107 people died. More were hurt.": 2,
        "A storm brought down machinery.": None,
        "...": None,
    }
    assert {quote: generative.locate(quote, sentences) for quote in expected} == expected


def test_dola_candidates(llama):
    def layers(choice, blocks, tied):
        return candidate_layers(choice, replace(prepare(llama).config, layers=blocks, tied_embeddings=tied))

    assert layers("low", 32, False) == (0, 2, 4, 6, 8, 10, 12, 14)
    assert [layers("low", blocks, True) for blocks in (12, 4, 3, 2, 1)] == [(2, 4), (2,), (2,), (1,), (0,)]
    assert (layers("low", 80, False)[-1], layers("high", 80, False)[0], layers("high", 7, True)) == (18, 60, (3, 5))
    assert layers([1, 12, 3], 12, True) == (1, 3)
    for bad in ("middle", [12], [-1], 3):
        with pytest.raises(FaithsumError, match="dola_layers"):
            layers(bad, 12, True)
