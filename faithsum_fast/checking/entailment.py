"""The rule named `entailment`: the best of three readings of bare source sentences, with nothing fitted."""

from collections.abc import Sequence

from faithsum_fast.checking.claims import Claim, Verdict
from faithsum_fast.checking.mentions import Mentions
from faithsum_fast.checking.readers import Readers
from faithsum_fast.text.overlap import Overlap, ranked, words_of
from faithsum_fast.text.sentences import Document

EVIDENCE_SENTENCES = 4
CITED_SENTENCES = 2
CERTAIN = 0.98  # once a premise entails the claim with this probability, no other is read
DOUBT = 4  # divides the odds of entailment, since the best of several premises overstates them
WRONG_NUMBER = 0.4  # scales the support of a sentence with a number that the document lacks, to under a half


class _Source:
    """A document, indexed once for all its claims."""

    def __init__(self, document: Document) -> None:
        self.sentences = document.sentences
        self.overlap, self.mentions = Overlap(self.sentences), Mentions(document.text)

    def evidence(self, claim: Claim) -> list[int]:
        """The cited sentences, then those with most of the words that are still not covered, then the most alike."""
        chosen, words = list(claim.cited[:CITED_SENTENCES]), words_of(claim.statement)
        alike = self.overlap.scores(words)
        while len(chosen) < min(EVIDENCE_SENTENCES, len(self.sentences)):
            new = self.overlap.scores(words.difference(*(words_of(self.sentences[index]) for index in chosen)))
            gains = [gain + 0.25 * score for gain, score in zip(new, alike, strict=True)]
            chosen.append(next(index for index in ranked(gains) if index not in chosen))
        return chosen

    def premise(self, evidence: Sequence[int]) -> str:
        return " ".join(self.sentences[index] for index in sorted(evidence))


def entailment_verdicts(readers: Readers, claims: Sequence[Claim], enough: float) -> list[Verdict]:
    """Tries up to three premises a claim, since extra sentences can distract the model from an exact match."""
    sources = {key: _Source(each) for key, each in {id(c.document): c.document for c in claims}.items()}
    pairs, verdicts = [], []
    for claim in claims:
        source, statement = sources[id(claim.document)], claim.statement
        alike = source.evidence(claim._replace(cited=()))
        fitted = [
            readers.fitted(source.premise, own, statement) for own in (alike[:2], alike[:1], source.evidence(claim))
        ]
        pairs.append([(source.premise(evidence), statement) for evidence, _ in fitted])
        numbers, names = source.mentions.missing(claim.unmarked, readers.is_common)
        cut = any(cut for _, cut in fitted)
        verdicts.append(Verdict(WRONG_NUMBER if numbers else 1.0, sorted(numbers + names), fitted[-1][0], cut))
    best = readers.probabilities([own[0] for own in pairs])
    more = [(i, pair) for i, own in enumerate(pairs) if best[i] < enough for pair in own[1:] if pair != own[0]]
    for (index, _), entailment in zip(more, readers.probabilities([pair for _, pair in more]), strict=True):
        best[index] = max(best[index], entailment)
    return [
        each._replace(support=each.support * p / (p + DOUBT * (1 - p)), entailment=p)
        for each, p in zip(verdicts, best, strict=True)
    ]
