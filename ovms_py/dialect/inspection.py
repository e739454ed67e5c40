"""The report of --inspect_model."""

from collections.abc import Iterator
from dataclasses import asdict

from io_processing import Tool, ToolCall, Vocabulary
from io_processing.conversation import Conversation, Message
from ovms_py.dialect.dialect import Dialect, load_dialect
from ovms_py.dialect.plugin_source import plugin_source
from ovms_py.errors import InvalidRequest
from ovms_py.provenance import Provenance, read_provenance
from ovms_py.settings import ModelSettings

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
    dialect = load_dialect(settings)
    provenance = read_provenance(settings.path)
    sections = [_table({"Model": str(settings.path), "Source": _source(provenance), **dict(_facts(dialect))})]
    if dialect.repair:
        sections.append(f"Repair\n  {dialect.repair}")
    if provenance and provenance.checks:
        outcomes = {check.name: f"{check.outcome}: {check.detail}" for check in provenance.checks}
        sections.append(f"Compared with the source at conversion\n{_table(outcomes, indent='  ')}")
    if tags := dialect.output_format.tags:
        described = {tag: _describe(tag, token, dialect.vocabulary) for tag, token in tags.items()}
        sections.append(f"Tags\n{_table(described, indent='  ')}")
    parsers = {"TOOLS": dialect.tool_parser.parser, "REASONING": dialect.reasoning_parser.parser}
    if learned := {name: parser for name, parser in parsers.items() if parser and not isinstance(parser, str)}:
        sections.append(f"Learned from the template, as a plug-in would say it\n{plugin_source(learned)}")
    if dialect.builders:
        habits = asdict(dialect.builders["tool_use"].habits).items()
        answers = {name.replace("_", " "): {True: "yes", False: "no"}.get(value, value) for name, value in habits}
        sections.append(f"What the template takes (the server adapts the rest)\n{_table(answers, indent='  ')}")
        sections.append(_sample(dialect))
    return "\n\n".join(sections)


def _source(provenance: Provenance | None) -> str:
    if provenance is None:
        return "not recorded"
    how = "converted" if provenance.checks else "downloaded ready-made"
    return f"{provenance.source} at revision {provenance.revision or 'unknown'}, {how}"


def _facts(dialect: Dialect) -> Iterator[tuple[str, str]]:
    vocabulary, origins = dialect.vocabulary, dialect.template_origins
    yield "Vocabulary", f"{len(vocabulary)} tokens, of which {len(vocabulary.control_tokens)} are control tokens"
    yield "Context length", str(dialect.context_length or "unknown")
    if dialect.sight:
        yield "Image tag", dialect.sight.tag.written
    yield "Chat template", origins.get("default", "none")
    if origins and not dialect.builders:
        yield "Chat", f"none, because {dialect.why_no_chat}"
    if origins.get("tool_use") != origins.get("default"):
        yield "With tools", origins["tool_use"]
    yield "Tool parser", f"{dialect.output_format.tool_parser or 'none'} ({dialect.tool_parser.reason})"
    yield "Reasoning parser", f"{dialect.output_format.reasoning_parser or 'none'} ({dialect.reasoning_parser.reason})"
    ends = sorted(dialect.output_format.end_tokens)
    yield "End tokens", ", ".join(f"{vocabulary.text(token)} {token}" for token in ends) or "none"
    yield "Sampling defaults", ", ".join(f"{key} {value}" for key, value in dialect.sampling_defaults.items()) or "none"


def _describe(tag: str, token: int | None, vocabulary: Vocabulary) -> str:
    if token is None:
        return f"text, in the pieces {[vocabulary.text(piece) for piece in vocabulary.encode(tag)]}"
    return f"{'special' if token in vocabulary.special else 'added'} token {token}"


def _sample(dialect: Dialect) -> str:
    try:
        prompt = dialect.render(_SAMPLE)
    except InvalidRequest as error:
        return f"Sample conversation\n{error}"
    parts = dialect.vocabulary.split(prompt.text)
    parts[1::2] = (f"⟦{token}⟧" for token in parts[1::2])
    return f"Sample conversation ({len(prompt.ids)} tokens; ⟦X⟧ is the control token X)\n{''.join(parts)}"


def _table(rows: dict[str, str], indent: str = "") -> str:
    width = max(map(len, rows))
    return "\n".join(f"{indent}{name:{width}}  {value}" for name, value in rows.items())
