"""Reads SRT with pysubs2 and WebVTT with webvtt-py, as running text that knows its times and speakers."""

import html
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from faithsum_fast.errors import FaithsumError
from faithsum_fast.formats import limits
from faithsum_fast.formats.content import PARAGRAPH, FileText, Piece
from faithsum_fast.formats.decoding import text_of
from faithsum_fast.formats.streams import Stream, whole
from faithsum_fast.text.speakers import turns_of

PAUSE = 2.0  # seconds; after a longer one, a line that begins with a capital begins a paragraph
_ANOTHER_VOICE = re.compile(r"(?:[-–—]|>>)\s*(?=[^\W\d]|[\"“¿¡\[(])")


class Line(NamedTuple):
    """Of a cue. Times are in seconds."""

    text: str
    start: float
    end: float
    speaker: str | None = None


def read_srt(stream: Stream, encoding: str) -> FileText:
    import pysubs2

    source = text_of(whole(stream, limits.MOST_MARKUP_BYTES), encoding)
    cues = pysubs2.SSAFile.from_string(source, format_="srt")
    lines = (Line(text, cue.start / 1000, cue.end / 1000) for cue in cues for text in cue.plaintext.splitlines())
    return _joined(lines, source, len(cues))


def read_vtt(stream: Stream, encoding: str) -> FileText:
    import webvtt

    source = text_of(whole(stream, limits.MOST_MARKUP_BYTES), encoding)
    cues, lines = webvtt.from_string(source.lstrip()).captions, []
    for cue in cues:
        times, voice = (cue.start_time.in_milliseconds() / 1000, cue.end_time.in_milliseconds() / 1000), None
        for part in (webvtt.Caption(text=[line]) for line in cue.lines):  # each line may have a voice of its own
            voice = html.unescape(part.voice).strip() if part.voice else voice
            lines.append(Line(part.text, *times, voice))
    return _joined(lines, source, len(cues))


def _joined(lines: Iterable[Line], source: str, cues: int) -> FileText:
    """Both libraries pass over a cue whose times they cannot read, so the arrows between times are counted."""
    unread = len(re.findall(r"^[ \t]*\d[^\n>]{0,40}-->", source, re.MULTILINE)) - cues
    warnings = [f"{unread:,} of its {unread + cues:,} cues have broken times, and may be misread"] * (unread > 0)
    tidy = (line._replace(text=" ".join(html.unescape(line.text).split())) for line in lines)
    if not (shown := list(_once_each(line for line in tidy if line.text))):
        raise FaithsumError("it holds no subtitles that can be read")
    return FileText.of(_pieces(shown if any(line.speaker for line in shown) else _named(shown)), warnings)


def _once_each(lines: Iterable[Line]) -> Iterator[Line]:
    """Automatic captions roll: a line stays on the screen through the next cues."""
    last = None
    for line in lines:
        if not (last and (line.text, line.speaker) == (last.text, last.speaker) and 0 <= line.start - last.end < 0.02):
            yield line
        last = line


def _named(lines: Sequence[Line]) -> list[Line]:
    """Some programs write the speaker's name before the text of each cue."""
    turns = turns_of("\n".join(line.text for line in lines))
    starts = list(accumulate((len(line.text) + 1 for line in lines), initial=0))[:-1]
    spoken = (line.text[(turns.label_at(start) or start) - start :] for line, start in zip(lines, starts, strict=True))
    return [
        line._replace(text=text.lstrip(), speaker=turns.speaker_at(start))
        for line, start, text in zip(lines, starts, spoken, strict=True)
    ]


def _pieces(lines: Sequence[Line]) -> Iterator[Piece]:
    """A sentence may run over many cues. Each turn is a paragraph, which begins with its speaker's name."""
    last = None
    for line in (line for line in lines if line.text):
        location = {"time": line.start} | ({"speaker": line.speaker} if line.speaker else {})
        turn = last is None or line.speaker != last.speaker
        paused = last is not None and line.start - last.end > PAUSE and not line.text[0].islower()
        separator = PARAGRAPH if turn or paused or _ANOTHER_VOICE.match(line.text) else " "
        yield Piece(separator, f"{line.speaker}: {line.text}" if turn and line.speaker else line.text, location)
        last = line
