"""A summary's sentences, each with what is known about it, as the terminal and the page show them."""

from collections.abc import Sequence
from dataclasses import dataclass

from faithsum_fast.results.summary import SUPPORTED, Summary

UNSURE = 0.3, 0.7  # from the first of these to the second, the checker is wrong too often to give a verdict
NO_SOURCES = "no source sentence found"


@dataclass(frozen=True)
class Claim:
    span: Sequence[int]
    sources: Sequence[int] = ()
    support: float | None = None
    missing: Sequence[Sequence[int]] = ()
    cited: bool = False  # whether sources were looked for

    @property
    def kind(self) -> str:
        if self.support is None:
            return "unchecked"
        return "unsupported" if self.support < UNSURE[0] else "unsure" if self.support < UNSURE[1] else "supported"

    @property
    def flagged(self) -> bool:
        return self.kind == "unsupported" or bool(self.missing)

    @property
    def verdict(self) -> str:
        if self.support is None:
            return "not checked"
        above = (cut - 0.01 for cut in (*UNSURE, SUPPORTED) if self.support < cut)  # never rounded up to a threshold
        return f"{self.kind} {min([self.support, *above]):.2f}"


def claims_of(result: Summary) -> list[Claim]:
    """They cover the whole summary: text that no citation spans is a claim with no sources."""
    summary, claims, done = str(result), [], 0
    for citation in result.citations or ():
        start, end = citation["span"]
        if summary[done:start].strip():
            claims.append(Claim((done, start)))
        missing = citation.get("missing") or ()
        claims.append(Claim((start, end), citation["sources"], citation.get("support"), missing, cited=True))
        done = end
    return [*claims, Claim((done, len(summary)))] if summary[done:].strip() else claims
