"""Makes pre-training pairs from raw text, by moving a passage's most extractive sentences to its summary."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

from faithsum_fast.ops.backend import native

SETS = ("natural", "chunked", "lead")  # the paper's, whose summaries are taken out of their documents
OPENING = "opening"
LEAST_SENTENCES, CHUNK_SENTENCES, LEAD_SENTENCES = 4, 8, 3
SUMMARY_SHARE = 0.25


def _numbered(*texts: str) -> list[list[int]]:
    """Each text's lower-cased words as numbers, the same word getting the same number."""
    numbers: dict[str, int] = {}
    return [[numbers.setdefault(word, len(numbers)) for word in text.lower().split()] for text in texts]


def fragment_lengths(summary: str, source: str) -> list[int]:
    return native.fragment_lengths(*_numbered(summary, source))


def _density(lengths: Sequence[int], words: int) -> float:
    return sum(length * length for length in lengths) / words if words else 0.0


def density(summary: str, source: str) -> float:
    """Extractive fragment density: the mean over the summary's words of the length of each one's fragment."""
    return _density(fragment_lengths(summary, source), len(summary.split()))


def select(sentences: Sequence[str]) -> set[int]:
    """The quarter of the sentences that are densest in the others; the earlier wins a tie."""
    words = _numbered(*sentences)
    lengths = native.fragment_lengths_in_rest(
        [word for each in words for word in each], list(accumulate(map(len, words)))
    )
    ranked = sorted(range(len(words)), key=lambda index: -_density(lengths[index], len(words[index])))
    return set(ranked[: int(SUMMARY_SHARE * len(words))])


def pairs_of(sentences: Sequence[str], sets: Sequence[str], least_density: float) -> Iterator[dict[str, str]]:
    """Rows of `document`, `reference` and `set` from one passage. A pair in two sets comes once."""
    seen = set()
    for name in sets:
        size = CHUNK_SENTENCES if name == "chunked" else max(1, len(sentences))
        for run in (sentences[start : start + size] for start in range(0, len(sentences), size)):
            if len(run) < LEAST_SENTENCES:
                continue
            moved = set(range(LEAD_SENTENCES)) if name == "lead" else select(run)
            summary = " ".join(sentence for index, sentence in enumerate(run) if index in moved)
            document = " ".join(sentence for index, sentence in enumerate(run) if index not in moved)
            if (document, summary) not in seen and density(summary, document) >= least_density:
                seen.add((document, summary))
                yield {"document": document, "reference": summary, "set": name}


def opening_of(sentences: Sequence[str]) -> dict[str, str] | None:
    """A pair that keeps its summary in its document: the lead of the passage's first chunk."""
    if len(sentences) < LEAST_SENTENCES:
        return None
    document, summary = (" ".join(sentences[:count]) for count in (CHUNK_SENTENCES, LEAD_SENTENCES))
    return {"document": document, "reference": summary, "set": OPENING}


def pairs_of_each(sets: Sequence[str], least_density: float, passages: Sequence[Any]) -> list[Any]:
    """For each passage its pairs and its opening. An error in place of a passage stays in its place."""
    return [
        each if isinstance(each, Exception) else (list(pairs_of(each, sets, least_density)), opening_of(each))
        for each in passages
    ]
