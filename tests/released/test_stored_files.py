"""The command of version 0.1.0 wrote repository/, and read settings.json from it. Do not edit them to pass a test."""

import dataclasses
import json
import shutil
from pathlib import Path

from ovms_py.repository.config.catalog import CatalogReader  # no command prints a model's settings

FOLDER = Path(__file__).parent


def test_stored_files_open_with_the_same_settings(tmp_path):
    released = json.loads((FOLDER / "settings.json").read_text(encoding="utf-8"))
    assert _only(_stored_settings(tmp_path), released) == released


def _stored_settings(scratch):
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


def _only(now, released):
    """`now` without the keys that have been added since."""
    if isinstance(now, dict) and isinstance(released, dict):
        return {key: _only(now[key], released[key]) for key in released if key in now}
    return now
