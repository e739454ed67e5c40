"""The header of a GGUF file, and whether the engine would read its model rightly.

The `gguf` package takes many seconds over a large vocabulary, and cannot read a header before the rest is downloaded.
"""

import re
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovms_py.errors import SetupError

USE_OTHER_WEIGHTS = "Pull the model's PyTorch or OpenVINO weights instead."

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_FIRST_READ, _LONGEST_HEADER = 2**20, 2**28

_TYPES = {0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 10: "Q2_K", 11: "Q3_K", 12: "Q4_K"}
_TYPES |= {13: "Q5_K", 14: "Q6_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 20: "IQ4_NL", 21: "IQ3_S"}
_TYPES |= {22: "IQ2_S", 23: "IQ4_XS", 29: "IQ1_M", 30: "BF16", 34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4"}

# What openvino-genai makes of a file. It skips any other tensor, and most keys, in silence.
_ARCHITECTURES = ("llama", "qwen2", "qwen3")
_QUANTISED = {"Q8_0", "Q6_K", "Q4_0"}  # it also loads Q4_1 and Q4_K, but rounds their zero points
_FLOATS = {"F32", "F16"}
_LAYER_MATRIX = r"blk\.\d+\.(attn_(q|k|v|output)|ffn_(gate|up|down))"
_READ_TENSORS = {
    rf"{_LAYER_MATRIX}\.weight": {"F16", *_QUANTISED},
    rf"{_LAYER_MATRIX}\.bias": _FLOATS,
    r"(token_embd|output)\.weight": {"BF16", *_FLOATS, *_QUANTISED},
    r"(output|blk\.\d+\.(attn|attn_q|attn_k|ffn))_norm\.weight": _FLOATS,
}
# For `llama` it reorders the rows of the query and key matrices, and leaves what goes with those rows as it was.
_NOT_REORDERED = r"blk\.\d+\.attn_[qk](\.bias|_norm\.weight)"
_UNQUANTISED_FILE_TYPES = (0, 1)
# Each of these keys changes what the model computes, unless it has one of these values.
_IGNORED_KEYS = {
    "expert_count": (0,),
    "rope.scaling.attn_factor": (1,),
    "attention.causal": (True,),
    "attention.scale": (0,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "embedding_scale": (0, 1),
    "residual_scale": (0, 1),
    "logit_scale": (0, 1),
}


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, str]  # the type of each, by its name

    def without_vocabulary(self) -> "Header":
        return Header(
            {key: value for key, value in self.metadata.items() if not key.startswith("tokenizer.")}, self.tensors
        )


def read_header(path: Path) -> Header:
    def start(size: int) -> bytes:
        with path.open("rb") as file:
            return file.read(size)

    try:
        return parse_header(start)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise SetupError(f"{path} is not a usable GGUF file: {error}") from error


def parse_header(start: Callable[[int], bytes]) -> Header:
    """`start` gives up to so many of the file's first bytes. Raises ValueError."""
    try:
        return _Reader(start).read()
    except RecursionError:
        raise ValueError("its arrays are nested too deeply") from None


def check_parts(first: Path, parts: Sequence[Header]) -> None:
    """For a model on disk, given the headers of the parts that are there."""
    if isinstance(count := parts[0].metadata.get("split.count"), int) and count > len(parts):
        raise SetupError(
            f"{first} is one of {count} parts, and {count - len(parts)} of them cannot be found beside it."
        )
    refuse_misread(first, parts)


def refuse_misread(label: object, parts: Sequence[Header]) -> None:
    """The types of the tensors decide, as `general.file_type` names only the commonest."""
    metadata, tensors = parts[0].metadata, {name: kind for part in parts for name, kind in part.tensors.items()}
    if (architecture := metadata.get("general.architecture")) not in _ARCHITECTURES:
        raise SetupError(
            f"{label} has the architecture {architecture!r}, and the engine reads GGUF files only of "
            f"{', '.join(_ARCHITECTURES)}.\n{USE_OTHER_WEIGHTS}"
        )
    shape = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    if feature := next(_ignored_features(architecture, shape, tensors), None):
        raise SetupError(
            f"{label} has {feature}, which the engine would ignore or misread in a GGUF file.\n{USE_OTHER_WEIGHTS}"
        )
    if kinds := sorted({kind for name, kind in tensors.items() if kind not in _readable_types(name)}):
        raise SetupError(
            f"{label} has tensors of type {', '.join(kinds)}, which the engine cannot read exactly.\n"
            "Choose a GGUF file in Q8_0, Q6_K, F16 or pure Q4_0, or pull the model's PyTorch or OpenVINO weights."
        )
    # The engine needs this key, and by it decides whether to look for the layers' scales.
    file_type = metadata.get("general.file_type")
    is_quantised = any(kind in _QUANTISED for name, kind in tensors.items() if name.startswith("blk."))
    if file_type is None or (is_quantised and file_type in _UNQUANTISED_FILE_TYPES):
        raise SetupError(
            f"{label} has no general.file_type that fits its tensors, and the engine needs one.\n{USE_OTHER_WEIGHTS}"
        )


def _readable_types(tensor: str) -> set[str]:
    return next((kinds for pattern, kinds in _READ_TENSORS.items() if re.fullmatch(pattern, tensor)), set())


def _ignored_features(architecture: str, shape: Mapping[str, Any], tensors: Mapping[str, str]) -> Iterator[str]:
    def size(key: str) -> int:
        return value if isinstance(value := shape.get(key), int) else 0

    factor = shape.get("rope.scaling.factor", shape.get("rope.scale_linear", 1))
    if "rope_freqs.weight" in tensors or (factor not in (0, 1) and shape.get("rope.scaling.type") != "none"):
        yield "RoPE scaling"
    head = size("attention.key_length") or size("embedding_length") // (size("attention.head_count") or 1)
    if size("rope.dimension_count") not in (0, head):
        yield "partial rotary embeddings"
    if size("attention.value_length") not in (0, head):
        yield "keys and values of different lengths"
    if size("attention.sliding_window") and not 0 < size("context_length") <= size("attention.sliding_window"):
        yield "a sliding window"
    for key in ("attention.head_count", "attention.head_count_kv"):
        if isinstance(counts := shape.get(key), list) and any(count != counts[0] for count in counts):
            yield "layers with different numbers of heads"
    for key, neutral in _IGNORED_KEYS.items():
        if key in shape and shape[key] not in neutral:
            yield f"the setting {architecture}.{key}"
    for name in tensors:
        if not _readable_types(name) or (architecture == "llama" and re.fullmatch(_NOT_REORDERED, name)):
            yield f"the tensor {name!r}"


class _Reader:
    def __init__(self, start: Callable[[int], bytes]) -> None:
        self._start, self._data, self._position = start, b"", 0

    def read(self) -> Header:
        if self._bytes(4) != b"GGUF":
            raise ValueError("it does not start with GGUF")
        if (version := self._number("I")) not in (2, 3):
            raise ValueError(f"its version is {version}, not 2 or 3")
        tensors, entries = self._number("Q"), self._number("Q")
        metadata = {self._value(_STRING): self._value(self._number("I")) for _ in range(entries)}
        return Header(metadata, dict(self._tensor() for _ in range(tensors)))

    def _tensor(self) -> tuple[str, str]:
        name = self._value(_STRING)
        self._bytes(8 * self._number("I"))  # its dimensions
        kind, _offset = self._number("I"), self._number("Q")
        return name, _TYPES.get(kind, str(kind))

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._bytes(self._number("Q")).decode(errors="replace")
        if kind == _ARRAY:
            kind, length = self._number("I"), self._number("Q")
            return [self._value(kind) for _ in range(length)]
        if kind not in _NUMBERS:
            raise ValueError(f"it holds a value of the unknown type {kind}")
        return self._number(_NUMBERS[kind])

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._bytes(struct.calcsize(code)))[0]

    def _bytes(self, length: int) -> bytes:
        begin, end = self._position, self._position + length
        if len(self._data) < end <= _LONGEST_HEADER:
            self._data = self._start(min(max(4 * end, _FIRST_READ), _LONGEST_HEADER))
        if len(self._data) < end:
            raise ValueError("it is cut short")
        self._position = end
        return self._data[begin:end]
