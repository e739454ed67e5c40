"""The public surface as plain data. The expectations are what these functions said of the release."""

import dataclasses
import inspect
import json
import shutil
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

import io_processing
from ovms_py.repository.config.catalog import CatalogReader  # no command prints a model's settings

FOLDER = Path(__file__).parent


def request_fields(openapi):
    """For each route, the paths of its body's fields and the words that they take, such as `messages[].role=user`."""

    def walk(schema, path, within=()):
        if (reference := schema.get("$ref")) and reference not in within:
            yield from walk(openapi["components"]["schemas"][reference.split("/")[-1]], path, (*within, reference))
        for branch in (branch for key in ("anyOf", "oneOf", "allOf") for branch in schema.get(key, ())):
            yield from walk(branch, path, within)
        for name, field in schema.get("properties", {}).items():
            yield (inner := f"{path}.{name}".lstrip("."))
            yield from walk(field, inner, within)
        if "items" in schema:
            yield from walk(schema["items"], f"{path}[]", within)
        yield from (f"{path}={word}" for word in schema.get("enum", [schema["const"]] if "const" in schema else []))

    return {
        f"{method.upper()} {path}": sorted(
            {*walk(operation["requestBody"]["content"]["application/json"]["schema"], "")}
        )
        for path, operations in openapi["paths"].items()
        for method, operation in operations.items()
        if "requestBody" in operation
    }


def metrics(exposition):
    """Each metric with its type, and each series with its labels' names."""
    found = {line.removeprefix("# TYPE ") for line in exposition.splitlines() if line.startswith("# TYPE ")}
    samples = (sample for family in text_string_to_metric_families(exposition) for sample in family.samples)
    return sorted(found | {f"{sample.name}{{{label}}}" for sample in samples for label in sample.labels})


def library():
    """The public attributes of each export, as an instance has them, and the parameters of all that can be called."""
    vocabulary = io_processing.Vocabulary([b"a"], lambda text: [0])
    output_format = io_processing.OutputFormat(vocabulary, None, None)
    parser = io_processing.OutputParser(output_format, [])
    events = [io_processing.Content("a"), io_processing.Reasoning("a"), io_processing.ToolCall("f", "{}", "id")]
    instances = [vocabulary, output_format, parser, io_processing.Tool("f"), *events]
    found = dict.fromkeys(io_processing.__all__)
    for instance in instances:
        name = type(instance).__name__
        found[name] = _parameters(type(instance))
        for attribute in (attribute for attribute in dir(instance) if not attribute.startswith("_")):
            value = getattr(instance, attribute)
            found[f"{name}.{attribute}"] = _parameters(value) if inspect.ismethod(value) else None
    return found | {f"OutputParser.counts.{name}": None for name in dir(parser.counts) if not name.startswith("_")}


def _parameters(function):
    """As a signature spells them, without their types. One that only a keyword can give starts with `*`."""
    return [
        "*" * (it.kind == it.KEYWORD_ONLY) + it.name + ("" if it.default is it.empty else f"={it.default!r}")
        for it in inspect.signature(function).parameters.values()
    ]


def stored_settings(scratch):
    """The settings of each model in repository/, which is copied and given empty weights."""
    repository = Path(shutil.copytree(FOLDER / "repository", scratch / "repository"))
    for graph in repository.rglob("graph.pbtxt"):
        graph.with_name("openvino_model.xml").touch()
    catalog = CatalogReader(repository / "config.json")()
    assert not catalog.refused

    def plain(value):
        if isinstance(value, Path):
            return value.relative_to(repository).as_posix()
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return fields | ({"kind": fields["kind"].name} if "kind" in fields else {})

    return {model.name: json.loads(json.dumps(model, default=plain)) for model in catalog.models}
