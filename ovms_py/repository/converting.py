"""From PyTorch weights to a model. All that can be refused is refused from the small files, before the weights come."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from ovms_py.errors import SetupError
from ovms_py.kinds import EMBEDDINGS, RERANK, Kind
from ovms_py.model_files.provenance import Check
from ovms_py.model_files.sentence_modules import MODULE_LIST
from ovms_py.model_files.text import read_json
from ovms_py.repository.export import architectures, lora, plan, releases
from ovms_py.repository.export.conversion import Conversion
from ovms_py.repository.export.stages import export, optimum_arguments, require_exporter
from ovms_py.repository.needs import check_fit, conversion_needs
from ovms_py.repository.origin import Folder, Origin
from ovms_py.repository.recognition import (
    recognise,
    refuse_causal_reranker,
    refuse_other_architectures,
    refuse_other_kinds,
    refuse_vision_scorer,
)
from ovms_py.repository.source import Source, on_hub
from ovms_py.repository.workbench import Files, Workbench

logger = logging.getLogger(__name__)

_CARRIED = ("LICENSE", "NOTICE")  # the export leaves them out


@dataclass(frozen=True)
class Converted:
    kind: Kind
    checks: list[Check]
    base: str | None  # the model that an adapter was merged into, and its revision


def convert(source: Source, given: Files, bench: Workbench) -> Converted:
    _fetch_descriptions(given)
    base, adapter = given, None
    if given.origin.is_adapter:
        described = lora.read_lora(given.folder)
        base, adapter = bench.open(_base_of(given.origin, described.base, described.revision, source.folder)), given
        logger.info("%s is a LoRA adapter, and will be merged into %s", source.name, base.origin.name)
        if not base.origin.has_pytorch_weights:
            raise SetupError(f"{source.name} is an adapter for {base.origin.name}, which has no whole PyTorch model.")
        _fetch_descriptions(base)
        lora.refuse_quantised_base(base.origin.name, read_json(base.folder / "config.json"))
        source = replace(source, kind=source.kind or described.kind)
    conversion = _prepare(source, base, adapter, bench.model)
    if conversion.kind == EMBEDDINGS:  # before the export, whose check serves the model with them
        described_by = adapter if adapter and MODULE_LIST in adapter.origin.sizes else base
        described_by.move(described_by.fetch_modules(), bench.model)
    for files in filter(None, (adapter, base)):
        files.fetch(files.origin.pytorch_weights() + (files.origin.code() if conversion.trusts_code else []))
    checks = export(source.name, conversion)
    for files in filter(None, (base, adapter)):
        files.move([name for name in files.origin.descriptions() if name.startswith(_CARRIED)], bench.model)
    return Converted(conversion.kind, checks, f"{base.origin.name}@{base.origin.revision}" if adapter else None)


def _fetch_descriptions(files: Files) -> None:
    refuse_other_kinds(files.origin.name, set(files.origin.sizes))
    files.origin.pytorch_weights()  # refuses what has none
    files.fetch(files.origin.descriptions())


def _base_of(adapter: Origin, written: str, revision: str | None, folder: Path | None) -> Source:
    """A stranger's adapter may name a model on the hub, but no folder of this machine."""
    if folder:
        for start in (Path.cwd(), folder, *folder.parents[:2]):
            if (start / written / "config.json").is_file():
                return Source("base", folder=(start / written).resolve())
    try:
        return replace(on_hub(written), revision=revision)
    except SetupError:
        raise SetupError(
            f"{adapter.name} is an adapter for {written}, which is no hub name, and no folder that it may use.\n"
            f"In a local copy, set base_model_name_or_path in {lora.CONFIG} to the base model."
        ) from None


def _prepare(source: Source, base: Files, adapter: Files | None, model: Path) -> Conversion:
    name, config = source.name, read_json(base.folder / "config.json")
    kind = _kind(source, base)
    settings = source.export if plan.may_run_code(config) else replace(source.export, trust_remote_code=False)
    exported = architectures.exported_config(config)
    arguments = optimum_arguments(kind, settings, exported)
    adapted = adapter.folder if adapter else None
    conversion = Conversion(
        kind, base.folder, model, arguments, adapted, calibrates=settings.calibrates(kind, exported)
    )
    require_exporter(name)
    bounds = plan.transformers_bounds(name, kind, config, conversion.trusts_code)
    _refuse_incomplete(base, adapter)

    parts = [(files, files.origin.pytorch_weights()) for files in filter(None, (base, adapter))]
    download = sum(files.origin.room_for(weights, files.folder) for files, weights in parts)
    copies = bool(adapter) + any(step.weights for step, _ in architectures.adaptations(config))
    stored = base.origin.size_of(base.origin.pytorch_weights())
    check_fit(
        name, conversion_needs(config, stored, download, conversion.weight_format or "int8", copies), model.parent
    )

    folders = {each: releases.provide(name, each) for each in dict.fromkeys(bounds.values())}
    if not conversion.trusts_code:
        plan.refuse_untrusted_code(name, config, folders[bounds["convert"]])
    return replace(conversion, libraries={stage: folder for stage in bounds if (folder := folders[bounds[stage]])})


def _kind(source: Source, base: Files) -> Kind:
    if source.kind is None:
        refuse_other_architectures(source.name, base.folder)
    kind = source.kind or recognise(base.folder, source.name.rpartition("/")[2])
    if not kind.writes_text and source.kind is None:
        refuse_vision_scorer(source.name, base.folder, kind)
    if kind == RERANK and base.origin.name == source.origin:  # an adapter may bring the head
        refuse_causal_reranker(source.name, base.folder)
    return kind


def _refuse_incomplete(base: Files, adapter: Files | None) -> None:
    origin, weights = base.origin, base.origin.pytorch_weights()
    whole = "model.safetensors" if weights[0].endswith(".safetensors") else "pytorch_model.bin"
    places = {} if whole in weights else read_json(base.folder / f"{whole}.index.json").get("weight_map")
    if isinstance(places, dict) and (absent := sorted(set(map(str, places.values())) - set(origin.sizes))):
        raise SetupError(f"{origin.name} lacks {absent[0]}, which its {whole}.index.json lists.")
    if isinstance(origin, Folder) and not (origin.has_tokenizer or (adapter and adapter.origin.has_tokenizer)):
        raise SetupError(f"{origin.name} has no tokenizer. Save the model's there, with tokenizer.save_pretrained().")
