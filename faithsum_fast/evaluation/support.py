"""Counts the sentences of a summary that the checker finds no support for."""

from collections.abc import Iterator, Sequence
from itertools import chain

from faithsum_fast.checking.claims import Claim
from faithsum_fast.checking.support import Checker
from faithsum_fast.evaluation.base import Example, Options, Scorer, Values
from faithsum_fast.results.summary import SUPPORTED
from faithsum_fast.text.sentences import PUNKT, Document


def load(options: Options) -> Scorer:
    checker = Checker.load(options.support_model, options.dtype, options.device)

    def score(examples: Sequence[Example]) -> Iterator[Values]:
        claims = [_claims(example) for example in examples]
        verdicts = iter(checker.entailment_verdicts(list(chain(*claims)), enough=SUPPORTED))
        for own in claims:
            # Bare entailment. `verified` optimises for the other signals of `support`, so they would flatter it.
            unsupported = sum(next(verdicts).entailment < SUPPORTED for _ in own)
            yield {"sentences": len(own), "unsupported_sentences": unsupported}

    return score


def _claims(example: Example) -> list[Claim]:
    """The claims carry no citations, so that summaries with and without them are judged alike."""
    document, summary = (Document.split(text, splitter=PUNKT) for text in (example.document, example.summary))
    return [Claim(sentence, document) for sentence in summary.sentences]
