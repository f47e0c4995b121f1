"""Which source sentences a summary's sentence cites, given their scores, and whether it has any evidence at all."""

from collections.abc import Iterable, Sequence

from faithsum_fast.text.overlap import ranked
from faithsum_fast.text.stems import looks_english, share_in, stems_of

LEAST_SHARE = 0.2  # with calibrated heads, a source is cited only if its score is this share of the best one's
LEAST_ATTENTION = 0.2  # of the citing heads, on the whole document; docs/citations.md has the measurements
LEAST_FOREIGN_ATTENTION = 0.1  # the heads attend less where either side is in another language than English
LEAST_WORDS = 0.5  # the share of a sentence's words that makes its sources evidence, wherever the model looked


def cited(scores: Sequence[float], most: int, by_heads: bool) -> tuple[list[int], list[float]]:
    """The best sources, and each one's share of all the positive scores."""
    best, total = ranked(scores)[:most], sum(score for score in scores if score > 0)
    sources = [index for index in best if not by_heads or scores[index] > LEAST_SHARE * scores[best[0]]]
    return sources, [scores[index] / total if scores[index] > 0 else 0.0 for index in sources]


def has_evidence(sentence: str, sources: Iterable[str], attention: float) -> bool:
    """Either sign is enough: a translation shares no words, and some models' heads give any document little."""
    text = " ".join(sources)
    least = LEAST_ATTENTION if looks_english(sentence) and looks_english(text) else LEAST_FOREIGN_ATTENTION
    return attention >= least or share_in(stems_of(sentence), text) >= LEAST_WORDS
