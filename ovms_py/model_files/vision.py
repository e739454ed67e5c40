"""How each vision-language architecture takes an image: its tag, its size in pixels and its length in tokens.

The engine has the tags built in, and tells an image's length only when the reply has ended. Admission, `usage` and the
guards of the prefix cache need it sooner.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from io_processing.prompt.images import ImageTag

Size = tuple[int, int]  # width and height
_Settings = Mapping[str, Any]

_BILINEAR, _BICUBIC = 2, 3  # as Pillow and the processors' files number them
# The engine masks the patches of all a prompt's images against each other, which takes 1 GiB at this many tokens.
_QWEN_PROMPT_TOKENS, _QWEN_IMAGE_TOKENS = 4096, 1024
_QWEN_ASPECT = 100  # the engine refuses an image that is 200 times as long as it is wide


@dataclass(frozen=True)
class VisionInput:
    tag: ImageTag
    size: Callable[[Size, int], Size]  # that the encoder reads an image at, given the count of images in its message
    tokens: Callable[[Size], int]  # at that size
    resample: int
    frame: tuple[str, ...] = ()  # the tokens before and after an image
    video_token: str | None = None
    crops: bool = False  # to reach its size, where others are stretched
    keeps_size: bool = True  # whether the engine leaves an image of that size as it is
    prompt_tokens: float = math.inf  # the most that a prompt's images may have together

    @property
    def own_tokens(self) -> list[str]:
        """Those that the engine writes and looks for."""
        return [self.tag.token, *self.frame, *filter(None, [self.video_token])]


def vision_input(config: _Settings, processor: _Settings) -> VisionInput | None:
    """From config.json and the image processor's settings. None if only the architecture's text is served."""
    architecture = _ARCHITECTURES.get(str(config.get("model_type")))
    return architecture(config, processor) if architecture else None


def _llava(config: _Settings, processor: _Settings) -> VisionInput:
    size = processor["crop_size"]["width"], processor["crop_size"]["height"]
    patch = config["vision_config"].get("patch_size", 14)
    tokens = config.get("image_seq_length") or (size[0] // patch) * (size[1] // patch)
    return VisionInput(
        ImageTag("<image>", "<image>", "<image>"),
        lambda *_: size,
        lambda _: tokens,
        processor.get("resample", _BICUBIC),
        crops=processor.get("do_center_crop", True),
    )


def _gemma3(config: _Settings, processor: _Settings) -> VisionInput:
    start, token, end = "<start_of_image>", "<image_soft_token>", "<end_of_image>"
    size = processor["size"]["width"], processor["size"]["height"]
    return VisionInput(
        ImageTag(start, f"\n\n{start}{token}{end}\n\n", token),
        lambda *_: size,
        lambda _: config.get("mm_tokens_per_image", 256),
        processor.get("resample", _BILINEAR),
        (start, end),
    )


def _gemma4(config: _Settings, processor: _Settings) -> VisionInput:
    start, token, end = "<|image>", "<|image|>", "<image|>"
    side, most = processor["patch_size"] * processor["pooling_kernel_size"], processor["max_soft_tokens"]

    def size(given: Size, images: int) -> Size:
        scale = math.sqrt(most * side**2 / math.prod(given))
        columns, rows = (math.floor(scale * length / side) for length in given)
        if not columns or not rows:
            longer = min(max(given) // min(given), most)
            columns, rows = (longer, 1) if columns else (1, longer)
        return columns * side, rows * side

    tag = ImageTag(token, start + token + end, token)
    return VisionInput(
        tag, size, lambda size: math.prod(size) // side**2, _BICUBIC, (start, end), "<|video|>", keeps_size=False
    )


def _qwen(config: _Settings, processor: _Settings) -> VisionInput:
    start, token, end = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"
    side = processor["patch_size"] * processor["merge_size"]
    least = processor.get("min_pixels") or processor["size"]["shortest_edge"]
    most = processor.get("max_pixels") or processor["size"]["longest_edge"]

    def within(given: Size, pixels: int) -> Size:
        cells = [max(1, round(length / side)) for length in given]
        if math.prod(cells) * side**2 > pixels:
            cells = [max(1, math.floor(length / math.sqrt(math.prod(given) / pixels) / side)) for length in given]
        elif math.prod(cells) * side**2 < least:
            cells = [math.ceil(length * math.sqrt(least / math.prod(given)) / side) for length in given]
        return cells[0] * side, cells[1] * side

    def size(given: Size, images: int) -> Size:
        width, height = (min(length, _QWEN_ASPECT * min(given)) for length in given)
        share = min(_QWEN_IMAGE_TOKENS, _QWEN_PROMPT_TOKENS // images) * side**2
        return within(within((width, height), min(most, share)), most)

    return VisionInput(
        ImageTag(start + token + end, start + token + end, token),
        size,
        lambda size: math.prod(size) // side**2,
        _BICUBIC,
        (start, end),
        "<|video_pad|>",
        prompt_tokens=_QWEN_PROMPT_TOKENS,
    )


_ARCHITECTURES = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "llava": _llava,
    "qwen3_5": _qwen,
    "qwen3_5_moe": _qwen,
    "qwen3_vl": _qwen,
}
