"""Reads JSON Lines and JSON. Both parse one row at a time in the same way, so they give the same rows and errors."""

import json
import math
import re
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any, TextIO

from faithsum_fast.corpus.checks import Item
from faithsum_fast.errors import FaithsumError
from faithsum_fast.formats.decoding import check_decoded
from faithsum_fast.methods.rows import MOST_CHARACTERS, OVER_THE_LIMIT, Unreadable

LONGEST_ROW = 8 * MOST_CHARACTERS  # JSON may spend six characters on one
MOST_DEPTH = 100  # of lists and objects. Writing a row, or sending it to a worker, recurses as deep as it is nested
BLOCK = 2**16
SHOWN = 200  # characters that are kept of a row that is too large to keep

_STRING = r'"(?:[^"\\]++|\\.)*+(?P<closed>")?'
_IN_ITEM, _BETWEEN_ITEMS = (re.compile(f"{_STRING}|[{marks}]", re.DOTALL) for marks in (r"][{}", r"][{},"))
_SPACE = " \t\r\n\ufeff"  # concatenated files keep their byte order marks
_TOO_DEEP = f"it is nested more than {MOST_DEPTH} deep, which is the limit"


def json_lines(file: TextIO, name: str) -> Iterator[Item]:
    begun = False
    for number, line in enumerate(iter(partial(file.readline, LONGEST_ROW), ""), 1):
        if number == 1 and "\0" in line:  # the whole file is in another encoding
            check_decoded(line, file.encoding)
        if not begun and line.strip() in ("[", "{", "[{"):
            raise FaithsumError("it is JSON on many lines, not JSON Lines: add --input-format json")
        try:
            if len(line) == LONGEST_ROW and not line.endswith("\n"):
                while (rest := file.readline(LONGEST_ROW)) and not rest.endswith("\n"):
                    pass
                line = line[:SHOWN]
                raise FaithsumError(f"the row {OVER_THE_LIMIT}")
            if not (text := line.removeprefix("\ufeff")).strip():
                continue
            begun = True
            check_decoded(text, file.encoding)
            if not isinstance(row := _parsed(text), dict):
                hint = ": for a list of rows, add --input-format json" * isinstance(row, list)
                raise FaithsumError(f"not a JSON object{hint}")
        except (json.JSONDecodeError, FaithsumError) as error:
            invalid = isinstance(error, json.JSONDecodeError) and f"not valid JSON ({error.msg}, column {error.colno})"
            yield Unreadable({"line": line.rstrip("\n")}, f"{name}, line {number}: {invalid or error}")
        else:
            yield row


def json_items(file: TextIO, name: str) -> Iterator[Item]:
    """A list of rows, or rows one after another. Past a syntax error, nothing tells where the next row begins."""
    for number, (line, text) in enumerate(_item_texts(file), 1):
        if "\0" in text:
            check_decoded(text, file.encoding)
        try:
            value = _parsed(text)
            check_decoded(text, file.encoding)
        except json.JSONDecodeError as error:
            check_decoded(text, file.encoding)
            place = f"{error.msg.removesuffix(' at')}, line {line + error.lineno - 1}"
            raise FaithsumError(f"not valid JSON ({place}). Nothing from item {number} on was read") from error
        except FaithsumError as error:
            yield Unreadable({"line": text.strip(_SPACE)[:SHOWN]}, f"{name}, item {number}: {error}")
            continue
        if isinstance(value, dict | str):
            yield value if isinstance(value, dict) else {"document": value}
        else:
            yield Unreadable({"value": value}, f"{name}, item {number}: not a JSON object")


def _item_texts(file: TextIO) -> Iterator[tuple[int, str]]:
    """Cuts the file into the items of its outer lists, and the values outside any list. Each has its first line."""
    text, start, searched, line = "", 0, 0, 1  # the current item begins at `start`, on `line`
    depth, in_list = 0, False
    while True:
        token = (_IN_ITEM if depth else _BETWEEN_ITEMS).search(text, searched)
        if token is None or (text[token.start()] == '"' and not token["closed"]):
            if (held := len(text) - start) > LONGEST_ROW:
                raise FaithsumError(f"the item at line {line} {OVER_THE_LIMIT}. Nothing from there on was read")
            # The block grows with the item, so that a long string is searched only a few times.
            if not (more := file.read(max(BLOCK, min(held, LONGEST_ROW + 1 - held)))):
                break
            text, start, searched = text[start:] + more, 0, (token.start() if token else len(text)) - start
            continue
        mark, searched = text[token.start()], token.end()
        if not depth and (mark == "," or mark == ("]" if in_list else "[")):
            end, in_list = token.start(), in_list if mark == "," else not in_list
        else:
            depth = max(0, depth + (mark in "[{") - (mark in "]}"))
            if depth or in_list:
                continue
            end = searched
        if (item := text[start:end]).strip(_SPACE):
            yield line, _without_mark(item)
        start, line = searched, line + item.count("\n")
    if (item := text[start:]).strip(_SPACE):
        yield line, _without_mark(item)
    if in_list:
        raise FaithsumError("not valid JSON (its list is never closed). It may have been cut short")


def _without_mark(item: str) -> str:
    rest = item.lstrip(_SPACE)
    return item[: len(item) - len(rest)].replace("\ufeff", "") + rest


def _parsed(text: str) -> Any:
    """A value that can be written as JSON again: NaN and infinite numbers become null."""
    try:
        value = json.loads(text, parse_constant=lambda _: None, parse_float=_finite)
    except RecursionError:
        raise FaithsumError(_TOO_DEEP) from None
    except json.JSONDecodeError:
        raise
    except ValueError:
        digits = sys.get_int_max_str_digits()
        raise FaithsumError(
            f"it has a number of over {digits:,} digits, which is the limit: put it in quotes"
        ) from None
    level = [value]
    for _ in range(MOST_DEPTH):
        level = [inner for each in level for inner in _members(each) if isinstance(inner, list | dict)]
        if not level:
            return value
    raise FaithsumError(_TOO_DEEP)


def _finite(digits: str) -> float | None:
    return number if math.isfinite(number := float(digits)) else None


def _members(value: Any) -> Any:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
