"""Turns a request's body into values, within the limits."""

from collections.abc import AsyncIterator
from itertools import chain
from typing import Any

from pydantic_core import from_json
from starlette.datastructures import FormData
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from faithsum_fast.server.config import MOST_FILES, MOST_NESTING, MOST_VALUES
from faithsum_fast.server.errors import ApiError


def json_object(body: bytes) -> dict[str, Any]:
    if sum(map(body.count, b"[{,")) > MOST_VALUES:
        raise ApiError(400, f"the body has over {MOST_VALUES:,} brackets and commas, which is the limit")
    try:
        value = from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ApiError(400, "the body must be a JSON object")
    level: list[Any] = [value]
    for _ in range(MOST_NESTING):
        inside = chain.from_iterable(each.values() if isinstance(each, dict) else each for each in level)
        level = [each for each in inside if isinstance(each, dict | list)]
    if level:
        raise ApiError(400, f"the body is nested more than {MOST_NESTING} deep, which is the limit")
    return value


def is_form(request: Request) -> bool:
    return request.headers.get("content-type", "").lower().startswith("multipart/form-data")


async def form_of(request: Request) -> FormData:
    body: bytes = request.state.body

    async def stream() -> AsyncIterator[bytes]:
        yield body

    parser = MultiPartParser(request.headers, stream(), max_files=MOST_FILES, max_part_size=len(body))  # type: ignore[arg-type]
    parser.spool_max_size = len(body)  # so that no document is written to disk
    try:
        return await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise ApiError(400, f"the form cannot be read: {error}") from None
