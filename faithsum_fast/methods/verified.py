"""`verified`: check each sentence as it is written, and branch where one is not supported."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import torch

from faithsum_fast.checking.support import Verdict
from faithsum_fast.engine.requests import Generation, Recipe
from faithsum_fast.methods.base import Sentence
from faithsum_fast.methods.prompted import PromptedRecipes
from faithsum_fast.methods.table import REPAIR_SENTENCES
from faithsum_fast.results.summary import SUPPORTED, Summary
from faithsum_fast.text.endings import whole_sentences
from faithsum_fast.text.limits import Length
from faithsum_fast.text.overlap import words_of
from faithsum_fast.text.prompts import Message
from faithsum_fast.text.sentences import Document

MOST_REPAIRS = 4  # sentences of one summary for which alternatives are tried
SPARE_TOKENS = 16  # by which an alternative may be longer than what it replaces
REPEAT_SHARE = 0.7  # a sentence is a repetition if this share of its words are in one earlier sentence


class Way(NamedTuple):
    """The prompts under which an alternative sentence is decoded."""

    positive: Message
    negative: Message | None = None
    evidence: Sequence[int] = ()  # the source sentences that the message lists


class Branch(NamedTuple):
    """An alternative to one sentence."""

    written: Generation  # the whole summary, up to the end of that sentence
    sentence: Sentence


class VerifiedRecipes(PromptedRecipes):
    """Writes a plain summary, then checks it sentence by sentence and rewrites those that lack support."""

    def summarize(self, document: Document, result: Summary, pin_prompt: bool = False) -> Recipe[None]:
        plain = Way(self._wording.base_message(document.text))
        prompt = self._prompt(result, "positive", plain.positive)
        request, by_source = self._citing(self._final_request(prompt), prompt, plain.positive, document, ())
        (first,) = yield [replace(request, rule=self._rule, pin_prompt=True)]
        written, result.draft = by_source(first), self._text(first.tokens)
        known: dict[str, Verdict] = {}
        index = repairs = 0
        while repairs < MOST_REPAIRS and index < len(sentences := self._kept_sentences(written)):
            (verdict,) = yield from self._checks.verdicts(document, [sentences[index]], known)
            if verdict.support < self._checks.sure:
                repairs += 1
                if better := (yield from self._repair(document, written, sentences[: index + 1], known)):
                    written = yield from self._go_on(document, plain, better, written, sentences[index + 1 :])
            index += 1
        yield from self._end(document, result, written, known)

    def _stages(self, document: Document, evidence: Sequence[int]) -> Iterator[list[Way]]:
        """The ways to try, in stages. A stage runs only if no earlier one reached a sure support."""
        wording, base = self._wording, self._wording.base_message(document.text)
        blind, best, in_order = wording.without_document(), evidence[:REPAIR_SENTENCES], sorted(evidence[:3])
        points, passage = ([document.sentence(index) for index in own] for own in (best, in_order))
        yield [Way(base, blind), Way(wording.points_only(passage), blind, in_order)]
        yield [
            Way(wording.focus_after(document.text, points), base, best),
            Way(wording.points_only(points), None, best),
        ]

    def _repair(
        self, document: Document, written: Generation, sentences: Sequence[Sentence], known: dict[str, Verdict]
    ) -> Recipe[Branch | None]:
        """A better supported version of the last of the sentences, if one is found."""
        best, doubt = None, known[sentences[-1].text]
        support, stages, fork = doubt.support, self._stages(document, doubt.evidence), sentences[-1].tokens[0]
        if support >= SUPPORTED:
            # Keep the first half of a sentence that passes. Rewritten whole, it often turns to a lesser point.
            stages, fork = islice(stages, 1), self._halfway(written.tokens, *sentences[-1].tokens)
        for ways in stages:
            branches = yield from self._branches(document, written, sentences, ways, fork)
            found = list(filter(None, branches))
            verdicts = yield from self._checks.verdicts(document, [branch.sentence for branch in found], known)
            for branch, verdict in zip(found, verdicts, strict=True):
                if verdict.support > support:
                    best, support = branch, verdict.support
            if support >= self._checks.sure:
                break
        return best

    def _halfway(self, tokens: Sequence[int], start: int, end: int) -> int:
        """The last token that begins a word in the first half of a sentence."""
        for index in range((start + end) // 2, start, -1):
            if self._text(tokens[start : index + 1]).startswith(self._text(tokens[start:index]) + " "):
                return index
        return start

    def _branches(
        self, document: Document, written: Generation, sentences: Sequence[Sentence], ways: Sequence[Way], fork: int
    ) -> Recipe[list[Branch | None]]:
        """Each way's version of the last sentence from token `fork` on, or None where that is not usable."""
        start, end = sentences[-1].tokens
        limits = (start + end) // 2 - fork, start + 3 * (end - start) // 2 + SPARE_TOKENS - fork
        length = self._length and replace(self._length, sentences=len(sentences))
        results = yield from self._continue(document, ways, _cut(written, fork), *limits, written.tokens, length)
        return [None if each is None else self._branch(each, sentences) for each in results]

    def _branch(self, written: Generation, old: Sequence[Sentence]) -> Branch | None:
        text, earlier = self._text(written.tokens), [each.text for each in old[:-1]]
        kept = [(0, len(whole_sentences(text, self.settings.splitting) if written.finish_reason == "length" else text))]
        if self._length and kept[0][1]:
            new = self._kept_sentences(written)[: len(old)]
        else:
            new = self._sentences(written.tokens, kept, self._citing_scorer(written))[: len(old)]
        if len(new) < len(old) or [each.text for each in new[:-1]] != earlier:
            return None
        words = words_of(new[-1].text)
        # A scrap or a repetition is easy to support, and says nothing.
        if 2 * len(new[-1].text) < len(old[-1].text) or not words:
            return None
        if any(len(words & words_of(each)) >= REPEAT_SHARE * len(words) for each in earlier):
            return None
        return Branch(_cut(written, new[-1].tokens[1]), new[-1])

    def _go_on(
        self, document: Document, plain: Way, branch: Branch, old: Generation, later: Sequence[Sentence]
    ) -> Recipe[Generation]:
        """The whole summary after a repair. Later sentences may refer to the old one, so they are written again."""
        least = self.settings.min_new_tokens - len(branch.written.tokens)
        if not later and least <= 0:
            return branch.written._replace(finish_reason="stop")
        (whole,) = yield from self._continue(
            document, [plain], branch.written, least, self.context, old.tokens, self._length
        )
        return whole or branch.written._replace(finish_reason="length")

    def _continue(
        self,
        document: Document,
        ways: Sequence[Way],
        start: Generation,
        least: int,
        most: int,
        draft_hint: Sequence[int],
        length: Length,
    ) -> Recipe[list[Generation | None]]:
        """`start` and what each way writes after it, or None for a way that has no room."""
        most = min(most, self.settings.max_new_tokens - len(start.tokens))
        asked = {}
        for index, way in enumerate(ways):
            prompt = self._encoder.encode(way.positive.text)
            positive = prompt.ids + start.tokens
            negative = way.negative and self._encoder.encode(way.negative.text).ids + start.tokens
            if most > 0 and max(len(positive), len(negative or ())) + most <= self.context:
                request = replace(
                    self._final_request(prompt),
                    stop=replace(self._stop(), length=length, written=tuple(start.tokens)) if length else None,
                    prompt=positive,
                    negative=negative,
                    written=len(start.tokens),
                    max_new_tokens=most,
                    min_new_tokens=max(0, least),
                    rule=self._rule,
                    draft_hint=draft_hint,
                )
                asked[index] = self._citing(request, prompt, way.positive, document, way.evidence)
        results = yield [request for request, _ in asked.values()]
        more = {index: asked[index][1](each) for index, each in zip(asked, results, strict=True)}
        return [_joined(start, more[index]) if index in more else None for index in range(len(ways))]


def _cut(written: Generation, tokens: int) -> Generation:
    assert written.mass is not None
    logprobs = written.logprobs and written.logprobs[:tokens]
    return written._replace(tokens=written.tokens[:tokens], mass=written.mass[:tokens], logprobs=logprobs)


def _joined(start: Generation, more: Generation) -> Generation:
    assert start.mass is not None and more.mass is not None
    logprobs = more.logprobs and [*(start.logprobs or ()), *more.logprobs]
    return more._replace(tokens=start.tokens + more.tokens, mass=torch.cat([start.mass, more.mass]), logprobs=logprobs)
