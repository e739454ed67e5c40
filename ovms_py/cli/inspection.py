"""The report of --inspect_model."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, fields, is_dataclass, replace
from typing import Any

from io_processing import Tool, ToolCall, Vocabulary
from io_processing.conversation import Conversation, Message
from ovms_py.engine.genai.loading import expected_plan
from ovms_py.engine.protocol import Load
from ovms_py.errors import InvalidRequest, SetupError
from ovms_py.model_files.folder import ModelFolder
from ovms_py.model_files.provenance import Provenance
from ovms_py.model_files.voices import voices_of
from ovms_py.processor import Processor
from ovms_py.serving.model import processor_of
from ovms_py.settings import ModelSettings
from ovms_py.speech.transcription.languages import Languages

_INDENT = "    "
_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name."}}, "required": ["city"]}
_SAMPLE = Conversation(
    [
        Message("system", "Be brief."),
        Message("user", "How warm is it in Oslo?"),
        Message("assistant", tool_calls=[ToolCall("get_weather", '{"city": "Oslo"}', "call00001")]),
        Message("tool", '{"celsius": 4}', tool_call_id="call00001"),
    ],
    [Tool("get_weather", "The current weather in a city.", _CITY)],
)


def inspect(settings: ModelSettings) -> str:
    """Loads no weights, and raises SetupError."""
    load = Load.alone(settings)
    processor, provenance = processor_of(settings, load.folder), load.folder.provenance
    facts = _facts(processor) if processor else _speech_facts(settings, load.folder)
    sections = [_table({"Model": str(settings.path), "Source": _source(provenance), **dict(facts)})]
    if processor and processor.repair:
        sections.append(f"Repair\n  {processor.repair}")
    if provenance and provenance.checks:
        outcomes = {check.name: f"{check.outcome}: {check.detail}" for check in provenance.checks}
        sections.append(f"Compared with the source at conversion\n{_table(outcomes, indent='  ')}")
    load = replace(load, context_length=processor.context_length if processor else None)
    sections.append(f"Load plan\n{_plan(load)}")
    return "\n\n".join([*sections, *(_prompt_sections(processor) if processor else ())])


def _speech_facts(settings: ModelSettings, folder: ModelFolder) -> Iterator[tuple[str, str]]:
    yield "Task", f"{settings.kind.name}, at /v1/{settings.kind.route}"
    if settings.kind.audio == "input":
        yield "Languages", ", ".join(Languages(folder.generation_config).codes)
        return
    voices = voices_of(folder, settings)
    yield "Voices", ", ".join(voices.names)
    yield "Default voice", voices.default
    yield "OpenAI's voices", ", ".join(f"{name} is {ours}" for name, ours in voices.aliases.items())
    yield "Speed", f"{settings.speed_min:g} to {settings.speed_max:g}"


def _prompt_sections(processor: Processor) -> list[str]:
    sections = []
    if tags := processor.output_format.tags:
        described = {tag: _describe(tag, token, processor.vocabulary) for tag, token in tags.items()}
        sections.append(f"Tags\n{_table(described, indent='  ')}")
    parsers = {"TOOLS": processor.tool_parser.parser, "REASONING": processor.reasoning_parser.parser}
    if learned := {name: parser for name, parser in parsers.items() if parser and not isinstance(parser, str)}:
        sections.append(f"Learned from the template, as a plug-in would say it\n{plugin_source(learned)}")
    if processor.builders:
        habits = asdict(processor.builders["tool_use"].habits).items()
        answers = {name.replace("_", " "): {True: "yes", False: "no"}.get(value, value) for name, value in habits}
        sections.append(f"What the template takes (the server adapts the rest)\n{_table(answers, indent='  ')}")
        sections.append(_sample(processor))
    return sections


def _source(provenance: Provenance | None) -> str:
    if provenance is None:
        return "not recorded"
    how = "converted" if provenance.checks else "downloaded ready-made"
    return f"{provenance.source} at revision {provenance.revision or 'unknown'}, {how}"


def _plan(load: Load) -> str:
    """For this machine, with no other model loaded."""
    try:
        plan = expected_plan(load)
    except SetupError as error:
        return f"  It would not load here: {error}"
    rows = [(decision.topic, f"{decision.value}, because {decision.reason}") for decision in plan.decisions]
    rows += [("Properties", json.dumps(plan.properties))] * bool(plan.properties)
    width = max(len(topic) for topic, _ in rows)
    return "\n".join(f"  {topic:{width}}  {text}" for topic, text in rows)


def _facts(processor: Processor) -> Iterator[tuple[str, str]]:
    vocabulary, origins = processor.vocabulary, processor.template_origins
    yield "Vocabulary", f"{len(vocabulary)} tokens, of which {len(vocabulary.control_tokens)} are control tokens"
    yield "Context length", str(processor.context_length or "unknown")
    if processor.vision:
        yield "Image tag", processor.vision.tag.written
    yield "Chat template", origins.get("default", "none")
    if origins and not processor.builders:
        yield "Chat", f"none, because {processor.why_no_chat}"
    if origins.get("tool_use") != origins.get("default"):
        yield "With tools", origins["tool_use"]
    yield "Tool parser", f"{processor.output_format.tool_parser or 'none'} ({processor.tool_parser.reason})"
    yield (
        "Reasoning parser",
        f"{processor.output_format.reasoning_parser or 'none'} ({processor.reasoning_parser.reason})",
    )
    ends = sorted(processor.output_format.end_tokens)
    yield "End tokens", ", ".join(f"{vocabulary.text(token)} {token}" for token in ends) or "none"
    yield (
        "Sampling defaults",
        ", ".join(f"{key} {value}" for key, value in processor.sampling_defaults.items()) or "none",
    )


def _describe(tag: str, token: int | None, vocabulary: Vocabulary) -> str:
    if token is None:
        return f"text, in the pieces {[vocabulary.text(piece) for piece in vocabulary.encode(tag)]}"
    return f"{'special' if token in vocabulary.special else 'added'} token {token}"


def _sample(processor: Processor) -> str:
    try:
        prompt = processor.render(_SAMPLE)
    except InvalidRequest as error:
        return f"Sample conversation\n{error}"
    parts = processor.vocabulary.split(prompt.text)
    parts[1::2] = (f"⟦{token}⟧" for token in parts[1::2])
    return f"Sample conversation ({len(prompt.ids)} tokens; ⟦X⟧ is the control token X)\n{''.join(parts)}"


def _table(rows: dict[str, str], indent: str = "") -> str:
    width = max(map(len, rows))
    return "\n".join(f"{indent}{name:{width}}  {value}" for name, value in rows.items())


def plugin_source(formats: Mapping[str, Any]) -> str:
    """The Python source of a plug-in that binds each format to its name."""
    imports: dict[str, set[str]] = {}
    for kind in (type(part) for format in formats.values() for part in (format, format.syntax)):
        public_module = ".".join(kind.__module__.split(".")[:2])
        imports.setdefault(public_module, set()).add(kind.__name__)
    lines = [f"from {module} import {', '.join(sorted(names))}" for module, names in sorted(imports.items())]
    return "\n".join([*lines, "", *(f"{name} = {_expression(format)}" for name, format in formats.items())])


def _expression(value: Any) -> str:
    if isinstance(value, str):
        return repr(value) if '"' in value else json.dumps(value, ensure_ascii=False)
    if isinstance(value, tuple):
        return f"({', '.join(map(_expression, value))}{',' * (len(value) == 1)})"
    if not is_dataclass(value):
        return repr(value)
    arguments = "".join(f"\n{argument}," for argument in _arguments(value)).replace("\n", "\n" + _INDENT)
    return f"{type(value).__name__}({arguments}\n)"


def _arguments(value: Any) -> Iterator[str]:
    for field in sorted(fields(value), key=lambda field: bool(field.kw_only)):
        if (given := getattr(value, field.name)) != field.default:
            yield f"{field.name}={_expression(given)}"
