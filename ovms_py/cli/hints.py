"""What someone meant by a word that is not a flag: often it is one in vLLM, llama.cpp or Ollama."""

import difflib
from collections.abc import Iterable

_ELSEWHERE = {
    "rest_bind_address": "host hostname bind listen address",
    "rest_port": "http_port",
    "source_model or --model_path": "m model serve run",
    "source_model": "hf_repo hf_model model_id",
    "gguf_filename": "hf_file",
    "model_name": "a alias served_model_name",
    "model_repository_path": "download_dir models_dir",
    "max_context": "c ctx ctx_size context context_length context_size max_model_len max_seq_len n_ctx num_ctx",
    "target_device": "device dev gpu ngl gpu_layers n_gpu_layers main_gpu",
    "max_num_seqs": "np parallel max_running_requests",
    "max_num_batched_tokens": "b ub ubatch_size chunked_prefill_size",
    "cache_size": "gpu_memory_utilization kv_cache_memory_bytes mem_fraction_static",
    "kv_cache_precision": "ctk ctv cache_type_k cache_type_v kv_cache_dtype",
    "weight-format": "q quantization quantize dtype",
    "tool_parser": "tool_call_parser",
    "reasoning_parser": "reasoning_format",
    "chat_template": "chat_template_file",
    "draft_source_model": "md model_draft speculative_config speculative_model",
    "text_only": "no_mmproj language_model_only",
    "task": "embedding embeddings rerank reranking runner",
    "api_key_file": "api_key",
    "tls_certificate": "ssl_certfile ssl_cert_file certfile tls_cert cert",
    "tls_key": "ssl_keyfile ssl_key_file keyfile",
    "idle_unload_seconds": "keep_alive keepalive sleep_idle_seconds",
    "max_loaded_models": "models_max",
    "metrics_enable": "metrics enable_metrics",
    "log_path": "log_file",
    "log_level": "v verbose debug",
    "list_models": "list ls",
    "update_model": "update upgrade",
    "delete_model": "rm delete",
    "inspect_model": "show",
    "status": "ps",
    "unload": "stop",
}
_ADVICE = {
    "A LoRA adapter is merged into its base when it is pulled: give it as --source_model.": (
        "lora lora_modules lora_path lora_paths lora_scaled enable_lora"
    ),
    "Pin it in the name: --source_model ORG/NAME@REVISION.": "revision",
    "Leave it out: tool calls and the model's own template are always on.": "jinja enable_auto_tool_choice",
    "Set it in each request, or in the model's generation_config.json.": "temp temperature top_k top_p min_p",
    """Use --plugin_config '{"INFERENCE_NUM_THREADS": 8}'.""": "t threads",
}
_HINTS = {word: f"Did you mean --{flag}?" for flag, words in _ELSEWHERE.items() for word in words.split()} | {
    word: advice for advice, words in _ADVICE.items() for word in words.split()
}


def hint(word: str, flags: Iterable[str]) -> str:
    name = word.lstrip("-").replace("-", "_").lower()
    if name in _HINTS:
        return _HINTS[name]
    known = list(flags)
    close = difflib.get_close_matches(name, known, n=1, cutoff=0.75)
    close = close or [flag for flag in known if len(name) > 3 and name in flag]
    return f"Did you mean --{close[0]}?" if close else "--help lists the flags."
