"""The agents: where each comes from, how it is run without a terminal, and the calls that its model makes."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import gettempdir

# The same at every run, because the model's replies name files in it. Only the namespace sees what it holds.
SCRATCH = Path(gettempdir(), "ovms-py-agents")
HOME, WORK = SCRATCH / "home", SCRATCH / "work"
NOTE, PICTURE = WORK / "note.txt", WORK / "picture.png"
NOTE_TEXT = "The key is under the third stone."
ALIAS = "gpt-5.5"  # Codex searches for tools only with a model of its catalog
PLACEHOLDER = "An image is left out here"  # as the playback model is text-only


@dataclass(frozen=True)
class Call:
    name: str
    arguments: Mapping[str, object]
    proof: str  # what its result must bring to the prompt

    def reply(self) -> str:
        return f"⟦<tool_call>⟧\n{json.dumps({'name': self.name, 'arguments': self.arguments})}\n⟦</tool_call>⟧"


@dataclass(frozen=True)
class Agent:
    name: str  # its heading in docs/clients.md
    package: str
    version: str
    start: Sequence[str]  # the arguments before the first message
    resume: Sequence[str]  # and before each later one
    calls: Sequence[Call]
    stall_seconds: int = 0  # how long the engine is silent in the second turn
    overflow_notice: str = ""  # what it says of a prompt that is too long, if it does not compact its history


def _reads(tool: str, parameter: str) -> list[Call]:
    return [Call(tool, {parameter: str(NOTE)}, NOTE_TEXT), Call(tool, {parameter: str(PICTURE)}, PLACEHOLDER)]


_CODEX = ["exec", "--skip-git-repo-check"]
_CODEX += ["-c", "model_providers.ovms.stream_idle_timeout_ms=6000", "-c", "model_providers.ovms.stream_max_retries=0"]
_CODEX_IS_FULL = "ran out of room"

AGENTS = {
    "codex": Agent(
        "Codex",
        "@openai/codex",
        "0.177.3",
        _CODEX,
        [*_CODEX, "resume", "--last"],
        [
            Call("exec_command", {"cmd": f"cat {NOTE}"}, NOTE_TEXT),
            Call("view_image", {"path": str(PICTURE)}, PLACEHOLDER),
        ],
        stall_seconds=15,  # well past the idle timeout above
        overflow_notice=_CODEX_IS_FULL,
    ),
    "codex-search": Agent(
        "Codex",
        "@openai/codex",
        "0.177.3",
        [*_CODEX, "--model", ALIAS],
        [*_CODEX, "--model", ALIAS, "resume", "--last"],
        [
            Call("tool_search", {"query": "get_goal", "limit": 1}, '{"name": "goals__get_goal", "description"'),
            Call("goals__get_goal", {}, '"goal":null'),
            Call("view_image", {"path": str(PICTURE)}, PLACEHOLDER),
        ],
        overflow_notice=_CODEX_IS_FULL,
    ),
    "claude": Agent(
        "Claude Code",
        "@anthropic-ai/claude-code",
        "2.1.358",
        ["--print"],
        ["--print", "--continue"],
        [
            *_reads("Read", "file_path"),
            Call("ToolSearch", {"query": "select:CronList", "max_results": 1}, '{"name": "CronList", "description"'),
            Call("CronList", {}, "No scheduled jobs"),
        ],
    ),
    "opencode": Agent("opencode", "opencode-ai", "1.19.5", ["run"], ["run", "--continue"], _reads("read", "filePath")),
    "qwen": Agent("qwen-code", "@qwen-code/qwen-code", "0.15.10", [], ["--continue"], _reads("read_file", "file_path")),
}
