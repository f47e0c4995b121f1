"""Scores a sentence by entailment models that read its likeliest evidence, and by signs of a moved fact."""

import json
import math
import os
import re
from collections.abc import Sequence
from importlib.resources import files
from statistics import fmean
from typing import Any

import torch

from faithsum_fast.checking import moved
from faithsum_fast.checking.claims import Claim, Signals, Verdict
from faithsum_fast.checking.entailment import CERTAIN, entailment_verdicts
from faithsum_fast.checking.mentions import Mentions
from faithsum_fast.checking.numbers import numbers_in, spellings_in
from faithsum_fast.checking.premises import Premises
from faithsum_fast.checking.readers import Reader, Readers, load_reader, models_in
from faithsum_fast.text.sentences import Document

SURE = 0.9  # under the rule `entailment`, a false sentence often has less support than this, and seldom more
PREMISES = ((1, 0), (3, 0), (5, 2))  # the sentences in each, and how many of those are cited ones
WRONG_NUMBER = 0.25  # scales the support of a sentence with a number that the document lacks
WEIGHTS = files("faithsum_fast") / "data" / "support.json"  # benchmarks/quality/support_fit.py writes it


class _Source:
    """A document, indexed once for all its claims."""

    def __init__(self, document: Document) -> None:
        self.premises, self.mentions = Premises(document), Mentions(document.text)
        self._text, self._spellings = document.text.casefold(), spellings_in(document.text)

    def respelt(self, statement: str) -> str:
        """With the document's spelling of large numbers, and of a tokenised summary's "re - signed" and "£ 5"."""
        for number in reversed(numbers_in(statement)):
            before, own, after = (
                statement[: number.span[0]],
                statement[slice(*number.span)],
                statement[number.span[1] :],
            )
            if own.casefold() not in self._text and not after[:1].isalpha():
                statement = before + self._spellings.get(number.values, own) + after

        def closed(found: re.Match[str]) -> str:
            tight = found[0].replace(" ", "")
            return tight if (tight + found[1]).casefold() in self._text else found[0]

        return re.sub(r"(?:\b\w+ ?-|[$£€]) (?=(\w+))", closed, statement)


class Checker:
    """Owns the models, and judges batches of claims with them. It keeps nothing about a document."""

    def __init__(self, *readers: Reader) -> None:
        self._readers, self._weights = Readers(readers), json.loads(WEIGHTS.read_text("utf-8"))
        self.sizes = {
            "checker's weights": sum(reader.weight_bytes for reader in readers),
            "checker's batch": max(reader.batch_bytes for reader in readers),
        }
        self.deterministic = all(reader.deterministic for reader in readers)

    @classmethod
    def load(
        cls,
        name: str | os.PathLike[str],
        dtype: str | torch.dtype | None = None,
        device: Any = None,
        quantize: str | None = None,
    ) -> "Checker":
        return cls(*(load_reader(each, dtype, device, quantize) for each in models_in(name)))

    def verdicts(self, claims: Sequence[Claim]) -> list[Verdict]:
        """A claim is read against several premises, since one sentence may lack a part of it and five may distract."""
        sources = {key: _Source(each) for key, each in {id(c.document): c.document for c in claims}.items()}
        pairs, drafts = [], []
        for claim in claims:
            source = sources[id(claim.document)]
            statement, premises = source.respelt(claim.statement), source.premises
            chosen = [premises.evidence(statement, count, claim.cited[:cited]) for count, cited in PREMISES]
            fitted = [self._readers.fitted(premises.text, premises.with_context(own), statement) for own in chosen]
            pairs += [(premises.text(evidence), statement) for evidence, _ in fitted]
            drafts.append((claim, source, statement, chosen[-1], any(cut for _, cut in fitted)))
        log_odds, count = self._readers.log_odds(pairs), len(PREMISES)
        verdicts = [self._verdict(log_odds[n * count : (n + 1) * count], *each) for n, each in enumerate(drafts)]
        return _passing_marks(claims, verdicts)

    def entailment_verdicts(self, claims: Sequence[Claim], enough: float = CERTAIN) -> list[Verdict]:
        return _passing_marks(claims, entailment_verdicts(self._readers, claims, enough))

    def _verdict(
        self, log_odds: Sequence[float], claim: Claim, source: _Source, statement: str, evidence: list[int], cut: bool
    ) -> Verdict:
        signals = Signals(
            max(log_odds),
            fmean(log_odds),
            moved.other_speaker(source.premises, statement),
            moved.stray_number(source.premises, statement),
        )
        numbers, names = source.mentions.missing(claim.unmarked, self._readers.is_common)
        total = self._weights["bias"] + sum(self._weights[name] * value for name, value in signals._asdict().items())
        support = _logistic(total) * (WRONG_NUMBER if numbers else 1.0)
        return Verdict(support, sorted(numbers + names), evidence, cut, _logistic(signals.best), signals)


def _passing_marks(claims: Sequence[Claim], verdicts: Sequence[Verdict]) -> list[Verdict]:
    """Citation marks that were split off as a sentence assert nothing."""
    return [
        verdict._replace(support=1.0, entailment=1.0) if claim.is_only_marks else verdict
        for claim, verdict in zip(claims, verdicts, strict=True)
    ]


def _logistic(log_odds: float) -> float:
    return 1 / (1 + math.exp(-log_odds))
