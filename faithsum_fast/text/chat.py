"""Wraps a message in the model's chat template and tokenises it, so that a user's text is never a control token."""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from jinja2 import TemplateError
from tokenizers import AddedToken, Regex, Tokenizer, models, pre_tokenizers

from faithsum_fast.errors import FaithsumError
from faithsum_fast.text.sentences import Range
from faithsum_fast.text.tokenizer import StoredTokenizer

_PLACEHOLDER = "\ue000message\ue000"
_SYSTEM = "\ue000system\ue000"
_TURN = re.compile(r"(\ue000\d+\ue000)")
_MARKUP = re.compile(r"<.+>|\[.+\]")  # added tokens such as <think> steer a model without being marked special
_OPEN_THOUGHT = re.compile(r"<think>\s*$")
_DATE_CALL = re.compile(r"""\bstrftime_now\(\s*(["'])(?P<pattern>[^"'\\]*)\1\s*\)""")
BLOCK = 2**15  # characters that are counted at once, since a tokenizer takes hundreds of bytes for each
SEAM_TOKENS = 4  # by which two texts may take more or fewer tokens when joined than apart


class Turn(NamedTuple):
    role: str
    content: str


@dataclass(frozen=True)
class Encoded:
    text: str  # as rendered
    ids: list[int]
    offsets: list[Range]  # of each token in `text`
    message_start: int = 0  # where the message's first character falls in `text`

    def token_ranges(self, spans: Sequence[Range], shift: int = 0) -> list[Range]:
        """For character ranges of the message, moved by `shift`, the tokens that hold any of their characters."""
        starts, ends = [start for start, _ in self.offsets], [end for _, end in self.offsets]
        shift += self.message_start
        bounds = ((bisect_right(ends, start + shift), bisect_left(starts, end + shift)) for start, end in spans)
        return [(first, max(first, last)) for first, last in bounds]  # a trimmed space is a token of no width


def _check_unicode(*texts: str) -> None:
    if found := next(filter(None, (re.search("[\ud800-\udfff]", text) for text in texts)), None):
        raise FaithsumError(f"the text is not valid Unicode: it holds the lone surrogate {found[0]!a}")


def _thought_ending(template_end: str) -> str:
    """What closes the block in which a template makes the model think. Its reasoning would pass for the answer."""
    return "\n</think>\n\n" if _OPEN_THOUGHT.search(template_end) else ""


class ChatEncoder:
    """Owns the way from a message to a prompt's tokens and their places in the text, and back from tokens to text."""

    system: str | None = None  # a turn before every message

    def __init__(self, tokenizer: Any, **template_options: Any) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise FaithsumError(f"{type(tokenizer).__name__} gives no character offsets: use a fast tokenizer")
        self.tokenizer, self._template_options = tokenizer, template_options
        self._template_options |= self._dated_template(datetime.now())  # so that all its prompts have one date
        self._plain = tokenizer.backend_tokenizer if isinstance(tokenizer, StoredTokenizer) else self._copy()
        self._controls = {
            index: token
            for index, token in self._plain.get_added_tokens_decoder().items()
            if token.special or _MARKUP.fullmatch(token.content)
        }

    @property
    def prints_date(self) -> bool:
        return _DATE_CALL.search(self._template()) is not None

    def on_date(self, date: str | None) -> "ChatEncoder":
        """An encoder whose template takes this day, as YYYY-MM-DD, for today. None is the real today."""
        if not self.prints_date:
            return self
        dated, now = copy(self), datetime.now() if date is None else datetime.fromisoformat(date)
        dated._template_options = self._template_options | self._dated_template(now)
        return dated

    def with_system(self, system: str | None) -> "ChatEncoder":
        if system is None:
            return self
        other = copy(self)
        other.system = system
        other.encode("")  # refuses a template that has no place for it
        return other

    def encode(self, message: str) -> Encoded:
        """One user turn with the generation prompt. With no chat template, the bare message."""
        before, _, after = self._render(_PLACEHOLDER).partition(_PLACEHOLDER)
        text = self._render(message)
        start, end = len(before), len(text) - len(after)
        shown = text[start:end]
        if text != before + shown + after or shown not in (message, message.strip()):
            raise FaithsumError("the tokenizer's chat template rewrites the message, so sentences cannot be located")
        if self._template_options.get("enable_thinking") is False:
            text += _thought_ending(after)
        ids, offsets = self._tokenise(
            text, [*self._system_range(before), (start, end)], not self.tokenizer.chat_template
        )
        return Encoded(text, ids, offsets, start - max(0, message.find(shown)))

    def encode_turns(self, turns: Sequence[Turn], located: int = 0) -> Encoded:
        """A whole chat with the generation prompt. Its `message_start` is that of the turn numbered `located`."""
        marks = [f"\ue000{number}\ue000" for number in range(len(turns))]
        frames = _TURN.split(self._render_turns([Turn(t.role, mark) for t, mark in zip(turns, marks, strict=True)]))
        if frames[1::2] != marks:
            raise FaithsumError("the model's chat template drops or reorders some of these messages")
        text, at, theirs = self._render_turns(turns), len(frames[0]), []
        for (_, content), frame in zip(turns, frames[2::2], strict=True):
            forms = content, content.strip(), content.rstrip(), content.lstrip()
            if (shown := next((each for each in forms if text.startswith(each + frame, at)), None)) is None:
                break
            theirs.append((at, at + len(shown)))
            at += len(shown) + len(frame)
        if len(theirs) < len(turns) or at != len(text) or not text.startswith(frames[0]):
            raise FaithsumError("the model's chat template rewrites a message, or takes some of it for a command")
        start = theirs[located][0] - turns[located].content.find(text[slice(*theirs[located])])
        if self._template_options.get("enable_thinking") is False:
            text += _thought_ending(frames[-1])
        return Encoded(text, *self._tokenise(text, theirs, not self.tokenizer.chat_template), start)

    def encode_text(self, text: str) -> Encoded:
        """A user's text as a whole prompt, with no template."""
        return Encoded(text, *self._tokenise(text, [(0, len(text))], wrap=True))

    def encode_reply(self, text: str) -> Encoded:
        """A user's text as the model's reply, with no template and no end token."""
        return Encoded(text, *self._tokenise(text, [(0, len(text))], wrap=False))

    def counts(self, texts: Sequence[str]) -> list[int]:
        """Each text's tokens. The count of one that is longer than a block may be a few off."""
        return [sum(self._block_counts(text)) for text in texts]

    def exceeds(self, text: str, tokens: int) -> bool:
        """By `counts`, but it reads no further than it must. A token has at least a byte."""
        may_exceed = len(text.encode(errors="replace")) > tokens
        return may_exceed and any(count > tokens for count in accumulate(self._block_counts(text)))

    def surely_exceeds(self, text: str, tokens: int) -> bool:
        """Whether a text of several blocks has more than so many tokens. It reads no further than it must."""
        least = accumulate(count - SEAM_TOKENS for count in self._block_counts(text))
        return len(text) > BLOCK and any(count > tokens for count in least)

    def _block_counts(self, text: str) -> Iterator[int]:
        start = 0
        while start < len(text):
            end = start + BLOCK
            if end < len(text) and (space := text.rfind(" ", start + BLOCK // 2, end)) > 0:
                end = space
            _check_unicode(block := text[start:end])
            yield len(self._plain.encode(block, add_special_tokens=False))
            start = end

    def decode_reply(self, prompt: Encoded, tokens: Sequence[int]) -> str:
        """With control tokens. It is decoded after the prompt, since SentencePiece drops a text's leading space."""
        before = self.decode(prompt.ids, keep_controls=True)
        return self.decode([*prompt.ids, *tokens], keep_controls=True)[len(before) :]

    def reencode_reply(self, prompt: Encoded, reply: str) -> Encoded:
        """The model's own reply, control tokens included, as it tokenises when it follows the prompt."""
        skip = len(self._plain.encode(prompt.text, add_special_tokens=False))
        whole, shift = self._plain.encode(prompt.text + reply, add_special_tokens=False), len(prompt.text)
        return Encoded(reply, whole.ids[skip:], [(start - shift, end - shift) for start, end in whole.offsets[skip:]])

    def decode(self, ids: Sequence[int], keep_controls: bool = False) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=not keep_controls)

    def tokens_at(self, ids: Sequence[int], start: int, end: int) -> Range:
        """The tokens that write characters [start, end) of `decode(ids)`."""

        def written(count: int) -> float:  # a character whose bytes have not all come counts as a half
            text = self.decode(ids[:count])
            return len(text.rstrip("\ufffd")) + text.endswith("\ufffd") / 2

        first = bisect_right(range(1, len(ids)), float(start), key=written)
        return first, bisect_left(range(len(ids)), float(end), first + 1, key=written)

    def _render(self, message: str, system: str | None = None) -> str:
        system = system or self.system
        return self._render_turns([*([Turn("system", system)] if system else []), Turn("user", message)])

    def _render_turns(self, turns: Sequence[Turn]) -> str:
        if not self.tokenizer.chat_template:
            return "\n\n".join(turn.content for turn in turns)
        try:
            return self.tokenizer.apply_chat_template(
                [turn._asdict() for turn in turns], tokenize=False, add_generation_prompt=True, **self._template_options
            )
        except TemplateError as error:
            what = "a system prompt" if [turn.role for turn in turns] == ["system", "user"] else "these messages"
            raise FaithsumError(f"the model's chat template refuses {what}: {error}") from error

    def _system_range(self, opening: str) -> list[Range]:
        """Where the system prompt stands in what is rendered before the message."""
        if self.system is None:
            return []
        before, found, after = self._render(_PLACEHOLDER, _SYSTEM).partition(_PLACEHOLDER)[0].partition(_SYSTEM)
        if not found:
            raise FaithsumError("the model's chat template has no place for a system prompt before the message")
        return [(len(before), len(opening) - len(after))]

    def _template(self) -> str:
        template = self.tokenizer.chat_template
        return (template.get("default") if isinstance(template, dict) else template) or ""

    def _dated_template(self, now: datetime) -> dict[str, str]:
        """The option that writes the date into a template that asks for it. Templates are given data, no functions."""
        dated, calls = _DATE_CALL.subn(lambda call: json.dumps(now.strftime(call["pattern"])), self._template())
        return {"chat_template": dated} if calls else {}

    def _copy(self) -> Tokenizer:
        """A private tokenizer, free of the padding and truncation that earlier calls leave on the caller's."""
        own = Tokenizer.from_str(self.tokenizer.backend_tokenizer.to_str())
        own.no_padding()
        own.no_truncation()
        return own

    @cached_property
    def _literal(self) -> Tokenizer:
        literal = self._copy()
        literal.add_special_tokens([AddedToken(token.content, special=True) for token in self._controls.values()])
        literal.encode_special_tokens = True
        if isinstance(literal.model, models.Unigram):  # T5's kind has them as pieces too, so each is split apart
            names = (token.content for token in self._controls.values())
            starts = Regex("|".join(f"{re.escape(name[0])}(?={re.escape(name[1:])})" for name in names))
            steps = [literal.pre_tokenizer, pre_tokenizers.Split(starts, "isolated")]
            literal.pre_tokenizer = pre_tokenizers.Sequence([step for step in steps if step is not None])
        return literal

    def _tokenise(self, text: str, theirs: Sequence[Range], wrap: bool) -> tuple[list[int], list[Range]]:
        """Tokenises text of which some ranges are the user's. `wrap` adds the tokenizer's own start token."""
        _check_unicode(text)
        whole = self._plain.encode(text, add_special_tokens=False)
        ids, offsets = whole.ids, whole.offsets
        # An unknown character also gives a control token, but does not spell it.
        controls = [
            (index, first + at, first + at + len(self._controls[token].content))
            for index, (token, (first, last)) in enumerate(zip(ids, offsets, strict=True))
            if token in self._controls and (at := text[first:last].find(self._controls[token].content)) >= 0
        ]
        own = [(index, low, high) for index, low, high in controls if all(low >= b or high <= a for a, b in theirs)]
        # Tokenise again between the template's own control tokens: merges cross any other seam.
        edges, spelled = [-1, *(index for index, _, _ in own), len(ids)], {each[0] for each in set(controls) - set(own)}
        for before, high in reversed(list(pairwise(edges))):
            if any(before < index < high for index in spelled):
                shift = offsets[before][1] if before >= 0 else 0
                stop = offsets[high][0] if high < edges[-1] else len(text)
                middle = self._literal.encode(text[shift:stop], add_special_tokens=False)
                ids[before + 1 : high] = middle.ids
                offsets[before + 1 : high] = [(first + shift, last + shift) for first, last in middle.offsets]
        if wrap:
            probe = self._plain.encode("a", add_special_tokens=True)
            opening = probe.ids[: probe.special_tokens_mask.index(0)]
            ids, offsets = opening + ids, [(0, 0)] * len(opening) + offsets
        return ids, offsets
