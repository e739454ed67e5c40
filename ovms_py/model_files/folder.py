"""One model on disk: an exported folder, or a GGUF file with the few files beside it."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from ovms_py.errors import SetupError
from ovms_py.kinds import describes_eagle3, describes_kokoro, describes_speecht5, describes_whisper
from ovms_py.model_files import gguf, graph_facts, layout
from ovms_py.model_files.fingerprint import content_digest
from ovms_py.model_files.graph_facts import GraphFacts
from ovms_py.model_files.preprocessing import sentencepiece_model
from ovms_py.model_files.preprocessing.vision import VisionInput, vision_input
from ovms_py.model_files.provenance import Provenance, read_provenance
from ovms_py.model_files.sentence_modules import Modules, read_modules
from ovms_py.model_files.text import read_json
from ovms_py.user_cache import user_cache

_REMEDY = "Pull the model again with --overwrite_models, or export it anew."
_WHISPER_FILES = ("generation_config.json", "preprocessor_config.json")


@dataclass(frozen=True)
class Summary:
    """For lists of models. What the files do not tell is None."""

    size: int  # bytes
    precision: str | None
    architecture: str | None  # model_type, or GGUF's general.architecture
    source: str | None
    revision: str | None
    pinned: str | None


@dataclass(frozen=True)
class ModelFolder:
    """Each fact is read on first use and then kept, also when the object is sent to a worker. They raise SetupError."""

    path: Path

    @cached_property
    def is_gguf(self) -> bool:
        return self.path.is_file()

    @property
    def home(self) -> Path:
        """Where its templates and generation_config.json are."""
        return self.path.parent if self.is_gguf else self.path

    @property
    def cache_dir(self) -> str | None:
        """Where the files go that are derived from it, if not into its folder: the hub's cache is only read."""
        return str(user_cache() / "rewritten") if layout.hub_cache_entry(self.path) else None

    @property
    def lacks_openvino_tokenizer(self) -> bool:
        """Whether the engine must be given one that is made from tokenizer.json."""
        graphs = (layout.TOKENIZER_GRAPH, layout.DETOKENIZER_GRAPH)
        if (self.path / "tokenizer.json").is_file():
            return not all((self.path / name).exists() for name in graphs)
        return sentencepiece_model.is_only_source(self.path)

    @cached_property
    def config(self) -> dict[str, Any]:
        return {} if self.is_gguf else self._recorded_in(self.graph_file) | read_json(self.path / "config.json")

    @property
    def text_config(self) -> dict[str, Any]:
        """That of the language model, which a vision-language model nests."""
        nested = self.config.get("text_config") or self.config.get("llm_config")
        return self.config | nested if isinstance(nested, dict) else self.config

    @cached_property
    def tokenizer_config(self) -> dict[str, Any]:
        files = read_json(self.path / "special_tokens_map.json") | read_json(self.path / "tokenizer_config.json")
        return self._recorded_in(layout.tokenizer_graph(self.path)) | files

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        return read_json(self.home / "generation_config.json")

    @cached_property
    def graph_file(self) -> Path | None:
        return layout.language_graph(self.path)

    @property
    def is_vision_export(self) -> bool:
        return self.graph_file == self.path / layout.VISION_LANGUAGE_GRAPH

    @cached_property
    def graph(self) -> GraphFacts:
        """Of the language model."""
        if self.is_gguf:
            return graph_facts.of_gguf(self.gguf_headers)
        return _read_graph(self.graph_file) if self.graph_file else GraphFacts()

    @cached_property
    def weights_bytes(self) -> int:
        """As the engine gets them."""
        with suppress(SetupError):  # a load names what it cannot read
            if self.why_converted:
                return gguf.converted_size(self.gguf_headers)
        return layout.weights_size(self.path)

    @cached_property
    def digest(self) -> str:
        """Of all its files but the chat templates, which the engine does not use."""
        return content_digest(file for file in layout.files_of(self.path) if file.suffix != ".jinja")

    @cached_property
    def image_processor(self) -> dict[str, Any]:
        """Its settings, from the file in which the engine looks for them."""
        both = read_json(self.path / "processor_config.json")
        is_combined = "image_processor" in both and "video_processor" in both
        return dict(both["image_processor"]) if is_combined else read_json(self.path / "preprocessor_config.json")

    @property
    def vision(self) -> VisionInput | None:
        """None for a text model, and for an architecture of which only the text is served."""
        try:
            return vision_input(self.config, self.image_processor) if self.is_vision_export else None
        except (KeyError, TypeError) as error:
            raise SetupError(
                f"{self.path}: config.json and preprocessor_config.json do not say how to read an image ({error}). "
                "Export the model anew, or serve it with --text_only."
            ) from None

    @cached_property
    def sentence_modules(self) -> Modules:
        return read_modules(self.path)

    @cached_property
    def provenance(self) -> Provenance | None:
        return read_provenance(self.path)

    @cached_property
    def summary(self) -> Summary:
        """Never raises."""
        size, precision, architecture = 0, None, None
        with suppress(OSError, SetupError):
            files = self.gguf_parts if self.is_gguf else {*self.path.iterdir(), *layout.files_of(self.path)}
            size = sum(file.stat().st_size for file in files if file.is_file())
            named = self.gguf_headers[0].metadata.get("general.architecture") if self.is_gguf else None
            architecture = str(named or self.config.get("model_type") or "") or None
            precision = self.graph.precision
        record = self.provenance
        origin = (record.source, record.revision, record.pinned) if record else (None, None, None)
        return Summary(size, precision, architecture, *origin)

    def check(self, *, needs_detokenizer: bool) -> None:
        """Name a file that is missing, cut short or misread, which OpenVINO would report vaguely or not at all."""
        if not self.path.exists():
            raise SetupError(f"{self.path} does not exist.")
        if self.is_gguf:
            gguf.check_parts(self.path, self.gguf_headers, [part.stat().st_size for part in self.gguf_parts])
            return
        if self.graph_file and layout.is_split_export(self.path):
            for graph in (self.graph_file, layout.tokenizer_graph(self.path)):
                self._check_pair(graph, graph.with_suffix(".bin"))
            return
        graphs, others = self._parts(needs_detokenizer)
        for part in graphs:
            self._check_pair(self.path / f"openvino_{part}.xml", self.path / f"openvino_{part}.bin")
        for name in others:
            _check_json(self.path / name)

    @cached_property
    def why_converted(self) -> str | None:
        """What a GGUF file has that the engine's own reader cannot serve."""
        if not self.is_gguf:
            return None
        return gguf.beyond_the_engine(self.gguf_headers) if self.path.suffix == ".gguf" else "no .gguf in its name"

    @property
    def gguf_parts(self) -> list[Path]:
        return layout.gguf_parts(self.path) or [self.path]

    @cached_property
    def gguf_headers(self) -> list[gguf.Header]:
        return [gguf.read_header_without_vocabulary(part) for part in self.gguf_parts]

    def _parts(self, needs_detokenizer: bool) -> tuple[list[str], Sequence[str]]:
        """The graphs that an export must have, and the JSON files without which its pipeline would go wrong."""
        if describes_whisper(self.config):
            return ["encoder_model", "decoder_model", "tokenizer", "detokenizer"], _WHISPER_FILES
        if describes_speecht5(self.config):
            return ["encoder_model", "decoder_model", "postnet", "vocoder", "tokenizer"], ()
        if describes_kokoro(self.config):
            return ["model"], layout.LEXICONS
        graphs = ["language_model", "text_embeddings_model"] if self.is_vision_export else ["model"]
        if not (self.lacks_openvino_tokenizer or describes_eagle3(self.config)):
            graphs += ["tokenizer", "detokenizer"] if needs_detokenizer else ["tokenizer"]
        return graphs, ()

    def _recorded_in(self, graph: Path | None) -> dict[str, Any]:
        """A split export has the values of its config files inside its graphs, as text."""
        if not (graph and layout.is_split_export(self.path)):
            return {}
        notes = (self.graph if graph == self.graph_file else _read_graph(graph)).model_info
        plain = {name: text for name, text in notes.items() if not text.startswith("{")}
        values: dict[str, Any] = {name: int(text) if text.isdecimal() else text for name, text in plain.items()}
        return values | {"architectures": re.findall(r"\w+", notes.get("architectures", ""))}

    def _check_pair(self, graph: Path, weights: Path) -> None:
        for file in (graph, weights):
            if not file.is_file():
                raise SetupError(f"{file} is missing. {_REMEDY}")
        needed = (self.graph if graph == self.graph_file else _read_graph(graph)).weights_bytes
        if (size := weights.stat().st_size) < needed:
            raise SetupError(f"{weights} is truncated: it has {size} of {needed} bytes. {_REMEDY}")
        if size > needed:
            raise SetupError(f"{weights} does not belong to {graph.name}: it has {size} bytes, not {needed}. {_REMEDY}")


def _check_json(file: Path) -> None:
    if not file.is_file():
        raise SetupError(f"{file} is missing. {_REMEDY}")
    read_json(file)


def _read_graph(file: Path) -> GraphFacts:
    try:
        return graph_facts.of_xml(file)
    except ElementTree.ParseError as error:
        raise SetupError(f"{file} is truncated or damaged ({error}). {_REMEDY}") from None
