"""Chooses key sentences: from a draft's scores, or from what the user gives."""

import inspect
import json
import math
from collections.abc import Callable, Iterable, Sequence, Sized
from itertools import chain, zip_longest
from numbers import Integral, Real
from typing import Any, NamedTuple

from faithsum_fast.attribution.generative import locate
from faithsum_fast.errors import FaithsumError
from faithsum_fast.results.columns import field_of
from faithsum_fast.results.summary import Summary
from faithsum_fast.text.overlap import ranked

OWN_KEYS = ("key_sentences", "scores")  # the columns that choose key sentences


class Keys(NamedTuple):
    """The key sentences, in the order in which a prompt shows them."""

    points: Sequence[str]
    sources: Sequence[int | None]  # each one's index in the document
    draft: Sequence[int] = ()  # the tokens of the pass that found them


def has_own_keys(result: Summary) -> bool:
    return any(role in (result.settings.get("columns") or {}) for role in OWN_KEYS)


def given(result: Summary, role: str) -> Any:
    """The row's own `key_sentences` or `scores`, if their column was named."""
    columns = result.settings.get("columns") or {}
    if role not in columns:
        return None
    if (value := field_of(result.input, role, columns)) is None or (isinstance(value, Sized) and not len(value)):
        raise FaithsumError(f"the row's `{columns[role]}` is empty")
    return value


def covering(whole: Sequence[float], by_sentence: Sequence[Sequence[float]], count: int) -> list[int]:
    """The best source of each of the draft's sentences, then their second best, and so on. Best first.

    The highest scores for the whole draft are often three neighbours that all serve its longest sentence.
    """
    in_turn = chain(*zip_longest(*(ranked(scores)[:count] for scores in by_sentence)), ranked(whole))
    chosen = [index for index in dict.fromkeys(in_turn) if index is not None][:count]
    return sorted(chosen, key=lambda index: (-whole[index], index))


def reads_draft(function: Callable[..., Any]) -> bool:
    """Whether an attribution function takes (sentences, draft), or the sentences alone."""
    for count in (2, 1):
        try:
            inspect.signature(function).bind(*[None] * count)
        except (TypeError, ValueError):
            continue
        return count == 2
    raise FaithsumError("an attribution function must take (sentences) or (sentences, draft)")


def scores_from(function: Callable[..., Any], sentences: Sequence[str], *draft: str) -> list[float]:
    return checked_scores(function(list(sentences), *draft), len(sentences), "the attribution function's result")


def checked_scores(given: Any, sentences: int, origin: str) -> list[float]:
    scores = _listed(given, origin)
    if len(scores) != sentences:
        raise FaithsumError(
            f"{origin} has {len(scores)} scores for {sentences} sentences. To be sure of the split, give `sentences`"
        )
    if wrong := [each for each in scores if not isinstance(each, Real) or not math.isfinite(each)]:
        raise FaithsumError(f"{origin} must hold finite numbers, not {wrong[0]!r}")
    return list(map(float, scores))


def checked_keys(given: Any, sentences: Sequence[str], origin: str) -> list[tuple[str, int | None]]:
    """Each key sentence's text and its index. A text that is not in the document has none."""
    keys: list[tuple[str, int | None]] = []
    for each in _listed(given, origin, lines=True):
        if isinstance(each, str) and each.strip():
            keys.append((each.strip(), locate(each.strip(), sentences)))
        elif isinstance(each, Integral) and not isinstance(each, bool) and 0 <= int(each) < len(sentences):
            keys.append((sentences[int(each)], int(each)))
        else:
            raise FaithsumError(f"{origin} must hold texts, or indices from 0 to {len(sentences) - 1}, not {each!r}")
    return list(dict.fromkeys(keys))


def _listed(given: Any, origin: str, lines: bool = False) -> list[Any]:
    """A spreadsheet's cell is text: a JSON list, its items without the brackets, or with `lines` one to a line."""
    if isinstance(given, str):
        try:
            return list(json.loads(given if given.lstrip().startswith("[") else f"[{given}]"))
        except (ValueError, RecursionError):
            if lines:
                return [line for line in given.splitlines() if line.strip()]
    given = given.tolist() if hasattr(given, "tolist") else given  # an array or a tensor
    if isinstance(given, Integral):
        return [given]
    if isinstance(given, str | bytes | dict) or not isinstance(given, Iterable):
        raise FaithsumError(f"{origin} must be a list, not {given!r:.60}")
    return list(given)
