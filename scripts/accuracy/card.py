"""Tool calling as SmolLM2's model card does it: the client writes the prompt and reads the calls out of the text."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

CARD_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_TOOLS = "{{ tools }}"

Json = Mapping[str, Any]


def download_prompt() -> str:
    from huggingface_hub import hf_hub_download  # the harness's environment, which also imports this module, lacks it

    return find_prompt(Path(hf_hub_download(CARD_MODEL, "README.md")).read_text(encoding="utf-8"))


def find_prompt(card: str) -> str:
    found = re.search(r'system_prompt = Template\("""(.*?)"""\)', card, re.DOTALL)
    if not found or _TOOLS not in found[1]:
        raise ValueError(f"The model card of {CARD_MODEL} no longer shows a tool prompt with {_TOOLS} in it.")
    return found[1]


def with_tools(prompt: str, messages: Sequence[Json], tools: Sequence[Json]) -> list[Json]:
    """Plain messages that any chat template takes. The card has no layout for results, so they become user turns."""
    system = [prompt.replace(_TOOLS, json.dumps(tools))]
    turns: list[Json] = []
    for message in messages:
        content = message.get("content") or ""
        if message["role"] == "system":
            system.append(content)
        elif message["role"] == "tool":
            turns.append({"role": "user", "content": f"<tool_response>{content}</tool_response>"})
        else:
            turns.append({"role": message["role"], "content": content + _write_calls(message.get("tool_calls") or ())})
    return [{"role": "system", "content": "\n\n".join(system)}, *turns]


def read_calls(reply: str) -> list[tuple[str, str]]:
    """Each call's name and its arguments as JSON. A reply that the card's code could not read has none."""
    found = re.search(r"<tool_call>(.*?)</tool_call>", reply, re.DOTALL)
    try:
        return [(call["name"], json.dumps(call["arguments"])) for call in json.loads(found[1])] if found else []
    except (ValueError, KeyError, TypeError):
        return []


def _write_calls(calls: Sequence[Json]) -> str:
    functions = [call["function"] for call in calls]
    written = [{"name": function["name"], "arguments": json.loads(function["arguments"])} for function in functions]
    return f"<tool_call>{json.dumps(written)}</tool_call>" if written else ""
