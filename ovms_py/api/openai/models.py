"""OpenAI's list of models."""

from fastapi import Response

from ovms_py.api import shapes
from ovms_py.api.http.routing import HttpRequest, json_router, registry_of
from ovms_py.api.http.wire import Json, JsonResponse

router = json_router()


@router.get("/models", responses=shapes.replies(shapes.ModelList))
async def list_models(http: HttpRequest) -> Response:
    """The models that are served."""
    return JsonResponse({"object": "list", "data": [_model(http, name) for name in registry_of(http).names()]})


@router.get("/models/{name:path}", responses=shapes.replies(shapes.ModelEntry))
async def get_model(name: str, http: HttpRequest) -> Response:
    """One model. Its name may hold slashes."""
    return JsonResponse(_model(http, name))


def _model(http: HttpRequest, name: str) -> Json:
    return {"id": name, "object": "model", "created": registry_of(http).created(name), "owned_by": "OVMS"}
