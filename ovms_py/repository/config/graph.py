"""graph.pbtxt, in which OVMS keeps one model's settings.

OVMS refuses a graph with a field that it does not know. So our own options are stored in comments, such as
`# ovms-py max_context: 8192`, which this module calls *notes*.
"""

import difflib
import json
import logging
import math
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import Message

from ovms_py.errors import SetupError
from ovms_py.kinds import KINDS, Kind
from ovms_py.model_files.layout import is_split_export
from ovms_py.model_files.sentence_modules import OVMS_POOLING, Mode, read_pooling
from ovms_py.model_files.text import read_text
from ovms_py.repository.config.calculators import CALCULATORS, OWN_OPTIONS, WHOLE_IN_OVMS, options_message
from ovms_py.repository.config.older_graphs import OLDER_CALCULATORS, implied_options, older_calculator
from ovms_py.repository.config.textproto import Field, TextError, outline
from ovms_py.repository.paths import backup_path, escape_network_paths, locate, write_atomically
from ovms_py.repository.recognition import NotServed

logger = logging.getLogger(__name__)

GRAPH_FILE = "graph.pbtxt"
_NOTE = re.compile(r"^[ \t]*#[ \t]*ovms-py[ \t]+(?P<field>(?P<name>\w+)[ \t]*:.*)\n?", re.MULTILINE)

# Keyed by the calculator's field names. The device is always "device", and "plugin_config" is a mapping.
Options = Mapping[str, Any]


@dataclass(frozen=True)
class Graph:
    kind: Kind
    options: Options
    warnings: Sequence[str] = ()
    is_older: bool = False  # see older_graphs.py


def read_graph(path: Path) -> Graph:
    graph = _parse(path, read_text(path))
    options = graph.options
    if graph.is_older:
        return replace(graph, options={**implied_options(path.parent, graph.kind), **options})
    if "pooling" in options and not _is_chosen_pooling(options, locate(options["models_path"], path.parent)):
        return replace(graph, options={name: value for name, value in options.items() if name != "pooling"})
    return graph


def stored_graph(folder: Path) -> Graph | None:
    return read_graph(folder / GRAPH_FILE) if (folder / GRAPH_FILE).exists() else None


def write_graph(path: Path, kind: Kind, options: Options) -> None:
    """Sets `options` in the file. Its other fields and its comments stay, unless it was for another kind.

    A graph of an older calculator has no place for most options, so it is saved and replaced.
    """
    calculator, stored = CALCULATORS[kind], read_graph(path) if path.exists() else None
    text = read_text(path) if stored and stored.kind == kind else calculator.graph
    if stored and stored.kind == kind and stored.is_older:
        shutil.copyfile(path, saved := backup_path(path))
        logger.warning("%s had OVMS's older calculator. It is saved as %s.", path, saved.name)
        text, options = calculator.graph, {**stored.options, **options}
    for key, value in options.items():
        name = calculator.device_field if key == "device" else key
        text = _set(path, text, name, value, calculator.schema[name])
    _parse(path, text)
    write_atomically(path, text)


def applies(option: str, kind: Kind) -> bool:
    return option == "device" or option in CALCULATORS[kind].schema


def parse_plugin_config(text: str) -> dict[str, Any]:
    """Raises ValueError."""
    try:
        properties = json.loads(text) if text.strip() else {}
    except (ValueError, RecursionError) as error:
        raise ValueError(f"not valid JSON ({error})") from None
    if not isinstance(properties, dict):
        raise ValueError('not a JSON object, such as {"KV_CACHE_PRECISION": "u8"}')
    return properties


def pooling_for_ovms(folder: Path) -> str | None:
    """The pooling that a model was trained with, if a graph can name it."""
    return next((name for name, mode in OVMS_POOLING.items() if _trained_pooling(folder) == [mode]), None)


def _is_chosen_pooling(options: Options, folder: Path) -> bool:
    """Whether a person chose a graph's pooling. Two tools write one by default, which may not suit the model."""
    if is_split_export(folder):  # its script wrote none
        return True
    if len(modes := _trained_pooling(folder)) > 1:  # release 0.1 wrote the first that a graph can name
        return bool(options["pooling"] != next((name for name, mode in OVMS_POOLING.items() if mode in modes), None))
    # OVMS's export script always writes these too, with CLS as its default, and drops the model's pooling files.
    is_from_script = {"normalize_embeddings", "device", "NUM_STREAMS"} <= {*options, *options.get("plugin_config", ())}
    return not (is_from_script and options["pooling"] == "CLS" and not modes)


def _trained_pooling(folder: Path) -> list[Mode]:
    try:
        pooling = read_pooling(folder)
    except SetupError:  # loading the model reports it
        return []
    return list(pooling.modes) if pooling else []


def _set(path: Path, text: str, name: str, value: Any, option: Any) -> str:
    text = _NOTE.sub(lambda note: "" if note["name"] == name else note[0], text)
    _, block = _find_options(path, text)
    entry, present = f"{name}: {_literal(value, option)}", block.named(name)
    if name in OWN_OPTIONS and not present:
        return _append(text, block, f"# ovms-py {entry}")
    if name in WHOLE_IN_OVMS and value % 1:
        return _set_fraction(path, text, name, value)
    for repeated in reversed(present[1:]):
        text = text[: repeated.start] + re.sub(r"^\s*[,;]", "", text[repeated.end :])
    return text[: present[0].start] + entry + text[present[0].end :] if present else _append(text, block, entry)


def _set_fraction(path: Path, text: str, name: str, value: float) -> str:
    """OVMS reads only whole numbers, so the field is rounded up and a note holds the exact value."""
    text = _set(path, text, name, math.ceil(value), int)
    return _append(text, _find_options(path, text)[1], f"# ovms-py {name}: {value}")


def _append(text: str, block: Field, entry: str) -> str:
    end = len(text[: block.end - 1].rstrip())
    line = text[text.rfind("\n", 0, block.start) + 1 : block.start]
    indent = line.removesuffix(line.lstrip())
    # The text before may end in a comment, so the entry takes a line of its own.
    return f"{text[:end]}\n{indent}  {entry}\n{indent}{text[block.end - 1 :]}"


@lru_cache(maxsize=1024)  # every graph is read again at each look at config.json
def _parse(path: Path, text: str) -> Graph:
    try:
        kind, block = (older := _find_older_options(text)) or _find_options(path, text)
        calculator, warnings = CALCULATORS[kind], []
        message, notes = options_message(kind)(), options_message(kind)()
        noted = {name: option for name, option in calculator.schema.items() if name in OWN_OPTIONS + WHOLE_IN_OVMS}
        for fields, schema, holder in ((block.fields, calculator.schema, message), (_notes(text), noted, notes)):
            for field in fields:
                if field.name in schema:
                    _read_field(text, field, schema[field.name], holder)
                else:
                    close = difflib.get_close_matches(field.name, schema, n=1, cutoff=0.85)
                    hint = f" Did you mean {close[0]}?" if close else ""
                    warnings.append(
                        f"{_file_and_line(path, text, field.start)}: {field.name} has no effect here.{hint}"
                    )
        missing = message.FindInitializationErrors()  # type: ignore[attr-defined]  # absent from the stubs
        if missing and not older:
            raise TextError(block.start, f"{', '.join(missing)} must be set")
        options = _with_notes(_as_mapping(message), _as_mapping(notes))
        if calculator.device_field in options:
            options["device"] = options.pop(calculator.device_field)
        for field in block.named("plugin_config"):
            try:
                options["plugin_config"] = parse_plugin_config(options["plugin_config"])
            except ValueError as error:
                raise TextError(field.start, f"plugin_config is {error}") from None
    except TextError as error:
        raise SetupError(f"{_file_and_line(path, text, error.position)}: {str(error).rstrip('.')}.") from None
    return Graph(kind, options, warnings, is_older=bool(older))


def _notes(text: str) -> list[Field]:
    return [Field(note["name"], *note.span("field")) for note in _NOTE.finditer(text)]


def _with_notes(options: dict[str, Any], notes: Options) -> dict[str, Any]:
    """A field overrules a note, unless it is the note's fraction rounded up."""
    is_rounded = "cache_size" in notes and math.ceil(notes["cache_size"]) == options.get("cache_size")
    return {**notes, **options} | ({"cache_size": notes["cache_size"]} if is_rounded else {})


def _find_options(path: Path, text: str) -> tuple[Kind, Field]:
    nodes = outline(text).named("node")
    if not (names := _calculators(nodes)):
        raise TextError(0, "the graph has no node with a calculator")
    for kind in KINDS.values():
        calculator = CALCULATORS[kind]
        if names == [calculator.name] and len(nodes) == 1:
            if block := _options_block(text, nodes, calculator.options_type):
                return kind, block
            raise TextError(nodes[0].start, f"the node has no {calculator.options_type}")
    raise NotServed(f"{path} is a graph of {', '.join(names)}")


def _find_older_options(text: str) -> tuple[Kind, Field] | None:
    nodes = outline(text).named("node")
    if (name := older_calculator(_calculators(nodes))) is None:
        return None
    return OLDER_CALCULATORS[name], _options_block(text, nodes, f"{name}Options") or Field("", 0)


def _calculators(nodes: Sequence[Field]) -> list[str]:
    return [token.strip("\"'") for node in nodes for field in node.named("calculator") for token in field.tokens]


def _options_block(text: str, nodes: Sequence[Field], options_type: str) -> Field | None:
    holders = (holder for node in nodes for holder in node.named("node_options") + node.named("options"))
    blocks = (block for holder in holders for block in holder.fields if text[block.end - 1] in "}>")
    return next((block for block in blocks if options_type in block.name.split(".")), None)


def _read_field(text: str, field: Field, option: Any, message: Message) -> None:
    source = _with_slashes(text, field)
    if isinstance(option, tuple) and field.tokens and field.tokens[0] not in option:
        raise TextError(field.start, f"{field.name} must be one of {', '.join(option)}, without quotes")
    try:
        text_format.Parse(source, message)
    except text_format.ParseError as error:
        line = (error.GetLine() or 1) - 1
        lines = source.split("\n")
        # protobuf starts its message with a place in the fragment, and often quotes the line.
        cause = str(error).split(" : ", 1)[-1].removeprefix(f"'{lines[line]}': ")
        raise TextError(field.start + len("\n".join([*lines[:line], ""])), f"{field.name}: {cause}") from None
    if option is float and not 0 <= getattr(message, field.name) < 2**64:
        raise TextError(field.start, f"{field.name}: Value out of range")


def _with_slashes(text: str, field: Field) -> str:
    """The text of a field, in which a Windows path may have been pasted as it is."""
    source = text[field.start : field.end]
    if field.name.endswith("path") and len(field.tokens) == 1 and _is_pasted_path(field.tokens[0]):
        return escape_network_paths(source).replace("\\\\", "/").replace("\\", "/")
    for inner in reversed(field.fields):
        source = source[: inner.start - field.start] + _with_slashes(text, inner) + source[inner.end - field.start :]
    return source


def _is_pasted_path(literal: str) -> bool:
    """Whether its backslashes separate folders. Tools escape only quotes and the bytes of non-ASCII text."""
    try:
        unescaped = text_format.Tokenizer([literal]).ConsumeString()
    except text_format.ParseError:
        return True
    has_escaped_quote = any(f"\\{quote}" in literal[:-1] for quote in "'\"")
    return not has_escaped_quote and all(char.isascii() or char in literal for char in unescaped)


def _as_mapping(message: Message) -> dict[str, Any]:
    mapping = {}
    for field, value in message.ListFields():
        if field.enum_type is not None:
            value = field.enum_type.values_by_number[value].name
        elif field.message_type is not None and not isinstance(value, Message):
            value = [_as_mapping(each) for each in value]
        mapping[field.name] = _as_mapping(value) if isinstance(value, Message) else value
    return mapping


def _literal(value: Any, option: Any) -> str:
    if isinstance(option, list):
        return f"[{', '.join(_literal(each, option[0]) for each in value)}]"
    if isinstance(option, Mapping):
        return f"{{ {' '.join(f'{name}: {_literal(each, option[name])}' for name, each in value.items())} }}"
    if option is float:
        return str(value if value % 1 else int(value))
    if option is not str:
        return str(value).lower() if option is bool else str(value)
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    quote = "'" if '"' in text else '"'
    escapes = {code: f"\\{code:03o}" for code in range(0x20)} | {ord(char): f"\\{char}" for char in ("\\", quote)}
    return quote + text.translate(escapes) + quote


def _file_and_line(path: Path, text: str, position: int) -> str:
    line = text.count("\n", 0, position) + 1
    return f"{path}:{line}"
