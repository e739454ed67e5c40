"""SmolVLM and Idefics3, whose images openvino-genai cannot take, expressed as LLaVA, whose images it can.

The weights are unchanged. The model gets an image whole, squeezed into one square, as with `do_image_splitting=False`.
"""

import json
from functools import cache
from pathlib import Path
from typing import Any

from ovms_py.model_files.text import read_json
from ovms_py.repository.export.architectures.adapter import Adapter, Config, Weights

_NAMES = {
    "model.text_model.": "language_model.model.",
    "lm_head.": "language_model.lm_head.",
    "model.vision_model.": "vision_tower.vision_model.",
    "model.connector.": "multi_modal_projector.1.",
}
_FRAME = ("<fake_token_around_image><global-img>", "<fake_token_around_image>")
_PIXEL_DEFAULTS = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "resample": 1}
_VISION_DEFAULTS = {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}  # where SigLIP's are others


def applies(config: Config) -> bool:
    return config.get("model_type") in ("idefics3", "smolvlm")


def _config(config: Config) -> Config:
    siglip = {"model_type": "siglip_vision_model", "vision_use_head": False}
    return config | {
        "model_type": "llava",
        "architectures": ["LlavaForConditionalGeneration"],
        "vision_config": _VISION_DEFAULTS | config.get("vision_config", {}) | siglip,
        "vision_feature_layer": -1,
        "vision_feature_select_strategy": "full",
        "image_token_index": config.get("image_token_id"),
        "scale_factor": config.get("scale_factor", 2),
    }


def _weights(config: Config, weights: Weights) -> Weights:
    renamed: Weights = {}
    for name, read in weights.items():
        old = next((prefix for prefix in _NAMES if name.startswith(prefix)), "")
        renamed[_NAMES.get(old, "") + name.removeprefix(old)] = read
        if "post_layernorm" in name:  # LLaVA takes the encoder's states from before it
            renamed["multi_modal_projector.0." + name.rpartition(".")[2]] = read
    return renamed


@cache
def _register() -> None:
    """Gives SmolVLM's connector to a LLaVA whose config has a `scale_factor`, in place of its projector."""
    import torch
    from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector
    from transformers.models.llava import modeling_llava

    def projector(config: Any, original: Any = modeling_llava.LlavaMultiModalProjector) -> Any:
        if not hasattr(config, "scale_factor"):
            return original(config)
        norm = torch.nn.LayerNorm(config.vision_config.hidden_size, config.vision_config.layer_norm_eps)
        return torch.nn.Sequential(norm, Idefics3Connector(config))

    modeling_llava.LlavaMultiModalProjector = projector


def _finish(output: Path) -> None:
    config, pixels = read_json(output / "config.json"), read_json(output / "preprocessor_config.json")
    side, patch = config["vision_config"]["image_size"], config["vision_config"]["patch_size"]
    config["image_seq_length"] = (side // patch // config["scale_factor"]) ** 2 + _frame_images(output)
    (output / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
    # openvino-genai stretches each edge to at least the crop's, so from a shortest edge of 0 nothing is cropped.
    sizes = {"size": {"shortest_edge": 0}, "crop_size": {"height": side, "width": side}, "do_center_crop": False}
    scales = {key: pixels.get(key, default) for key, default in _PIXEL_DEFAULTS.items()}
    (output / "preprocessor_config.json").write_text(json.dumps(sizes | scales, indent=2), encoding="utf-8")
    (output / "processor_config.json").unlink(missing_ok=True)


def _frame_images(output: Path) -> int:
    """Makes the encoder also give the tokens around an image, which LLaVA's prompts lack. Returns their number."""
    import numpy
    import openvino
    import tokenizers

    core, path = openvino.Core(), output / "openvino_vision_embeddings_model.xml"
    core.set_property({"ENABLE_MMAP": False})  # the file is about to be replaced
    tokenizer = tokenizers.Tokenizer.from_file(str(output / "tokenizer.json"))
    embed = core.compile_model(
        output / "openvino_text_embeddings_model.xml", "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    before, after = (embed(numpy.array([tokenizer.encode(text, add_special_tokens=False).ids]))[0] for text in _FRAME)
    encoder = core.read_model(path)
    framed = openvino.opset13.concat([before, encoder.get_results()[0].input_value(0), after], 1)
    encoder.get_results()[0].input(0).replace_source_output(framed.output(0))
    encoder.validate_nodes_and_infer_types()
    openvino.save_model(encoder, path, compress_to_fp16=False)
    return len(before[0]) + len(after[0])


ADAPTER = Adapter(applies, _config, _weights, _register, _finish)
