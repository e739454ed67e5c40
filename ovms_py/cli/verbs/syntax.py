"""What each verb takes, and the help. A flag means under a verb what it means without one."""

import argparse
import difflib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from ovms_py.cli import flags, translate, values
from ovms_py.user_cache import user_models

_OVERVIEW = """\
ovms-py runs language models on Intel CPUs, GPUs and NPUs, with tool calls.

{verbs}
  check               try this machine's devices, and get the fastest flags

examples:
  ovms-py run                                see which models suit this machine
  ovms-py run ibm-granite/granite-4.0-350m   chat; the first run pulls the model
  ovms-py run granite-4.0-350m "Why is ice slippery?"
  git diff | ovms-py run granite-4.0-350m "Write a commit message"
  ovms-py run SmolVLM-256M-Instruct "What is in ./photo.jpg?"
  ovms-py run openai/whisper-base talk.mp3   print what is said
  ovms-py serve                              for apps: http://127.0.0.1:8000/v1

Models are kept in {repository}.
`ovms-py COMMAND --help` explains a command.
`ovms-py --help` lists the flags, which are those of OpenVINO Model Server.
"""

_FLAGS = {name: flag for group in flags.GROUPS.values() for name, flag in group.items()}
_REPOSITORY = ("model_repository_path",)
_ADDRESS = ("rest_port", "rest_bind_address", "api_key_file", "tls_certificate")
_PULLING = (*(name for name in flags.GROUPS["pulling and listing"] if name != "details"), "model_name")
_MODEL = (*translate.MODEL_FLAGS, "cache_dir")
_REPLIES = tuple(flags.GROUPS["tool calls, reasoning and runaway replies, for all models"])
# With any of these, `run` loads the model itself.
LOADING_FLAGS = (*translate.PULL_FLAGS, *_MODEL, *_REPLIES, "chat_template")
_FOR_ONE_MODEL = (*flags.GROUPS["what to serve"], *flags.GROUPS["pulling and listing"], "task", "chat_template", "json")

_SOURCE = "a stored model, ORG/NAME or a URL on the hub, ORG/NAME:Q4_K_M for a GGUF file, or a folder"
_ONE = {"type": values.name, "nargs": "?", "metavar": "MODEL", "help": f"{_SOURCE}; without it, suggestions"}
_SEVERAL = {"type": values.name, "nargs": "+", "metavar": "MODEL"}
_JSON = {"--json": {"action": "store_true", "help": "print JSON, for scripts"}}


@dataclass(frozen=True)
class _Verb:
    operands: str
    summary: str
    own: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # arguments that only it has
    shown: Sequence[str] = ()  # the flags that its help lists
    others: Sequence[str] = ()  # those that it takes too
    note: str = ""


_VERBS = {
    "run": _Verb(
        "MODEL [PROMPT]",
        "chat with a model or get one answer; pulls it if need be",
        {
            "model": _ONE,
            "prompt": {"nargs": "*", "metavar": "PROMPT", "help": "answer this and exit; it may hold an image's path"},
            "--system": {"metavar": "TEXT", "help": "instructions for the model"},
            "--tools": {"type": values.path, "metavar": "FILE", "help": "a JSON list of tools, as OpenAI's API takes"},
            "--think": {**flags.SWITCH, "help": "turn reasoning on or off (default: as the model likes)"},
            "--hidethinking": {"action": "store_true", "help": "do not show the reasoning"},
            "--verbose": {"action": "store_true", "help": "show each reply's tokens and speed"},
            "--output": {"type": values.path, "metavar": "FILE", "help": "where a speech model's result goes"},
            "--format": {"metavar": "NAME", "help": "its format, such as srt or mp3 (default: as FILE ends)"},
            "--language": {"metavar": "CODE", "help": "the language that a speech model hears or speaks"},
            "--translate": {"action": "store_true", "default": None, "help": "transcribe into English"},
            "--voice": {"metavar": "NAME", "help": "the voice to speak in"},
            "--speed": {"type": float, "metavar": "X", "help": "how fast to speak (default: 1)"},
        },
        shown=("target_device", "weight-format", "max_context", *_REPOSITORY, "rest_port"),
        others=(*_PULLING, *_MODEL, *_REPLIES, *_ADDRESS, "chat_template"),
        note="Piped input comes before PROMPT. Whisper takes recordings in place of PROMPT, and Kokoro speaks it. "
        "If a server at --rest_port has the model, it answers. "
        "The other flags for pulling and for a model work too: `ovms-py --help` lists them.",
    ),
    "serve": _Verb(
        "",
        "serve every stored model over HTTP, each loaded on demand",
        shown=(*_ADDRESS[:3], *_REPOSITORY, "target_device", "idle_unload_seconds", "max_loaded_models"),
        others=[name for name in _FLAGS if name not in _FOR_ONE_MODEL],
        note="Idle models make room when the next one does not fit in memory. "
        "The server's other flags work too, and a flag for a model applies to all: `ovms-py --help` lists them.",
    ),
    "pull": _Verb(
        "MODEL",
        "download a model and convert it if need be, or update it",
        {"model": _ONE},
        shown=("weight-format", "target_device", "overwrite_models", "trust_remote_code", *_REPOSITORY),
        others=(*_PULLING, *_MODEL),
        note="Flags for a model, such as --target_device, are stored with it: `ovms-py --help` lists them.",
    ),
    "ls": _Verb("", "list the stored models", _JSON, _REPOSITORY),
    "ps": _Verb("", "list the models that are in memory", _JSON, _ADDRESS),
    "stop": _Verb("MODEL", "take a model out of the server's memory", {"models": _SEVERAL}, _ADDRESS),
    "rm": _Verb("MODEL", "delete a stored model", {"models": _SEVERAL, **_JSON}, _REPOSITORY),
}
_OTHER_WORDS = {"list": "ls"}
_INSTEAD = {
    "show": "ovms-py --inspect_model --model_path FOLDER",
    "version": "ovms-py --version",
    "chat": "ovms-py run",
    "start": "ovms-py serve",
    "download": "ovms-py pull",
    "update": "ovms-py pull",
    "delete": "ovms-py rm",
    "remove": "ovms-py rm",
    "status": "ovms-py ps",
    "unload": "ovms-py stop",
}


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """Has `verb`, and every flag, which is None unless it was given. Exits after help or a mistake."""
    word, *rest = arguments or ["help"]
    if word == "help" and not rest:
        print(_overview(), end="")
        raise SystemExit
    if word == "help":
        word, rest = rest[0], ["--help"]
    if (name := _OTHER_WORDS.get(word, word)) not in _VERBS:
        flags.Parser().error(f"{word!r} is not a command. {_command_hint(word)}")
    verb, given = _VERBS[name], flags.parse([])
    parser, given.verb, given.log_level = _parser(name, verb), name, None
    end = rest.index("--") if "--" in rest else len(rest)
    switched = _with_switches_set(flags.with_values_attached(rest[:end]), verb)
    _, unknown = parser.parse_known_intermixed_args(switched, given)
    if name == "run":
        given.prompt += rest[end + 1 :]
    else:
        unknown += rest[end + 1 :]
    if unknown:
        parser.error(_refusal(name, unknown[0]))
    given.model_repository_path = _repository(given)
    return given


def _repository(given: argparse.Namespace) -> os.PathLike[str]:
    is_named = given.model_repository_path or os.environ.get(translate.REPOSITORY_VARIABLE)
    return translate.repository(given) if is_named else user_models()


def _overview() -> str:
    verbs = "\n".join(f"  {f'{name} {verb.operands}':<18}  {verb.summary}" for name, verb in _VERBS.items())
    return _OVERVIEW.format(verbs=verbs, repository=_repository(flags.parse([])))


def _parser(name: str, verb: _Verb) -> argparse.ArgumentParser:
    parser = flags.Parser(
        prog=f"ovms-py {name}",
        usage=f"ovms-py {name} {verb.operands}".rstrip() + " [FLAGS]",
        description=f"{verb.summary[0].upper()}{verb.summary[1:]}.",
        epilog=verb.note,
        allow_abbrev=False,
        formatter_class=lambda prog: argparse.HelpFormatter(prog, max_help_position=32),
    )
    for argument, options in verb.own.items():
        parser.add_argument(argument, **options)
    for flag in dict.fromkeys((*verb.shown, *verb.others, "log_level", "log_path")):
        kind, text = _FLAGS[flag]
        if flag == "model_repository_path":
            text = f"where models are kept (default: {_repository(flags.parse([]))})".replace("%", "%%")
        if flag == "model_name":
            kind = kind | {"nargs": None}  # the words after it are no aliases
        parser.add_argument(f"--{flag}", help=text if flag in verb.shown else argparse.SUPPRESS, **kind)
    return parser


def _with_switches_set(arguments: Sequence[str], verb: _Verb) -> list[str]:
    """A switch may be followed by true or false, and must not take a model's name for that."""
    kinds = {f"--{name}": kind for name, (kind, _) in _FLAGS.items()} | dict(verb.own)

    def words() -> Iterator[str]:
        for word, following in zip_longest(arguments, arguments[1:], fillvalue=""):
            is_bare = kinds.get(word, {}).get("const") is True and following.lower() not in ("true", "false", "1", "0")
            yield f"{word}=true" if is_bare else word

    return list(words())


def _refusal(verb: str, word: str) -> str:
    if not word.startswith("-"):
        if verb == "serve":
            return f"serve takes no model, as it serves all that are stored. `ovms-py pull {word}` adds that one."
        return f"{verb} does not take {word!r}. `ovms-py {verb} --help` says what it takes."
    flag = word.partition("=")[0]
    if flag.removeprefix("--") in _FLAGS:
        return f"{verb} does not take {flag}. `ovms-py {verb} --help` says what it takes."
    close = difflib.get_close_matches(flag, [own for own in _VERBS[verb].own if own.startswith("-")], n=1, cutoff=0.75)
    if flag == "--port":  # among the flags it is OVMS's port for gRPC, and has no effect
        close = ["--rest_port"]
    return f"{flag} is not a flag. {f'Did you mean {close[0]}?' if close else flags.hint(flag)}"


def _command_hint(word: str) -> str:
    commands = {name: f"ovms-py {name}" for name in (*_VERBS, *_OTHER_WORDS, "check", "help")} | _INSTEAD
    if "/" in word:
        return f"Did you mean `ovms-py run {word}`?"
    if close := difflib.get_close_matches(word.lower(), commands, n=1):
        return f"Did you mean `{commands[close[0]]}`?"
    return "`ovms-py help` lists the commands."
