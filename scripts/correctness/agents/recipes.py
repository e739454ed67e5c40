"""The recipes of docs/clients.md and docs/voice-assistant.md, followed as a reader would."""

import re
from pathlib import Path

from scripts.support.checkout import ROOT
from scripts.support.command import ScriptError

MODEL, CONTEXT, KEY = "ORG/NAME", 32768, "dummy"
VOICE_GUIDE = "docs/voice-assistant.md"
# Its models, and the roles in models/tested.toml that are served under their names.
VOICE_MODELS = {
    "openai/whisper-base": "transcription",
    "ibm-granite/granite-4.0-350m": "granite",
    "hexgrad/Kokoro-82M": "speech",
}
_ADDRESS = "http://127.0.0.1:8000"
_FILE = re.compile(r"`~/(\S+)`:\n\n```\w+\n(.*?)```", re.DOTALL)
_SHELL = re.compile(r"```sh\n(.*?)\n```", re.DOTALL)


def follow(heading: str, home: Path, address: str) -> list[str]:
    """Write the recipe's files, and return its command, which takes further arguments."""
    recipe = section("Coding agents", address) + section(heading, address)
    for name, text in _FILE.findall(recipe):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text, encoding="utf-8")
    return ["sh", "-c", "\n".join(_SHELL.findall(recipe)) + ' "$@"', "sh"]


def section(heading: str, address: str, page: str = "docs/clients.md") -> str:
    guide = (ROOT / page).read_text(encoding="utf-8").replace(_ADDRESS, address)
    if not (found := re.search(rf"^#+ {re.escape(heading)}\n(.*?)(^##|\Z)", guide, re.DOTALL | re.MULTILINE)):
        raise ScriptError(f"{page} has no section {heading!r}.")
    return found[1]
