"""Scores a sentence by an entailment model that reads its likeliest evidence."""

import os
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from faithsum_fast.checking.classifier import PairClassifier
from faithsum_fast.checking.mentions import Mentions
from faithsum_fast.text.overlap import Overlap, ranked, words_of
from faithsum_fast.text.sentences import Document, Range, after_marker

EVIDENCE_SENTENCES = 4
CITED_SENTENCES = 2
CERTAIN = 0.98  # once a premise entails the claim with this probability, no other is read
SURE = 0.9  # a sentence with less support is repaired, since below this the checker often passes a false one
DOUBT = 4  # divides the odds of entailment, since the best of several premises overstates them
WRONG_NUMBER = 0.4  # scales the support of a sentence with a number that the document lacks, to under a half


class Claim(NamedTuple):
    """A summary's sentence, and the document that should support it."""

    text: str
    document: Document
    cited: Sequence[int] = ()  # the source sentences that it cites, best first

    @property
    def statement(self) -> str:
        return self.text[after_marker(self.text) :]


class Verdict(NamedTuple):
    support: float
    missing: list[Range]  # where the claim has a name or a number that the document lacks
    evidence: list[int]  # the source sentences of the longest premise, best first
    cut: bool  # whether the claim and its best sentence were too long for the model
    entailment: float = 0.0  # the model's highest probability, before DOUBT and WRONG_NUMBER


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


class Checker:
    """Owns an entailment model, and judges batches of claims with it. It keeps nothing about a document."""

    def __init__(self, classifier: PairClassifier) -> None:
        self._classifier, self._entailment = classifier, classifier.index_of("entail")
        self._is_common = lru_cache(4096)(lambda word: len(classifier.tokenizer.tokenize(f" {word}")) == 1)
        self.sizes = {"checker's weights": classifier.weight_bytes, "checker's batch": classifier.batch_bytes}
        self.deterministic = classifier.deterministic

    @classmethod
    def load(
        cls,
        name: str | os.PathLike[str],
        dtype: str | torch.dtype | None = None,
        device: Any = None,
        quantize: str | None = None,
    ) -> "Checker":
        return cls(PairClassifier.load(name, dtype, device, quantize))

    def verdicts(self, claims: Sequence[Claim], enough: float = CERTAIN) -> list[Verdict]:
        """Tries up to three premises a claim, since extra sentences can distract the model from an exact match."""
        sources = {key: _Source(each) for key, each in {id(c.document): c.document for c in claims}.items()}
        pairs, verdicts = [], []
        for claim in claims:
            source = sources[id(claim.document)]
            alike = source.evidence(claim._replace(cited=()))
            fitted = [self._fitted(source, own, claim) for own in (alike[:2], alike[:1], source.evidence(claim))]
            pairs.append([(source.premise(evidence), claim.statement) for evidence, _ in fitted])
            numbers, names = source.mentions.missing(claim.text, self._is_common)
            cut = any(cut for _, cut in fitted)
            verdicts.append(Verdict(WRONG_NUMBER if numbers else 1.0, sorted(numbers + names), fitted[-1][0], cut))
        best = self._entailments([own[0] for own in pairs])
        more = [(i, pair) for i, own in enumerate(pairs) if best[i] < enough for pair in own[1:] if pair != own[0]]
        for (index, _), entailment in zip(more, self._entailments([pair for _, pair in more]), strict=True):
            best[index] = max(best[index], entailment)
        return [
            each._replace(support=each.support * p / (p + DOUBT * (1 - p)), entailment=p)
            for each, p in zip(verdicts, best, strict=True)
        ]

    def _fitted(self, source: _Source, evidence: list[int], claim: Claim) -> tuple[list[int], bool]:
        """As much of the evidence as the model can read, and whether even its first sentence is too much."""
        model = self._classifier
        while (cut := model.length(source.premise(evidence), claim.statement) > model.most_tokens) and evidence[1:]:
            evidence = evidence[:-1]
        return evidence, cut

    def _entailments(self, pairs: Sequence[tuple[str, str]]) -> list[float]:
        return self._classifier.probabilities(pairs)[:, self._entailment].tolist()
