"""What a server adds to its model's own score. The leaderboard's figures are without any of it."""

import json
from collections.abc import Mapping, Sequence

from ovms_py.cli import flags, translate

# Each is the name of a flag and of a setting, with the value that turns it off.
_REQUEST_FIELDS = {"tool_call_retries": 0, "min_tool_call_probability": 0, "thinking_budget_tokens": -1}
_OFF = _REQUEST_FIELDS | {"enable_loop_guard": False}
_SYNONYMS = {"thinking_token_budget": "thinking_budget_tokens"}

OFF_FLAGS = [word for name, value in _OFF.items() for word in (f"--{name}", json.dumps(value))]
OFF_FIELDS: Mapping[str, object] = _REQUEST_FIELDS

Aids = Mapping[str, object]


def known(server_flags: Sequence[str] | None, body: Mapping[str, object]) -> Aids:
    """The values in force. Of a server that was not started here, and so has no flags, only what requests ask for."""
    asked = {_SYNONYMS.get(name, name): value for name, value in body.items() if value is not None}
    aids = {name: asked[name] for name in _REQUEST_FIELDS if name in asked}
    if server_flags is None:
        return aids
    settings = translate.server_settings(flags.parse(server_flags), None)
    return {name: getattr(settings, name) for name in _OFF} | aids


def describe(settings: Mapping[str, object]) -> str:
    """From the settings that a run has stored."""
    aids = settings.get("aids")
    if not isinstance(aids, Mapping):
        return "not recorded"
    values = ", ".join(f"{name} {'off' if value == _OFF[name] else json.dumps(value)}" for name, value in aids.items())
    if settings.get("url"):
        return "not known for a server at --url" + (f"; the requests asked for {values}" if aids else "")
    return "none" if aids == _OFF else values
