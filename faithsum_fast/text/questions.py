"""The wording of questions and of their refusal. A `question` may also be a topic, such as "the budget"."""

import re

from faithsum_fast.text.limits import ARTICLE_SENTENCES, Length

UNANSWERED = "The document does not say."
UNANSWERED_BY_SEVERAL = "The documents do not say."

_QUESTION = re.compile(
    r"[?？؟]|^\W*(?:who|whom|whose|what|which|when|where|why|how|is|are|was|were|do|does|did|has|have|had|can|could"
    r"|will|would|should)(?![\w-])",
    re.IGNORECASE,
)
_REQUEST = re.compile(
    r"^\W*(?:please )?(?:summari[sz]e|explain|describe|compare|outline|list|give|tell) (?!of )(?:me )?(?:about )?",
    re.IGNORECASE,
)
_SOURCE = r"the (?:given |provided )?(?:document|text|article|passage)s?\b(?: above| provided)?"
_TOLD = r"(?:\w+ly )?(?:say|said|mention|state|specif|provide|give|contain|include|discuss|indicate|address)"
_REFUSAL = re.compile(
    rf"^\W*(?:\w+, )?{_SOURCE} do(?:es)?(?: not|n['’]t) {_TOLD}"
    rf"|\b(?:not {_TOLD}\w*|no (?:information|mention)\b[^.]*) in {_SOURCE}",
    re.IGNORECASE,
)


def is_question(text: str) -> bool:
    """Otherwise it is a topic, or a request such as "Explain the delay"."""
    return bool(_QUESTION.search(text))


def answer_sentences(question: str) -> int:
    """The default length. Given room for more, a small model pads an answer with guesses."""
    return 1 if is_question(question) else ARTICLE_SENTENCES


def is_refusal(sentence: str) -> bool:
    """Whether it says that the document has no answer."""
    return bool(_REFUSAL.search(sentence))


def answer_request(question: str, length: Length, may_refuse: bool = False, instruction: str | None = None) -> str:
    """The question comes last, so that all questions on a document share the rest in the cache."""
    parts = [f"Answer the question from the document above, {length.phrase('short')}. Add nothing else."]
    parts += [f'If the document does not give the answer, reply "{UNANSWERED}"'] * may_refuse
    parts += [instruction.strip()] if instruction else []
    if not (is_question(question) or _REQUEST.match(question)):
        question = f"What does the document say about {question.rstrip('.')}?"
    return f"{' '.join(parts)}\n\nQuestion: {question}"


def yes_or_no_request(question: str) -> str:
    """Asks whether the document has an answer."""
    if is_question(question):
        return f'Does the document above give the answer to the question "{question}" Reply Yes or No.'
    topic = _REQUEST.sub("", question).rstrip(".")  # no document says anything about "Explain"
    return f'Does the document above say anything about "{topic}"? Reply Yes or No.'
