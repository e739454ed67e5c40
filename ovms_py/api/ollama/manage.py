"""Ollama's routes that pull and delete models, and who may use them."""

import asyncio
import hashlib
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from fastapi import Response
from pydantic import BaseModel, Field

from ovms_py.api import limits
from ovms_py.api.http.body import RequestModel
from ovms_py.api.http.failures import Refused
from ovms_py.api.http.guards import is_foreign, is_proxied
from ovms_py.api.http.routing import HttpRequest, json_router, registry_of, settings_of
from ovms_py.api.http.streaming import EventStream
from ovms_py.api.http.wire import Json, JsonResponse
from ovms_py.api.ollama.errors import error_body
from ovms_py.api.ollama.pulls import Pulls, in_thread
from ovms_py.api.ollama.reply import OllamaReply
from ovms_py.errors import Conflict, NotFound, invalid
from ovms_py.progress import Phase, Progress

router = json_router()

_FIRST_LINE, _LAST_LINE = {"status": "pulling manifest"}, {"status": "success"}


class OllamaModelName(RequestModel):
    model: str = Field("", max_length=limits.NAME_LENGTH)
    name: str = Field("", max_length=limits.NAME_LENGTH, description="The older spelling of model.")

    def required(self) -> str:
        if not (name := (self.model or self.name).strip()):
            raise invalid("model", "Field required")
        return name


class OllamaPull(OllamaModelName):
    stream: bool = True


class Permission(BaseModel):
    allowed: bool
    reason: str | None

    @classmethod
    def unless(cls, reason: str | None) -> "Permission":
        return cls(allowed=reason is None, reason=reason)


class Permissions(BaseModel):
    pull: Permission
    delete: dict[str, Permission] = Field(description="For each listed model.")


@router.get("/permissions")
async def permissions(http: HttpRequest) -> Permissions:
    """Whether this client may pull, and which models it may delete. Ollama has no such route."""
    refusal, deletions = _refusal(http), {}
    for name in registry_of(http).statuses():
        with suppress(NotFound):  # it has just been deleted
            deletions[name] = Permission.unless(refusal or await asyncio.to_thread(_pulls(http).store.why_kept, name))
    return Permissions(pull=Permission.unless(refusal), delete=deletions)


@router.post("/pull", responses=OllamaReply.framing.responses)
async def ollama_pull(body: OllamaPull, http: HttpRequest) -> Response:
    """Fetch a model from the hub, and convert it if need be. For one that is served, this succeeds on any server."""
    name, last = body.required(), _FIRST_LINE

    async def write(stream: EventStream) -> None:
        nonlocal last
        async with aclosing(_pull_lines(name, http)) as lines:
            async for last in lines:
                await stream.send([last])

    if body.stream:
        # Apps announce each line that has no digest, and cannot read an empty one.
        return EventStream(
            write,
            OllamaReply.framing,
            lambda: [{"digest": _digest(name), **last}],
            on_error=lambda error: [dict(error_body(error))],
        )
    async for _ in _pull_lines(name, http):
        pass
    return JsonResponse(_LAST_LINE)


@router.delete("/delete")
async def ollama_delete(body: OllamaModelName, http: HttpRequest) -> Response:
    """Delete a model that a pull wrote and can fetch again, or what an unfinished pull has left."""
    name, pulls, registry = body.required(), _pulls(http), registry_of(http)
    was_being_pulled = await pulls.cancel(name)  # Open WebUI cancels a pull by leaving it and deleting its model
    try:
        if reason := await asyncio.to_thread(pulls.store.why_kept, name):
            raise Conflict(reason)
        if registry.serves(name):
            await registry.unload(name)  # Windows deletes no file that is open
        await in_thread(lambda: pulls.store.delete(name))
    except NotFound:
        if not was_being_pulled:
            raise
    await registry.reload(is_forced=False)
    return JsonResponse({})


def _refusal(http: HttpRequest) -> str | None:
    if http.app.state.pulls is None:
        return (
            "This server's models cannot be changed over HTTP. That takes `ovms-py serve`, either on loopback or with "
            "an API key and --enable_model_management. On the server, use `ovms-py pull` and `ovms-py rm`."
        )
    if settings_of(http).api_key:
        return None
    if is_proxied(http.scope):
        return "Without an API key, models are changed only by a client that asks localhost itself, with no proxy."
    if is_foreign(http.scope):
        return "Without an API key, no other page or desktop app may change this server's models."
    return None


def _pulls(http: HttpRequest) -> Pulls:
    if reason := _refusal(http):
        raise Refused(403, reason, code="read_only_repository")
    pulls: Pulls = http.app.state.pulls
    return pulls


async def _pull_lines(name: str, http: HttpRequest) -> AsyncGenerator[Json, None]:
    """A refusal comes before the first line. The pull is cancelled if its lines are not read to the end."""
    if (registry := registry_of(http)).serves(name):
        yield _FIRST_LINE
    else:
        pull = _pulls(http).start(name)
        try:
            yield _FIRST_LINE
            async for progress in pull.steps():
                yield _line(name, progress)
        finally:
            pull.cancel()
        await registry.reload(is_forced=False)
    yield _LAST_LINE


def _line(name: str, progress: Progress) -> Json:
    """Apps draw a bar for each digest. Here one stands for the files that are fetched together."""
    if progress.phase is not Phase.DOWNLOAD:
        return {"status": progress.activity}
    digest = _digest(name, progress.total)
    return {"status": f"pulling {digest[7:19]}", "digest": digest, "total": progress.total, "completed": progress.done}


def _digest(*parts: object) -> str:
    return f"sha256:{hashlib.sha256(ascii(parts).encode()).hexdigest()}"
