"""How each vision-language architecture takes an image: its tag, its size in pixels and its length in tokens.

The engine has the tags built in, and tells an image's length only when the reply has ended. Admission, `usage` and the
guards of the prefix cache need it sooner.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from io_processing.prompt.images import ImageTag
from ovms_py.model_files.preprocessing import tiling
from ovms_py.model_files.preprocessing.tiling import Size, Tiling

_Settings = Mapping[str, Any]
_Normalization = tuple[Sequence[float], Sequence[float]]  # the mean and the deviation of each channel

_BILINEAR, _BICUBIC = 2, 3  # as Pillow and the processors' files number them
# The engine masks the patches of all a prompt's images against each other, which takes 1 GiB at this many tokens.
_QWEN_PROMPT_TOKENS, _QWEN_IMAGE_TOKENS = 4096, 1024
_QWEN_ASPECT = 100  # the engine refuses an image that is 200 times as long as it is wide
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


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
    normalization: _Normalization | None = None  # if the worker encodes its images, and not the engine
    tiling: Callable[[Size], Tiling] | None = None  # if an image keeps its size until it is cut into tiles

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
        normalization=_normalization(processor),
    )


def _normalization(processor: _Settings) -> _Normalization:
    return processor["image_mean"], processor["image_std"]


def _tiled(tag: ImageTag, tile: Callable[[Size], Tiling], resample: int, normalization: _Normalization) -> VisionInput:
    return VisionInput(
        tag, lambda given, _: given, lambda size: tile(size).tokens, resample, normalization=normalization, tiling=tile
    )


def _llava_next(config: _Settings, processor: _Settings) -> VisionInput:
    _require(config, "image_newline")
    tile = partial(
        tiling.llava_next,
        side=processor["crop_size"]["height"],
        patch=config["vision_config"].get("patch_size", 14),
        canvases=[(width, height) for height, width in processor["image_grid_pinpoints"]],
    )
    tag = ImageTag("<image>\n", "<image>\n", "<image>")
    return _tiled(tag, tile, processor.get("resample", _BICUBIC), _normalization(processor))


def _internvl(config: _Settings, processor: _Settings) -> VisionInput:
    """Its makers' code has ImageNet's scales built in. They write `<image>` for the tag, but a client may too."""
    side = config.get("force_image_size") or config["vision_config"]["image_size"]
    most = config["max_dynamic_patch"] if config.get("dynamic_image_size") else 1
    tile = partial(
        tiling.internvl,
        side=side,
        tile_tokens=int((side // config["vision_config"]["patch_size"] * config["downsample_ratio"]) ** 2),
        tiles=range(min(config.get("min_dynamic_patch", 1), most), most + 1),
        has_overview=bool(config.get("use_thumbnail")),
    )
    token = "<IMG_CONTEXT>"
    return _tiled(ImageTag(f"{token}\n", f"<img>{token}</img>\n", token), tile, _BICUBIC, _IMAGENET)


def _phi3(config: _Settings, processor: _Settings) -> VisionInput:
    """Its processor tokenizes the text after an image by itself, which so begins with `<s>`."""
    _require(config, "sub_GN", "glb_GN")
    tile, token = partial(tiling.phi3, most_tiles=processor["num_crops"]), "<|image|>"
    return _tiled(ImageTag(token, f"{token}<s>\n", token), tile, _BILINEAR, _normalization(processor))


def _minicpm(config: _Settings, processor: _Settings) -> VisionInput | None:
    if config.get("version") != 2.6:  # the others have other tags, or another resampler
        return None
    tile = partial(
        tiling.minicpm,
        side=processor["scale_resolution"],
        patch=config["vision_config"]["patch_size"],
        most_tiles=processor["max_slice_nums"],
        tile_tokens=config["query_num"],
    )
    number = "<image_id>{number}</image_id>" if processor.get("use_image_id") else ""
    tag = ImageTag("<unk>", f"{number}<unk>\n", "<unk>")
    return _tiled(tag, tile, _BICUBIC, (processor["norm_mean"], processor["norm_std"]))


def _require(config: _Settings, *weights: str) -> None:
    """The exporter keeps these in config.json, as they are in none of its graphs."""
    for name in weights:
        if name not in config:
            raise KeyError(name)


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


_ARCHITECTURES: dict[str, Callable[[_Settings, _Settings], VisionInput | None]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "internvl_chat": _internvl,
    "llava": _llava,
    "llava_next": _llava_next,
    "minicpmv": _minicpm,
    "phi3_v": _phi3,
    "qwen2_5_vl": _qwen,
    "qwen2_vl": _qwen,
    "qwen3_5": _qwen,
    "qwen3_5_moe": _qwen,
    "qwen3_vl": _qwen,
}
