"""What the server prints when it is ready."""

import json
import os
import shlex
import subprocess

from ovms_py.serving.model import Model
from ovms_py.serving.registry import Registry


def banner(registry: Registry, url: str, *, has_key: bool) -> str:
    loaded = registry.loaded()
    aliases = {alias: f"another name for {name}" for name in registry.names() for alias in registry.aliases(name)}
    lines = [f"{'Ready' if registry.is_ready else 'Listening'} at {url}/v1 (try it in a browser at {url})"]
    for name, status in registry.statuses().items():
        state = _describe(loaded[name]) if name in loaded else status.error or "loads on its first request"
        lines.append(f"  {name}: {aliases.get(name, state)}")
    if model := next(iter(loaded.values()), None):
        route, body = model.kind.route, dict(model.kind.example)
        quote = (lambda text: subprocess.list2cmdline([text])) if os.name == "nt" else shlex.quote
        key = ' -H "Authorization: Bearer YOUR_KEY"' * has_key
        lines += ["", f"curl {url}/v1/{route}{key} -d {quote(json.dumps({'model': model.settings.name} | body))}"]
    return "\n".join(["", *lines, ""])


def _describe(model: Model) -> str:
    limits, parsers = model.engine.scheduler.limits, model.processor.output_format
    if not model.kind.writes_text:
        return f"{model.kind.purpose} on {limits.device}"
    cache = f", cache of {limits.cache_tokens} tokens" if limits.cache_tokens else ""
    images = ", takes images" if model.processor.takes_images else ""
    return (
        f"{limits.device}, {limits.backend}{cache}{images}, "
        f"tool parser {parsers.tool_parser or 'none'}, reasoning parser {parsers.reasoning_parser or 'none'}"
    )
