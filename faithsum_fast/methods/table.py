"""The table of methods. `faithsum --help` reads it, so it must not import torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from faithsum_fast.text.prompts import Message, Style
from faithsum_fast.text.sentences import Document


class Prompt(NamedTuple):
    """One side of a method."""

    write: Callable[[Style, Document, Sequence[str]], Message]  # from the wording, the document and its key sentences
    copies_document: bool = False  # the document is moved or altered in it, so it cannot share the draft's cache


DOCUMENT = Prompt(lambda style, document, _: style.base_message(document.text))
NO_DOCUMENT = Prompt(lambda style, *_: style.without_document())
KEYS_AFTER = Prompt(lambda style, document, keys: style.focus_after(document.text, keys))
KEYS_BEFORE = Prompt(lambda style, document, keys: style.focus_before(document.text, keys), copies_document=True)
KEYS_ONLY = Prompt(lambda style, _, keys: style.points_only(keys))
KEYS_MASKED = Prompt(lambda style, document, keys: Message(style.base(document.masking(keys))), copies_document=True)


class Contrast(Enum):
    """How the logits of a step become scores."""

    FIXED = auto()  # against the negative prompt, if there is one, with the weight `alpha`
    ADAPTIVE = auto()  # the weight is the two prompts' divergence at that step, and at least `alpha_floor`
    LAYERS = auto()  # against an early layer of the same sequence


@dataclass(frozen=True)
class Method:
    """All that sets one method apart. Recipes, the memory estimate and `compare` read this, and never its name."""

    positive: Prompt = DOCUMENT
    negative: Prompt | None = None
    rule: Contrast = Contrast.FIXED
    drafts: bool = False  # a first pass finds the key sentences
    repairs: bool = False  # checks each sentence that it wrote, and rewrites those that lack support
    paper_penalty: float = 1.0  # the repetition penalty under the paper's preset

    @property
    def weighted(self) -> bool:
        """Whether `alpha` weighs a negative prompt."""
        return self.negative is not None and self.rule is Contrast.FIXED

    @property
    def two_passes(self) -> bool:
        return self.drafts or self.repairs

    @property
    def sequences(self) -> int:
        """The most that it decodes at once for one document. A repair tries two contrasted pairs."""
        return 4 if self.repairs else 1 if self.negative is None else 2

    @property
    def document_copies(self) -> int:
        """How many times the cache holds the document."""
        return 1 + sum(prompt.copies_document for prompt in (self.positive, self.negative) if prompt)

    def repeated_sentences(self, key_sentences: int) -> int:
        """The most sentences that a prompt quotes besides the whole document."""
        return REPAIR_SENTENCES if self.repairs else key_sentences if self.drafts else 0


REPAIR_SENTENCES = 2  # of its evidence, that a repair lists after the document

PLAIN = Method()
METHODS = {
    "plain": PLAIN,
    "cad": Method(DOCUMENT, NO_DOCUMENT, paper_penalty=1.2),
    "adacad": Method(DOCUMENT, NO_DOCUMENT, Contrast.ADAPTIVE),
    "dola": Method(rule=Contrast.LAYERS, paper_penalty=1.2),
    "attribution": Method(KEYS_AFTER, drafts=True),
    "attribution-prefix": Method(KEYS_BEFORE, drafts=True),
    "attribution-only": Method(KEYS_ONLY, drafts=True),
    "attribution-cd": Method(KEYS_AFTER, DOCUMENT, drafts=True, paper_penalty=1.2),
    "attribution-cd-mask": Method(DOCUMENT, KEYS_MASKED, drafts=True, paper_penalty=1.2),
    "verified": Method(repairs=True),
}
GUIDED = tuple(name for name, method in METHODS.items() if method.drafts)
