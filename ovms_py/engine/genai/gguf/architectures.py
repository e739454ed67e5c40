"""What a GGUF file's header does not say about its architecture. The rest follows from its keys and its tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

Activation = Literal["silu", "gelu", "exact_gelu", "squared_relu", "clamped_silu"]


@dataclass(frozen=True)
class Architecture:
    positions: Literal["rope", "rope_in_pairs", "learned", "alibi"] = "rope"  # "rope" rotates a head's two halves
    activation: Activation = "silu"
    is_gated: bool = True  # whether the feed-forward network multiplies two projections
    centres_norms: bool = False  # LayerNorm, and not RMSNorm
    ffn_norm: str = "ffn_norm"
    output_norm: str = "output_norm"
    may_be_parallel: bool = False  # a layer without `ffn_norm` feeds its input to both of its parts
    may_skip_parts: bool = False  # a layer may lack attention, or its feed-forward network
    scales_embeddings: bool = False  # by the root of their width
    reads_scales: bool = False  # the header has factors for embeddings, attention, residuals and logits
    window_period: int | None = None  # every nth layer has no sliding window; with 0, all have one
    scales_window_rope: bool = True  # otherwise layers with a window have RoPE as it was first trained
    rope_period: int = 0  # every nth layer has no RoPE
    attention_scale: float | None = None
    layers_of_27b: int = 0  # that size of Gemma scales attention by its width for each head, not by a head's size
    gates_attention: bool = False
    norms_values: bool = False
    norms_shares: bool = True  # whether those of a token's experts add up to 1
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for the settings that its earliest files lack


_LLAMA = Architecture("rope_in_pairs")
_GPT = Architecture(activation="gelu", is_gated=False, centres_norms=True)
_GEMMA = Architecture(activation="gelu", scales_embeddings=True)
_GEMMA2_DEFAULTS = {"attention.sliding_window": 4096, "attn_logit_softcapping": 50, "final_logit_softcapping": 30}
_QWEN35 = Architecture(ffn_norm="post_attention_norm", gates_attention=True)

ARCHITECTURES = {  # by general.architecture
    "bloom": replace(_GPT, positions="alibi"),
    "deci": replace(_LLAMA, may_skip_parts=True),
    "falcon": replace(_GPT, activation="exact_gelu", may_be_parallel=True),
    "gemma": _GEMMA,
    "gemma2": replace(_GEMMA, window_period=2, layers_of_27b=46, defaults=_GEMMA2_DEFAULTS),
    "gemma3": replace(_GEMMA, window_period=6, scales_window_rope=False, layers_of_27b=62),
    "gemma4": replace(_GEMMA, window_period=6, scales_window_rope=False, attention_scale=1, norms_values=True),
    "gpt-oss": Architecture(activation="clamped_silu", ffn_norm="post_attention_norm", window_period=2),
    "gpt2": replace(_GPT, positions="learned"),
    "granite": replace(_LLAMA, reads_scales=True),
    "granitemoe": replace(_LLAMA, reads_scales=True),
    "lfm2": Architecture(output_norm="token_embd_norm", window_period=0),
    "llama": _LLAMA,
    "mamba": Architecture(may_skip_parts=True),
    "minimax-m2": Architecture(),
    "mistral3": _LLAMA,
    "nemotron": replace(_GPT, activation="squared_relu"),
    "phi3": Architecture(window_period=0),
    "qwen2": Architecture(),
    "qwen2moe": Architecture(norms_shares=False),
    "qwen3": Architecture(),
    "qwen35": _QWEN35,
    "qwen35moe": _QWEN35,
    "qwen3moe": Architecture(),
    "smollm3": replace(_LLAMA, rope_period=4),
    "stablelm": Architecture(centres_norms=True, may_be_parallel=True),
    "starcoder2": _GPT,
}
