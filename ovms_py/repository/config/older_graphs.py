"""The graphs of OVMS's older embeddings and rerank calculators, which name no files and no device.

They run two classic models, which a subconfig.json beside them lists. `layout.py` finds those models' files.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ovms_py.errors import SetupError
from ovms_py.kinds import EMBEDDINGS, RERANK, Kind
from ovms_py.model_files.layout import is_split_export, language_graph, tokenizer_graph
from ovms_py.repository.config.config_json import read_config
from ovms_py.repository.versions import allowed_versions

OLDER_CALCULATORS = {"EmbeddingsCalculator": EMBEDDINGS, "RerankCalculator": RERANK}
_SESSION = "OpenVINOModelServerSessionCalculator"  # hands one classic model to the calculator
_SUBCONFIG = "subconfig.json"


def older_calculator(names: Sequence[str]) -> str | None:
    """Given those of all of a graph's nodes."""
    others = [name for name in names if name != _SESSION]
    return others[0] if len(others) == 1 and others[0] in OLDER_CALCULATORS else None


def implied_options(folder: Path, kind: Kind) -> dict[str, Any]:
    """What a newer graph would say itself."""
    if not (is_split_export(folder) and (scorer := language_graph(folder))):
        raise SetupError(
            f"The graph in {folder} has OVMS's older calculator, but {kind.name}/1/model.xml or tokenizer/1/model.xml "
            "is not beside it. Move the two models there, or pull the model again with --overwrite_models."
        )
    path, options = folder / _SUBCONFIG, dict[str, Any](models_path="./")
    if kind == EMBEDDINGS:  # as OVMS did for any model, so that the vectors still match an index that it made
        options |= {"pooling": "CLS", "truncate": True}
    served = {graph.parents[1].name: int(graph.parent.name) for graph in (scorer, tokenizer_graph(folder))}
    for entry in read_config(path).entries if path.exists() else ():
        part, allowed = entry.folder(path).name, allowed_versions(entry.model_version_policy)
        if part in served and allowed and served[part] not in allowed:
            raise SetupError(
                f"{path}: model_version_policy rules out {part}/{served[part]}, but only the highest version can be "
                "served. Move that folder away, or remove the policy."
            )
        if part == kind.name:
            given = entry.model_extra or {}
            for key, name, expected in (("target_device", "device", str), ("plugin_config", "plugin_config", dict)):
                if not isinstance(given.get(key) or expected(), expected):
                    raise SetupError(f"{path}: {key} must be {'a string' if expected is str else 'an object'}.")
                options |= {name: given[key]} if given.get(key) else {}
    return options
