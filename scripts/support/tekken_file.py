"""A tekken.json of any version, with the real vocabulary. mistral-common ships it only as version 3."""

import json
from functools import cache
from pathlib import Path
from typing import Any

from ovms_py.repository.export.source.tekken import packaged

RESERVED = 1000  # the first ids are for special tokens
SMALL = 5000  # a vocabulary that is quick to convert

_FIRST_NAMES = """<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS]
    [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT]
    [TOOL_CONTENT]"""
_LATER_NAMES = {
    11: {32: "[ARGS]", 33: "[CALL_ID]"},
    13: {34: "[THINK]", 35: "[/THINK]"},
    15: {36: "[MODEL_SETTINGS]", 37: "[/MODEL_SETTINGS]"},
}
_EFFORT = {"type": "enum", "accepts_none": True, "default": "none", "values": ["none", "high"]}


@cache
def _packaged() -> Any:
    return json.loads(packaged().read_text(encoding="utf-8"))


def write_tekken(folder: Path, version: int, size: int = SMALL) -> Path:
    """As in the real files, some ranks lie past the vocabulary's size, and up to version 7 no token is named."""
    config = _packaged()["config"] | {"version": f"v{version}", "default_vocab_size": size}
    content = {"config": config, "vocab": _packaged()["vocab"][:size]}
    if version > 7:
        names = dict(enumerate(_FIRST_NAMES.split()))
        names |= {token: name for since, new in _LATER_NAMES.items() if since <= version for token, name in new.items()}
        content["special_tokens"] = [
            {"rank": token, "token_str": names.get(token, f"<SPECIAL_{token}>"), "is_control": True}
            for token in range(RESERVED)
        ]
    if version >= 15:
        content["model_settings_builder"] = {"reasoning_effort": _EFFORT}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tekken.json").write_text(json.dumps(content))
    return folder / "tekken.json"
