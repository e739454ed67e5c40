"""Routes for probes and operators: health, the state of the models, metrics."""

import asyncio
from contextlib import suppress
from importlib.metadata import version
from typing import Literal

from fastapi import Response
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, Field

from ovms_py.api import limits
from ovms_py.api.http.body import RequestModel
from ovms_py.api.http.failures import Refused
from ovms_py.api.http.routing import HttpRequest, json_router, registry_of, settings_of
from ovms_py.api.http.wire import JsonResponse
from ovms_py.errors import NotFound, SetupError, Unavailable
from ovms_py.serving import metrics
from ovms_py.serving.registry import Registry
from ovms_py.serving.reports import Running, Status

router = json_router()


class Health(BaseModel):
    status: str = "ok"


class ServerMetadata(BaseModel):
    name: str
    version: str


class StatusDetail(BaseModel):
    error_code: str
    error_message: str


class VersionStatus(BaseModel):
    version: str = "1"
    state: str
    status: StatusDetail
    loaded: bool = Field(description="Whether it is in memory. An available model that is not loads on request.")


class ModelStatus(BaseModel):
    model_version_status: list[VersionStatus]


class LoadedModel(BaseModel):
    name: str
    aliases: list[str]
    kind: str
    state: Literal["loading", "ready", "restarting"]
    device: str | None
    process: int | None
    memory_bytes: int = Field(description="The worker's resident memory. That of a discrete GPU is not counted.")
    context_length: int | None
    running: int = Field(description="Choices in the engine.")
    waiting: int = Field(description="Choices in the queue, or requests that wait for the load.")
    unloads_at: float | None = Field(description="Seconds since the epoch, if no more requests come. Null is never.")


class ServerStatus(BaseModel):
    models: list[LoadedModel]


class StoredModel(BaseModel):
    name: str
    kind: str | None = Field(default=None, description="Null if it cannot be served.")
    size_bytes: int | None = Field(default=None, description="On disk.")
    precision: str | None = None
    error: str | None = Field(description="Why it cannot be served, or did not load.")
    loaded: LoadedModel | None = None


class StoredModels(BaseModel):
    models: list[StoredModel]


class UnloadRequest(RequestModel):
    model: str = Field(max_length=limits.NAME_LENGTH)


class Unloading(BaseModel):
    model: str
    loaded: bool = Field(description="True if it is in use. It is then unloaded when its requests have ended.")


@router.head("/v2/health/live", include_in_schema=False)
@router.get("/v2/health/live")
async def live() -> Health:
    """Succeeds while the server runs."""
    return Health()


@router.head("/health", include_in_schema=False)
@router.head("/v2/health/ready", include_in_schema=False)
@router.get("/health")
@router.get("/v2/health/ready")
async def ready(http: HttpRequest) -> Health:
    """Succeeds once the models have loaded, except while a worker is down."""
    if not registry_of(http).is_ready:
        raise Unavailable("The server is not ready. /v1/config has the state of each model.", code="not_ready")
    return Health()


@router.head("/v2/models/{name:path}/ready", include_in_schema=False)
@router.get("/v2/models/{name:path}/ready")
async def model_ready(name: str, http: HttpRequest) -> Health:
    """Succeeds if this model can answer."""
    # This route needs no key, so its errors name neither other models nor causes.
    statuses = registry_of(http).statuses()
    status = statuses.get(name) or statuses.get(name.removesuffix("/versions/1"))
    if status is None:
        raise NotFound("There is no such model.", code="model_not_found")
    if status.state != "available":
        raise Unavailable(f"The model is not ready: {status.state}.", code="not_ready")
    return Health()


@router.get("/v2")
async def server_metadata() -> ServerMetadata:
    """The server's name and version."""
    return ServerMetadata(name="ovms-py", version=version("ovms-py"))


@router.get("/v1/config")
async def config(http: HttpRequest) -> dict[str, ModelStatus]:
    """The state of each model, and its error if it has one."""
    return {name: _as_ovms_reports(status) for name, status in registry_of(http).statuses().items()}


@router.post("/v1/config/reload")
async def reload(http: HttpRequest) -> dict[str, ModelStatus]:
    """Read the configuration now, reload the models whose files have changed, and try again those that failed."""
    try:
        await registry_of(http).reload()
    except SetupError as error:
        raise Refused(412, f"The configuration was not applied: {error}", code="invalid_config") from None
    return await config(http)


@router.get("/v1/status")
async def server_status(http: HttpRequest) -> ServerStatus:
    """What is loaded, on which device, in how much memory, and its queue."""
    return ServerStatus(models=[_loaded(model) for model in registry_of(http).running()])


@router.get("/v1/stored")
async def stored_models(http: HttpRequest) -> StoredModels:
    """Every model, whether it is loaded or not, with its size on disk."""
    registry = registry_of(http)
    return StoredModels(models=[await _stored(registry, name, status) for name, status in registry.statuses().items()])


@router.post("/v1/unload", response_model=Unloading)
async def unload(body: UnloadRequest, http: HttpRequest) -> Response:
    """Take a model out of memory. Its next request loads it again."""
    return JsonResponse(Unloading(model=body.model, loaded=not await registry_of(http).unload(body.model)).model_dump())


@router.get("/metrics", response_class=PlainTextResponse)
async def scrape(http: HttpRequest) -> Response:
    """Prometheus metrics."""
    if not (settings := settings_of(http)).metrics_enable:
        raise NotFound("Metrics are off. Start the server with --metrics_enable.")
    exposition = metrics.exposition(registry_of(http).slots, settings.metrics_list)
    return Response(exposition, media_type="text/plain; version=0.0.4")


def _loaded(model: Running) -> LoadedModel:
    return LoadedModel.model_validate(vars(model) | {"kind": model.kind.name})


async def _stored(registry: Registry, name: str, status: Status) -> StoredModel:
    model = StoredModel(name=name, error=status.error)
    if name in registry.names():
        with suppress(NotFound):  # a reload has just removed it
            profile = await registry.describe(name)
            files = await asyncio.to_thread(lambda: profile.folder.summary)
            model.kind, model.size_bytes, model.precision = profile.kind.name, files.size, files.precision
    model.loaded = next((_loaded(it) for it in registry.running() if name in (it.name, *it.aliases)), None)
    return model


def _as_ovms_reports(status: Status) -> ModelStatus:
    detail = StatusDetail(error_code="UNKNOWN" if status.error else "OK", error_message=status.error or "OK")
    state = "AVAILABLE" if status.state == "available" else "LOADING"
    return ModelStatus(model_version_status=[VersionStatus(state=state, status=detail, loaded=status.is_loaded)])
