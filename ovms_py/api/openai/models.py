"""OpenAI's list of models."""

from fastapi import Response

from ovms_py.api.http.routing import CurrentRegistry, json_router
from ovms_py.api.http.wire import Json, JsonResponse
from ovms_py.api.openai import schemas
from ovms_py.serving.registry import Registry

router = json_router()


@router.get("/models", responses=schemas.replies(schemas.ModelList))
async def list_models(registry: CurrentRegistry) -> Response:
    """The models that are served."""
    return JsonResponse({"object": "list", "data": [_model(registry, name) for name in registry.names()]})


@router.get("/models/{name:path}", responses=schemas.replies(schemas.Model))
async def get_model(name: str, registry: CurrentRegistry) -> Response:
    """One model. Its name may hold slashes."""
    return JsonResponse(_model(registry, name))


def _model(registry: Registry, name: str) -> Json:
    return {"id": name, "object": "model", "created": registry.created(name), "owned_by": "OVMS"}
