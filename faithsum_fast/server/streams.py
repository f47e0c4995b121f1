"""Answers as JSON, whole or as server-sent events."""

from collections.abc import AsyncIterator, Mapping
from typing import Any

from starlette.responses import Response, StreamingResponse

from faithsum_fast.corpus.writing import as_line
from faithsum_fast.server.errors import ApiError

HEARTBEAT = b":\n\n"


def encoded(value: Mapping[str, Any]) -> bytes:
    """One line, as a result file has it."""
    return as_line(dict(value)).encode(errors="backslashreplace")


def event(value: Mapping[str, Any], name: str | None = None) -> bytes:
    return (f"event: {name}\n".encode() if name else b"") + b"data: " + encoded(value) + b"\n"


def whole(value: Mapping[str, Any]) -> Response:
    return Response(encoded(value), media_type="application/json")


def streamed(events: AsyncIterator[bytes], error_name: str | None = None) -> Response:
    """The status has been sent by the time that the work can fail, so a failure is the last event."""

    async def guarded() -> AsyncIterator[bytes]:
        try:
            async for each in events:
                yield each
        except Exception as error:
            yield event(ApiError.of(error).body(), error_name)

    headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
    return StreamingResponse(guarded(), headers=headers, media_type="text/event-stream")
