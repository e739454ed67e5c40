"""A request's `response_format` as rules: JSON, or one of the structural-tag formats that OVMS takes from XGrammar."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NoReturn, cast

from io_processing.ebnf.notation import JSON
from io_processing.ebnf.quoting import UNQUOTED
from io_processing.ebnf.rules import EMPTY, NEVER, Row, Rules, literal
from io_processing.formats import FAMILIES
from io_processing.grammar.compiler import Compiler
from io_processing.grammar.constraints import MAX_NESTING, Budget, ClientSchema, Unenforceable
from io_processing.grammar.patterns import Pattern
from io_processing.json_schema import Path
from io_processing.syntaxes.base import Syntax

_FOREIGN_COST = 100  # a guess, since a client's own grammar is not looked into
_KINDS = {str: "a string", list: "a list", bool: "true or false"}
_REQUIRED: Any = object()


class ResponseFormat:
    """Raises Unenforceable."""

    def __init__(self, rules: Rules, budget: Budget, response_format: Mapping[str, Any], *, is_checked: bool) -> None:
        self._rules, self._budget, self._is_checked = rules, budget, is_checked
        self._schemas: list[ClientSchema] = []
        self._whole = ClientSchema(response_format, "response_format", "response_format")

    @property
    def needs_check(self) -> bool:
        """Whether `row` allows more than the format does."""
        return any(schema.loosened for schema in self._schemas)

    def row(self) -> Row:
        row = self._format(self._whole.root, (), ())
        return row if self._rules.is_possible(row) else self._refuse((), "no text has this format")

    def _format(self, format: Any, path: Path, ends: Collection[str]) -> Row:
        """`ends` are the closing tags around the format, which its free text must not hold."""
        rules = self._rules
        if not isinstance(format, Mapping):
            self._refuse(path, "it must be an object")
        if len(path) > MAX_NESTING:
            self._refuse(path, f"it is nested more than {MAX_NESTING} levels deep")

        def field(name: str, kind: type = object, default: Any = _REQUIRED) -> Any:
            value = default if format.get(name) is None else format[name]
            if value is _REQUIRED or not isinstance(value, kind):
                self._refuse((*path, name), "it is missing" if value is _REQUIRED else f"it must be {_KINDS[kind]}")
            return value

        def strings(name: str, default: Any = _REQUIRED) -> list[str]:
            if not all(isinstance(item, str) and item for item in field(name, list, default)):
                self._refuse((*path, name), "it must be a list of strings that are not empty")
            return list(field(name, list, default))

        def each(name: str, ends: Collection[str] = ()) -> list[Row]:
            return [self._format(item, (*path, name, index), ends) for index, item in enumerate(field(name, list))]

        match format.get("type", "tag" if "begin" in format else None):
            case "json_object":
                return self._json(format.get("schema") or {"type": "object"}, (*path, "schema"))
            case "json_schema" if not path and _is_openai_wrapper(field("json_schema")):
                return self._json(format["json_schema"].get("schema", {"type": "object"}), ("json_schema", "schema"))
            case "json_schema":
                return self._json(field("json_schema"), (*path, "json_schema"))
            case "qwen_xml_parameter":
                notation = cast(Syntax, FAMILIES["qwen3coder"].syntax).notation
                return self._compiler(field("json_schema"), (*path, "json_schema")).arguments(notation)
            case "structural_tag" if "structures" in format:
                return self._triggered(each("structures"), strings("triggers") + list(ends), False, False)
            case "structural_tag":
                return self._format(field("format"), (*path, "format"), ends)
            case "const_string":
                return literal(field("value", str))
            case "any_text":
                return rules.text_without([*ends, *strings("excludes", [])])
            case "regex":
                return self._or_refuse((*path, "pattern"), self._regex, field("pattern", str))
            case "grammar":
                return self._or_refuse((*path, "grammar"), self._ebnf, field("grammar", str))
            case "sequence":
                return rules.named(sum(each("elements", ends), EMPTY))
            case "or":
                return rules.choice(*each("elements", ends))
            case "tag":
                closers = strings("end") if isinstance(format.get("end"), list) else [field("end", str)]
                if "schema" in format:
                    content = self._json(field("schema"), (*path, "schema"))
                else:
                    content = self._format(field("content"), (*path, "content"), closers)
                return literal(field("begin", str)) + content + rules.one_of(closers)
            case "triggered_tags":
                stops = [*strings("triggers"), *strings("excludes", []), *ends]
                options = field("at_least_one", bool, False), field("stop_after_first", bool, False)
                return self._triggered(each("tags"), stops, *options)
            case "tags_with_separator":
                most = 1 if field("stop_after_first", bool, False) else None
                tags = rules.separated(rules.choice(*each("tags")), literal(field("separator", str)), most)
                return rules.choice(tags, NEVER if field("at_least_one", bool, False) else EMPTY)
        self._refuse((*path, "type"), "it must be text, json_object, json_schema or a structural-tag format")

    def _triggered(self, tags: list[Row], stops: Collection[str], at_least_one: bool, only_one: bool) -> Row:
        rules = self._rules
        tag, text = rules.named(rules.choice(*tags)), rules.text_without(stops)
        if only_one:
            return tag if at_least_one else text + rules.optional(tag)
        return (tag if at_least_one else EMPTY) + text + rules.loop(tag + text)

    def _json(self, schema: object, path: Path) -> Row:
        return self._compiler(schema, path).document(JSON)

    def _compiler(self, schema: object, path: Path) -> Compiler:
        subject = ".".join(map(str, ("response_format", *path)))
        self._schemas.append(ClientSchema(schema, "response_format", subject, is_checked=self._is_checked))
        return Compiler(self._rules, self._schemas[-1], self._budget)

    def _regex(self, source: str, path: Path) -> Row:
        pattern = Pattern(source, whole=True)
        self._budget.affords(self._whole, path, pattern.cost)
        return pattern.row(self._rules, UNQUOTED)

    def _ebnf(self, source: str, path: Path) -> Row:
        self._budget.affords(self._whole, path, _FOREIGN_COST)
        return self._rules.foreign(source)

    def _or_refuse(self, path: Path, compile: Callable[[str, Path], Row], source: str) -> Row:
        try:
            return compile(source, path)
        except ValueError as error:
            self._refuse(path, str(error))

    def _refuse(self, path: Path, reason: str) -> NoReturn:
        raise Unenforceable(self._whole.fault(path, reason))


def answer_schema(response_format: Mapping[str, Any] | None) -> object:
    """The schema of a reply that is to be one JSON value, in any of the ways to give one. Otherwise None."""
    match response_format:
        case {"type": "json_schema", "json_schema": {"schema": schema} | schema} | {"schema": schema}:
            return schema
    return None


def loose_schema(response_format: Mapping[str, Any] | None) -> object:
    """The schema of a reply that is to be one JSON value, unless it asks to be strict. Otherwise None."""
    match response_format:
        case {"type": "json_schema", "json_schema": {"schema": schema} as wrapper} if not wrapper.get("strict"):
            return schema
    return None


def _is_openai_wrapper(value: object) -> bool:
    """XGrammar's format has the schema itself where OpenAI's has {name, schema, strict}."""
    return isinstance(value, Mapping) and ("schema" in value or isinstance(value.get("name"), str))
