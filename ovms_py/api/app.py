"""The HTTP application: its routes, and the guards before them."""

from collections.abc import Callable
from functools import cache, partial
from importlib.metadata import version

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware

from ovms_py.api import admin, page, shapes
from ovms_py.api.anthropic import messages
from ovms_py.api.http.failures import handle_errors
from ovms_py.api.http.guards import KeyGuard, OriginGuard, RebindingGuard, is_open
from ovms_py.api.http.wire import Json
from ovms_py.api.ollama import routes as ollama
from ovms_py.api.openai import chat, completions, models, retrieval
from ovms_py.api.openai.responses import routes as responses
from ovms_py.api.openai.responses.store import ResponseStore
from ovms_py.serving.registry import Registry
from ovms_py.settings import ServerSettings

PREFIXES = ("/v1", "/v3", "/v3/v1")
_DESCRIPTION = """\
The routes of models, under /v1 here, also answer under /v3 and /v3/v1. Those under /api are Ollama's.
In a request, unknown fields are ignored, and a field that is null counts as absent."""


def create_app(registry: Registry, settings: ServerSettings) -> FastAPI:
    # Swagger UI and ReDoc are off, as they load from the network.
    app = FastAPI(title="ovms-py", version=version("ovms-py"), description=_DESCRIPTION, docs_url=None, redoc_url=None)
    app.state.registry, app.state.settings = registry, settings
    app.state.responses = ResponseStore()
    handle_errors(app)
    _add_routes(app)
    _add_guards(app, settings)
    app.openapi = cache(partial(_describe, app.openapi, needs_key=bool(settings.api_key)))  # type: ignore[method-assign]
    return app


def _add_routes(app: FastAPI) -> None:
    app.include_router(page.router)
    app.include_router(admin.router, responses=shapes.failures(shapes.Error))
    for prefix in PREFIXES:
        for module in (chat, completions, responses, messages, models, retrieval):
            failures = shapes.failures(shapes.MessagesError if module is messages else shapes.Error)
            app.include_router(module.router, prefix=prefix, responses=failures, include_in_schema=prefix == "/v1")
    app.include_router(ollama.router)


def _add_guards(app: FastAPI, settings: ServerSettings) -> None:
    """The last one added is the first to run. A preflight carries no key, so CORS comes before the key."""
    origins = [origin.strip().lower().removesuffix("/") for origin in settings.allowed_origins]
    if settings.api_key:
        app.add_middleware(KeyGuard, settings.api_key)
    if origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=[method.upper() for method in settings.allowed_methods],
            allow_headers=settings.allowed_headers,
            allow_credentials=settings.allow_credentials,
            allow_private_network=True,
            expose_headers=["Retry-After"],
        )
    if "*" not in origins:
        if not settings.api_key:  # which a foreign page does not have
            app.add_middleware(RebindingGuard, origins)
        app.add_middleware(OriginGuard, origins)


def _describe(generate: Callable[[], Json], *, needs_key: bool) -> Json:
    """FastAPI's description, and what the guards add to it."""
    description = generate()
    if needs_key:
        headers = {name: {"type": "apiKey", "in": "header", "name": name} for name in ("x-api-key", "api-key")}
        schemes = description["components"]["securitySchemes"] = {
            "bearer": {"type": "http", "scheme": "bearer"}
        } | headers
        for path, operations in description["paths"].items():
            for operation in operations.values():
                operation["security"] = [] if is_open(path) else [{name: []} for name in schemes]
    return description
