"""Reads Excel workbooks, by openpyxl. A sheet gives the rows that it would give if it were saved as CSV."""

import datetime
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import chain, islice
from typing import Any, BinaryIO

from openpyxl import load_workbook
from openpyxl.cell.cell import ERROR_CODES
from openpyxl.utils.escape import unescape

from faithsum_fast.corpus.checks import Item, Warn
from faithsum_fast.corpus.headers import HEADER_WITHIN, Line, NoHeader, find_header, lines_above, named, repeats
from faithsum_fast.corpus.tables import seekable
from faithsum_fast.errors import FaithsumError
from faithsum_fast.methods.rows import Unreadable
from faithsum_fast.results.columns import Columns, could_be

MOST_BYTES = 256_000_000  # unpacked. All of a workbook's texts are in memory while it is read
MOST_ROWS = 2**20  # Excel's own limit


def excel_rows(stream: BinaryIO, name: str, columns: Columns, warn: Warn) -> Iterator[Item]:
    """The rows of each visible sheet that has the document's column."""
    with seekable(stream, MOST_BYTES) as file, _reading(), closing(_workbook(file)) as book:
        others, any_read = dict[str, str](), False
        for sheet in book.worksheets:
            if sheet.sheet_state != "visible":
                warn(f"{name}: the hidden sheet {sheet.title!r} is not read.")
                continue
            try:
                for row in _sheet_rows(sheet, f"{name}, sheet {sheet.title!r}", columns, warn):
                    any_read = True
                    yield row
            except NoHeader as error:
                others[sheet.title] = str(error)
    for title, problem in others.items():
        if not any_read:
            raise FaithsumError(f"in the sheet {title!r}, {problem}")
        warn(f"{name}: the sheet {title!r} is not read, since {problem}.")


def _workbook(file: BinaryIO) -> Any:
    # `zipfile` unpacks no more of a part than the size that the archive states for it.
    with zipfile.ZipFile(file) as archive:
        if sum(part.file_size for part in archive.infolist()) > MOST_BYTES:
            raise FaithsumError(f"it unpacks to over {MOST_BYTES // 10**6} MB, which is the limit: save it as CSV")
    warnings.filterwarnings("ignore", module="openpyxl")  # they are about styles and extensions, which we do not read
    return load_workbook(file, read_only=True, data_only=True, keep_links=False)


def _sheet_rows(sheet: Any, name: str, columns: Columns, warn: Warn) -> Iterator[Item]:
    rows = _filled_rows(sheet)
    if not (opening := list(islice(rows, HEADER_WITHIN))):
        return
    lines = [Line(index, index + 1, [cell.strip() for cell in cells]) for index, cells in opening]
    try:
        header = find_header(lines, columns)
    except NoHeader:
        raise
    except FaithsumError as error:  # the other sheets can still be read
        yield Unreadable({"id": name}, f"cannot read {name}: {error}")
        return
    if warning := lines_above(header, lines):
        warn(f"{name}: {warning}.")
    names = header.cells
    for index, cells in chain(opening[lines.index(header) + 1 :], rows):
        if again := repeats(names, cells):
            names = again
            continue
        row = named(names + [""] * (len(cells) - len(names)), cells)
        failed = [text for column, text in row.items() if text in ERROR_CODES and could_be("document", column, columns)]
        yield Unreadable(row, f"{name}, row {index + 1}: its formula gave {failed[0]}") if failed else row


def _filled_rows(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    """Each with its index, and without the empty cells at its end."""
    sheet.reset_dimensions()  # some programs state a wrong size, and the library would stop there
    for index, row in enumerate(sheet.iter_rows()):
        if index == MOST_ROWS:
            raise FaithsumError(f"the sheet {sheet.title!r} has over {MOST_ROWS:,} rows, which is the limit")
        cells = [_text(cell) for cell in row]
        while cells and not cells[-1].strip():
            cells.pop()
        if cells:
            yield index, cells


def _text(cell: Any) -> str:
    match value := cell.value:
        case None:
            return ""
        case str():
            return unescape(value).replace("\r\n", "\n")
        case bool():
            return str(value).upper()
        case datetime.datetime():
            return str(value).removesuffix(" 00:00:00")
        case _:
            return str(value).removesuffix(".0")


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except FaithsumError:
        raise
    except Exception as error:  # the library and those under it raise many kinds
        raise FaithsumError(
            f"it is damaged, encrypted or no .xlsx workbook ({error!r:.200}): save it again as .xlsx or CSV"
        ) from error
