"""How much a summary copies from its document, and from where."""

import re
from collections.abc import Callable, Hashable, Sequence
from functools import partial

from faithsum_fast.evaluation.base import Example, Options, Scorer, Values, ratio
from faithsum_fast.models.loading import load_tokenizer
from faithsum_fast.prom.examples import PREFIX, copy_labels
from faithsum_fast.prom.pairs import fragment_lengths
from faithsum_fast.text.sentences import split_sentences

NGRAM_SIZES = (1, 2, 3, 4)
POSITION_BINS = 20

Encode = Callable[[str], list[int]]


def load_fragments(_: Options) -> Scorer:
    return partial(map, _fragments)


def load_novelty(_: Options) -> Scorer:
    return partial(map, _novelty)


def load_length(_: Options) -> Scorer:
    return partial(map, _length)


def load_copied(options: Options) -> Scorer:
    return partial(map, partial(_copied, _encoder(options.copy_tokenizer)))


def load_positions(options: Options) -> Scorer:
    return partial(map, partial(_positions, _encoder(options.copy_tokenizer)))


def _length(example: Example) -> Values:
    return {"words": len(example.summary.split()), "sentence_count": len(split_sentences(example.summary))}


def _fragments(example: Example) -> Values:
    lengths, words = fragment_lengths(example.summary, example.document), len(example.summary.split())
    return {
        "coverage": 100 * ratio(sum(lengths), words),
        "density": ratio(sum(length * length for length in lengths), words),
        "copy_length": ratio(sum(lengths), len(lengths)),
        "compression": ratio(len(example.document.split()), words),
    }


def _novelty(example: Example) -> Values:
    document, summary = (re.findall(r"\w+", text.lower()) for text in (example.document, example.summary))
    values = {}
    for n in NGRAM_SIZES:
        written = _ngrams(summary, n)
        values[f"novel_{n}grams"] = 100 * ratio(len(written - _ngrams(document, n)), len(written))
    return values


def _copied(encode: Encode, example: Example) -> Values:
    """How well the n-grams that the summary takes from the document match those that the reference takes."""
    texts, values = [encode(text or "") for text in example], {}
    for n in NGRAM_SIZES:
        given, written, wanted = (_ngrams(tokens, n) for tokens in texts)
        written, wanted = written & given, wanted & given
        values[f"copied_{n}gram_f1"] = 100 * ratio(2 * len(written & wanted), len(written) + len(wanted))
    return values


def _positions(encode: Encode, example: Example) -> Values:
    """For each twentieth of the document, its tokens that are in a bigram of the summary."""
    labels, counts = copy_labels(encode(example.document), encode(example.summary), 2), [0] * POSITION_BINS
    for index, label in enumerate(labels):
        counts[POSITION_BINS * index // len(labels)] += label
    return {"position_counts": counts}


def _ngrams(tokens: Sequence[Hashable], n: int) -> set[tuple[Hashable, ...]]:
    return set(zip(*(tokens[start:] for start in range(n)), strict=False))


def _encoder(name: str) -> Encode:
    """Every word follows one space, so that it has the same tokens wherever it stands."""
    encode = partial(load_tokenizer(name).encode, add_special_tokens=False, split_special_tokens=True, verbose=False)
    return lambda text: encode("".join(PREFIX + word for word in text.split()))
