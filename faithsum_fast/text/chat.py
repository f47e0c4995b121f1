"""Wraps a message in the model's chat template and tokenises it, so that a user's text is never a control token."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer

from faithsum_fast.errors import FaithsumError
from faithsum_fast.text.sentences import Range
from faithsum_fast.text.tokenizer import StoredTokenizer

_PLACEHOLDER = "\ue000message\ue000"
_MARKUP = re.compile(r"<.+>|\[.+\]")  # added tokens such as <think> steer a model without being marked special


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


class ChatEncoder:
    """Owns the way from a message to a prompt's tokens and their places in the text, and back from tokens to text."""

    def __init__(self, tokenizer: Any, **template_options: Any) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise FaithsumError(f"{type(tokenizer).__name__} gives no character offsets: use a fast tokenizer")
        self.tokenizer, self._template_options = tokenizer, template_options
        self._plain = tokenizer.backend_tokenizer if isinstance(tokenizer, StoredTokenizer) else self._copy()
        self._controls = {
            index: token
            for index, token in self._plain.get_added_tokens_decoder().items()
            if token.special or _MARKUP.fullmatch(token.content)
        }

    def encode(self, message: str) -> Encoded:
        """One user turn with the generation prompt. With no chat template, the bare message."""
        for _ in range(2):  # a template may print the date, which can change between two renderings
            before, _placeholder, after = self._render(_PLACEHOLDER).partition(_PLACEHOLDER)
            text = self._render(message)
            start, end = len(before), len(text) - len(after)
            shown = text[start:end]
            if text == before + shown + after and shown in (message, message.strip()):
                break
        else:
            raise FaithsumError("the tokenizer's chat template rewrites the message, so sentences cannot be located")
        ids, offsets = self._tokenise(text, start, end, wrap=not self.tokenizer.chat_template)
        return Encoded(text, ids, offsets, start - max(0, message.find(shown)))

    def encode_reply(self, text: str) -> Encoded:
        """A user's text as the model's reply, with no template and no end token."""
        return Encoded(text, *self._tokenise(text, 0, len(text), wrap=False))

    def counts(self, texts: Sequence[str]) -> list[int]:
        """Each text's tokens."""
        _check_unicode(*texts)
        return [len(self._plain.encode(text, add_special_tokens=False)) for text in texts]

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

    def _render(self, message: str) -> str:
        if not self.tokenizer.chat_template:
            return message
        return self.tokenizer.apply_chat_template(
            [{"role": "user", "content": message}], tokenize=False, add_generation_prompt=True, **self._template_options
        )

    def _copy(self) -> Tokenizer:
        """A private tokenizer, free of the padding and truncation that earlier calls leave on the caller's."""
        copy = Tokenizer.from_str(self.tokenizer.backend_tokenizer.to_str())
        copy.no_padding()
        copy.no_truncation()
        return copy

    @cached_property
    def _literal(self) -> Tokenizer:
        literal = self._copy()
        literal.add_special_tokens([AddedToken(token.content, special=True) for token in self._controls.values()])
        literal.encode_special_tokens = True
        return literal

    def _tokenise(self, text: str, start: int, end: int, wrap: bool) -> tuple[list[int], list[Range]]:
        """Tokenises text whose characters [start, end) are the user's. `wrap` adds the tokenizer's own start token."""
        _check_unicode(text)
        whole = self._plain.encode(text, add_special_tokens=False)
        ids, offsets = whole.ids, whole.offsets
        # An unknown character also gives a control token, but does not spell it.
        controls = [
            (index, first + at, first + at + len(self._controls[token].content))
            for index, (token, (first, last)) in enumerate(zip(ids, offsets, strict=True))
            if token in self._controls and (at := text[first:last].find(self._controls[token].content)) >= 0
        ]
        if any(first < end and last > start for _, first, last in controls):
            # Tokenise again between the template's own control tokens: merges cross any other seam.
            low = max((index + 1 for index, _, last in controls if last <= start), default=0)
            high = min((index for index, first, _ in controls if first >= end), default=len(ids))
            shift = offsets[low - 1][1] if low else 0
            stop = offsets[high][0] if high < len(ids) else len(text)
            middle = self._literal.encode(text[shift:stop], add_special_tokens=False)
            ids[low:high] = middle.ids
            offsets[low:high] = [(first + shift, last + shift) for first, last in middle.offsets]
        if wrap:
            probe = self._plain.encode("a", add_special_tokens=True)
            opening = probe.ids[: probe.special_tokens_mask.index(0)]
            ids, offsets = opening + ids, [(0, 0)] * len(opening) + offsets
        return ids, offsets
