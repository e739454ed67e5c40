"""Tiny vision-language models of real architectures, with random weights, in the files that their authors publish."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from scripts.support.tested_models import pulled

Settings = dict[str, Any]

_TURNS = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\nCONTENT<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _in_order(image: str, text_filter: str = "string") -> str:
    content = (
        "{% if message.content is string %}{{ message.content | FILTER }}{% else %}{% for part in message.content %}"
        "{% if part.type == 'image' %}IMAGE{% elif part.type == 'text' %}{{ part.text | FILTER }}{% endif %}"
        "{% endfor %}{% endif %}"
    )
    return _TURNS.replace("CONTENT", content.replace("IMAGE", image).replace("FILTER", text_filter))


# LLaVA's takes nothing but parts, and moves a turn's images to its start.
_IMAGES_FIRST = _TURNS.replace(
    "CONTENT",
    "{% for part in message.content if part.type == 'image' %}<image>\n{% endfor %}"
    "{% for part in message.content if part.type == 'text' %}{{ part.text }} {% endfor %}",
)


@dataclass(frozen=True)
class Miniature:
    model_type: str
    template: str
    tokens: Mapping[str, str]  # openvino-genai has these built in, so they are spelled as the real model's are
    text: Settings
    vision: Settings
    pixels: Settings  # for its image processor
    sizes: tuple[tuple[int, int], ...] = ((96, 96),)  # heights and widths that need no resizing
    config: Settings = field(default_factory=dict)
    processor: Settings = field(default_factory=dict)
    nests_pixels: bool = False  # in processor_config.json, as transformers 5 saves them
    adds_bos: bool = False  # its tokenizer does, and so its template does not


_LAYERS = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
_LLAMA = {"model_type": "llama"}
_SCALES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_SQUARE = {"height": 96, "width": 96}
_PATCHES = _LAYERS | {"image_size": 96, "patch_size": 12}
# As in the real models, the window is longer than an image and shorter than a conversation.
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 96}
_LINEAR = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
_LINEAR |= {"linear_num_value_heads": 2, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_EXPERTS |= {"shared_expert_intermediate_size": 64}
_PLACES = {"num_position_embeddings": 64}
_CLIP = _PATCHES | {"model_type": "clip_vision_model"}
_CLIP_PIXELS = {"size": {"shortest_edge": 96}, "crop_size": _SQUARE, **_SCALES}
_CLIP_PROCESSOR = {"patch_size": 12, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
_CANVASES = {"image_grid_pinpoints": [[96, 192], [192, 96], [192, 192], [288, 96], [96, 288]]}


def _gemma4(text: Settings) -> Miniature:
    return Miniature(
        "gemma4",
        "{{ bos_token }}" + _in_order("<|image|>", "trim"),
        {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>", "video_token": "<|video|>"},
        _SLIDING | {"global_head_dim": 32} | text,
        _LAYERS | {"num_key_value_heads": 2, "head_dim": 32, "position_embedding_size": 640},
        {"image_processor_type": "Gemma4ImageProcessor", "max_soft_tokens": 70, "patch_size": 16}
        | {"pooling_kernel_size": 3, "image_mean": [0.0] * 3, "image_std": [1.0] * 3},
        sizes=((384, 384), (336, 480)),
        nests_pixels=True,
    )


def _qwen(model_type: str, text: Settings, vision: Settings, patch: int = 16) -> Miniature:
    tag = {"vision_start_token": "<|vision_start|>", "image_token": "<|image_pad|>"}
    tag["vision_end_token"] = "<|vision_end|>"
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5], "partial_rotary_factor": 1.0}
    encoder = {"depth": 2, "hidden_size": 64, "intermediate_size": 128, "num_heads": 2, "out_hidden_size": 64}
    return Miniature(
        model_type,
        _in_order("".join(tag.values())),
        tag | {"video_token": "<|video_pad|>"},
        text | {"rope_parameters": rope},
        encoder | vision,
        {"image_processor_type": "Qwen2VLImageProcessorFast", "size": {"shortest_edge": 64**2, "longest_edge": 512**2}}
        | {"patch_size": patch, "temporal_patch_size": 2, "merge_size": 2, **_SCALES},
        sizes=((10 * patch, 10 * patch), (8 * patch, 14 * patch)),
    )


MINIATURES = {
    "qwen3_5": _qwen("qwen3_5", _LINEAR, _PLACES),
    "qwen3_5_moe": _qwen("qwen3_5_moe", _LINEAR | _EXPERTS, _PLACES),
    "qwen3_vl": _qwen("qwen3_vl", {}, _PLACES | {"deepstack_visual_indexes": [0]}),
    "qwen2_5_vl": _qwen("qwen2_5_vl", {}, {"window_size": 56, "fullatt_block_indexes": [1]}, patch=14),
    "qwen2_vl": _qwen("qwen2_vl", {}, {"embed_dim": 64}, patch=14),
    "gemma4": _gemma4({"hidden_size_per_layer_input": 8}),
    "gemma4-two-way": _gemma4({"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}),
    "gemma3": Miniature(
        "gemma3",
        "{{ bos_token }}" + _in_order("<start_of_image>", "trim"),
        {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"},
        _SLIDING | {"query_pre_attn_scalar": 32},
        _PATCHES | {"vision_use_head": False},
        {"image_processor_type": "Gemma3ImageProcessor", "size": _SQUARE, **_SCALES},
        config={"mm_tokens_per_image": 64},
        processor={"image_seq_length": 64},
    ),
    "internvl": Miniature(
        "internvl",
        _in_order("<IMG_CONTEXT>\n"),
        {"start_image_token": "<img>", "end_image_token": "</img>", "video_token": "<video>"}
        | dict.fromkeys(("image_token", "context_image_token"), "<IMG_CONTEXT>"),
        {"model_type": "qwen2"},
        _PATCHES | {"layer_scale_init_value": 1.0},
        {"image_processor_type": "GotOcr2ImageProcessorFast", "size": _SQUARE, "max_patches": 12}
        | {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]},
        sizes=((150, 290), (100, 100)),
        processor={"image_seq_length": 16},
    ),
    "llava": Miniature(
        "llava",
        _IMAGES_FIRST,
        {"image_token": "<image>"},
        _LLAMA,
        _CLIP,
        {"image_processor_type": "CLIPImageProcessor", **_CLIP_PIXELS},
        config={"image_seq_length": 64},
        processor=_CLIP_PROCESSOR,
    ),
    "llava_next": Miniature(
        "llava_next",
        _IMAGES_FIRST.replace("<|im_start|>", "### "),
        {"image_token": "<image>"},
        _LLAMA,
        _CLIP,
        {"image_processor_type": "LlavaNextImageProcessor", **_CLIP_PIXELS, **_CANVASES},
        sizes=((150, 170), (70, 270)),
        config=_CANVASES,
        processor=_CLIP_PROCESSOR,
        adds_bos=True,
    ),
    "smolvlm": Miniature(
        "idefics3",
        _in_order("<image>"),
        {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>", "global_token": "<global-img>"}
        | {"end_of_utterance_token": "<end_of_utterance>"},
        _LLAMA,
        _PATCHES,
        {"image_processor_type": "Idefics3ImageProcessor", "do_resize": False, "resample": 1, **_SCALES}
        | {"max_image_size": {"longest_edge": 96}},
        config={"scale_factor": 2},
        processor={"image_seq_len": 16},
    ),
}


def build(miniature: Miniature, folder: Path, dtype: str = "float32") -> None:
    """Writes a PyTorch folder. Its tokenizer is SmolLM2's, with the family's image tokens."""
    import tokenizers
    import torch
    import transformers

    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(
        pulled("small"), extra_special_tokens=dict(miniature.tokens), chat_template=None
    )
    if miniature.adds_bos:
        bos = tokenizer.bos_token, tokenizer.bos_token_id
        tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            f"{bos[0]} $A", special_tokens=[bos]
        )
    text = _LAYERS | {"num_key_value_heads": 1, "head_dim": 32, "tie_word_embeddings": False}
    text |= dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), len(tokenizer))
    text |= {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(
        miniature.model_type,
        text_config=text | miniature.text,
        vision_config=dict(miniature.vision),
        tie_word_embeddings=False,
        **{f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in miniature.tokens.items()},
        **miniature.config,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, weight in model.named_parameters():
        if weight.dim() > 1:  # wide enough that a picture, or a wrong position, sways the reply
            torch.nn.init.normal_(weight, std=weight[0].numel() ** -0.5 * (3 if "lm_head" in name else 1))
    # transformers 5.5 would save Qwen3.5's weights under names that no published model has.
    renames = not miniature.model_type.startswith("qwen3_5")
    model.to(getattr(torch, dtype)).save_pretrained(folder, save_original_format=renames)
    tokenizer.save_pretrained(folder)
    files = {"chat_template": {"chat_template": miniature.template}, "processor_config": dict(miniature.processor)}
    if miniature.nests_pixels:
        files["processor_config"]["image_processor"] = miniature.pixels
    else:
        files["preprocessor_config"] = miniature.pixels
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content), encoding="utf-8")
