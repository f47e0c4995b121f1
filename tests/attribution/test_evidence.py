"""A sentence with no evidence has no sources, and the others' sources have weights."""

import pytest

from faithsum_fast import Summarizer
from faithsum_fast.attribution.evidence import cited, has_evidence

DOCUMENT = (
    "The council closed the old harbour bridge on Monday after engineers found cracks in two of its piers. "
    "Repairs will cost four million pounds and take about a year. "
    "A free ferry will carry people across the river until the work is done. "
    "Shopkeepers on the south bank said that they feared losing half of their customers."
)
WITH_EVIDENCE = [
    "The bridge was closed because of cracks.",
    "Traders worry that business will suffer.",
    "Die Reparatur kostet vier Millionen Pfund.",
]
WITH_NONE = ["Mozart composed more than forty symphonies.", "I hope this helps!"]


def test_only_sentences_with_evidence_have_sources(smol):
    result = Summarizer(*smol).cite(DOCUMENT, " ".join(WITH_EVIDENCE + WITH_NONE))
    assert [citation["sources"][:1] for citation in result.citations] == [[0], [3], [1], [], []]
    assert all(len(citation["weights"]) == len(citation["sources"]) for citation in result.citations)


def test_shared_words_are_evidence_where_the_heads_give_little():
    sources = ["Engineers found cracks in the bridge."]
    assert has_evidence("An engineer saw that the bridge had cracked.", sources, 0.01)
    assert not has_evidence("The ferry is in the harbour.", sources, 0.01)
    assert not has_evidence("It is in the", sources, 0.01)


def test_another_language_on_either_side_needs_less_attention():
    english, german = "The crossing was shut.", "Die Brücke wurde gesperrt."
    assert has_evidence(german, [english], 0.15) and has_evidence(english, [german], 0.15)
    assert not has_evidence(english, ["The bridge is closed."], 0.15) and not has_evidence(german, [english], 0.05)


@pytest.mark.parametrize(
    ("scores", "by_heads", "sources", "weights"),
    [
        ([0.1, 0.3, 0.05, 0.05], True, [1, 0], [0.6, 0.2]),
        ([0.0, 0.0], True, [], []),
        ([-2.0, 3.0, 1.0], False, [1, 2, 0], [0.75, 0.25, 0.0]),  # ContextCite's can be negative
        ([0.0, -1.0], False, [0, 1], [0.0, 0.0]),
    ],
)
def test_weights_are_shares_of_the_positive_scores(scores, by_heads, sources, weights):
    assert cited(scores, 3, by_heads) == (sources, pytest.approx(weights))
