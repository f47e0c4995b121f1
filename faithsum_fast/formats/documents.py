"""Reads a file that is one document."""

import os
from importlib import import_module

from faithsum_fast.errors import FaithsumError
from faithsum_fast.formats import limits
from faithsum_fast.formats.content import FileText
from faithsum_fast.formats.decoding import check_decoded, decoded, encoding_of, undecodable
from faithsum_fast.formats.endings import format_by_ending, is_document
from faithsum_fast.formats.recognising import recognise
from faithsum_fast.formats.streams import Stream, unpacked


def read_document(stream: Stream, format_name: str, encoding: str) -> FileText:
    encoding = encoding_of(stream, encoding)
    if format_name == "text":
        with decoded(stream, encoding, newline="") as file:
            text = file.read(limits.MOST_CHARACTERS + 1)
        check_decoded(text, encoding)
        if len(text) > limits.MOST_CHARACTERS:
            raise FaithsumError(f"it {limits.OVER_THE_LIMIT}")
        return FileText(text.removeprefix("\ufeff"))
    module = import_module(f"{__package__}.{'subtitles' if format_name in ('srt', 'vtt') else format_name}")
    try:
        extracted: FileText = getattr(module, f"read_{format_name}")(stream, encoding)
    except (FaithsumError, OSError, UnicodeError):
        raise
    except Exception as error:  # the libraries raise many kinds on a damaged file
        raise FaithsumError(f"it is damaged, or not the {format_name} file that it seems ({error!r:.200})") from error
    return extracted


def read_path(path: os.PathLike[str]) -> FileText:
    """For a path that is given in Python."""
    name = os.fspath(path)
    if os.path.isdir(name):
        raise FaithsumError(f"{name} is a folder: give a list of its files, such as sorted(folder.glob('*.pdf'))")
    try:
        with open(name, "rb") as file:
            return read_named(file, name, "utf-8", "load it as a DataFrame or a data set")
    except (OSError, FaithsumError, UnicodeError) as error:
        raise FaithsumError(cannot_read(name, error, "utf-8")) from error


def read_named(file: Stream, name: str, encoding: str, for_rows: str) -> FileText:
    """The name only hints at the format. `for_rows` says what to do with a table instead."""
    with unpacked(file) as stream:
        if not is_document(found := recognise(stream, format_by_ending(name) or "text", encoding)):
            raise FaithsumError(f"it holds rows ({found}), not one document: {for_rows}")
        return read_document(stream, found, encoding)


def cannot_read(name: str, error: Exception, encoding: str) -> str:
    if isinstance(error, UnicodeError):
        return f"{name} is {undecodable(encoding)}"
    return f"cannot read {name}: {getattr(error, 'strerror', None) or error}"
