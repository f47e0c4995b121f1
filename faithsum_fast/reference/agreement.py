"""Whether a result agrees with the reference's."""

from collections.abc import Sequence
from itertools import zip_longest

import numpy as np

from faithsum_fast.reference.methods import Decoded
from faithsum_fast.results.summary import Summary

TIE = 1e-4
SCORE_TOLERANCE = {"attention": 1e-4, "contextcite": 1e-3, "contextcite-cached": 1e-3, "generative": 0.0}


def verdict(tokens: Sequence[int] | None, expected: Decoded) -> str:
    """`equal`, `different`, or `tie` if they part where the reference's best two scores are within TIE."""
    for step, (ours, theirs) in enumerate(zip_longest(tokens or (), expected.tokens)):
        if ours != theirs:
            return "tie" if None not in (ours, theirs) and expected.margins[step] <= TIE else "different"
    return "equal"


def score_error(result: Summary, expected: Decoded, source: str) -> float:
    """The largest error: relative for attention, and absolute for ContextCite, whose scores are often 0."""
    if expected.scores is None:
        return 0.0
    error = np.abs(np.subtract(result.scores or np.nan, expected.scores))
    return float((error / np.maximum(expected.scores, 1e-30) if source == "attention" else error).max())
