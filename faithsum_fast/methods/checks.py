"""Checks a summary's sentences against its document, inside a recipe."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from faithsum_fast.checking.claims import Claim, Verdict
from faithsum_fast.checking.support import SURE
from faithsum_fast.engine.requests import Call, Recipe
from faithsum_fast.methods.settings import Settings
from faithsum_fast.results.claims import UNSURE
from faithsum_fast.results.summary import Summary
from faithsum_fast.text.sentences import Document

if TYPE_CHECKING:
    from faithsum_fast.methods.base import MethodContext, Sentence


class Checks:
    """The checker's part of a recipe. It keeps nothing about a document."""

    def __init__(self, settings: Settings, context: "MethodContext") -> None:
        self._checker, self._rule = context.checker, settings.checking
        self.sure = SURE if self._rule == "entailment" else UNSURE[1]  # `verified` repairs a sentence with less

    def verdicts(
        self, document: Document, sentences: Sequence["Sentence"], known: dict[str, Verdict]
    ) -> Recipe[list[Verdict]]:
        """One for each sentence. `known` caches them by text, so that no sentence is checked twice."""
        assert self._checker is not None
        if new := {each.text: Claim(each.text, document, each.sources) for each in sentences if each.text not in known}:
            judge = self._checker.entailment_verdicts if self._rule == "entailment" else self._checker.verdicts
            (verdicts,) = yield [Call(judge, list(new.values()))]
            known.update(zip(new, verdicts, strict=True))
        return [known[each.text] for each in sentences]

    def annotate(
        self, document: Document, result: Summary, sentences: Sequence["Sentence"], known: dict[str, Verdict]
    ) -> Recipe[None]:
        """Adds each sentence's verdict to its citation."""
        verdicts = yield from self.verdicts(document, sentences, known)
        citations = result.citations or []
        for number, (citation, sentence, verdict) in enumerate(zip(citations, sentences, verdicts, strict=True)):
            missing = [[sentence.start + first, sentence.start + last] for first, last in verdict.missing]
            citation.update(support=verdict.support, missing=missing)
            if verdict.cut:
                result.warnings.append(f"sentence {number + 1} and its evidence were cut to fit the checker")
