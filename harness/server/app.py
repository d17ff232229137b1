"""The server's routes."""

from __future__ import annotations

from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from harness.server.completions import ChatCompletions, Completions
from harness.server.decisions import Decisions
from harness.server.embeddings import Embeddings, Rerank
from harness.server.exchange import Exchange, Json, Service
from harness.server.guards import Access, Guard, Refusal, is_anthropic, json_response
from harness.server.messages import CountTokens, Messages
from harness.server.pool import ServedModel
from harness.server.responses import Responses
from harness.server.tokens import Detokenize, Tokenize

PLAYGROUND = {  # by path
    "/": ("index.html", "text/html"),
    "/playground.js": ("playground.js", "text/javascript"),
    "/playground.css": ("playground.css", "text/css"),
}
PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}
PROTOCOLS: dict[str, type[Exchange[Any]]] = {  # by the path that takes a POST
    "/v1/chat/completions": ChatCompletions,
    "/v1/completions": Completions,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
    "/v1/messages/count_tokens": CountTokens,
    "/v1/decisions": Decisions,
    "/v1/embeddings": Embeddings,
    "/v1/rerank": Rerank,
    "/tokenize": Tokenize,
    "/detokenize": Detokenize,
}
OWNER = "llama-harness"
OFFERED = f"This server has /v1/models, {', '.join(PROTOCOLS)}, /health and /metrics."


def application(service: Service, access: Access) -> Starlette:
    async def exchange(protocol: type[Exchange[Any]], request: Request) -> Exchange[Any]:
        return protocol(service)

    def described(served: ServedModel, request: Request) -> Json:
        about = {
            "id": served.name,
            "task": served.task,
            "max_model_len": served.max_context,
            "loaded": service.models.is_loaded(served),
        }
        if not is_anthropic(request.scope):
            return about | {"object": "model", "created": service.created, "owned_by": OWNER}
        created = datetime.fromtimestamp(service.created, UTC)
        names = {"type": "model", "display_name": served.name, "lifecycle": "active"}
        return about | names | {"created_at": created}

    async def models(request: Request) -> Response:
        data = [described(served, request) for served in service.models.served]
        page = {"has_more": False, "first_id": data[0]["id"], "last_id": data[-1]["id"]}
        return json_response({"object": "list", "data": data, **page})

    async def model(request: Request) -> Response:
        served = service.models.find(request.path_params["name"], task=None)
        return json_response(described(served, request))

    async def stored_response(request: Request) -> Response:
        response_id = request.path_params["id"]
        stored = service.responses.get(response_id)
        if request.method != "DELETE":
            return json_response(msgspec.Raw(stored.response))
        service.responses.delete(response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})

    async def metrics(request: Request) -> Response:
        return Response(service.metrics.text(), media_type="text/plain; version=0.0.4")

    async def health(request: Request) -> Response:
        return json_response({"status": "ok"})

    async def page(request: Request) -> Response:
        name, kind = PLAYGROUND[request.url.path]
        contents = Path(__file__).with_name("playground").joinpath(name).read_bytes()
        return Response(contents, headers=PAGE_HEADERS, media_type=kind)

    async def no_route(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        message = f"There is no {request.method} {request.scope['path']:.80}. {OFFERED}"
        return Refusal(error.status_code, message).response(request.scope)

    async def refused(request: Request, error: Exception) -> Response:
        return Refusal.of(error).response(request.scope)

    routes = [
        *(Route(path, partial(exchange, it), methods=["POST"]) for path, it in PROTOCOLS.items()),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/v1/responses/{id}", stored_response, methods=["GET", "DELETE"]),
        Route("/metrics", metrics),
        Route("/health", health),
        *(Route(path, page) for path in PLAYGROUND),
    ]
    middleware = [Middleware(Guard, access, {"/health", *PLAYGROUND})]
    if access.origins:  # CORS is outermost, to answer preflights and to let a page read errors.
        anything, origins = ["*"], list(access.origins)
        middleware.insert(0, Middleware(CORSMiddleware, origins, anything, anything))
    handlers = {HTTPException: no_route, Refusal: refused}
    return Starlette(routes=routes, middleware=middleware, exception_handlers=handlers)
