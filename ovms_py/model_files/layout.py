"""Which files make up a model: a folder as optimum-intel exports it, or a GGUF file."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

TEXT_GRAPH = "openvino_model.xml"
VISION_LANGUAGE_GRAPH = "openvino_language_model.xml"  # it reads embeddings, which graphs beside it make
ENCODER_GRAPH, DECODER_GRAPH = "openvino_encoder_model.xml", "openvino_decoder_model.xml"  # Whisper's and SpeechT5's
LANGUAGE_GRAPHS = (TEXT_GRAPH, VISION_LANGUAGE_GRAPH, DECODER_GRAPH)  # an export has one of these
LEXICONS = tuple(f"data/{accent}_{grade}.json" for accent in ("us", "gb") for grade in ("gold", "silver"))  # Kokoro's
VOICE_DETECTOR = "data/silero_vad_16k_sequence.onnx"  # a pull adds it to a Whisper
PYTORCH_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin", "kokoro*.pth")
TOKENIZER_GRAPH, DETOKENIZER_GRAPH = "openvino_tokenizer.xml", "openvino_detokenizer.xml"
# For its older calculators, OVMS's export script wrote a *split export*: PART/VERSION/model.xml, and no config files.
_SPLIT_SCORERS, _SPLIT_TOKENIZER = ("embeddings", "rerank"), "tokenizer"

# Neither hidden files nor a compile cache, which a load writes itself, nor graph.pbtxt, which is part of the catalog.
_TEMPLATES = ("chat_template.jinja", "additional_chat_templates/*.jinja")
_SENTENCE_MODULES = ("*/config.json", "*/model.safetensors", "*/pytorch_model.bin")
_FOR_SPEECH = (*LEXICONS, "voices/*.bin", VOICE_DETECTOR)
_IN_A_FOLDER = ("*.json", "openvino_*.xml", "openvino_*.bin", *_SENTENCE_MODULES, *_TEMPLATES, *_FOR_SPEECH)
_WEIGHTS = ("openvino_*model.bin", "openvino_postnet.bin", "openvino_vocoder.bin")
_BESIDE_A_GGUF = ("generation_config.json", *_TEMPLATES)
_SPLIT_GGUF = re.compile(r"(?P<stem>.*-)(?P<number>\d+)(?P<total>-of-\d+\.gguf)", re.DOTALL)
_BESIDE_A_MODEL = re.compile(r"mmproj|imatrix|^(mtp|eagle3|dflash)-", re.IGNORECASE)  # GGUF files that are no model
_QUANTISATION = re.compile(r"(?<![a-z\d])(?:UD-)?(?:[IT]?Q\d_\w+|B?F16|F32|(?:MX|NV)FP4\w*)(?![a-z\d])", re.IGNORECASE)
_USUAL_TAGS = ("Q4_K_M", "Q8_0")


def language_graph(folder: Path) -> Path | None:
    return next((folder / name for name in LANGUAGE_GRAPHS if (folder / name).is_file()), None) or _split_graph(folder)


def is_split_export(folder: Path) -> bool:
    return (graph := language_graph(folder)) is not None and graph.parent != folder


def tokenizer_graph(folder: Path) -> Path:
    """It may not exist."""
    return (is_split_export(folder) and _latest_version(folder / _SPLIT_TOKENIZER)) or folder / TOKENIZER_GRAPH


def is_vision_export(folder: Path) -> bool:
    return language_graph(folder) == folder / VISION_LANGUAGE_GRAPH


def hub_cache_entry(path: Path) -> Path | None:
    """The folder models--ORG--NAME of huggingface_hub's cache that `path` is or lies in, with links resolved."""
    real = Path(os.path.realpath(path))  # Path.resolve raises on a loop of links
    named = (folder for folder in (real, *real.parents) if folder.name.startswith("models--"))
    return next((folder for folder in named if (folder / "snapshots").is_dir()), None)


def is_gguf(path: Path) -> bool:
    """Ollama's blobs have no suffix."""
    if not path.is_file() or path.suffix == ".gguf":
        return path.is_file()
    with suppress(OSError), path.open("rb") as file:
        return file.read(4) == b"GGUF"
    return False


def gguf_models(names: Iterable[str]) -> list[str]:
    """Among relative paths, the first part of each language model."""
    firsts = (name for name in names if name.endswith(".gguf") and name == first_gguf_part(name))
    return sorted(name for name in firsts if not _BESIDE_A_MODEL.search(name.rpartition("/")[2]))


def stored_ggufs(folder: Path) -> list[str]:
    """Publishers give a quantisation with several parts a folder of its own. A draft or a version is no such folder."""
    nested = (file for file in _matches(folder, "*/*.gguf") if not _is_another_model(file.parent))
    return gguf_models(file.relative_to(folder).as_posix() for file in (*_matches(folder, "*.gguf"), *nested))


def pick_gguf(names: Iterable[str], tag: str | None) -> str | None:
    """The model that the tag of ORG/NAME:TAG means, as in Ollama and llama.cpp: a quantisation, or a file's name."""
    models = gguf_models(names)
    for wanted in [tag] if tag else _USUAL_TAGS:
        word = re.compile(rf"(^|[-._/]){re.escape(wanted)}([-./]|$)", re.IGNORECASE)  # F16 is not BF16
        if named := list(filter(word.search, models)):
            return min(named, key=len)  # NAME-Q4_K_M, and not NAME-Q4_K_M-LoRA
    return models[0] if models and not tag else None


def gguf_tags(names: Iterable[str]) -> dict[str, str]:
    """The model that each tag in these names picks. UD-Q4_K_XL also goes by Q4_K_XL."""
    models = gguf_models(names)
    written = [found.upper() for name in models for found in _QUANTISATION.findall(name)]
    tags = dict.fromkeys(each for tag in written for each in (tag, tag.removeprefix("UD-")))
    return {tag: picked for tag in tags if (picked := pick_gguf(models, tag))}


def first_gguf_part(name: str) -> str:
    """The name by which a model that is split over several files goes. Any other name stays as it is."""
    split = _SPLIT_GGUF.fullmatch(name)
    return f"{split['stem']}{1:0{len(split['number'])}}{split['total']}" if split else name


def gguf_parts_among(names: Iterable[str], first: str) -> list[str]:
    return sorted(name for name in names if first_gguf_part(name) == first)


def gguf_parts(first: Path) -> list[Path]:
    """Those that exist."""
    names = (file.name for file in _matches(first.parent, "*"))
    return [first.with_name(name) for name in gguf_parts_among(names, first.name)]


def files_of(model: Path) -> list[Path]:
    """All that a load reads."""
    if model.is_file():
        return [*gguf_parts(model), *_matches(model.parent, *_BESIDE_A_GGUF)]
    return [*_matches(model, *_IN_A_FOLDER), *_split_files(model)]


def weights_size(model: Path) -> int:
    files = [*_matches(model, *_WEIGHTS), *_split_files(model)] if model.is_dir() else gguf_parts(model)
    with suppress(OSError):  # a load names what it cannot read
        return sum(file.stat().st_size for file in files)
    return 0


def _is_another_model(subfolder: Path) -> bool:
    return subfolder.name.isdecimal() or (subfolder / "graph.pbtxt").exists()


def _split_graph(folder: Path) -> Path | None:
    graphs = (_latest_version(folder / part) for part in _SPLIT_SCORERS)
    return next(filter(None, graphs), None) if _latest_version(folder / _SPLIT_TOKENIZER) else None


def _split_files(folder: Path) -> list[Path]:
    graphs = (language_graph(folder), tokenizer_graph(folder)) if is_split_export(folder) else ()
    return [graph.with_suffix(suffix) for graph in graphs if graph for suffix in (".xml", ".bin")]


def _latest_version(part: Path) -> Path | None:
    graphs = (graph for graph in _matches(part, "*/model.xml") if graph.parent.name.isdecimal())
    return max(graphs, key=lambda graph: int(graph.parent.name), default=None)


def _matches(folder: Path, *patterns: str) -> Iterator[Path]:
    # Unlike Path.glob, this skips hidden names, and never fails on a folder that is being moved.
    return (folder / name for pattern in patterns for name in glob.glob(pattern, root_dir=folder))  # noqa: PTH207
