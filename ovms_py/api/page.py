"""The page at `/`, the files that it loads, and the models that it suggests."""

import hashlib
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import PurePosixPath

from fastapi import APIRouter, HTTPException, Request, Response

from ovms_py.api.http.wire import JsonResponse
from ovms_py.serving.suggestions import suggestions

router = APIRouter(include_in_schema=False)

# Not `mimetypes`: on Windows it asks the registry, which often calls a script text/plain, and browsers refuse that.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With these two the browser refuses to parse any string as markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # so that an upgrade never mixes old modules with new
}
_INDEX = "index.html"


@router.api_route("/", methods=["GET", "HEAD"])
def index(request: Request) -> Response:
    return _serve(_INDEX, request)


@router.api_route("/page/{name:path}", methods=["GET", "HEAD"])
def asset(name: str, request: Request) -> Response:
    if name not in _files() or name == _INDEX:  # whose relative links hold only at `/`
        raise HTTPException(404)
    return _serve(name, request)


@router.get("/v1/suggested")
def suggested() -> Response:
    """Not under /page, which needs no key: this tells of the machine. A pull over HTTP can give a model no flags."""
    return JsonResponse({"models": [vars(model) for model in suggestions() if not model.flags]})


def _serve(name: str, request: Request) -> Response:
    content, media_type = _files()[name]
    headers = _HEADERS | {"ETag": f'"{hashlib.sha256(content).hexdigest()[:32]}"'}
    if headers["ETag"] in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    return Response(content, media_type=media_type, headers=headers)


@cache
def _files() -> dict[str, tuple[bytes, str]]:
    """A request only picks from this table, so no path is ever built from what a client sent."""
    return {
        str(path): (file.read_bytes(), media_type)
        for path, file in _walk(files("ovms_py") / "page", PurePosixPath())
        if (media_type := _MEDIA_TYPES.get(path.suffix))
    }


def _walk(folder: Traversable, path: PurePosixPath) -> Iterator[tuple[PurePosixPath, Traversable]]:
    for entry in folder.iterdir():
        yield from _walk(entry, path / entry.name) if entry.is_dir() else [(path / entry.name, entry)]
