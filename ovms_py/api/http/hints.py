"""What to tell a client whose base URL has too little or too much."""

import re

from fastapi import Request
from starlette.routing import Match

_BASE_ALONE = re.compile(r"(/v[13]|/api)+/?")
_OPENAI = "The base URL of an OpenAI client must end in /v1, and hold it once."
_ANTHROPIC = "The base URL of an Anthropic client must end before /v1, which the client adds."
_OLLAMA = "The base URL of an Ollama client must end before /api, and hold no /v1."
_LONGEST_EXCESS = 5  # parts of a path, as when a whole route is given as the base


def base_url_hint(request: Request) -> str:
    """For a path that does not exist. Empty, unless its end is that of a route."""
    path: str = request.scope["path"]
    if _BASE_ALONE.fullmatch(path):
        return "This is only a base URL. /openapi.json lists the routes."
    parts = [part for part in path.split("/") if part]
    ends = ["/" + "/".join(parts[start:]) for start in range(min(len(parts), _LONGEST_EXCESS + 1))]
    for end in ends:
        meant = end if end.startswith(("/v1/", "/api/")) else f"/v1{end}"
        if meant != path and _exists(request, meant):
            advice = _OLLAMA if meant.startswith("/api/") else _ANTHROPIC if "/v1/messages" in meant else _OPENAI
            return f"Did you mean {meant}? {advice}"
    return ""


def _exists(request: Request, path: str) -> bool:
    scope = {"type": "http", "method": request.method, "path": path, "headers": []}
    return any(route.matches(scope)[0] is not Match.NONE for route in request.app.routes)
