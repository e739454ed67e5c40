"""Fill in the middle: the prompt with which a code model writes what belongs between two texts."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from io_processing import Vocabulary

_PREFIX, _SUFFIX = "{prefix}", "{suffix}"


@dataclass(frozen=True)
class Infill:
    """The texts before and after an editor's cursor."""

    prefix: str
    suffix: str


@dataclass(frozen=True)
class _Family:
    """In each field, blanks only separate the tokens."""

    layout: str
    known_by: str = ""  # what else its vocabulary has, if another family has the same markers
    spaces_prefix: bool = False  # under SentencePiece, the prefix gets the space that begins a text

    @property
    def markers(self) -> list[str]:
        return [part for part in self.layout.split() if part not in (_PREFIX, _SUFFIX)]


_FAMILIES = (
    _Family("<|fim_prefix|> {prefix} <|fim_suffix|> {suffix} <|fim_middle|>"),  # Qwen, Granite 4, CodeGemma
    _Family("<fim_suffix> {suffix} <fim_prefix> {prefix} <fim_middle>", known_by="<assistant> </assistant>"),  # Mellum
    _Family("<fim_prefix> {prefix} <fim_suffix> {suffix} <fim_middle>"),  # StarCoder, Granite 3, Stable Code
    _Family("<fim-prefix> {prefix} <fim-suffix> {suffix} <fim-middle>"),  # SantaCoder
    _Family("<｜fim▁begin｜> {prefix} <｜fim▁hole｜> {suffix} <｜fim▁end｜>"),  # DeepSeek
    _Family("▁<PRE> {prefix} ▁<SUF> {suffix} ▁<MID>", spaces_prefix=True),  # Code Llama
    _Family("[SUFFIX] {suffix} [PREFIX] {prefix}", spaces_prefix=True),  # Codestral
    _Family("<[fim-suffix]> {suffix} <[fim-prefix]> {prefix} <[fim-middle]>"),  # Seed-Coder
    _Family("<|code_prefix|> {prefix} <|code_suffix|> {suffix} <|code_middle|>"),  # GLM-4.5
    _Family("<|prefix|> {prefix} <|suffix|> {suffix} <|middle|>"),  # Falcon-H1 Coder
)
# A middle ends where its document or its file does. An instruction-tuned model lists only the end of a turn.
_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>", "<[end▁of▁sentence]>", "<eos>", "▁<EOT>"),
    *("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "[MIDDLE]"),
    *("<|file_sep|>", "<file_sep>", "<|file_separator|>", "<|filename|>", "<filename>"),
    *("<|repo_name|>", "<repo_name>", "<|reponame|>", "<reponame>"),
)


class InfillFormat:
    """A family's layout in one model's tokens."""

    def __init__(self, vocabulary: Vocabulary, family: _Family, tokens: Mapping[str, int]) -> None:
        self._vocabulary, self._family = vocabulary, family
        self._markers = {name: tokens[name] for name in family.markers}
        self.end_tokens = frozenset(tokens[name] for name in (*family.markers, *_ENDS) if name in tokens)

    @classmethod
    def find(cls, vocabulary: Vocabulary) -> "InfillFormat | None":
        signs = {family: {*family.markers, *family.known_by.split()} for family in _FAMILIES}
        tokens = _tokens_named(vocabulary, set(_ENDS).union(*signs.values()))
        return next((cls(vocabulary, family, tokens) for family in _FAMILIES if signs[family] <= tokens.keys()), None)

    def encode(self, infill: Infill) -> list[int]:
        """Whatever the two texts spell, they become ordinary tokens."""
        is_spaced = infill.prefix and self._family.spaces_prefix and self._vocabulary.strips_leading_space
        texts = {_PREFIX: f" {infill.prefix}" if is_spaced else infill.prefix, _SUFFIX: infill.suffix}
        ids: list[int] = []
        for part in self._family.layout.split():
            ids += self._encode_text(texts[part]) if part in texts else [self._markers[part]]
        return ids

    def is_used_in(self, ids: Sequence[int]) -> bool:
        return set(self._markers.values()).issubset(ids)

    def _encode_text(self, text: str) -> Iterator[int]:
        """Code Llama's markers are ordinary pieces, which the tokenizer forms from text. Such a one is spelled out."""
        for token in self._vocabulary.encode_text(text):
            if token in self.end_tokens:
                for character in self._vocabulary.text(token):
                    yield from self._vocabulary.encode_text(character)
            else:
                yield token


def _tokens_named(vocabulary: Vocabulary, names: Collection[str]) -> dict[str, int]:
    """SentencePiece's ▁ is a space in an ordinary piece, and stays itself in a control token."""
    wanted = {spelling.encode(): name for name in names for spelling in (name, name.replace("▁", " "))}
    return {wanted[piece]: token for token in range(len(vocabulary)) if (piece := vocabulary.piece(token)) in wanted}
