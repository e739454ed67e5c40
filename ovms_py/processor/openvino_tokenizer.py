"""The tokenizer of a folder that has only OpenVINO's own tokenizer files."""

import re
from array import array
from pathlib import Path
from xml.etree import ElementTree

from io_processing.vocabulary import Vocabulary, well_formed
from ovms_py.errors import SetupError
from ovms_py.model_files.layout import tokenizer_graph
from ovms_py.model_files.preprocessing.tokenizer_json import markup_among, sentence_piece
from ovms_py.processor.tokenizer import Tokenizer, strips_leading_space


class TokenizerXml:
    """An OpenVINO model on disk, read for its constants and notes without loading the runtime."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._root = ElementTree.parse(path).getroot()
        except (OSError, ElementTree.ParseError) as error:
            raise SetupError(f"cannot read {path}: {error}") from error

    def note(self, name: str) -> str | None:
        entry = self._root.find(f"rt_info/{name}")
        return None if entry is None else entry.get("value")

    def has(self, operation: str) -> bool:
        return self._root.find(f"layers/layer[@type='{operation}']") is not None

    def constants(self, operation: str) -> list[bytes]:
        """The constant inputs of the first such operation, in order."""
        layer = self._root.find(f"layers/layer[@type='{operation}']")
        edges = [] if layer is None else self._root.findall(f"edges/edge[@to-layer='{layer.get('id')}']")
        constants = []
        with self.path.with_suffix(".bin").open("rb") as weights:
            for edge in sorted(edges, key=lambda edge: int(edge.attrib["to-port"])):
                data = self._root.find(f"layers/layer[@id='{edge.get('from-layer')}'][@type='Const']/data")
                if data is not None:
                    weights.seek(int(data.attrib["offset"]))
                    constants.append(weights.read(int(data.attrib["size"])))
        return constants


def load(folder: Path, *, decodes: bool) -> Tokenizer:
    """A model that never `decodes` needs no detokenizer, and without one its vocabulary is empty."""
    graphs = tokenizer_graph(folder), folder / "openvino_detokenizer.xml"
    decodes = decodes or graphs[1].exists()
    needed = [graph.with_suffix(suffix) for graph in graphs[: 1 + decodes] for suffix in (".xml", ".bin")]
    if missing := [file.relative_to(folder).as_posix() for file in needed if not file.is_file()]:
        raise SetupError(
            f"{folder} has no whole tokenizer: it holds neither tokenizer.json nor {', '.join(missing)}. "
            "Copy tokenizer.json and tokenizer_config.json from the original model into it"
        )

    from ovms_py.engine.genai.grammars import load_tokenizer  # 100 MB that tokenizer.json spares the server

    try:
        tokenizer = load_tokenizer(folder)
    except RuntimeError as error:
        raise SetupError(f"cannot load the OpenVINO tokenizer in {folder}: {str(error).strip()}") from error

    def encode(text: str, *, add_special_tokens: bool = False) -> list[int]:
        encoded = tokenizer.encode(well_formed(text), add_special_tokens=add_special_tokens)
        return list(encoded.input_ids.data[0].tolist())

    if not decodes:
        return Tokenizer(Vocabulary([], encode), encode)
    encoder, decoder = map(TokenizerXml, graphs)
    pieces, special = _read_table(decoder)
    texts = [piece.decode(errors="replace") for piece in pieces]
    patterns = [re.compile(pattern.decode()) for pattern in encoder.constants("SpecialTokensSplit")[-1:]]
    markup = markup_among({token: text for token, text in enumerate(texts) if any(p.fullmatch(text) for p in patterns)})
    if decoder.has("ByteFallback") or "▁".encode() in decoder.constants("RegexNormalization"):
        control = special | markup
        pieces = [pieces[token] if token in control else sentence_piece(text) for token, text in enumerate(texts)]
    strips = strips_leading_space(pieces, tokenizer.decode)
    return Tokenizer(Vocabulary(pieces, encode, special=special, added=markup, strips_leading_space=strips), encode)


def _read_table(decoder: TokenizerXml) -> tuple[list[bytes], set[int]]:
    """Each token's text and the special ids. The runtime's own table merges tokens that are spelled alike."""
    constants = decoder.constants("VocabDecoder")
    if len(constants) < 3 or decoder.has("CharsToBytes"):
        raise SetupError(
            f"{decoder.path} is of an older kind whose vocabulary cannot be read: "
            "copy tokenizer.json from the original model into the folder"
        )
    starts, ends, text, *skipped = constants
    pieces = [text[start:end] for start, end in zip(array("i", starts), array("i", ends), strict=True)]
    return pieces, set(array("i", b"".join(skipped)))
