"""The wording of questions and of their refusal. A `question` may also be a topic, such as "the budget"."""

import re

from faithsum_fast.text.limits import ARTICLE_SENTENCES, Length
from faithsum_fast.text.overlap import words_of

UNANSWERED = "The document does not say."
UNANSWERED_BY_SEVERAL = "The documents do not say."

_WH = r"(?:who|whom|whose|what|which|when|where|why|how)(?![\w-])"
_VERB = r"(?:is|are|was|were|do|does|did|has|have|had|can|could|will|would|should)(?![\w-])"
_QUESTION = re.compile(rf"[?？؟]|^\W*(?:{_WH}|{_VERB})", re.IGNORECASE)
_YES_OR_NO = re.compile(rf"\W*{_VERB}[^?]*\?*", re.IGNORECASE)
# These begin in the same way, but ask for more: "Is it red or blue?", "Can you name him?", "Does it say who won?"
_ASKS_MORE = re.compile(rf"\bor\b(?! not\b)|^\W*{_VERB} you\b|\b(?:say|mention|explain|known?) {_WH}", re.IGNORECASE)
_DETAIL = re.compile(rf"\W*{_WH}(?!.*\bor\b)", re.IGNORECASE)
_VERDICT = re.compile(r"^\W*(?:yes|no)(?:[,.!]\s*(?:the document states that )?|$)", re.IGNORECASE)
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


def is_yes_or_no(question: str) -> bool:
    """Whether it is one English question that a yes or a no would answer."""
    return bool(_YES_OR_NO.fullmatch(question)) and not _ASKS_MORE.search(question)


def with_grounds(question: str) -> str:
    """Rewords a yes/no question to ask for the fact behind it. Asked bare, a small model often takes the wrong side."""
    return f"{question.rstrip('?. ').removesuffix(' or not')} or not, and how do we know?"


def claim_of(answer: str) -> str:
    """What an answer to a yes/no question asserts, without its yes or no. A bare "No." asserts nothing."""
    return _VERDICT.sub("", answer.strip()).rstrip(".")


def evades(question: str, answer: str) -> bool:
    """Whether it only repeats a question that asks for a detail: "Which school did he go to?" "He did go to a school."

    A question that offers a choice is rightly answered in its own words.
    """
    return bool(_DETAIL.match(question)) and words_of(answer) <= words_of(question) | {"a", "an", "the"}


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


def claim_request(claim: str) -> str:
    """Asks whether the document has the claim. Unlike a yes/no question, a claim leaves No only one meaning."""
    return f"Does the document above mention that {claim}? Reply Yes or No."


def yes_or_no_request(question: str) -> str:
    """Asks whether the document has an answer."""
    if is_question(question):
        return f'Does the document above give the answer to the question "{question}" Reply Yes or No.'
    topic = _REQUEST.sub("", question).rstrip(".")  # no document says anything about "Explain"
    return f'Does the document above say anything about "{topic}"? Reply Yes or No.'
