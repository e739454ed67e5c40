"""The header of a GGUF file, and whether the engine's own reader would compute its model rightly.

The `gguf` package takes many seconds over a large vocabulary, and cannot read a header before the rest is downloaded.
"""

import math
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from ovms_py.errors import SetupError

USE_OTHER_WEIGHTS = "Pull the model's PyTorch or OpenVINO weights instead."

# All that the `gguf` package reads, by their numbers: the name, and the weights and the bytes in a block.
TYPES = {0: ("F32", 1, 4), 1: ("F16", 1, 2), 30: ("BF16", 1, 2), 2: ("Q4_0", 32, 18), 3: ("Q4_1", 32, 20)}
TYPES |= {6: ("Q5_0", 32, 22), 7: ("Q5_1", 32, 24), 8: ("Q8_0", 32, 34), 10: ("Q2_K", 256, 84), 11: ("Q3_K", 256, 110)}
TYPES |= {12: ("Q4_K", 256, 144), 13: ("Q5_K", 256, 176), 14: ("Q6_K", 256, 210), 16: ("IQ2_XXS", 256, 66)}
TYPES |= {17: ("IQ2_XS", 256, 74), 18: ("IQ3_XXS", 256, 98), 19: ("IQ1_S", 256, 50), 20: ("IQ4_NL", 32, 18)}
TYPES |= {21: ("IQ3_S", 256, 110), 22: ("IQ2_S", 256, 82), 23: ("IQ4_XS", 256, 136), 29: ("IQ1_M", 256, 56)}
TYPES |= {34: ("TQ1_0", 256, 54), 35: ("TQ2_0", 256, 66), 39: ("MXFP4", 32, 17), 40: ("NVFP4", 64, 36)}
FLOAT_TYPES, FOUR_BIT_TYPES = ("F32", "F16", "BF16"), ("Q4_0", "Q4_1", "Q4_K")
OFFSET_TYPES = ("Q4_1", "Q4_K", "Q5_1", "Q5_K")  # each group of weights has an offset beside its scale
# For each weight after a conversion, with its share of the scales. OpenVINO has no kernel for the other types.
# It has one for MXFP4, but not in a mixture of experts, which is where files use that.
_CONVERTED_BITS = {"F32": 32, "F16": 16, "BF16": 16, "Q8_0": 8.5, "Q4_0": 4.5, "Q4_1": 5, "Q4_K": 5}

NORMAL_TOKEN, UNKNOWN_TOKEN, CONTROL_TOKEN, USER_TOKEN = 1, 2, 3, 4  # in tokenizer.ggml.token_type

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_FIRST_READ, _LONGEST_HEADER, _MOST_DIMENSIONS = 2**20, 2**28, 4

# Each of these settings changes what the model computes, unless it has one of these values.
_USUAL_SETTINGS = {
    "expert_used_count": (0,),
    "rope.scaling.attn_factor": (1,),
    "attention.causal": (True,),
    "attention.scale": (0,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.temperature_scale": (0,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "embedding_scale": (0, 1),
    "residual_scale": (0, 1),
    "logit_scale": (0, 1),
    "prism.hadamard.version": (0,),
    "rope.local.freq_base": (0,),  # in files for Ollama's own engine, which has more settings built in
    "pooling_type": (0,),
}

# What openvino-genai makes of a file. It skips any other tensor, and most settings, in silence.
_ENGINE_ARCHITECTURES = ("llama", "qwen2", "qwen3")
_QUANTISED = {"Q8_0", "Q6_K", "Q4_0"}  # it also loads Q4_1 and Q4_K, but rounds their zero points
_LAYER_MATRIX = r"blk\.\d+\.(attn_(q|k|v|output)|ffn_(gate|up|down))"
_ENGINE_TENSORS = {
    rf"{_LAYER_MATRIX}\.weight": {"F16", *_QUANTISED},
    rf"{_LAYER_MATRIX}\.bias": {"F32", "F16"},
    r"(token_embd|output)\.weight": {*FLOAT_TYPES, *_QUANTISED},
    r"(output|blk\.\d+\.(attn|attn_q|attn_k|ffn))_norm\.weight": {"F32", "F16"},
}
# For `llama` it reorders the rows of the query and key matrices, and leaves what goes with those rows as it was.
_NOT_REORDERED = r"blk\.\d+\.attn_[qk](\.bias|_norm\.weight)"
_UNQUANTISED_FILE_TYPES = (0, 1)


@dataclass(frozen=True)
class Tensor:
    kind: str
    shape: tuple[int, ...]  # as numpy has it: a row is the last axis
    offset: int  # from the file's start
    size: int  # in bytes, or 0 if its type is unknown

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])


@dataclass(frozen=True)
class Header:
    """Of one file. In a model that is split over several, only the first has the settings."""

    metadata: dict[str, Any]
    tensors: dict[str, Tensor]

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))

    @property
    def settings(self) -> dict[str, Any]:
        """The metadata, with the architecture's name taken off its keys."""
        return {key.removeprefix(f"{self.architecture}."): value for key, value in self.metadata.items()}

    def unusual_settings(self) -> set[str]:
        """Those that a plain Llama has no use for."""
        settings = self.settings
        unusual = {key for key, usual in _USUAL_SETTINGS.items() if settings.get(key, usual[0]) not in usual}
        window, context = settings.get("attention.sliding_window", 0), settings.get("context_length")
        is_whole = isinstance(window, int) and isinstance(context, int) and window >= context
        return unusual | ({"attention.sliding_window"} if window and not is_whole else set())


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


def read_header_without_vocabulary(path: Path) -> Header:
    """The vocabulary takes tens of megabytes, and most of the time. The rest is kept while the file is unchanged."""
    try:
        status = path.stat()
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error
    return _without_vocabulary(path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@lru_cache(maxsize=64)
def _without_vocabulary(path: Path, *_status: int) -> Header:
    header = read_header(path)
    return replace(
        header, metadata={key: it for key, it in header.metadata.items() if not key.startswith("tokenizer.")}
    )


def parse_header(start: Callable[[int], bytes]) -> Header:
    """`start` gives up to so many of the file's first bytes. Raises ValueError."""
    try:
        return _Reader(start).read()
    except RecursionError:
        raise ValueError("its arrays are nested too deeply") from None


def check_parts(label: object, parts: Sequence[Header], sizes: Sequence[int | None]) -> None:
    """Given the header and the size of each part that is there."""
    if isinstance(count := parts[0].metadata.get("split.count"), int) and count > len(parts):
        raise SetupError(
            f"{label} is one of {count} parts, and {count - len(parts)} of them cannot be found beside it."
        )
    for part, size in zip(parts, sizes, strict=True):
        if unknown := sorted({tensor.kind for tensor in part.tensors.values() if not tensor.size}):
            raise SetupError(
                f"{label} has tensors of the unknown type {unknown[0]}.\nChoose another file, such as Q4_K_M or Q8_0."
            )
        needed = max((tensor.offset + tensor.size for tensor in part.tensors.values()), default=0)
        if size is not None and size < needed:
            raise SetupError(f"{label} is cut short: a file of it has {size} of {needed} bytes. Get a whole copy.")


def converted_size(parts: Sequence[Header]) -> int:
    bits = dict.fromkeys(OFFSET_TYPES, 9.0) | _CONVERTED_BITS
    return int(sum(math.prod(it.shape) * bits.get(it.kind, 8.5) for it in _tensors(parts).values()) / 8)


def widened_types(parts: Sequence[Header]) -> list[str]:
    """Those that a conversion stores in 8 bits."""
    return sorted({tensor.kind for tensor in _tensors(parts).values()} - _CONVERTED_BITS.keys())


def beyond_the_engine(parts: Sequence[Header]) -> str | None:
    """Something in the file that the engine's own reader would refuse, ignore or misread."""
    return next(_beyond_the_engine(parts[0], {name: it.kind for name, it in _tensors(parts).items()}), None)


def _tensors(parts: Sequence[Header]) -> dict[str, Tensor]:
    return {name: tensor for part in parts for name, tensor in part.tensors.items()}


def _beyond_the_engine(header: Header, kinds: dict[str, str]) -> Iterator[str]:
    settings = header.settings

    def size(key: str) -> int:
        return value if isinstance(value := settings.get(key), int) else 0

    if header.architecture not in _ENGINE_ARCHITECTURES:
        yield f"the architecture {header.architecture!r}"
    factor = settings.get("rope.scaling.factor", settings.get("rope.scale_linear", 1))
    if "rope_freqs.weight" in kinds or (factor not in (0, 1) and settings.get("rope.scaling.type") != "none"):
        yield "RoPE scaling"
    head = size("attention.key_length") or size("embedding_length") // (size("attention.head_count") or 1)
    if size("rope.dimension_count") not in (0, head):
        yield "partial rotary embeddings"
    if size("attention.value_length") not in (0, head):
        yield "keys and values of different lengths"
    for key in ("attention.head_count", "attention.head_count_kv"):
        if isinstance(settings.get(key), list):
            yield "a number of heads for each layer"
    for key in sorted(header.unusual_settings()):
        yield f"the setting {key}"
    for name, kind in kinds.items():
        read = next((types for pattern, types in _ENGINE_TENSORS.items() if re.fullmatch(pattern, name)), ())
        if not read or (header.architecture == "llama" and re.fullmatch(_NOT_REORDERED, name)):
            yield f"the tensor {name!r}"
        if kind not in read:
            yield f"tensors of type {kind}"
    # It needs this key, and by it decides whether to look for the layers' scales.
    file_type = settings.get("general.file_type")
    is_quantised = any(kind in _QUANTISED for name, kind in kinds.items() if name.startswith("blk."))
    if file_type is None or (is_quantised and file_type in _UNQUANTISED_FILE_TYPES):
        yield "a general.file_type that does not fit its tensors"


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
        listed = dict(self._tensor() for _ in range(tensors))
        if not (isinstance(alignment := metadata.get("general.alignment", 32), int) and alignment > 0):
            raise ValueError(f"its alignment is {alignment!r}")
        data = self._position + -self._position % alignment
        return Header(metadata, {name: replace(it, offset=data + it.offset) for name, it in listed.items()})

    def _tensor(self) -> tuple[str, Tensor]:
        name, shape = self._value(_STRING), [self._number("Q") for _ in range(self._number("I"))]
        kind, offset = self._number("I"), self._number("Q")
        if not (0 < len(shape) <= _MOST_DIMENSIONS and all(shape)):
            raise ValueError(f"its tensor {name!r} has no usable shape")
        label, weights, size = TYPES.get(kind, (f"number {kind}", 1, 0))
        if shape[0] % weights:
            raise ValueError(f"the rows of its tensor {name!r} are not whole blocks of {label}")
        return name, Tensor(label, tuple(reversed(shape)), offset, math.prod(shape) // weights * size)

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
