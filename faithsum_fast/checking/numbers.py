"""Reads the numbers of a text by value, in digits or English words."""

import re
from collections.abc import Collection, Iterator
from decimal import Decimal
from typing import NamedTuple

from faithsum_fast.text.sentences import Range

_SMALL = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen
    seventeen eighteen nineteen"""
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_ORDINALS = """first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth thirteenth fourteenth
    fifteenth sixteenth seventeenth eighteenth nineteenth twentieth"""
_UNITS = {word: value for value, word in enumerate(_SMALL.split())}
_PLACES = {word: value for value, word in enumerate(_ORDINALS.split(), 1)}
_COUNTS = _UNITS | _PLACES | {word: 10 * value for value, word in enumerate(_TENS.split(), 2)}
_LARGE = {"thousand": 10**3, "lakh": 10**5, "million": 10**6, "crore": 10**7, "billion": 10**9, "trillion": 10**12}
_SHORT = {"k": 10**3, "m": 10**6, "mn": 10**6, "mln": 10**6, "b": 10**9, "bn": 10**9, "bln": 10**9, "tn": 10**12}
_SCALES = _LARGE | _SHORT | {"dozen": 12, "hundred": 100}
# These give a document a number, but are too often something else to be flagged in a summary.
_IMPLIED = _PLACES | dict.fromkeys(("both", "pair", "couple", "twice", "duo"), 2)
_IMPLIED |= {"a": 1, "an": 1, "trio": 3, "decade": 10, "dozen": 12, "half": 50, "hundred": 100, "thousand": 1000}
ABOUT, BEYOND = Decimal("0.1"), Decimal("0.25")  # the shares by which "about" and "more than" may miss

_DIGIT = "|".join([*_SMALL.split()[1:10], *_ORDINALS.split()[:9]])
_TO_99 = rf"(?:(?:{'|'.join(_TENS.split())})(?:[-\s](?:{_DIGIT})\b)?|{'|'.join(_UNITS)})\b"
_TO_999 = rf"(?:(?:{_TO_99}|a)[-\s]hundred\b(?:\s(?:and\s)?{_TO_99}(?!\shundred))?|{_TO_99})"
_BIG = rf"(?:{'|'.join(_LARGE)})\b"
_AND_A_HALF = r"[-\s]and[-\s]a[-\s]half\b"
_NUMBER = re.compile(
    rf"""
    (?P<clock> \d\d?(?=\.\d\d\s?[ap]\.?m\b) )
  | (?: (?P<grouped> \d{{1,3}}(?:\.\d{{3}}){{2,}} )
      | (?P<digits> (?: \d{{1,2}}(?:,\d\d)+(?=,\d{{3}}) | \d{{1,60}} )
                    (?: (?:[,\xa0\u2009\u202f]|,?[ ](?=0))\d{{3}}(?!\d) )* (?:\.\d+)?
                  | (?<![^\s($£€])\.\d{{1,60}} ) )
    (?P<scales> (?:[-\s]?(?:hundred\b|dozen\b|{_BIG})){{1,2}} | [ ]?(?:{"|".join(_SHORT)})\b )?
  | \b(?P<words>
        (?:{_TO_99}{_AND_A_HALF}|half\sa|(?:a\s|one[-\s])?quarter\sof\sa|three[-\s]quarters\sof\sa)\s(?:dozen\b|{_BIG})
      | {_TO_99}{_AND_A_HALF}
      | {_TO_99}\spoint(?:\s(?:{"|".join(_SMALL.split()[:10])})\b){{1,3}}(?:\s{_BIG})?
      | (?:{_TO_99}|a)\sdozen\b
      | (?:{_TO_999}|a)[-\s]{_BIG}(?:\s{_TO_999}\s{_BIG}){{0,3}}(?:\s(?:and\s)?{_TO_999}(?!\s{_BIG}))?
      | {_TO_999}
    )""",
    re.IGNORECASE | re.VERBOSE,
)
_RANGE = re.compile(r"\s?(?:-|–|to|and|or)\s?[$£€¥₹]?")
_YEAR_AND_DASH = re.compile(r"\b(1[5-9]|20)\d\d[-–/]$")
_HEDGE = re.compile(
    r"\b(?:(?P<above>over|more than|at least|above)|(?P<below>nearly|almost|under|less than|fewer than|up to)"
    r"|about|around|roughly|approximately|some)\s\W{0,2}$",
    re.IGNORECASE,
)


class Number(NamedTuple):
    span: Range
    values: frozenset[Decimal]  # 5m may be metres or millions, and so may the 2 of "2 to 3 million"
    low: Decimal = Decimal(1)  # with `high`, the multiples of a value that bear it out
    high: Decimal = Decimal(1)

    def is_among(self, values: Collection[Decimal]) -> bool:
        if self.low == self.high:
            return any(value in values for value in self.values)
        return any(own * self.low <= value <= own * self.high for own in self.values for value in values)


def numbers_in(text: str, start: int = 0) -> list[Number]:
    """Those that a sentence asserts. "One" is left out, as it is mostly a pronoun."""
    return [each for each in _numbers(text, start) if text[slice(*each.span)].casefold() != "one"]


def values_in(text: str) -> set[Decimal]:
    """Every value that a document states or implies."""
    implied = {Decimal(_IMPLIED[word]) for word in re.findall(r"[a-z]+", text.casefold()) if word in _IMPLIED}
    return implied.union(*(number.values for number in _numbers(text, 0)))


def spellings_in(text: str) -> dict[frozenset[Decimal], str]:
    """How a document writes each number of 100 or more. A model seldom sees that two spellings of one are equal."""
    return {each.values: text[slice(*each.span)] for each in _numbers(text, 0) if min(each.values) >= 100}


def _numbers(text: str, start: int) -> Iterator[Number]:
    matches = list(_NUMBER.finditer(text, start))
    for found, following in zip(matches, [*matches[1:], None], strict=False):
        value, scale = _read(found)
        values, before = {value * scale}, text[max(0, found.start() - 20) : found.start()]
        if (found["scales"] or "").strip().casefold() in ("m", "k", "b") and not before.rstrip().endswith(tuple("$£€")):
            values.add(value)
        if scale == 1 and following and _RANGE.fullmatch(text, found.end(), following.start()):
            values.add(value * _read(following)[1])
        if found[0].casefold().endswith("half"):  # "two and a half years" are also "over two years"
            values.add(value // 1)
        if len(found[0]) == 2 and (year := _YEAR_AND_DASH.search(before)):  # the 15 of 2014-15
            values.add(100 * int(year[1]) + value)
        number = Number(found.span(), frozenset(values))
        # Only a round number is an estimate: "around 2010" and "about 37" are not.
        if (hedge := _HEDGE.search(before)) and value * scale < 10**20 and value * scale % 10 == 0:
            below, above = (0, BEYOND) if hedge["above"] else (BEYOND, 0) if hedge["below"] else (ABOUT, ABOUT)
            is_year = 1500 < value * scale < 2100 and found[0].isdigit()
            number = number if is_year else number._replace(low=number.low - below, high=number.high + above)
        yield number


def _read(found: re.Match[str]) -> tuple[Decimal, int]:
    """A value, and the scale that follows it."""
    if found["words"]:
        return _spelt(re.split(r"[-\s]", found["words"].casefold()))
    digits = found["clock"] or found["digits"] or found["grouped"].replace(".", "")
    scale = 1
    for word in re.findall(r"\w+", (found["scales"] or "").casefold()):
        scale *= _SCALES.get(word, 1)
    return Decimal(re.sub(r"[,\s]", "", digits)), scale


def _spelt(words: list[str]) -> tuple[Decimal, int]:
    scale = _SCALES[words.pop()] if words[-1] in _LARGE and not any(word in _LARGE for word in words[:-1]) else 1
    total, group, place = Decimal(0), Decimal(0), None
    for word in words:
        if word == "point":
            place = Decimal(1)
        elif word in _COUNTS:
            place = place and place / 10
            group += _COUNTS[word] * (place or 1)
        elif word == "half":
            group += Decimal("0.5")
        elif word in ("quarter", "quarters"):
            group = (group or Decimal(1)) / 4
        elif word in _SCALES:
            group = (group or Decimal(1)) * _SCALES[word]
            total, group = (total + group, Decimal(0)) if word in _LARGE else (total, group)
    return (total + group) or Decimal("a" in words), scale
