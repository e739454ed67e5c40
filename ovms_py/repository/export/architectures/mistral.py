"""Devstral 2, Ministral 3 and Mistral Small 3.1 and 3.2. Of one with a vision tower, only the text is exported."""

from functools import cache
from typing import Any

from ovms_py.repository.export.architectures.adapter import Adapter, Config, Weights

_SHARED_KEYS = ("dtype", "torch_dtype", "quantization_config", "transformers_version")
_HEAD, _EMBEDDINGS = "lm_head.weight", "model.embed_tokens.weight"


def _has_vision_tower(config: Config) -> bool:
    return config.get("model_type") == "mistral3" and isinstance(config.get("text_config"), dict)


def _config(config: Config) -> Config:
    """The outer tie_word_embeddings is left out: transformers sets it even for models with a head of their own."""
    text: Config = {"model_type": "mistral"} | config["text_config"]
    shared = {key: config[key] for key in _SHARED_KEYS if config.get(key)}
    return text | shared | {"architectures": [f"{text['model_type'].capitalize()}ForCausalLM"]}


def _weights(config: Config, weights: Weights) -> Weights:
    """The published prefix is `language_model.model.`, and transformers also saves `model.language_model.`."""
    text: Weights = {}
    for name, read in weights.items():
        _, is_language, rest = name.rpartition("language_model.")
        if rest.startswith("lm_head."):
            text[rest] = read
        elif is_language and not rest.startswith(("vision_tower.", "multi_modal_projector.")):
            text["model." + rest.removeprefix("model.")] = read
    only_outer_ties = config.get("tie_word_embeddings", True) and not config["text_config"].get("tie_word_embeddings")
    if only_outer_ties and _EMBEDDINGS in text:
        text.setdefault(_HEAD, text[_EMBEDDINGS])
    return text


@cache
def _count_in_integers() -> None:
    """Ministral 3 and Devstral 2 scale their queries by how many original contexts a position is past.

    transformers counts those in floats. A GPU computes in float16, which ends at 65,504: a quarter of their context.
    """
    from transformers.models.ministral3 import modeling_ministral3

    original = modeling_ministral3.get_llama_4_attn_scale

    def scale(positions: Any, beta: float, context: int) -> Any:
        return original(positions.div(context, rounding_mode="trunc"), beta, 1)

    modeling_ministral3.get_llama_4_attn_scale = scale


LANGUAGE_MODEL = Adapter(_has_vision_tower, _config, _weights)
INTEGER_POSITIONS = Adapter(lambda config: config.get("model_type") == "ministral3", dict, register=_count_in_integers)
