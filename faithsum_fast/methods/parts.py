"""Cuts a document into parts that fit a model."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

from faithsum_fast.errors import TOO_LONG, FaithsumError
from faithsum_fast.text.chat import ChatEncoder
from faithsum_fast.text.sentences import Document
from faithsum_fast.text.spans import Range, Spans

PART_TOKENS = 4096  # the most in a part: attention costs more in longer parts, and their summaries leave out more

Origin = list[int]  # the sentences of the user's document that a piece of text stands for, best first


class Text(NamedTuple):
    """A text derived from the user's document, such as a part or some notes, that knows where it came from."""

    document: Document
    origins: Sequence[Origin]  # of each sentence
    sizes: Sequence[int]  # each sentence's tokens

    @classmethod
    def of(
        cls, document: Document, origins: Iterable[Origin], encoder: ChatEncoder, longest: int, enough: float = math.inf
    ) -> "Text":
        """A sentence of more than `longest` tokens is cut into pieces, between words if it has any.

        The rest of the document is left out once the text has `enough` tokens.
        """

        def pieces(start: int, end: int) -> Iterator[tuple[Range, int]]:
            sentence = document.text[start:end]
            if not encoder.surely_exceeds(sentence, longest):
                (size,) = encoder.counts([sentence])
                if size <= longest or end - start < 2:
                    yield (start, end), size
                    return
            middle = (start + end) // 2
            gap = re.compile(r"\s+").search(document.text, middle, (middle + end) // 2)
            yield from pieces(start, gap.start() if gap else middle)
            yield from pieces(gap.end() if gap else middle, end)

        spans, own, sizes, total = Spans(), [], [], 0
        whole = zip(document.spans, origins, strict=True)
        for span, size, origin in ((*piece, origin) for each, origin in whole for piece in pieces(*each)):
            spans.append(span)
            own.append(origin)
            sizes.append(size)
            if (total := total + size) >= enough:
                break
        return cls(Document(document.text, spans), own, sizes)

    def part(self, first: int, end: int) -> "Text":
        return Text(self.document.part(first, end), self.origins[first:end], self.sizes[first:end])

    def parts(self, fits: Callable[[Document], bool], size: int) -> list["Text"]:
        """Cuts it into parts of about equal length, each of at most about `size` tokens. No sentence is lost."""
        ends = list(accumulate(size + 1 for size in self.sizes))  # a token for the space after each sentence
        count = -(-ends[-1] // min(size, PART_TOKENS))
        runs = [list(run) for _, run in groupby(range(len(ends)), lambda index: (ends[index] - 1) * count // ends[-1])]
        return [part for run in runs for part in self.part(run[0], run[-1] + 1)._halved(fits)]

    def _halved(self, fits: Callable[[Document], bool]) -> Iterator["Text"]:
        if fits(self.document):
            yield self
        elif (count := len(self.sizes)) == 1:
            raise no_room()
        else:
            yield from self.part(0, count // 2)._halved(fits)
            yield from self.part(count // 2, count)._halved(fits)


def no_room() -> FaithsumError:
    return FaithsumError(
        f"{TOO_LONG}, and the model's context leaves too little room for its parts beside the prompt and the summary: "
        "ask for fewer new tokens or key sentences, or use a model with a longer context"
    )
