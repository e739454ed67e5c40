"""The NPU's pipeline: the sizes that it is compiled for, and a record of its prefix cache, which tells nothing itself.

The pipeline reads a prompt in chunks of one size, and pads the last. Its plugin keeps the keys and values of each full
chunk as a block, under a hash of the prompt up to there. A reply's tokens are not kept.
"""

import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from ovms_py.engine.genai.batching.prefix_index import prefix_hashes
from ovms_py.engine.genai.guards.at_load import Decision, first_that_applies
from ovms_py.engine.protocol import Generate, Load
from ovms_py.errors import SetupError
from ovms_py.memory import GIGABYTE, host_memory
from ovms_py.settings import NPU_CACHING, NPU_PROMPT

_CHUNK = "NPUW_LLM_PREFILL_CHUNK_SIZE"
_BLOCK, _BLOCKS = "NPUW_LLM_PREFIX_CACHING_BLOCK_SIZE", "NPUW_LLM_PREFIX_CACHING_MAX_NUM_BLOCKS"
_TURNED_OFF = f"plugin_config turns {NPU_CACHING} off"

_CHUNK_TOKENS, _PLUGIN_CHUNK_TOKENS = 256, 1024  # a short turn costs a whole chunk
_REPLY_TOKENS = 1024  # beyond the longest prompt
_ALIGNMENT = 64  # the plugin rounds both lengths up to this
_VALUE_BYTES = 2
_PROMPTS = 4  # of full length, that the prefix cache holds, memory allowing
# Of all the memory, since a size that followed the free memory would have each load compile anew.
_SHARE_OF_MEMORY = 1 / 8


@dataclass(frozen=True)
class CacheShape:
    block: int  # tokens, as many as in a chunk
    blocks: int
    most_restored: int  # in tokens: one chunk less than the longest prompt


@dataclass(frozen=True)
class NpuPlan:
    properties: Mapping[str, Any]
    max_prompt: int
    max_total: int
    kv_bytes: int  # for the running request, and in the prefix cache
    cache: CacheShape | None
    decisions: tuple[Decision, ...]
    # With the plugin's own chunks, in case the compiler fails on ours. For the 3720 it does, given three KV heads.
    fallback: "NpuPlan | None"


def plan_npu(load: Load, given: Mapping[str, Any], *, takes_images: bool, speculates: bool) -> NpuPlan:
    """`given` are the user's properties. Raises SetupError."""
    context, rope_switch = load.context_length or math.inf, _rope_switch(load)
    prompt = int(min(_count(given, "MAX_PROMPT_LEN", 0) or min(NPU_PROMPT, rope_switch), context))
    reply = _count(given, "MIN_RESPONSE_LEN", int(max(_ALIGNMENT, min(_REPLY_TOKENS, context - prompt))))
    lengths = f"{prompt} tokens for a prompt, and {reply} more with its reply"
    decisions = [Decision("Lengths", lengths, "an NPU compiles for fixed ones, which --max_prompt_len sets")]
    chunk = _count(given, _CHUNK, _CHUNK_TOKENS)
    if whole := first_that_applies({
        f"LongRoPE changes the whole of a prompt of over {rope_switch} tokens": prompt > rope_switch,
        "the tokens of an image attend to later ones": takes_images and _looks_ahead(load),
        "the engine's mask of Qwen3-VL's images cannot be cut": takes_images and _has_deepstack(load),
        "PREFILL_HINT is STATIC": given.get("PREFILL_HINT", given.get("NPUW_LLM_PREFILL_HINT")) == "STATIC",
        "a chunk is no shorter than the longest prompt": not 0 < chunk < prompt,
    }):  # fmt: skip
        chunk = 0
    properties = {**given, "MAX_PROMPT_LEN": prompt, "MIN_RESPONSE_LEN": reply, _CHUNK: chunk, NPU_CACHING: False}
    # The plugin's own choice compiles a graph for each chunk of the longest prompt, and failed to for the 3720.
    properties.setdefault("NPUW_LLM_PREFILL_ATTENTION_HINT", "STATIC")
    token_bytes = _VALUE_BYTES * sum(heads.count * heads.size for heads in load.folder.graph.heads)
    cache = None
    if obstacle := first_that_applies({
        "enable_prefix_caching is false": not load.settings.scheduler.enable_prefix_caching,
        _TURNED_OFF: str(given.get(NPU_CACHING)).upper() in ("FALSE", "NO", "0"),
        f"it needs a prompt to be read in chunks, and {whole}": bool(whole),
        "it would not restore the recurrent state": load.folder.graph.is_hybrid,
        "a draft model is set": speculates,
    }):  # fmt: skip
        decisions.append(Decision("Prefix cache", "without prefix caching", obstacle, obstacle == _TURNED_OFF))
    else:
        blocks, bound = _blocks(load, given, prompt / chunk, token_bytes * chunk)
        step = max(chunk, _ALIGNMENT)
        cache = CacheShape(chunk, max(1, blocks), most_restored=math.ceil(prompt / step) * step - chunk)
        # Smaller blocks would gain nothing, as only whole chunks are restored.
        properties |= {NPU_CACHING: True, _BLOCK: cache.block, _BLOCKS: cache.blocks}
        decisions.append(Decision("Prefix cache", f"{cache.blocks * cache.block} tokens", bound))
    tokens = prompt + reply + (cache.blocks * cache.block if cache else 0)
    fallback = None
    if chunk and _CHUNK not in given:
        usual = {**given, _CHUNK: _PLUGIN_CHUNK_TOKENS}
        fallback = plan_npu(load, usual, takes_images=takes_images, speculates=speculates)
    return NpuPlan(properties, prompt, prompt + reply, tokens * token_bytes, cache, tuple(decisions), fallback)


def _count(given: Mapping[str, Any], name: str, default: int) -> int:
    if not (value := str(given.get(name, default))).isdecimal():
        raise SetupError(f"{name} in plugin_config must be a whole number, not {value}.")
    return int(value)


def _rope_switch(load: Load) -> float:
    """LongRoPE rotates every token of a longer prompt than this differently. The plugin would see only one chunk."""
    config = load.folder.text_config
    rope = config.get("rope_parameters") or config.get("rope_scaling")
    if not (isinstance(rope, dict) and "long_factor" in rope):
        return math.inf
    return int((rope | config).get("original_max_position_embeddings") or 0) or math.inf


def _looks_ahead(load: Load) -> bool:
    config = load.folder.text_config
    return load.folder.config.get("model_type") == "gemma3" or bool(config.get("use_bidirectional_attention"))


def _has_deepstack(load: Load) -> bool:
    return bool(load.folder.config.get("vision_config", {}).get("deepstack_visual_indexes"))


def _blocks(load: Load, given: Mapping[str, Any], in_prompt: float, block_bytes: int) -> tuple[int, str]:
    """How many the cache holds, and why no more."""
    if _BLOCKS in given:
        return _count(given, _BLOCKS, 0), f"{_BLOCKS} sets it"
    if gigabytes := load.settings.scheduler.cache_size:
        return int(gigabytes * GIGABYTE / block_bytes), "--cache_size sets it"
    share = round(host_memory().total / GIGABYTE) * GIGABYTE * _SHARE_OF_MEMORY
    return min(
        (int(_PROMPTS * in_prompt), f"that is {_PROMPTS} prompts"),
        (int(share / block_bytes), "that is its share of the memory"),
    )


class CacheRecord:
    """The blocks that the plugin holds, by their hashes.

    The plugin evicts in order of last use. A block may be evicted if none follows it, and also once it has been
    restored, so that a prompt can lose its own first block while it is being read, and with it all the others.
    """

    def __init__(self, shape: CacheShape) -> None:
        self.shape = shape
        self._parents: dict[int, int | None] = {}
        self._children: dict[int, set[int]] = {}
        self._evictable: OrderedDict[int, None] = OrderedDict()  # the next to go is first

    def _blocks_of(self, task: Generate) -> list[int]:
        tokens = list(task.prompt)
        for image in task.images:  # the plugin hashes their embeddings
            tokens[image.start] = hash(image.digest)
        return prefix_hashes(tokens)[self.shape.block - 1 :: self.shape.block]

    def restored(self, task: Generate) -> int:
        """In tokens. The last one is always computed, for its logits."""
        block = self.shape.block
        return block * min(self._held(self._blocks_of(task)), (len(task.prompt) - 1) // block)

    def safe_length(self, task: Generate) -> int | None:
        """How much of the prompt can be read at once, if all of it would evict its own start."""
        blocks = self._blocks_of(task)
        held = self._held(blocks)
        room = self.shape.blocks - len(self._parents) + len(self._evictable.keys() - blocks[:held])
        return (held + room) * self.shape.block if held and 0 < room < len(blocks) - held else None

    def add(self, task: Generate) -> None:
        """The plugin has read its prompt."""
        blocks, restored = self._blocks_of(task), self.restored(task) // self.shape.block
        for block in blocks[: self._held(blocks)]:
            self._offer(block)
        for at in range(restored, len(blocks)):
            self._store(blocks[at], blocks[at - 1] if at else None)

    def _held(self, blocks: Sequence[int]) -> int:
        within_reach = blocks[: self.shape.most_restored // self.shape.block]
        return sum(1 for _ in takewhile(self._parents.__contains__, within_reach))

    def _store(self, block: int, parent: int | None) -> None:
        if block in self._parents:
            self._offer(block)
            return
        if parent is not None:
            if parent not in self._parents:
                return
            self._children[parent].add(block)
            self._evictable.pop(parent, None)
        if len(self._parents) >= self.shape.blocks:
            if not self._evictable:
                self._unlink(block, parent)
                return
            evicted, _ = self._evictable.popitem(last=False)
            del self._children[evicted]
            self._unlink(evicted, self._parents.pop(evicted))
        self._parents[block], self._children[block] = parent, set()
        self._offer(block)

    def _unlink(self, block: int, parent: int | None) -> None:
        if parent in self._parents:
            self._children[parent].discard(block)
            if not self._children[parent]:
                self._offer(parent)

    def _offer(self, block: int) -> None:
        self._evictable[block] = None
        self._evictable.move_to_end(block)
