"""Ollama's routes about models. `manage` pulls and deletes them, and other changes are refused."""

import asyncio
import hashlib
import math
import time
from contextlib import suppress
from dataclasses import dataclass

from fastapi import Response

from ovms_py.api.http.failures import Refused
from ovms_py.api.http.routing import HttpRequest, json_router, registry_of
from ovms_py.api.http.wire import Json, JsonResponse
from ovms_py.api.ollama.manage import OllamaModelName
from ovms_py.api.ollama.reply import timestamp
from ovms_py.errors import NotFound
from ovms_py.kinds import EMBEDDINGS
from ovms_py.model_files.folder import Summary
from ovms_py.serving.registry import Registry
from ovms_py.serving.reports import Profile, Running

router = json_router()

VERSION = "0.32.0"  # of the Ollama whose API this follows: apps switch features on by it
_NEVER = 200 * 365 * 86400  # `ollama ps` reads a date so far ahead as "Forever"
_INSTEAD = {
    "copy": "To serve a model under another name, give it an alias.",
    "create": "To serve a model under another name, give it an alias.",
    "push": "",
    "blobs/{digest}": "",
}


@dataclass(frozen=True)
class _ModelInfo:
    """What Ollama's routes report of a model."""

    profile: Profile
    stored: Summary
    created: int

    @classmethod
    async def of(cls, name: str, registry: Registry) -> "_ModelInfo":
        profile, created = await registry.describe(name), registry.created(name)
        return cls(profile, await asyncio.to_thread(lambda: profile.folder.summary), created)

    def entry(self, name: str) -> Json:
        tagged = name if ":" in name else f"{name}:latest"
        digest = hashlib.sha256(repr((self.profile.folder.path, self.stored)).encode()).hexdigest()
        return {"name": tagged, "model": tagged, "size": self.stored.size, "digest": digest, **self.summary()}

    def summary(self) -> Json:
        details = {
            "parent_model": "",
            "format": "gguf" if self.profile.folder.is_gguf else "openvino",
            "family": self.family,
            "families": [self.family],
            "parameter_size": "",
            "quantization_level": (self.stored.precision or "").upper(),
            "context_length": self.profile.context_length or 0,
        }
        return {"modified_at": timestamp(self.created), "details": details, "capabilities": self.capabilities}

    @property
    def family(self) -> str:
        return self.stored.architecture or "unknown"

    @property
    def capabilities(self) -> list[str]:
        profile = self.profile
        can = {"completion": profile.kind.writes_text, "embedding": profile.kind == EMBEDDINGS}
        can |= {
            "tools": profile.tools,
            "insert": profile.infill,
            "thinking": profile.reasoning,
            "vision": profile.vision,
        }
        return [name for name, is_able in can.items() if is_able]


@router.get("/tags")
@router.head("/tags", include_in_schema=False)
async def ollama_tags(http: HttpRequest) -> Response:
    """The models that are served, but for rerankers and speech models, which Ollama's apps cannot use."""
    registry, models = registry_of(http), []
    for name in registry.names():
        with suppress(NotFound):  # a reload has removed it meanwhile
            if (model := await _ModelInfo.of(name, registry)).capabilities:
                models.append(model.entry(name))
    return JsonResponse({"models": models})


@router.post("/show")
async def ollama_show(body: OllamaModelName, http: HttpRequest) -> Response:
    """What a model is and can do. It is not loaded for this."""
    name = body.required()
    model = await _ModelInfo.of(name, registry_of(http))
    info: Json = {"general.architecture": model.family, "general.basename": name.removesuffix(":latest")}
    if model.profile.context_length:
        info[f"{model.family}.context_length"] = model.profile.context_length
    texts = {"template": model.profile.template, "modelfile": "", "parameters": "", "license": ""}
    return JsonResponse({**texts, "model_info": info, **model.summary()})


@router.get("/ps")
async def ollama_ps(http: HttpRequest) -> Response:
    """The models that are in memory, under each of their names."""
    registry, models = registry_of(http), []
    for running in registry.running():
        with suppress(NotFound):
            model = await _ModelInfo.of(running.name, registry)
            models += [
                model.entry(name) | _memory_use(running, model.stored) for name in (running.name, *running.aliases)
            ]
    return JsonResponse({"models": models})


def _memory_use(running: Running, stored: Summary) -> Json:
    """Apps tell from the two sizes how much of a model is on a GPU. Here it is all or nothing."""
    is_on_gpu = "GPU" in (running.device or "")
    size = max(running.memory_bytes, stored.size) if is_on_gpu else running.memory_bytes
    return {
        "size": size,
        "size_vram": size if is_on_gpu else 0,
        "expires_at": timestamp(min(running.unloads_at or math.inf, time.time() + _NEVER)),
        "context_length": running.context_length or 0,
    }


@router.get("/version")
@router.head("/version", include_in_schema=False)
async def ollama_version() -> Response:
    """The version of Ollama whose API is served. /v2 has the server's own."""
    return JsonResponse({"version": VERSION})


def _refuse(route: str, instead: str) -> None:
    @router.api_route(f"/{route}", methods=["POST", "DELETE", "HEAD"], include_in_schema=False)
    async def refusal() -> Response:
        message = f"This server is ovms-py, which neither makes nor uploads models. {instead}"
        raise Refused(403, message.strip(), code="read_only_repository")


for _route, _instead in _INSTEAD.items():
    _refuse(_route, _instead)
