"""Deferred tools, which the model meets only when the client's search has found them.

A found tool is described in the search's result. Adding it to the list at the head of the prompt would lose the cache.
"""

import json
from collections.abc import Container, Sequence
from dataclasses import replace

from io_processing.conversation import Tool
from ovms_py.text.request import NamedTool, ToolChoice


def announcement(tool: Tool) -> str:
    definition = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return f"You can now call this tool like any other: {json.dumps(definition, ensure_ascii=False)}"


def callable_tools(tools: Sequence[Tool], found: Container[str], choice: ToolChoice) -> list[Tool]:
    """Those that the model may call. One that is demanded by name needs no search."""
    if all(tool.deferred for tool in tools):  # nothing could search, and no template would say how to call
        return [replace(tool, deferred=False) for tool in tools]
    tools = [replace(tool, deferred=False) if NamedTool(tool.name) == choice else tool for tool in tools]
    return [tool for tool in tools if not tool.deferred or tool.name in found]
