"""Building a model in the staging folder from what its source has: a GGUF file, a ready export, or PyTorch weights.

The small files are fetched first, so that a model that cannot be served is refused before its weights are downloaded.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from ovms_py.errors import SetupError
from ovms_py.kinds import (
    EMBEDDINGS,
    RERANK,
    SPEECH_TO_TEXT,
    TEXT,
    TEXT_TO_SPEECH,
    Kind,
    describes_eagle3,
    describes_vision,
)
from ovms_py.model_files import gguf
from ovms_py.model_files.filesystem import rename
from ovms_py.model_files.folder import ModelFolder
from ovms_py.model_files.layout import ENCODER_GRAPH, TOKENIZER_GRAPH, VISION_LANGUAGE_GRAPH
from ovms_py.model_files.provenance import Check, Provenance, Quantisation
from ovms_py.model_files.sentence_modules import MODULE_LIST, module_files, read_modules
from ovms_py.model_files.text import read_json
from ovms_py.packages import voice_detector
from ovms_py.processor.from_gguf import refuse_unknown_tokenizer
from ovms_py.repository.config.graph import GRAPH_FILE, read_graph, write_graph
from ovms_py.repository.config.model_settings import default_graph
from ovms_py.repository.export import architectures, plan
from ovms_py.repository.export.conversion import ONNX_GRAPH, Conversion, Stage, optimum_arguments
from ovms_py.repository.export.environment import exporter, releases
from ovms_py.repository.export.source import lora
from ovms_py.repository.export.speech import kokoro
from ovms_py.repository.export.stages import export
from ovms_py.repository.paths import stays_inside
from ovms_py.repository.pull import speech
from ovms_py.repository.pull.resources import Needs, check_fit, conversion_needs
from ovms_py.repository.pull.sources import FolderFiles, Source, SourceFiles, on_hub
from ovms_py.repository.pull.staging import Download, Staging
from ovms_py.repository.recognition import NotServed, architecture_of, recognise, refuse_other_kinds

logger = logging.getLogger(__name__)

_LICENCES = ("LICENSE", "NOTICE")  # the export leaves them out


def list_files(source: Source) -> SourceFiles:
    if source.folder:
        return FolderFiles(source.folder)
    from ovms_py.repository.pull.hub import HubFiles  # the hub's client is slow to import

    return HubFiles(source.name, source.revision)


def build_model(source: Source, files: SourceFiles, staging: Staging) -> Provenance:
    """Leaves the model, with its graph.pbtxt, in `staging.model`."""
    kind, download, record = source.kind, staging.download(files), Provenance(source.location, files.revision)
    if source.gguf_filename:
        kind, parts = TEXT, files.gguf_parts(source.gguf_filename)
        _take_unchanged(source, download, parts, staging.model, _judge_gguf(files, parts))
    elif files.is_openvino:
        _take_ready_model(source, download, staging.model)
    elif not files.has_pytorch_weights and speech.is_kokoro(download):
        kind, record = TEXT_TO_SPEECH, _converted(source, record, _convert_kokoro(source, download, staging.model))
    else:
        kind, record = _convert(source, download, staging, record)
    _provide_graph(source, staging.model, kind)
    return record


def convert_gguf(file: Path) -> None:
    """Now, if it needs that, so that its first load is as quick as any other."""
    if (model := ModelFolder(file)).why_converted:
        from ovms_py.engine.genai.gguf import store  # OpenVINO is slow to import

        store.converted(model)


def _judge_gguf(files: SourceFiles, parts: Sequence[str]) -> int:
    """Refuses what cannot be served, and gives the size of its conversion, if any. Downloads only the headers."""
    label = f"{parts[0]} of {files.name}"
    try:
        headers = [gguf.parse_header(partial(files.start_of, part)) for part in parts]
    except ValueError as error:
        raise SetupError(f"{label} is not a usable GGUF file: {error}. Choose another.") from None
    gguf.check_parts(label, headers, [files.sizes[part] for part in parts])
    if not gguf.beyond_the_engine(headers):
        refuse_unknown_tokenizer(label, headers[0].metadata)
        return 0
    from ovms_py.engine.genai.gguf import store

    store.refuse_unservable(label, headers)
    refuse_unknown_tokenizer(label, headers[0].metadata)
    store.announce(label, headers)
    return gguf.converted_size(headers)


def _take_ready_model(source: Source, download: Download, model: Path) -> None:
    files = download.files
    refuse_other_kinds(files.name, files.sizes)
    if source.export.weight_format or source.export.extra_arguments:
        logger.warning("%s is already in OpenVINO's format, so its weights are taken as they are.", source.name)
    download.fetch(names := files.small_files())
    if not (files.has_servable_tokenizer or _needs_no_tokenizer(download)):
        raise SetupError(
            f"{files.name} has neither tokenizer.json nor {TOKENIZER_GRAPH}, so it cannot be served.\n"
            "Pull the PyTorch model that it was exported from, or put that one's tokenizer.json in a copy of it."
        )
    kind = _kind(source, download)
    if not kind.is_speech and ENCODER_GRAPH in files.sizes and VISION_LANGUAGE_GRAPH not in files.sizes:
        raise NotServed(f"{files.name} is an encoder-decoder model")
    if kind == EMBEDDINGS:
        names += [name for name in _fetch_sentence_modules(download) if name not in names]
    elif kind.is_speech:
        names += speech.prepare_ready_model(download, model)
    _take_unchanged(source, download, names + files.openvino_weights(), model)
    speech.finish_ready_model(download, model)


def _needs_no_tokenizer(download: Download) -> bool:
    return describes_eagle3(ModelFolder(download.folder).config) or speech.family(download) == "kokoro"


def _take_unchanged(source: Source, download: Download, names: list[str], model: Path, converted: int = 0) -> None:
    """`converted` is the size of a copy that is then made beside them."""
    needs = Needs(
        download.files.bytes_to_fetch(names, download.folder) + converted, download.files.size_of(names) + converted
    )
    check_fit(source.name, needs, model.parent)
    download.fetch(names)
    download.share(names, model)


def _kind(source: Source, download: Download) -> Kind:
    kind = source.kind or recognise(download.folder, source.name.rpartition("/")[2])
    speech.refuse_unfit(source, download, kind)
    return kind


def _fetch_sentence_modules(download: Download) -> list[str]:
    """An embedder's sentence-transformers files, which its small files list."""
    download.fetch(names := module_files(download.folder, download.files.sizes))
    read_modules(download.folder, download.files.name)  # refuses what cannot be served
    return names


def _convert(source: Source, download: Download, staging: Staging, record: Provenance) -> tuple[Kind, Provenance]:
    _fetch_small_files(download)
    base, adapter = download, None
    if download.files.is_adapter:
        described = lora.read_lora(download.folder)
        base, adapter = _fetch_base(source, described, staging), download
        source = replace(source, kind=source.kind or described.kind)
        record = replace(record, base=f"{base.files.name}@{base.files.revision}")
    vocoder = _fetch_vocoder(source, base, staging) if speech.family(base) == "speecht5" else None
    conversion = _plan_conversion(source, base, adapter, staging.model)
    if vocoder:
        conversion, record = replace(conversion, vocoder=vocoder.folder), replace(record, vocoder=_pinned(vocoder))
        base.fetch(voices := speech.voices(base))
        base.share(voices, staging.model)
    if conversion.kind == SPEECH_TO_TEXT:
        voice_detector.add_to(staging.model, source.name)
    if conversion.kind == EMBEDDINGS:  # before the export, whose check serves the model with them
        owner = adapter if adapter and MODULE_LIST in adapter.files.sizes else base
        owner.move(_fetch_sentence_modules(owner), staging.model)
    for each in filter(None, (adapter, base, vocoder)):
        each.fetch(each.files.pytorch_weights() + (each.files.code() if conversion.trusts_code else []))
    checks = export(source.name, conversion)
    for each in filter(None, (base, adapter)):
        _keep_licences(each, staging.model)
    return conversion.kind, _converted(source, record, checks)


def _convert_kokoro(source: Source, download: Download, model: Path) -> list[Check]:
    """It is no model of transformers. Its makers publish PyTorch weights, and others the same in ONNX's format."""
    name, files, folder = source.name, download.files, ModelFolder(download.folder)
    kind, weights = _kind(source, download), files.kokoro_weights()
    voices = speech.voices(download, ".pt" if any(each.endswith(".pth") for each in weights) else ".bin")
    if not weights:
        raise SetupError(f"{files.name} has neither a .pth file nor {ONNX_GRAPH}, so there is nothing to convert.")
    if is_onnx := ONNX_GRAPH in weights:
        speech.refuse_beyond_onnx(name, source.export)
    arguments = optimum_arguments(kind, replace(source.export, trust_remote_code=False), folder.config)
    conversion = Conversion(kind, download.folder, model, arguments)
    to_fetch = files.bytes_to_fetch(names := [*files.small_files(), *voices, *weights], download.folder)
    needs = conversion_needs(folder, files.size_of(weights), to_fetch, source.export.format_for(kind), copies=0)
    check_fit(name, needs, model.parent)
    kokoro.add_lexicons(model, name)
    if not is_onnx:
        exporter.provide(name)
        libraries = dict.fromkeys((Stage.CONVERT, Stage.REFERENCE), kokoro.code(name))
        conversion = replace(conversion, libraries=libraries)
    download.fetch(names)
    download.share(voices if is_onnx else [], model)  # optimum converts PyTorch's
    checks = export(name, conversion)
    _keep_licences(download, model)
    return checks


def _keep_licences(download: Download, model: Path) -> None:
    download.move([name for name in download.files.small_files() if name.startswith(_LICENCES)], model)


def _converted(source: Source, record: Provenance, checks: list[Check]) -> Provenance:
    asked = Quantisation(source.export.weight_format, list(source.export.extra_arguments), source.export.for_npu)
    return replace(record, checks=checks, quantisation=asked)


def _fetch_vocoder(source: Source, model: Download, staging: Staging) -> Download:
    """Only its small files."""
    vocoder = staging.download(list_files(speech.vocoder_source(source, staging.folder)))
    logger.info("%s gets the vocoder %s", source.name, vocoder.files.name)
    _fetch_small_files(vocoder)
    speech.refuse_unfit_vocoder(vocoder, model)
    return vocoder


def _pinned(download: Download) -> str:
    """A name that gives these files again."""
    files = download.files
    return files.name if isinstance(files, FolderFiles) or not files.revision else f"{files.name}@{files.revision}"


def _fetch_small_files(download: Download) -> None:
    refuse_other_kinds(download.files.name, download.files.sizes)
    download.files.pytorch_weights()  # refuses a source that has none
    download.fetch(download.files.small_files())


def _fetch_base(adapter: Source, described: lora.Lora, staging: Staging) -> Download:
    """Only its small files."""
    base = staging.download(list_files(_find_base(adapter, described)))
    logger.info("%s is a LoRA adapter, and will be merged into %s", adapter.name, base.files.name)
    if not base.files.has_pytorch_weights:
        raise SetupError(f"{adapter.name} is an adapter for {base.files.name}, which has no whole PyTorch model.")
    _fetch_small_files(base)
    lora.refuse_quantised_base(base.files.name, ModelFolder(base.folder).config)
    return base


def _find_base(adapter: Source, described: lora.Lora) -> Source:
    """Only a local adapter may name a folder: one from the hub must not make the pull read this machine's files."""
    if adapter.folder:
        for start in (Path.cwd(), adapter.folder, *adapter.folder.parents[:2]):
            if (start / described.base / "config.json").is_file():
                return Source("base", folder=(start / described.base).resolve())
    try:
        return replace(on_hub(described.base), revision=described.revision)
    except SetupError:
        raise SetupError(
            f"{adapter.location} is an adapter for {described.base}, which is no hub name, and no folder that it may "
            f"use.\nIn a local copy, set base_model_name_or_path in {lora.CONFIG} to the base model."
        ) from None


def _plan_conversion(source: Source, base: Download, adapter: Download | None, output: Path) -> Conversion:
    """Refuses what cannot be converted here, and sets up the packages that the stages need."""
    name, config, kind = source.name, ModelFolder(base.folder).config, _kind(source, base)
    _refuse_unservable(source, base, kind)
    settings = source.export if plan.may_run_code(config) else replace(source.export, trust_remote_code=False)
    exported = architectures.exported_config(config)
    arguments, calibrates = optimum_arguments(kind, settings, exported), settings.calibrates(kind, exported)
    conversion = Conversion(
        kind, base.folder, output, arguments, adapter.folder if adapter else None, calibrates=calibrates
    )
    _refuse_incomplete(base, adapter)
    exporter.provide(name)
    bounds = plan.transformers_bounds(name, kind, config, conversion.trusts_code)
    check_fit(name, _needs(conversion, base, adapter), output.parent)
    folders = {each: releases.provide(name, each) for each in dict.fromkeys(bounds.values())}
    if not conversion.trusts_code:
        plan.refuse_untrusted_code(name, config, folders[bounds[Stage.CONVERT]])
    return replace(conversion, libraries={stage: folder for stage in bounds if (folder := folders[bounds[stage]])})


def _refuse_unservable(source: Source, base: Download, kind: Kind) -> None:
    name, config, architecture = source.name, ModelFolder(base.folder).config, architecture_of(base.folder)
    if source.kind is None and not kind.is_speech and config.get("is_encoder_decoder"):
        raise NotServed(f"{name} is an encoder-decoder model")
    if source.kind is None and not kind.writes_text and describes_vision(config):
        raise SetupError(f"{name} is a vision model for {kind.purpose}. Only those that write text are served.")
    # Such a reranker is scored by the logits of certain words after a certain prompt, and no file says which.
    is_adapted = base.files.name != source.location  # an adapter may bring a scoring head
    if kind == RERANK and not is_adapted and architecture.endswith(("ForCausalLM", "LMHeadModel")):
        raise SetupError(
            f"{name} is a {architecture}, which has no scoring head: converted for rerank, it would score at random.\n"
            "Choose a reranker that is published for sequence classification, or pull this with --task text_generation."
        )


def _refuse_incomplete(base: Download, adapter: Download | None) -> None:
    files, weights = base.files, base.files.pytorch_weights()
    unsharded = "model.safetensors" if weights[0].endswith(".safetensors") else "pytorch_model.bin"
    shards = {} if unsharded in weights else read_json(base.folder / f"{unsharded}.index.json").get("weight_map")
    if isinstance(shards, dict) and (absent := sorted(set(map(str, shards.values())) - set(files.sizes))):
        raise SetupError(f"{files.name} lacks {absent[0]}, which its {unsharded}.index.json lists.")
    has_tokenizer = files.has_tokenizer or (adapter and adapter.files.has_tokenizer)
    if isinstance(files, FolderFiles) and not (has_tokenizer or _needs_no_tokenizer(base)):
        raise SetupError(f"{files.name} has no tokenizer. Save the model's there, with tokenizer.save_pretrained().")


def _needs(conversion: Conversion, base: Download, adapter: Download | None) -> Needs:
    model, downloads = ModelFolder(base.folder), filter(None, (base, adapter))
    to_fetch = sum(each.files.bytes_to_fetch(each.files.pytorch_weights(), each.folder) for each in downloads)
    copies = bool(adapter) + any(step.weights for step, _ in architectures.adaptations(model.config))
    stored = base.files.size_of(base.files.pytorch_weights())
    return conversion_needs(model, stored, to_fetch, conversion.weight_format or "int8", copies)


def _provide_graph(source: Source, model: Path, kind: Kind | None) -> None:
    """Keeps the publisher's graph.pbtxt if it is safe and for the right kind, and otherwise writes the default one."""
    path = model / GRAPH_FILE
    if path.exists():
        try:
            _refuse_unsafe_graph(path, source.export.trust_remote_code)
            if kind in (None, read_graph(path).kind):
                return
        except SetupError as error:
            logger.warning("The graph that came with %s is set aside as %s.orig: %s", source.name, GRAPH_FILE, error)
        rename(path, model / f"{GRAPH_FILE}.orig")
    graph = default_graph(model, kind, source.gguf_filename)
    write_graph(path, graph.kind, graph.options)


def _refuse_unsafe_graph(path: Path, trusted: bool) -> None:
    """A downloaded graph may tune its model, but not point at this machine's files or load a library."""
    options = read_graph(path).options
    for key in ("models_path", "draft_models_path"):
        if not stays_inside(options.get(key, "")):
            raise SetupError(f"its {key} leads out of the model's folder.")
    if not all(stays_inside(voice["path"]) for voice in options.get("voices", ())):
        raise SetupError("the path of one of its voices leads out of the model's folder.")
    properties = str(options.get("plugin_config")).upper()
    if not trusted and any(word in properties for word in ("EXTENSION", "_DIR", "_PATH")):
        raise SetupError("its plugin_config names files or code on this machine, which needs --trust_remote_code.")
