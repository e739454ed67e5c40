"""The config.json of a tiny model of each real architecture."""

from typing import Any

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
SPECIAL_IDS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
DECODER = {"num_key_value_heads": 2, "tie_word_embeddings": False}

_EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
_ROUTER: dict[str, Any] = _EXPERTS | {"n_routed_experts": 8, "n_shared_experts": 1, "n_group": 1, "topk_group": 1}
_ROUTER |= {"norm_topk_prob": True}

_LINEAR: dict[str, Any] = {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
_LINEAR |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_LINEAR |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}

_GRANITE = {"num_local_experts": 0, "shared_intermediate_size": 96, "attention_multiplier": 0.25}
_GRANITE |= {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_chunk_size": 16}

# The keys are those that NVIDIA publishes. As there, neither kind of head divides the hidden size among themselves.
_NEMOTRON = {
    "architectures": ["NemotronHForCausalLM"],
    "auto_map": {
        "AutoConfig": "configuration_nemotron_h.NemotronHConfig",
        "AutoModelForCausalLM": "modeling_nemotron_h.NemotronHForCausalLM",
    },
    "head_dim": 32,
    "mamba_num_heads": 16,
    "mamba_head_dim": 10,
    "n_groups": 8,
    "ssm_state_size": 16,
    "conv_kernel": 4,
    "chunk_size": 16,
    "expand": 2,
    "mamba_hidden_act": "silu",
    "mlp_hidden_act": "relu2",
    "layer_norm_epsilon": 1e-5,
    "sliding_window": None,
    "time_step_min": 0.1,  # not 0.001, so that it shows if this is taken for a bound
    "time_step_max": 0.5,
    "time_step_limit": [0.0, float("inf")],
}
_NANO_V2 = {"hybrid_override_pattern": "M-M*-", "num_hidden_layers": 5, "mamba_num_groups": 8, "mamba_state_dim": 16}
_NEMOTRON_3 = _ROUTER | {"hybrid_override_pattern": "MEM*E", "num_hidden_layers": 5, "routed_scaling_factor": 2.5}
_NEMOTRON_3 |= {"moe_shared_expert_intermediate_size": 64, "rope_theta": 10000, "partial_rotary_factor": 1.0}

_GLM = _ROUTER | {"num_hidden_layers": 3, "first_k_dense_replace": 1, "num_nextn_predict_layers": 1}
_GLM |= {"rope_theta": 1_000_000, "rope_scaling": None}
_GLM_4_5 = {"head_dim": 32, "partial_rotary_factor": 0.5, "attention_bias": True, "use_qk_norm": True}
_GLM_FLASH = {"q_lora_rank": 48, "kv_lora_rank": 32, "qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "v_head_dim": 32}
_GLM_FLASH |= {"num_key_value_heads": 4}


def _config(model_type: str, *parts: dict[str, Any], **settings: Any) -> dict[str, Any]:
    merged = {key: value for part in (SIZES, SPECIAL_IDS, DECODER, *parts) for key, value in part.items()}
    return {"model_type": model_type} | merged | settings


CONFIGS = {
    "llama": _config("llama"),
    "qwen2.5": _config("qwen2"),
    "qwen3": _config("qwen3", head_dim=16),
    "qwen3-moe": _config("qwen3_moe", _EXPERTS, head_dim=16, num_experts=4),
    "qwen3-next": _config(
        "qwen3_next", _EXPERTS, _LINEAR, num_experts=4, shared_expert_intermediate_size=32, rope_theta=10_000_000
    ),
    "qwen3.5-text": _config("qwen3_5_text", _LINEAR),
    "qwen3.5-moe-text": _config(
        "qwen3_5_moe_text", _EXPERTS, _LINEAR, num_experts=4, shared_expert_intermediate_size=32
    ),
    "devstral-2": _config("ministral3", head_dim=16),
    "nemotron-nano-v2": _config("nemotron_h", _NEMOTRON, _NANO_V2),
    "nemotron-3": _config("nemotron_h", _NEMOTRON, _NEMOTRON_3),
    "granite-4": _config("granitemoehybrid", _GRANITE, layer_types=["attention"] * 2, position_embedding_type="rope"),
    "granite-4-h": _config("granitemoehybrid", _GRANITE, layer_types=["mamba", "attention"]),
    "phi-4-mini": _config("phi3"),
    "gpt-oss": _config("gpt_oss", head_dim=16, num_local_experts=4, num_experts_per_tok=2),
    "lfm2": _config("lfm2", layer_types=["conv", "full_attention"]),
    "glm-4.5": _config("glm4_moe", _GLM, _GLM_4_5, routed_scaling_factor=2.5),
    "glm-4.7-flash": _config("glm4_moe_lite", _GLM, _GLM_FLASH, routed_scaling_factor=1.8),
}
