"""The routes, and their OpenAPI description."""

import html
import time
from dataclasses import fields
from typing import Any, get_type_hints

from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse, JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, create_model
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from faithsum_fast import __version__
from faithsum_fast.methods.table import METHODS
from faithsum_fast.methods.tasks import CITE, SUMMARIZE
from faithsum_fast.results.page import data, own_files
from faithsum_fast.results.summary import Summary
from faithsum_fast.server.config import Access
from faithsum_fast.server.errors import ApiError, ErrorBody
from faithsum_fast.server.guard import OPEN_PATHS, Guard
from faithsum_fast.server.openai_routes import complete
from faithsum_fast.server.openai_schema import ChatRequest, CompletionRequest
from faithsum_fast.server.service import Service
from faithsum_fast.server.summary_routes import answer
from faithsum_fast.server.summary_schema import REQUESTS
from faithsum_fast.server.uploads import Uploads

_SCHEMAS = "#/components/schemas/"
_ERRORS: dict[int | str, Any] = {code: {"model": ErrorBody, "description": "An error"} for code in ("4XX", "5XX")}
_ROW_FIELDS: dict[str, Any] = {each.name: (get_type_hints(Summary)[each.name], None) for each in fields(Summary)}
ResultRow = create_model("ResultRow", format=(int, ...), **_ROW_FIELDS)


def application(service: Service, access: Access) -> ASGIApp:
    app = FastAPI(title="faithsum_fast", version=__version__, redoc_url=None, responses=_ERRORS, redirect_slashes=False)
    app.add_middleware(Guard, access=access, limits=service.limits, metrics=service.metrics)
    uploads, started, page = Uploads(), int(time.time()), _page(service, access)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        response = ApiError(error.status_code, f"{request.method} {request.scope['path']}: {error.detail}").response()
        response.headers.update(error.headers or {})
        return response

    @app.post("/v1/chat/completions", **_taking(ChatRequest))
    async def chat_completion(request: Request) -> Response:
        """OpenAI's chat completion, with guidance, DoLa, and documents that the answer cites."""
        return await complete(service, request, ChatRequest)

    @app.post("/v1/completions", **_taking(CompletionRequest))
    async def text_completion(request: Request) -> Response:
        """OpenAI's text completion, with guidance and DoLa."""
        return await complete(service, request, CompletionRequest)

    @app.post("/v1/summarize", **_taking(REQUESTS[SUMMARIZE], ResultRow))
    async def summarize(request: Request) -> Response:
        """Summarises a row or uploaded files, and cites their sentences. The options are those of `summarize`."""
        return await answer(service, uploads, request, SUMMARIZE)

    @app.post("/v1/cite", **_taking(REQUESTS[CITE], ResultRow))
    async def cite(request: Request) -> Response:
        """Finds the source sentences behind each sentence of a `summary` that came from anywhere."""
        return await answer(service, uploads, request, CITE)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        """The one model that is served."""
        service.require_ready()
        model = {"id": service.info.name, "object": "model", "created": started, "owned_by": "faithsum_fast"}
        return {"object": "list", "data": [model]}

    @app.get("/health")
    async def health() -> Response:
        """`status` is `ready` with 200, and `loading` or `dead` with 503."""
        return JSONResponse({"status": service.state}, 200 if service.state == "ready" else 503)

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        """For Prometheus."""
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def front_page() -> Response:
        return HTMLResponse(page[0], headers={"Content-Security-Policy": page[1]})

    _complete_description(app.openapi(), access)
    return app


def _taking(body: type[BaseModel], row: type[BaseModel] | None = None) -> dict[str, Any]:
    """Describes a route that reads its own body. One that returns a `row` takes files too."""
    schema = {"$ref": _SCHEMAS + body.__name__}
    content: dict[str, Any] = {"application/json": {"schema": schema}}
    content |= {"multipart/form-data": {"schema": _form(body)}} if row else {}
    success = {"content": {"text/event-stream": {}}, "description": "The answer, or its events with `stream`"}
    return {
        "openapi_extra": {"requestBody": {"required": True, "content": content}},
        "responses": {200: success | ({"model": row} if row else {})},
    }


def _form(body: type[BaseModel]) -> dict[str, Any]:
    """A form's fields are the body's simple ones, beside any number of files."""
    listed = {name: each.get("anyOf", [each])[0] for name, each in body.model_json_schema()["properties"].items()}
    simple = {name: each for name, each in listed.items() if each.get("type") not in ("array", "object")}
    files = {"type": "array", "items": {"type": "string", "format": "binary"}}
    return {"type": "object", "properties": {"file": files, **simple}}


def _complete_description(description: dict[str, Any], access: Access) -> None:
    bodies: list[type[BaseModel]] = [ChatRequest, CompletionRequest, *REQUESTS.values()]
    _, found = models_json_schema([(each, "validation") for each in bodies], ref_template=_SCHEMAS + "{model}")
    description["components"]["schemas"] |= found["$defs"]
    if access.api_key is not None:
        description["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        for path in description["paths"].keys() - OPEN_PATHS:
            for operation in description["paths"][path].values():
                operation["security"] = [{"key": []}]


def _page(service: Service, access: Access) -> tuple[str, str]:
    """The page and its policy."""
    own, checks = own_files("serve"), service.choice.check
    methods = "".join(f"<option>{html.escape(name)}" for name, each in METHODS.items() if checks or not each.repairs)
    hidden = {"check_hidden": "" if checks else "hidden", "key_hidden": "" if access.api_key else "hidden"}
    page = data("serve.html").format(**own, **hidden, methods=methods, most_bytes=service.limits.body_bytes)
    return page, f"{own['policy']}; connect-src 'self'; img-src data:; frame-ancestors 'none'"
