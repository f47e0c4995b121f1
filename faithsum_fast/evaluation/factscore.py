"""FactScore: a judge breaks a summary into atomic facts, then says of each whether the document bears it out."""

import re
import string
from collections.abc import Iterator, Sequence

from faithsum_fast.errors import FaithsumError
from faithsum_fast.evaluation.base import Example, Options, Scorer, Values, ratio
from faithsum_fast.evaluation.judges import EndpointJudge, Interview, LocalJudge, Questions
from faithsum_fast.text.sentences import PUNKT, Document

LISTING_TOKENS, DOCUMENT_WORDS = 64, 3000
REQUEST = "Please breakdown the following sentence into independent facts: "
DEMONSTRATIONS = {
    "The council closed the old bridge on Monday after an inspection.": (
        "The council closed the old bridge.",
        "The bridge was closed on Monday.",
        "The bridge was closed after an inspection.",
    ),
    "Prices rose in March.": ("Prices rose in March.",),
    "A 34-year-old nurse won the city marathon in record time.": (
        "A nurse won the city marathon.",
        "The nurse is 34 years old.",
        "The nurse set a record time.",
    ),
    "The company, which makes batteries, will cut 200 jobs.": (
        "The company makes batteries.",
        "The company will cut 200 jobs.",
    ),
    "Police said that two men were arrested and later released.": (
        "Police said that two men were arrested.",
        "Police said that the men were later released.",
    ),
    "The museum did not say when the stolen painting was found.": (
        "A painting was stolen.",
        "The painting was found.",
        "The museum did not say when the painting was found.",
    ),
    "Heavy rain flooded three villages, and the railway remains shut.": (
        "Heavy rain flooded three villages.",
        "The railway remains shut.",
    ),
    "The study of 900 children linked poor sleep to lower marks.": (
        "The study covered 900 children.",
        "The study linked poor sleep to lower marks.",
    ),
}
_SHOWN = "".join(
    REQUEST + sentence + "".join(f"\n- {fact}" for fact in facts) + "\n\n" for sentence, facts in DEMONSTRATIONS.items()
)
_LISTED = re.compile(r"^[ \t]*(?:[-*•]|\d+[.)])[ \t]+(.*\S)", re.MULTILINE)
_VACUOUS = re.compile(r"\b(?:someone|somebody|something|(?:is|are|was|were) mentioned)\b| to\.?$", re.IGNORECASE)


def load(options: Options) -> Scorer:
    name, url = options.factscore_model, options.factscore_url
    judge = EndpointJudge(name, url) if url else LocalJudge(name, options.dtype, options.device)

    def score(examples: Sequence[Example]) -> Iterator[Values | FaithsumError]:
        return judge.answer(map(_interview, examples))

    return score


def facts_in(listing: str) -> list[str]:
    return [fact for fact in _LISTED.findall(listing) if len(fact.split()) > 2 and not _VACUOUS.search(fact)]


def _interview(example: Example) -> Interview:
    sentences = Document.split(example.summary, splitter=PUNKT).sentences
    listings = yield Questions([_SHOWN + REQUEST + sentence for sentence in sentences], LISTING_TOKENS)
    facts = [fact for listing in listings for fact in facts_in(listing)]
    distinct, head = list(dict.fromkeys(facts)), _head(example.document)
    replies = yield Questions([f"{head}\n\nInput: {fact} True or False?\nOutput:" for fact in distinct], 1)
    answers = [reply.strip().lower() for reply in replies]
    return {
        "factscore": 100 * ratio(answers.count("true"), len(facts)),  # repeated facts are true only once
        "facts": len(facts),
        # These two show a judge that cannot do the job, which would otherwise only lower the score.
        "facts_unanswered": sum(answer not in ("true", "false") for answer in answers),
        "sentences_without_facts": sum(not facts_in(listing) for listing in listings),
        "verdicts": [{"fact": fact, "answer": answer} for fact, answer in zip(distinct, answers, strict=True)],
    }


def _head(document: str) -> str:
    head = " ".join(["Answer the question based on the given context.", *document.split()[:DOCUMENT_WORDS]])
    return head if head[-1] in string.punctuation else head + "."
