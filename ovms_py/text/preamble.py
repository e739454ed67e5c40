"""The part of a request that the next conversation is likely to share, and how a new worker reads it in idle time."""

import asyncio
import hashlib
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import replace
from itertools import takewhile

from io_processing.conversation import SYSTEM_ROLES, Conversation, Message
from ovms_py.engine.protocol import Generate, Sampling, Tokens
from ovms_py.engine.scheduler import Delivery, Job
from ovms_py.engine.supervisor import Engine
from ovms_py.errors import Overloaded, RequestError
from ovms_py.model_files.folder import ModelFolder
from ovms_py.serving.model import KnownPrompt
from ovms_py.text.request import Request

_QUESTIONS = ("Hello", "1?")  # the prompts for these part where the user's words begin
_CHUNK_SECONDS = 0.3  # for which a request that arrives may have to wait, since a step cannot be interrupted
_MOST_BLOCKS = 8  # in a chunk
# A hybrid's state at the end of a chunk serves one request. Only in a long chunk does the worker keep a checkpoint.
_LAST_HYBRID_CHUNK = 96  # tokens, at least


def remembered(request: Request) -> KnownPrompt | None:
    """Its system prompt and tools, if it has either. Nothing that a user said is kept."""
    if not isinstance(request.prompt, Conversation):
        return None
    return _known(request, list(takewhile(lambda message: message.role in SYSTEM_ROLES, request.prompt.messages)))


def named(request: Request, origin: str) -> KnownPrompt | None:
    """All that comes before its question, since an operator may also want examples or a document read."""
    assert isinstance(request.prompt, Conversation)
    messages = request.prompt.messages
    return _known(request, messages[:-1] if messages[-1].role == "user" else messages, origin)


def _known(request: Request, messages: Sequence[Message], origin: str = "") -> KnownPrompt | None:
    """With only the fields that shape the prompt or the grammar, so that requests that differ in others are one."""
    conversation = request.prompt
    assert isinstance(conversation, Conversation)
    messages = list(takewhile(lambda message: not message.images, messages))
    if not (messages or conversation.tools):
        return None
    variables = {name: it for name, it in conversation.template_variables.items() if name != "add_generation_prompt"}
    preamble = Request(
        Conversation(messages, conversation.tools, variables),
        Sampling(max_tokens=1, temperature=0, repetition_penalty=1, cache_salt=request.sampling.cache_salt),
        tool_choice=request.tool_choice,
        parallel_tool_calls=request.parallel_tool_calls,
        response_format=request.response_format,
        min_tool_call_probability=0,
    )
    text = repr(preamble)
    return KnownPrompt(preamble, hashlib.sha256(text.encode()).digest(), len(text), origin)


async def read(
    preamble: Request, plan: Callable[[Request], Awaitable[Generate]], engine: Engine, folder: ModelFolder
) -> AsyncGenerator[bool, None]:
    """Prefill it in short chunks, and yield before each. The prefix cache carries it from one to the next."""
    conversation = preamble.prompt
    assert isinstance(conversation, Conversation)
    asked = (replace(conversation, messages=[*conversation.messages, Message("user", text)]) for text in _QUESTIONS)
    task, other = [await plan(replace(preamble, prompt=each)) for each in asked]
    length = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(task.prompt, other.prompt, strict=False)))
    last_chunk = _LAST_HYBRID_CHUNK if await asyncio.to_thread(lambda: folder.graph.is_hybrid) else 1
    scheduler = engine.scheduler
    done, blocks, block = 0, 1, scheduler.limits.block_tokens
    while done < length:
        yield True
        # It takes only room that was never filled, so it evicts nothing, and leaves half of the cache to requests.
        room, filled = scheduler.limits.cache_tokens or 0, scheduler.cached_so_far
        if filled + length - done > room or (not done and filled > room // 2):
            raise Overloaded("The KV cache has no room to spare.", code="no_room_in_cache")
        end, started = done + blocks * block, time.monotonic()
        end = end if end + last_chunk <= length else length
        # The last chunk also has the worker compile the grammar.
        chunk = Generate(task.prompt[:end], 1, 0, task.sampling, task.grammar if end == length else None)
        if output := await _in_background(chunk, engine):
            if (computed := end - output.cached) >= block:
                fitting = computed * _CHUNK_SECONDS / max(time.monotonic() - started, 1e-3)
                blocks = max(1, min(int(fitting) // block, _MOST_BLOCKS))
            done = end


async def _in_background(task: Generate, engine: Engine) -> Tokens | None:
    """None if a request took its place."""
    outputs: asyncio.Queue[Delivery] = asyncio.Queue()
    scheduler, job = engine.available(), Job(task, outputs.put_nowait)
    scheduler.run_in_background(job)
    try:
        output = await outputs.get()
    finally:
        scheduler.cancel(job)
    if isinstance(output, Overloaded):
        return None
    if isinstance(output, RequestError):
        raise output
    assert isinstance(output, Tokens)
    return output
