"""Guesses a stream's next tokens from where its last ones stood before. A wrong guess costs time, nothing else."""

from collections.abc import Sequence

LONGEST_MATCH = 16
_BREAK = "\0"


def _chance(matched: int) -> float:
    """That a match of this many tokens goes on for one more."""
    matched = min(matched, LONGEST_MATCH)
    return matched / (matched + 2)


def _as_text(tokens: Sequence[int]) -> str:
    """A character for each token, so that Python's string search does the looking."""
    return "".join(chr(token + 1) for token in tokens)


def worthwhile_chance(rows: int, overhead_rows: int) -> float:
    """The chance above which one more row raises the useful rows per cost of a step.

    A step costs as much as its rows and `overhead_rows` more. So the fuller it is, the surer a guess must be.
    """
    return rows / (rows + overhead_rows)


class Lookup:
    def __init__(self, prompt: Sequence[int], likely: Sequence[int]) -> None:
        """`likely` is a continuation that the stream's own may resemble, such as a draft."""
        self._prompt, self._likely, self._text = prompt, likely, ""

    def guesses(self, tokens: Sequence[int], most: int, least_chance: float) -> list[int]:
        """What may follow `tokens`, which start with the prompt, as far as all of it has more than `least_chance`."""
        if least_chance >= _chance(LONGEST_MATCH):
            return []
        self._text = self._text or _as_text([*self._prompt, *self._likely]) + _BREAK
        text = self._text + _as_text(tokens[max(0, len(self._prompt) - LONGEST_MATCH) :])
        matched = end = 0
        while matched < LONGEST_MATCH and (start := text.rfind(text[-matched - 1 :], 0, len(text) - 1)) >= 0:
            matched += 1
            end = start + matched
        guesses: list[int] = []
        chance = 1.0
        for character in text[end : end + most].partition(_BREAK)[0]:
            chance *= _chance(matched + len(guesses))
            if chance <= least_chance:
                break
            guesses.append(ord(character) - 1)
        return guesses
