"""An EAGLE3 draft, which transformers does not know. optimum has a class for it.

optimum loads that class as remote code, and to trust that would let the model's own code run too. So it is registered
among the drafts that optimum loads directly.
"""

from ovms_py.errors import SetupError
from ovms_py.kinds import describes_eagle3
from ovms_py.repository.export.architectures.adapter import Adapter, Config, Weights

_ARCHITECTURE = "LlamaForCausalLMEagle3"
_LAYER = ["hidden_norm", "input_layernorm", "post_attention_layernorm", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
_LAYER += [f"self_attn.{part}_proj" for part in "qkvo"]
# Not the embeddings, for which the engine takes the main model's.
_NEEDED = [f"{part}.weight" for part in ("fc", "norm", "lm_head", *(f"midlayer.{part}" for part in _LAYER))]


def _config(config: Config) -> Config:
    own = {key: value for key, value in config.items() if key != "auto_map"}
    size = config.get("draft_vocab_size") or config.get("vocab_size")
    return own | {"architectures": [_ARCHITECTURE], "tie_word_embeddings": False, "draft_vocab_size": size}


def _weights(config: Config, weights: Weights) -> Weights:
    """No later check would notice one that is left random, as the main model corrects every token of a draft."""
    import torch

    named = {name.removeprefix("model.").replace("layers.0.", "midlayer."): read for name, read in weights.items()}
    if (size := _config(config)["draft_vocab_size"]) == config.get("vocab_size"):
        named.setdefault("d2t", lambda: torch.zeros(size, dtype=torch.long))  # from each draft id to the main model's
    if missing := [name for name in (*_NEEDED, "d2t") if name not in named]:
        raise SetupError(f"The EAGLE3 draft lacks {missing[0]}. Choose one that was saved by EAGLE or AngelSlim.")
    return {f"model.{name}": read for name, read in named.items()}


def _register() -> None:
    from optimum.exporters.openvino import __main__ as exporter
    from optimum.exporters.openvino import model_patcher

    # optimum takes a class of its own modules for a wrapper, and then cannot tell its library.
    class Draft(model_patcher.LlamaEagle3ForCausalLM):  # type: ignore[misc]
        pass

    setattr(model_patcher, _ARCHITECTURE, Draft)
    exporter._NATIVE_DRAFT_MODEL_CLASSES[_ARCHITECTURE] = _ARCHITECTURE
    del exporter._CUSTOM_DRAFT_MODEL_MAP[_ARCHITECTURE]


ADAPTER = Adapter(describes_eagle3, _config, _weights, _register)
