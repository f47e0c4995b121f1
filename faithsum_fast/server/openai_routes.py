"""Answers chat and text completions in OpenAI's shapes."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any
from uuid import uuid4

from starlette.requests import Request
from starlette.responses import Response

from faithsum_fast.engine.requests import Generation
from faithsum_fast.server import streams
from faithsum_fast.server.bodies import json_object
from faithsum_fast.server.choices import Piece, TokenOdds
from faithsum_fast.server.completions import Completion
from faithsum_fast.server.openai_schema import ChatRequest, CompletionRequest
from faithsum_fast.server.service import Job, Service

Json = dict[str, Any]


async def complete(service: Service, request: Request, kind: type[ChatRequest | CompletionRequest]) -> Response:
    service.require_ready()
    job, body = Job(service.metrics), request.state.body
    completion = await asyncio.to_thread(lambda: Completion(service, kind.model_validate(json_object(body)), job))
    asked = completion.asked
    service.submit(job, completion.recipe(), request.state.cleanup, asked.cache_salt, completion.background)
    answer = _Answer(service, completion)
    if asked.stream:
        return streams.streamed(answer.events(job))
    return await asyncio.to_thread(answer.whole, await job.result())


class _Answer:
    def __init__(self, service: Service, completion: Completion) -> None:
        self._completion, self._tokens, asked = completion, service.metrics.tokens, completion.asked
        self._is_chat = isinstance(asked, ChatRequest)
        self._frame = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid4().hex}",
            "object": f"chat.completion{'.chunk' * asked.stream}" if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": service.info.name,
        }

    def whole(self, written: Sequence[Generation]) -> Response:
        pieces = (choice.piece(own, ended=True) for choice, own in zip(self._completion.choices, written, strict=True))
        choices = [self._choice(index, piece, "message", opens=True) for index, piece in enumerate(pieces)]
        return streams.whole(self._frame | {"choices": choices, "usage": self._usage(written)})

    async def events(self, job: Job) -> AsyncIterator[bytes]:
        choices, opened = self._completion.choices, set[int]()

        def chunk(index: int, piece: Piece) -> bytes:
            opens = index not in opened
            opened.add(index)
            return streams.event(self._frame | {"choices": [self._choice(index, piece, "delta", opens)]})

        async for changed in job.changes():
            if not changed:
                yield streams.HEARTBEAT
            for index, choice in enumerate(choices):
                if choice.latest and any(piece := choice.piece(choice.latest, ended=False)):
                    yield chunk(index, piece)
        written = job.handle.result()
        for index, (choice, own) in enumerate(zip(choices, written, strict=True)):
            # Some clients read no text from the chunk that ends a choice.
            piece = choice.piece(own, ended=True)
            if any(piece[:-1]) or index not in opened:
                yield chunk(index, piece._replace(finish_reason=None))
            yield chunk(index, Piece("", None, None, piece.finish_reason))
        usage = self._usage(written)
        if self._completion.asked.stream_options.include_usage:
            yield streams.event(self._frame | {"choices": [], "usage": usage})
        yield b"data: [DONE]\n\n"

    def _choice(self, index: int, piece: Piece, field: str, opens: bool) -> Json:
        odds = piece.logprobs
        if not self._is_chat:
            own: Json = {"text": piece.text, "logprobs": None if odds is None else _text_logprobs(odds)}
        else:
            message: Json = ({"role": "assistant"} if opens else {}) | {"content": piece.text}
            if piece.citations or (piece.citations is not None and field == "message"):
                message["citations"] = piece.citations
            own = {field: message, "logprobs": None if odds is None else {"content": list(map(_chat_logprob, odds))}}
        return {"index": index, **own, "finish_reason": piece.finish_reason}

    def _usage(self, written: Sequence[Generation]) -> Json:
        prompt, completion = self._completion.prompt_tokens, sum(len(each.tokens) for each in written)
        cached = sum(each.cached for each in written[:: self._completion.asked.n])
        for kind, count in (("prompt", prompt), ("cached", cached), ("completion", completion)):
            self._tokens.labels(kind).inc(count)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


def _chat_logprob(odds: TokenOdds) -> Json:
    def entry(text: str, logprob: float) -> Json:
        return {"token": text, "logprob": logprob, "bytes": None if "\ufffd" in text else list(text.encode())}

    return entry(odds.text, odds.logprob) | {"top_logprobs": [entry(*each) for each in odds.alternatives]}


def _text_logprobs(listed: Sequence[TokenOdds]) -> Json:
    return {
        "tokens": [each.text for each in listed],
        "token_logprobs": [each.logprob for each in listed],
        "text_offset": [each.offset for each in listed],
        "top_logprobs": [dict(reversed(each.alternatives)) | {each.text: each.logprob} for each in listed],
    }
