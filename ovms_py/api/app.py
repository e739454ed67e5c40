"""The HTTP application: which protocol answers where, and the guards before them.

Only this module knows all the protocols. It tells `http` what that needs of their paths and errors.
"""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.metadata import version
from itertools import product

from fastapi import APIRouter, FastAPI, Request, Response
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Match, Route

from ovms_py.api import admin, page
from ovms_py.api.anthropic import messages
from ovms_py.api.anthropic.errors import ANTHROPIC_ERRORS
from ovms_py.api.http.failures import ErrorFormat, error_format, handle_errors
from ovms_py.api.http.guards import DESKTOP_ORIGINS, KEY_HEADERS, KeyGuard, OriginGuard, RebindingGuard
from ovms_py.api.http.request_log import LoggedPaths
from ovms_py.api.http.wire import Json, JsonResponse, encode
from ovms_py.api.ollama import chat as ollama_chat
from ovms_py.api.ollama import embed, generate, manage
from ovms_py.api.ollama import models as ollama_models
from ovms_py.api.ollama.errors import OLLAMA_ERRORS
from ovms_py.api.ollama.pulls import Pulls
from ovms_py.api.openai import chat, completions, models, rerank, retrieval
from ovms_py.api.openai.audio import realtime, speech, transcriptions
from ovms_py.api.openai.errors import OPENAI_ERRORS, RESPONSES_ERRORS
from ovms_py.api.openai.responses import routes as responses
from ovms_py.api.openai.responses.store import ResponseStore
from ovms_py.serving.registry import Registry
from ovms_py.settings import ServerSettings

_DESCRIPTION = """\
The routes of models, under /v1 here, also answer under /v3 and /v3/v1. Those under /api are Ollama's.
In a request, unknown fields are ignored, and a field that is null counts as absent."""

_openapi_router = APIRouter(include_in_schema=False)
_OPENAPI_BUILDER = ThreadPoolExecutor(1, "openapi")  # one thread, so that requests that overlap share one build

_VERSIONS = ("/v1", "/v3", "/v3/v1")
# Cohere's clients add their own version to any base URL, and TEI's add none.
_RERANK_PREFIXES = tuple(dict.fromkeys(base + own for own in ("", "/v1", "/v2") for base in (*_VERSIONS, "")))
# Prefixes, the routers under each of them, and their errors. The OpenAPI description shows only the first prefix.
_ROUTES: list[tuple[tuple[str, ...], list[APIRouter], ErrorFormat]] = [
    (("",), [_openapi_router, page.router, admin.router], OPENAI_ERRORS),
    (_VERSIONS, [chat.router, completions.router, models.router, retrieval.router], OPENAI_ERRORS),
    (_VERSIONS, [transcriptions.router, speech.router, realtime.router], OPENAI_ERRORS),
    (_RERANK_PREFIXES, [rerank.router], OPENAI_ERRORS),
    (_VERSIONS, [responses.router], RESPONSES_ERRORS),
    (_VERSIONS, [messages.router], ANTHROPIC_ERRORS),
    (
        ("/api",),
        [ollama_chat.router, generate.router, embed.router, ollama_models.router, manage.router],
        OLLAMA_ERRORS,
    ),
]

# Probes carry no key, and the page must load before it can ask for one.
_NEEDS_NO_KEY = re.compile(r"/health|/v2/health/(live|ready)|/v2/models/.+/ready|/|/page/.*")
_PROBES = re.compile(r"/health|/v2/health/.*|/v2/models/.+/ready|/metrics|/page/.*")
_POLLS = re.compile(r"/v[13]/models|/v1/(status|stored)|/api/(ps|tags|version)")
_BASE_URL_ALONE = re.compile(r"(/v[13]|/api)+/?")
_LONGEST_EXCESS = 5  # parts of a path, as when a whole route is given as the base URL


def create_app(registry: Registry, settings: ServerSettings, pulls: Pulls | None = None) -> FastAPI:
    """Without `pulls`, clients cannot change the repository."""
    # FastAPI's own /openapi.json is built on the event loop. Swagger UI and ReDoc, which use the network, go with it.
    app = FastAPI(title="ovms-py", version=version("ovms-py"), description=_DESCRIPTION, openapi_url=None)
    app.state.registry, app.state.settings, app.state.pulls = registry, settings, pulls
    app.state.responses = ResponseStore()
    handle_errors(app, [OLLAMA_ERRORS, ANTHROPIC_ERRORS, RESPONSES_ERRORS, OPENAI_ERRORS], _base_url_hint)
    _add_routes(app)
    _add_guards(app, settings)
    return app


def _add_routes(app: FastAPI) -> None:
    paths = []
    for prefixes, routers, errors in _ROUTES:
        described: dict[int | str, Json] = {
            "4XX": {"model": errors.schema, "description": "Refused. With 429, Retry-After says when to try again."},
            "5XX": {"model": errors.schema, "description": "The model is not ready, or failed."},
        }
        for prefix, router in product(prefixes, routers):
            app.include_router(router, prefix=prefix, responses=described, include_in_schema=prefix == prefixes[0])
            paths += [prefix + route.path for route in router.routes if isinstance(route, Route)]
    app.state.logged_paths = LoggedPaths({word for path in paths for word in path.split("/")}, _PROBES, _POLLS)


def _add_guards(app: FastAPI, settings: ServerSettings) -> None:
    """The last one added is the first to run. A preflight carries no key, so CORS comes before the key."""
    origins = [origin.strip().lower().removesuffix("/") for origin in settings.allowed_origins]
    if settings.api_key:
        app.add_middleware(KeyGuard, settings.api_key, _NEEDS_NO_KEY)
    app.add_middleware(
        CORSMiddleware,
        allow_origins=origins,
        allow_origin_regex=DESKTOP_ORIGINS.pattern,
        allow_methods=[method.upper() for method in settings.allowed_methods],
        allow_headers=settings.allowed_headers,
        allow_credentials=settings.allow_credentials,
        allow_private_network=True,
        expose_headers=["Retry-After"],
    )
    if "*" not in origins:
        if not settings.api_key:  # a key keeps a rebound page out by itself
            app.add_middleware(RebindingGuard, origins)
        app.add_middleware(OriginGuard, origins)


def _base_url_hint(request: Request) -> str:
    """For a path that does not exist. Empty, unless its end is that of a route."""
    path: str = request.scope["path"]
    if _BASE_URL_ALONE.fullmatch(path):
        return "This is only a base URL. /openapi.json lists the routes."
    parts = [part for part in path.split("/") if part]
    for start in range(min(len(parts), _LONGEST_EXCESS + 1)):
        end = "/" + "/".join(parts[start:])
        meant = end if end.startswith(("/v1/", "/api/")) else f"/v1{end}"
        scope = {"type": "http", "method": request.method, "path": meant, "headers": []}
        if meant != path and any(route.matches(scope)[0] is not Match.NONE for route in request.app.routes):
            return f"Did you mean {meant}? {error_format(request.app, meant).base_url_advice}"
    return ""


@_openapi_router.api_route("/openapi.json", methods=["GET", "HEAD"])
async def _openapi(request: Request) -> Response:
    return JsonResponse(await asyncio.get_running_loop().run_in_executor(_OPENAPI_BUILDER, _describe, request.app))


@cache
def _describe(app: FastAPI) -> bytes:
    """FastAPI's description, and what the key adds to it. Building it takes most of a second."""
    description = app.openapi()
    if app.state.settings.api_key:
        schemes = {"bearer": {"type": "http", "scheme": "bearer"}}
        schemes |= {name: {"type": "apiKey", "in": "header", "name": name} for name in KEY_HEADERS}
        description["components"]["securitySchemes"] = schemes
        for path, operations in description["paths"].items():
            for operation in operations.values():
                operation["security"] = [] if _NEEDS_NO_KEY.fullmatch(path) else [{name: []} for name in schemes]
    return encode(description)
