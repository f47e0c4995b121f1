"""Language models that answer a metric's questions: one on our engine, or one behind an endpoint."""

import os
import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from faithsum_fast.calls.ordered import in_order
from faithsum_fast.engine.engine import Engine
from faithsum_fast.engine.requests import Generate, Recipe
from faithsum_fast.errors import FaithsumError, optional_module
from faithsum_fast.evaluation.base import Values
from faithsum_fast.models.pretrained import load_model
from faithsum_fast.text.chat import ChatEncoder

TIMEOUT_SECONDS, RETRIES, REQUESTS_AT_ONCE = 60.0, 4, 8
REASONING_TOKENS = 4096  # a reasoning model's limit also counts what it thinks before it answers


class Questions(NamedTuple):
    messages: Sequence[str]
    max_new_tokens: int


Interview = Generator[Questions, list[str], Values]  # about one example; it is sent the replies to what it yields


class LocalJudge:
    """Owns a decoder-only model, and answers interviews on our engine."""

    def __init__(self, name: str, dtype: str | None, device: str | None) -> None:
        model, tokenizer, info = load_model(name, dtype, device)
        if info.generation is not None:
            raise FaithsumError(f"{name} cannot be the judge: it must be a decoder-only model that follows a prompt")
        self._encoder, self._end_tokens = ChatEncoder(tokenizer, enable_thinking=False), info.end_tokens
        self._engine = Engine(model)

    def answer(self, interviews: Iterable[Interview]) -> Iterator[Values | FaithsumError]:
        return in_order(self._engine, self._engine.quota(), interviews, lambda each, _: self._recipe(each))

    def _recipe(self, interview: Interview) -> Recipe[Values | FaithsumError]:
        try:
            questions = next(interview)
            while True:
                # The messages share a prefix. Pinning the first keeps that prefix cached for the rest.
                generations = yield [
                    Generate(ids, questions.max_new_tokens, end_tokens=self._end_tokens, pin_prompt=index == 0)
                    for index, ids in enumerate(self._encoder.encode(message).ids for message in questions.messages)
                ]
                questions = interview.send([self._encoder.decode(each.tokens) for each in generations])
        except StopIteration as stop:
            return stop.value
        except FaithsumError as error:
            return error.with_traceback(None)  # its frames would keep the cache alive


class _Rejected(FaithsumError):
    """The endpoint works, and will not take this one message."""


def _unsupported(complaint: str) -> set[str]:
    """The parameters that an endpoint's error says the model does not take."""
    refusing = re.search("unsupported|not support", complaint, re.IGNORECASE)
    return set(re.findall("max_tokens|temperature", complaint)) if refusing else set()


class EndpointJudge:
    """Owns a client of an OpenAI-compatible endpoint, and answers interviews through it."""

    def __init__(self, name: str, url: str) -> None:
        self._openai, self._name, self._url = optional_module("openai", "evaluate", "a judge at an endpoint"), name, url
        self._key = os.environ.get("OPENAI_API_KEY", "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise FaithsumError("OPENAI_API_KEY holds characters that cannot be in a key")
        # The client insists on a key, and a server of one's own often has none.
        self._client = self._openai.OpenAI(
            base_url=url, api_key=self._key or "none", timeout=TIMEOUT_SECONDS, max_retries=RETRIES
        )
        self._refused = set[str]()  # the parameters that this model has turned out not to take

    def answer(self, interviews: Iterable[Interview]) -> Iterator[Values | FaithsumError]:
        """Raises once the endpoint is out of reach or refuses us, rather than wait on it for every example."""
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            for interview in interviews:
                try:
                    questions = next(interview)
                    while True:
                        replies = pool.map(partial(self._reply, questions.max_new_tokens), questions.messages)
                        questions = interview.send(list(replies))
                except StopIteration as stop:
                    yield stop.value
                except _Rejected as error:
                    yield error

    def _completion(self, max_new_tokens: int, message: str) -> Any:
        """Reasoning models refuse `max_tokens` and a temperature, and some other servers know no other limit."""
        while True:
            options = {"max_tokens": max_new_tokens, "temperature": 0}
            options = {name: value for name, value in options.items() if name not in self._refused}
            if "max_tokens" not in options:
                options["max_completion_tokens"] = max_new_tokens + REASONING_TOKENS
            try:
                messages = [{"role": "user", "content": message}]
                return self._client.chat.completions.create(model=self._name, messages=messages, **options)
            except self._openai.BadRequestError as error:
                if not (refused := _unsupported(error.message) & options.keys()):
                    raise
                self._refused |= refused

    def _reply(self, max_new_tokens: int, message: str) -> str:
        # Errors are raised from None and worded here, since a server may quote the key back.
        try:
            choice = self._completion(max_new_tokens, message).choices[0]
            text = (choice.message.content or "").strip()
        except self._openai.APIConnectionError as error:
            raise FaithsumError(f"no answer from {self._url} in {RETRIES + 1} tries: {error}") from None
        except self._openai.APIStatusError as error:
            status, said = error.status_code, error.message.replace(self._key, "[key]") if self._key else error.message
            if status == 401:  # such an answer often shows a part of the key
                said = "set OPENAI_API_KEY to a key that it accepts"
            kind = _Rejected if status in (400, 413, 422) else FaithsumError
            raise kind(f"{self._url} answered with status {status}: {' '.join(said.split())[:300]}") from None
        except (AttributeError, LookupError, TypeError, ValueError):
            raise FaithsumError(f"{self._url} did not answer with a chat completion") from None
        if "max_tokens" not in self._refused:
            return text
        if not text and choice.finish_reason == "length":
            raise _Rejected(f"{self._name} reasoned for {REASONING_TOKENS:,} tokens and gave no answer")
        # The larger limit no longer cuts an answer of one token.
        return word[0] if max_new_tokens == 1 and (word := re.search(r"\w+", text)) else text
