"""Answers a question about a document, or says that the document has no answer.

A small model seldom refuses, and invents an answer instead. So a short trial answer is judged first. The trial is
greedy and plain, which makes the decision the same under every method, length and seed.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.functional import logsigmoid

from faithsum_fast.engine.requests import Finished, Generate, Generation, Recipe, Score, advance
from faithsum_fast.methods.base import MethodContext
from faithsum_fast.methods.prompted import PromptedRecipes
from faithsum_fast.methods.settings import Settings
from faithsum_fast.results.summary import Summary
from faithsum_fast.text import questions
from faithsum_fast.text.chat import SEAM_TOKENS
from faithsum_fast.text.limits import Length
from faithsum_fast.text.prompts import Prose, about
from faithsum_fast.text.sentences import Document
from faithsum_fast.text.stems import share_in, stems_of

TRIAL = Length(sentences=1)
TRIAL_TOKENS = 48
# These were fitted on SmolLM2-1.7B-Instruct; docs/questions.md has the measurements.
BIAS, PER_LOGPROB, PER_WORDS, PER_NO = 2.2, 8.0, 2.0, 1.3
LEAST_TOPIC_ODDS = -0.5
LEAST_CLAIM_WORDS = 0.5  # of the words of a trial answer to a yes/no question, the share that the document must have
LEAST_CLAIM_ODDS = 0.5  # that the document mentions what that answer claims


class Decision(NamedTuple):
    answered: bool
    trial: Sequence[int]
    may_refuse: bool  # whether the trial's prompt offered the refusal


def is_unanswered(result: Summary) -> bool:
    """Whether its summary says that the document has no answer."""
    return result.summary in (questions.UNANSWERED, questions.UNANSWERED_BY_SEVERAL)


def refuse(result: Summary, settings: Settings, withheld: str | None = None) -> None:
    """Makes it say so. The sentence is ours, so it has no tokens, and it is no claim for the checker."""
    several = len({location.get("document") for location in result.locations or ()}) > 1
    result.summary = text = questions.UNANSWERED_BY_SEVERAL if several else questions.UNANSWERED
    result.draft, result.token_ids, result.finish_reason = withheld, [], "stop"
    result.logprobs = [] if settings.logprobs else None
    result.scores = result.key_sentences = result.quotes = None
    if settings.citations:
        result.citations = [{"span": [0, len(text)], "sources": [], "weights": []}]


def belief(logprob: float, words: float, odds: float) -> float:
    """The log-odds that the document has an answer.

    `logprob` is the mean over the trial's tokens, and `words` the share of its new words that the document has. `odds`
    are the model's own, of Yes against No. Only a No counts, since the smallest models say Yes to everything.
    """
    return BIAS + PER_LOGPROB * logprob + PER_WORDS * words + PER_NO * min(0.0, odds)


class AnswerRecipes(PromptedRecipes):
    """Decides whether the document has an answer, and then writes it as the method would write a summary."""

    def __init__(self, settings: Settings, context: MethodContext) -> None:
        super().__init__(settings, context)
        assert settings.question is not None
        self._question = settings.question.strip()
        self._yes_or_no = questions.is_yes_or_no(self._question)
        self._wording = self._worded(may_refuse=True)  # the longer of the two, so room is kept for it

    def room(self, reply: int | None) -> int:
        return super().room(reply) if reply else min(super().room(reply), self._trial_room)

    @cached_property
    def _trial_room(self) -> int:
        requests = questions.answer_request(self._question, TRIAL, True), questions.yes_or_no_request(self._question)
        frame = max(len(self._encoder.encode(about("", each).text).ids) for each in requests)
        return self.context - frame - SEAM_TOKENS - TRIAL_TOKENS

    def summarize(self, document: Document, result: Summary, pin_prompt: bool = False) -> Recipe[None]:
        answered, trial, may_refuse = yield from self._decide(document, result)
        if not answered:
            return self._refuse(result, self._text(trial) if trial else None)
        writer = copy(self)
        writer._wording = self._worded(may_refuse and not self._yes_or_no)  # otherwise as in the trial that passed
        yield from _hinted(super(AnswerRecipes, writer).summarize(document, result, pin_prompt), trial)
        if result.summary and self._only_refuses(result.summary):
            result.warnings.clear()  # they are about the text that is withheld
            self._refuse(result, result.summary)

    def check_again(self, document: Document, result: Summary) -> Recipe[None]:
        if not is_unanswered(result):
            yield from super().check_again(document, result)

    def _decide(self, document: Document, result: Summary) -> Recipe[Decision]:
        """A topic has no trial, since any sentence of the document would pass for one."""
        asked = self._probe(document, result, "answerable", questions.yes_or_no_request(self._question))
        if not questions.is_question(self._question):
            return Decision(_odds(*(yield asked)) >= LEAST_TOPIC_ODDS, (), may_refuse=False)
        yes, no, trial = yield [*asked, self._trial(document, result, may_refuse=True)]
        odds = _odds(yes, no)
        if echoed := odds > 0 and self._only_refuses(self._text(trial.tokens)):  # as the smallest models do
            (trial,) = yield [self._trial(document, result, may_refuse=False)]
        passed = self._passes(document, trial, odds)
        if passed and self._yes_or_no and (claim := questions.claim_of(self._text(trial.tokens))):
            asked = self._probe(document, result, "claim", questions.claim_request(claim))
            passed = _odds(*(yield asked)) >= LEAST_CLAIM_ODDS
        return Decision(passed, trial.tokens, may_refuse=not echoed)

    def _probe(self, document: Document, result: Summary, name: str, request: str) -> list[Score]:
        """Scores the replies Yes and No."""
        prompt = self._prompt(result, name, about(document.text, request))
        return [Score(prompt.ids, self._encoder.encode_reply(word).ids, pin_prompt=True) for word in ("Yes", "No")]

    def _worded(self, may_refuse: bool) -> Prose:
        settings = self.settings
        question = questions.with_grounds(self._question) if self._yes_or_no else self._question
        return Prose.saying(questions.answer_request(question, settings.length, may_refuse, settings.instruction))

    def _trial(self, document: Document, result: Summary, may_refuse: bool) -> Generate:
        message = about(document.text, questions.answer_request(self._question, TRIAL, may_refuse))
        return Generate(self._prompt(result, "trial", message).ids, TRIAL_TOKENS, 0, self._end_tokens, logprobs=True)

    def _passes(self, document: Document, trial: Generation, odds: float) -> bool:
        assert trial.logprobs is not None
        text = self._text(trial.tokens)
        if self._only_refuses(text) or questions.evades(self._question, text):
            return False
        if self._yes_or_no:
            # The odds are no use here: the model's No may answer the question itself. And since the trial makes its
            # claim in the question's words, those must be in the document too.
            return share_in(stems_of(text) or stems_of(self._question), document.text) >= LEAST_CLAIM_WORDS
        new = stems_of(text) - stems_of(self._question)
        words = share_in(new, document.text) if new else 1.0  # a short name has no stem, and a choice no new one
        return belief(fmean(trial.logprobs), words, odds) >= 0

    def _only_refuses(self, text: str) -> bool:
        return all(questions.is_refusal(text[start:end]) for start, end in self.settings.splitting.spans(text))

    def _refuse(self, result: Summary, withheld: str | None) -> None:
        refuse(result, self.settings, withheld)
        if self._listener:
            self._listener.text(result, str(result))


def _odds(yes: Tensor, no: Tensor) -> float:
    """From the log-odds of each reply's tokens to the log-odds of Yes against No."""
    return float(logsigmoid(yes).sum() - logsigmoid(no).sum())


def _hinted(recipe: Recipe[None], tokens: Sequence[int]) -> Recipe[None]:
    """The answer often equals the trial, so the engine may guess its tokens from there."""
    answer: Any = None
    while not isinstance(asked := advance(recipe, answer), Finished):
        try:
            answer = yield [
                replace(each, draft_hint=each.draft_hint or tokens) if isinstance(each, Generate) else each
                for each in asked
            ]
        except Exception as error:
            answer = error
