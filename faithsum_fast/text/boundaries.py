"""Where sentences end within one line, by the sentencex library.

It keeps a quotation or a list item of several sentences whole, and knows neither closing markup nor most note marks.
So it reads a copy of the line in which those marks are spaces, and each end that it finds is then moved past them.
"""

import re
from collections.abc import Iterator

from faithsum_fast.text.spans import Range, stripped

WINDOW, MARGIN = 8000, 400  # characters that the library reads at once, and those at the end that it reads again

_STOP = "[.!?…。！？｡।॥؟۔։።]"
_CLOSER = r"""["'”’“‘»«)\]」』）》*_~`]|</[a-z]{1,8}>|\s»(?!\w)|(?<!\.\.)\s\.\.\.(?=\s)"""
_NOTE = r"\s?\[\^?\d[\d,;\s–-]{0,20}\](?!\()|\[\^?[\w ]{1,20}\](?!\()|[⁰¹²³⁴-⁹⁽⁾†‡]"
# Digits are a note only where they are no decimals: after a word, a closing mark or a year.
_BARE_NOTE = (
    r"""(?:(?<=[a-z]{3}\.)(?<!the\.)|(?<=[)%"”]\.)|(?<=\.["”)])|(?<=\s(?:1[5-9]|20)\d\d\.))"""
    r"""\d{1,3}(?:[,–-]\d{1,3}){0,9}(?=\s+["“]?[A-Z]|\s*$)"""
)
_TRAILER = re.compile(rf"(?:{_NOTE}|{_CLOSER}|{_BARE_NOTE}){{0,40}}")
_HIDDEN = re.compile(
    rf"""(?P<aside>\([^()]{{0,200}}[^().!?"”]\)|`[^`]{{1,80}}[^`.]`)"""  # no sentence ends within these
    rf"|(?<={_STOP})(?:{_NOTE}|{_CLOSER}|{_BARE_NOTE}){{1,40}}"
    r"""|["“]\.\.\.(?=\s?\w)|["“”„«»‹›「」『』《》()（）\[\]{}`*•‣⁃·\u25a0-\u25ff]|(?<!\S)[-+–—](?!\S)|(?<!\w)['‘’‚]|['‘’](?!\w)|--"""
)
_ODD_SPACE, _SURROGATE = re.compile(r"[^\S ]"), re.compile("[\ud800-\udfff]")
# The library's English abbreviations include words such as "me", "no" and "May". Before a capital they are words.
_PLAIN_WORD = re.compile(r"(?<![\w.])(?:[a-z]{2,6}|No|May|OK)(?=\.\s+(?:[A-Z][a-z'’ ,]|OK))")
_FILLER = "u"  # repeated, it makes a word that is no abbreviation
_MARK, _WORDY = re.compile(r"[^\w\s,'-]"), re.compile(r"[^\W_]")
# Such as 1. or 2.3. or iv., with any Markdown around it.
ITEM_NUMBER = re.compile(r"[#>*_+•\s-]*(?:\d{1,3}(?:\.\d{1,3})*|[A-Za-z]|[ivx]{2,4}|[IVX]{2,4})\.[*_]*")

_LAST_WORD, _NEXT_WORD = re.compile(r"[\w.]*$"), re.compile(r"\s*(?:\([a-z]{1,3}\)\s+)?[(\[*_]*(\w+|\S?)")
_NEVER_LAST = frozenset(("e.g", "i.e", "cf", "vs", "viz", "mr", "mrs", "dr", "prof", "hon"))
_TITLES = frozenset(("Ms", "Gov", "Sen", "Rep", "Gen", "Rev", "Lt"))  # in lower case, other words
_AFTER_HOUR = re.compile(r"[A-Z][a-z]+day|[A-Z]{1,3}T|UTC")
_BEFORE_NUMBER = re.compile(
    r"[A-Z][a-z]{1,3}|[b-df-hj-np-tv-xz]{2,4}|approx|ca|eqs?|est|figs?|max|min|nos|paras?|vols?"
)
_ADDRESS = re.compile(r"[/\\@=_#]|www\.|\w\(")
# These write "the 3rd" as "3.", often before a capital.
_DOTTED_ORDINALS = frozenset(("cs", "da", "de", "et", "fi", "hr", "hu", "is", "lv", "nb", "nn", "no", "sk", "sl", "tr"))
LONGEST_ABBREVIATION = 7


def sentences_in(text: str, start: int, end: int, language: str, label_end: int = 0) -> Iterator[Range]:
    """The sentences of the line [start, end). None ends before `label_end`, within a speaker's label."""
    if _MARK.search(text, start, end - 1):  # else the library has nothing to decide
        waiting, first = None, start
        for stop in _stops(text, max(start, label_end), end, language):
            cut = _after_trailer(text, start, stop, end)
            if not first < cut < end or not _ends_sentence(text, first, stop, cut, end, language):
                continue
            if _WORDY.search(text, first, cut):  # marks with no word stay with the sentence before them
                if waiting:
                    yield waiting
                waiting = stripped(text, first, cut)
            elif waiting:
                waiting = waiting[0], stripped(text, first, cut)[1]
            else:
                continue
            first = cut
        if waiting and _WORDY.search(text, first, end):
            yield waiting
            start = stripped(text, first, end)[0]
        elif waiting:
            start = waiting[0]
    yield start, end


def _stops(text: str, start: int, end: int, language: str) -> Iterator[int]:
    """The position after each mark that ends a sentence for the library. It reads windows, to keep its time linear."""
    from sentencex import get_sentence_boundaries

    done = start
    while done < end:
        # A window overlaps its neighbours, so that every mark is judged with the words on both sides.
        low, high = max(start, done - MARGIN), min(end, done + WINDOW + MARGIN)
        shown, limit = _shown(text[low:high], language), end if high == end else done + WINDOW
        for sentence in get_sentence_boundaries(language, shown):
            stop = low + sentence["start_index"] + len(sentence["text"].rstrip())
            if done < stop <= limit and not sentence["text"].isspace():
                yield stop
        done = limit


def _shown(line: str, language: str) -> str:
    """What the library reads, which is as long as the line."""
    line = _SURROGATE.sub("\ufffd", _ODD_SPACE.sub(" ", line))
    line = _HIDDEN.sub(lambda found: (_FILLER if found["aside"] else " ") * len(found[0]), line)
    return _PLAIN_WORD.sub(lambda word: _FILLER * len(word[0]), line) if language == "en" else line


def _after_trailer(text: str, start: int, stop: int, end: int) -> int:
    """Past the closing marks and notes that follow a stop in the line [start, end)."""
    trailer = _TRAILER.match(text, stop, end)
    assert trailer is not None
    cut = trailer.end()

    def is_quoted() -> bool:
        return text.count('"', max(start, cut - WINDOW), cut) % 2 == 1

    if stop < cut < end and text[cut].isalnum():  # with no space between sentences, the last mark may open the next
        return cut - (text[cut - 1] in "“‘«" or (text[cut - 1] == '"' and is_quoted()))
    return cut + 2 if text.startswith(' " ', cut, end) and is_quoted() else cut


def _ends_sentence(text: str, start: int, stop: int, cut: int, end: int, language: str) -> bool:
    """Whether the library is right that the sentence from `start` ends with the mark before `stop`."""
    before, after = _LAST_WORD.search(text[max(start, stop - 24) : stop - 1]), _NEXT_WORD.match(text, cut, end)
    assert before is not None and after is not None
    word, mark, following = before[0], text[stop - 1], after[1]
    if following in (",", ";", ":", "，", "、") or (cut - start < 40 and _is_item_number(text, start, cut)):
        return False
    if mark not in ".!?":
        return not (cut > stop and following.startswith(("と", "って")))  # Japanese for "said"
    is_plain_dot = mark == "." and cut == stop and not word.endswith(".")
    if is_plain_dot and (word in _TITLES or word.lower() in _NEVER_LAST):
        return False
    if not text[cut].isspace():
        return not word.endswith(".") and _ends_without_space(text, start, stop, cut, end)
    if following.islower():
        opening = _WORDY.search(text, start, stop)
        writes_capitals = opening is not None and not opening[0].islower()
        could_go_on = not is_plain_dot or len(word.rpartition(".")[2]) <= LONGEST_ABBREVIATION
        return not (could_go_on and (writes_capitals or cut > stop))
    if not is_plain_dot:
        return True
    if following[:1].isdigit() and _BEFORE_NUMBER.fullmatch(word):
        is_item = text[start : start + 4].lstrip()[:1].isdigit()
        return is_item and text.startswith((". ", ") "), after.end())  # the number is the list's next
    if word.lower() in ("a.m", "p.m") and _AFTER_HOUR.fullmatch(following):
        return False
    is_ordinal = language in _DOTTED_ORDINALS and word.isdigit() and len(word) <= 2
    is_initial = language != "en" and len(word) == 1 and word.isupper()  # the library knows them in English only
    return not (is_ordinal or is_initial)


def _is_item_number(text: str, start: int, end: int) -> bool:
    return ITEM_NUMBER.fullmatch(text, start, end) is not None


def _ends_without_space(text: str, start: int, stop: int, cut: int, end: int) -> bool:
    """Scraped text often lacks the space. Names such as ASP.NET and web addresses never had one."""
    left, right = text[max(start, stop - 80) : stop].split()[-1], text[cut : min(end, cut + 80)].split()[0]
    letters = right.lstrip("\"“‘«'")[:2]
    if not letters[:1].isalpha() or letters[0].islower() or _ADDRESS.search(left + right):
        return False
    return letters[1:] == letters[1:].lower() and letters[1:] != "."
