"""Turns a chat or a text completion into requests to the engine."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from typing import Any, NamedTuple

from faithsum_fast.attribution.heads import head_weights
from faithsum_fast.engine.requests import Generate, Generation, Recipe, Rule
from faithsum_fast.engine.sequence import check_fit
from faithsum_fast.errors import TOO_LONG, FaithsumError
from faithsum_fast.methods.dola import candidate_layers
from faithsum_fast.ops.attention_plan import Pooling
from faithsum_fast.server.choices import Choice
from faithsum_fast.server.config import BACKGROUND_TOKENS, MOST_CHOICES, MOST_LOGPROBS
from faithsum_fast.server.errors import ApiError
from faithsum_fast.server.grounding import Grounding
from faithsum_fast.server.openai_schema import DEFAULT_CHAT_TOKENS, ChatRequest, CompletionRequest, Message, Sampling
from faithsum_fast.server.service import Job, Service
from faithsum_fast.text.chat import Turn

DEFAULT_TEXT_TOKENS = 16  # as OpenAI has it


class Prompt(NamedTuple):
    ids: Sequence[int]
    negative: Sequence[int] | None
    pooling: Pooling | None = None


class Completion:
    """The texts of one request: `n` for each of its prompts."""

    def __init__(self, service: Service, asked: ChatRequest | CompletionRequest, job: Job) -> None:
        if service.info.generation is not None:
            raise ApiError(400, f"{service.info.name} takes no prompt: call /v1/summarize", "model")
        self.asked, self._service, self._config = asked, service, service.engine.model.config
        self._encoder = service.encoder.on_date(date.today().isoformat())
        self._grounding: Grounding | None = None
        if asked.negative_prompt is not None and asked.guidance_scale == 1:
            raise ApiError(400, "`negative_prompt` needs a `guidance_scale` other than 1", "negative_prompt")
        prompts = [self._chat(asked)] if isinstance(asked, ChatRequest) else self._texts(asked)
        if len(prompts) * asked.n > MOST_CHOICES:
            raise ApiError(400, f"the prompts times `n` may be at most {MOST_CHOICES}", "n")
        self.prompt_tokens = sum(len(prompt.ids) for prompt in prompts)
        self.background = sum(len(each.ids) for each in prompts) > BACKGROUND_TOKENS
        self.choices, self._requests = list[Choice](), list[Generate]()
        seed, ends = secrets.randbits(63) if asked.seed is None else asked.seed, service.info.end_tokens
        for request in map(self._request, prompts):
            for number in range(asked.n):
                continues = isinstance(asked, CompletionRequest)
                self.choices.append(
                    choice := Choice(self._encoder, ends, asked.stops, continues, self._grounding, job.wrote)
                )
                stop, watch = choice.stops if asked.stops else None, choice.watch if asked.stream else job.wrote
                self._requests.append(replace(request, seed=seed + (number << 64), stop=stop, watch=watch))
        if (
            sum(each.logprobs * each.max_new_tokens * (1 + each.rule.alternatives) for each in self._requests)
            > MOST_LOGPROBS
        ):
            raise ApiError(400, f"`logprobs` would list over {MOST_LOGPROBS:,} tokens: ask for fewer", "logprobs")

    def recipe(self) -> Recipe[list[Generation]]:
        return (yield self._requests)

    def _chat(self, asked: ChatRequest) -> Prompt:
        turns, negative, pooling = _turns(asked.messages), asked.negative_prompt, None
        documents = [
            each if isinstance(each, str) else f"{each.title or ''} {each.document}" for each in asked.documents
        ]
        self._check_length("\n".join([*(turn.content for turn in turns), *documents]))
        if isinstance(negative, str):
            others = [*turns[:-1], Turn(turns[-1].role, negative)]
        else:
            others = _turns(negative) if negative else turns if asked.documents else []
        self._check_length("\n".join(turn.content for turn in others))
        if asked.documents:
            self._grounding = Grounding(asked.documents, self._encoder)
            prompt = self._encoder.encode_turns(*self._grounding.inserted(turns))
            weights = head_weights(self._config, self._service.heads)
            pooling = Pooling(prompt.token_ranges(self._grounding.whole.spans), weights)
        else:
            prompt = self._encoder.encode_turns(turns)
        contrasted = others and asked.guidance_scale != 1
        return Prompt(prompt.ids, self._encoder.encode_turns(others).ids if contrasted else None, pooling)

    def _texts(self, asked: CompletionRequest) -> list[Prompt]:
        def ids(prompt: str | Sequence[int]) -> Sequence[int]:
            if not isinstance(prompt, str):
                return prompt
            self._check_length(prompt)
            return self._encoder.encode_text(prompt).ids

        negative = None if asked.negative_prompt is None else ids(asked.negative_prompt)
        several = isinstance(asked.prompt, list) and not isinstance(asked.prompt[0], int)
        listed: Sequence[Any] = asked.prompt if several else [asked.prompt]
        return [Prompt(ids(prompt), negative) for prompt in listed]

    def _check_length(self, text: str) -> None:
        """Before it is split or tokenised whole, which takes a long text much time and memory."""
        if self._encoder.surely_exceeds(text, self._config.context):
            limit = self._config.context_limit
            raise FaithsumError(f"{TOO_LONG}: it exceeds {limit}. /v1/summarize reads longer documents")

    def _request(self, prompt: Prompt) -> Generate:
        asked, negative = self.asked, prompt.negative
        if negative is None and asked.guidance_scale != 1:
            negative = prompt.ids[-1:]  # as in transformers
        most = self._new_tokens(max(len(prompt.ids), len(negative or ())))
        for ids in (prompt.ids, *([] if negative is None else [negative])):
            check_fit(self._config, ids, most)
        if asked.min_tokens > most:
            raise ApiError(400, f"`min_tokens` exceeds the {most:,} tokens that may be written", "min_tokens")
        logprobs, alternatives = _logged(asked)
        rule = replace(self._rule(asked), alternatives=min(alternatives, self._config.vocabulary))
        ends = self._service.info.end_tokens
        return Generate(
            prompt.ids, most, asked.min_tokens, ends, negative, rule=rule, pooling=prompt.pooling, logprobs=logprobs
        )

    def _new_tokens(self, prompt_tokens: int) -> int:
        for name in ("max_completion_tokens", "max_tokens"):
            if (given := getattr(self.asked, name, None)) is not None:
                self._service.check_new_tokens(name, given)
                return int(given)
        usual = DEFAULT_CHAT_TOKENS if isinstance(self.asked, ChatRequest) else DEFAULT_TEXT_TOKENS
        return max(1, min(usual, self._service.limits.new_tokens, self._config.context - prompt_tokens))

    def _rule(self, asked: Sampling) -> Rule:
        if asked.dola_layers is not None and asked.guidance_scale != 1:
            raise ApiError(400, "`dola_layers` cannot be combined with `guidance_scale`", "dola_layers")
        return Rule(
            alpha=asked.guidance_scale - 1,
            dola_layers=() if asked.dola_layers is None else candidate_layers(asked.dola_layers, self._config),
            penalty=asked.repetition_penalty,
            convention="transformers",
            temperature=asked.temperature,
            top_p=asked.top_p,
        )


def _turns(messages: Sequence[Message]) -> list[Turn]:
    return [Turn("system" if each.role == "developer" else each.role, each.text) for each in messages]


def _logged(asked: ChatRequest | CompletionRequest) -> tuple[bool, int]:
    """Whether it wants log-probabilities, and of how many alternatives."""
    if isinstance(asked, CompletionRequest):
        return asked.logprobs is not None, asked.logprobs or 0
    if asked.top_logprobs and not asked.logprobs:
        raise ApiError(400, "`top_logprobs` needs `logprobs` to be true", "top_logprobs")
    return asked.logprobs, asked.top_logprobs
