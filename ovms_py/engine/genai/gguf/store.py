"""Where a GGUF file's conversion is kept, and when it is made again."""

import errno
import json
import logging
import os
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import openvino
from filelock import FileLock

from ovms_py.engine.genai import vocabulary
from ovms_py.engine.genai.gguf import decoder
from ovms_py.engine.genai.gguf.architectures import ARCHITECTURES
from ovms_py.engine.genai.gguf.weights import Unservable, Weights
from ovms_py.engine.protocol import Load
from ovms_py.errors import SetupError
from ovms_py.model_files import gguf, layout
from ovms_py.model_files.filesystem import discard, flush, rename
from ovms_py.model_files.folder import ModelFolder
from ovms_py.model_files.preprocessing.tokenizer_json import byte_level_piece, sentence_piece
from ovms_py.progress import human_size
from ovms_py.user_cache import user_cache

logger = logging.getLogger(__name__)

_VERSION = 1  # raise it whenever a conversion changes
_HOME, _LOCK = ".converted", "lock"
_SOURCE = "source.txt"  # the file's path, from the conversion's folder
_SPARE_BYTES = 100_000_000  # for the tokenizer and the graph


class _Converted(ModelFolder):
    @cached_property
    def digest(self) -> str:
        """Its name stands for its content, which need not be read again."""
        return self.path.name


def with_conversions(load: Load, *, makes_them: bool) -> Load:
    """With each GGUF file's conversion in its place. Unless it `makes_them`, only with those that exist."""
    cache_dir = load.settings.properties_for(load.settings.device or "CPU").get("CACHE_DIR")

    def resolved(model: ModelFolder) -> ModelFolder:
        if not model.why_converted:
            return model
        if found := _existing(model, cache_dir):
            return found
        model.check(needs_detokenizer=False)
        _graph(model.path, model.gguf_headers)
        if not makes_them:
            return model
        announce(model.path, model.gguf_headers)
        return converted(model, cache_dir)

    return replace(load, folder=resolved(load.folder), draft=load.draft and resolved(load.draft))


def refuse_unservable(label: object, headers: Sequence[gguf.Header]) -> None:
    """Given whole headers, with the vocabulary."""
    _graph(label, headers)
    _pieces(label, headers[0])


def announce(label: object, headers: Sequence[gguf.Header]) -> None:
    widened = ", ".join(gguf.widened_types(headers))
    logger.info(
        "%s is converted once, to a copy of %s.%s",
        label,
        human_size(gguf.converted_size(headers)),
        f" OpenVINO has no kernel for {widened}, so those weights become 8 bits." if widened else "",
    )


def converted(model: ModelFolder, cache_dir: str | None = None) -> ModelFolder:
    """Makes the conversion, unless that was done before. Raises SetupError."""
    if found := _existing(model, cache_dir):
        return found
    model.check(needs_detokenizer=False)
    graph, weights = _graph(model.path, model.gguf_headers)
    for home in _homes(model, cache_dir):
        try:
            home.mkdir(parents=True, exist_ok=True)
            with FileLock(home / _LOCK):
                return _existing(model, cache_dir) or _make(model, graph, weights, home)
        except OSError as error:
            problem = f"{home} ({error.strerror or error})"
    raise SetupError(
        f"{model.path} must be converted, and its copy of {human_size(weights.size)} cannot be written to {problem}.\n"
        "Free some space there, or give --cache_dir a folder with room for it."
    )


def discard_conversion(file: Path) -> None:
    """Of a pulled file, which may already be gone."""
    if (home := file.parent / _HOME).is_dir():
        with suppress(OSError), FileLock(home / _LOCK, timeout=0):  # another file may be in conversion there
            _discard_outdated(home, file)


def vocabulary_graphs(file: Path) -> dict[str, openvino.Model]:
    """The engine's tokenizer for a file that is converted."""
    header = gguf.read_header(file)
    named = {name: header.metadata.get(f"tokenizer.ggml.{name}") for name in ("bos_token_id", "eos_token_id")}
    return vocabulary.graphs(_pieces(file, header), {name: token for name, token in named.items() if token is not None})


def _pieces(label: object, header: gguf.Header) -> list[bytes]:
    try:
        model, texts, kinds = (header.metadata[f"tokenizer.ggml.{key}"] for key in ("model", "tokens", "token_type"))
        to_bytes, tokens = byte_level_piece if model == "gpt2" else sentence_piece, zip(texts, kinds, strict=True)
        return [text.encode() if kind == gguf.CONTROL_TOKEN else to_bytes(text) for text, kind in tokens]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise SetupError(f"{label} has no tokenizer that is whole.\n{gguf.USE_OTHER_WEIGHTS}") from None


def _graph(label: object, headers: Sequence[gguf.Header]) -> tuple[openvino.Model, Weights]:
    if (architecture := headers[0].architecture) == "clip":
        raise SetupError(f"{label} is the image encoder of a vision model. Choose the language model's own GGUF file.")
    if headers[0].metadata.get("general.type") == "adapter":
        raise SetupError(f"{label} is a LoRA adapter. Choose a GGUF file into which it is merged.")
    if headers[0].settings.get("pooling_type"):
        raise SetupError(
            f"{label} is an embedder or a reranker, and from GGUF only text is generated.\n{gguf.USE_OTHER_WEIGHTS}"
        )
    if architecture not in ARCHITECTURES:
        raise SetupError(
            f"{label} has the architecture {architecture!r}. GGUF files are served only of "
            f"{', '.join(ARCHITECTURES)}.\n{gguf.USE_OTHER_WEIGHTS}"
        )
    try:
        return decoder.build(headers)
    except Unservable as error:
        raise SetupError(f"{label} {error}.\n{gguf.USE_OTHER_WEIGHTS}") from error


def _homes(model: ModelFolder, cache_dir: str | None) -> list[Path]:
    """A pulled file's conversion lies beside it, and goes when the model does. Any other folder is not ours."""
    elsewhere = Path(cache_dir, _HOME) if cache_dir else user_cache() / "converted"
    return [model.home / _HOME, elsewhere] if model.provenance else [elsewhere]


def _name(model: ModelFolder) -> str:
    return f"{model.digest}-{_VERSION}"


def _existing(model: ModelFolder, cache_dir: str | None) -> ModelFolder | None:
    for home in _homes(model, cache_dir):
        with suppress(SetupError, OSError):
            (found := _Converted(home / _name(model))).check(needs_detokenizer=True)
            return found
    return None


def _make(model: ModelFolder, graph: openvino.Model, weights: Weights, home: Path) -> ModelFolder:
    """Raises OSError."""
    started, partial, target = time.monotonic(), home / "partial", home / _name(model)
    _discard_outdated(home, model.path)
    discard(target)
    if shutil.disk_usage(home).free < weights.size + _SPARE_BYTES:
        raise OSError(errno.ENOSPC, "the disk is nearly full")
    partial.mkdir(exist_ok=True)
    try:
        weights.save(graph, model.gguf_parts, partial / layout.TEXT_GRAPH)
        for name, tokenizer in vocabulary_graphs(model.path).items():
            openvino.save_model(tokenizer, partial / name, compress_to_fp16=False)
        vocabulary_size, width = weights.tensor("token_embd.weight").shape
        config = {"model_type": "gguf", "vocab_size": vocabulary_size, "hidden_size": width}
        (partial / "config.json").write_text(json.dumps(config), encoding="utf-8")
        (partial / "generation_config.json").write_text(json.dumps(model.generation_config), encoding="utf-8")
        source = Path("..", "..", model.path.name) if home.parent == model.home else model.path.absolute()
        (partial / _SOURCE).write_bytes(os.fsencode(source))
        flush(partial.iterdir())
        rename(partial, target)
    except RuntimeError as error:  # OpenVINO's, when it cannot write
        raise OSError(str(error).strip().splitlines()[-1]) from error
    finally:
        discard(partial)
    logger.info("Converted %s in %.0f s, into %s", model.path.name, time.monotonic() - started, target)
    return _Converted(target)


def _discard_outdated(home: Path, file: Path) -> None:
    """The conversions of files that are gone, and those of what this file held before."""
    for folder in filter(Path.is_dir, home.iterdir()):
        try:
            is_outdated = (folder / os.fsdecode((folder / _SOURCE).read_bytes())).samefile(file)
        except OSError:
            is_outdated = True
        if is_outdated:
            discard(folder, seconds=0)
