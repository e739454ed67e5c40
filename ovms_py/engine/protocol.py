"""Everything that crosses the pipe between the server and a worker."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy
from numpy.typing import NDArray

from ovms_py.memory import MemoryShare, host_memory
from ovms_py.model_files.folder import ModelFolder
from ovms_py.model_files.preprocessing.tiling import Tiling
from ovms_py.settings import ModelSettings

Speculation = Literal["draft", "lookup"] | None  # by the engine: with a draft model, or by prompt lookup
Outline = Sequence[Sequence[int]]  # of one call: the runs of tokens between its values
TopLogprobs = Sequence[tuple[int, float]]  # the likeliest tokens at one position, each with its own; the best first
Samples = NDArray[numpy.float32]  # of mono audio

SAMPLE_RATE = 16_000  # of audio to transcribe
FRAME = 512  # samples, for which the voice detector gives one probability
BATCH = 16  # the most texts in an Embed or a Rerank, which bounds the memory that one takes


@dataclass(frozen=True)
class Load:
    """The first message to a worker."""

    settings: ModelSettings
    folder: ModelFolder
    draft: ModelFolder | None
    context_length: int | None
    memory: MemoryShare
    device_fault: str | None = None  # why an earlier worker could not use the default GPU

    @classmethod
    def alone(cls, settings: ModelSettings, context_length: int | None = None) -> "Load":
        """Outside a server, where all the memory that is free is this model's."""
        draft = ModelFolder(settings.draft.path) if settings.draft else None
        return cls(settings, ModelFolder(settings.path), draft, context_length, MemoryShare(host_memory().free))


@dataclass(frozen=True)
class Sampling:
    """`None` takes the model's own default, then the server's."""

    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None  # -1 means all
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    ignore_eos: bool = False
    stop_token_ids: Sequence[int] = ()
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: bool = False  # of each chosen token: the model's own, before any bias, penalty, grammar or temperature
    top_logprobs: int = 0  # with `logprobs`, also of so many of the likeliest tokens
    prompt_logprobs: bool = False  # with `logprobs`, also for the prompt
    best_of: int = 1  # above 1, the beam width
    length_penalty: float = 1.0
    num_assistant_tokens: int | None = None
    assistant_confidence_threshold: float | None = None
    max_ngram_size: int | None = None
    cache_salt: str = ""  # requests share cached prefixes only if their salts are equal

    @property
    def penalises_repetition(self) -> bool:
        return self.repetition_penalty not in (None, 1)

    @property
    def penalises_reply(self) -> bool:
        """These two penalties count the reply's tokens alone, so a restart with a longer prompt would lose them."""
        return bool(self.frequency_penalty or self.presence_penalty)

    @property
    def has_penalty(self) -> bool:
        return self.penalises_repetition or self.penalises_reply

    @property
    def reply_needs_logits(self) -> bool:
        return bool(self.logit_bias or (self.logprobs and self.top_logprobs))


@dataclass(frozen=True)
class PromptImage:
    start: int  # of its tokens in the prompt, with the two that frame it
    end: int
    width: int
    height: int
    rgb: bytes = field(repr=False)
    digest: bytes
    tiling: Tiling | None = None  # if it is read tile by tile
    overview: bytes = field(default=b"", repr=False)  # its pixels, if the tiling has one
    embeddings: bytes | None = field(default=None, repr=False)  # once the worker has encoded it


@dataclass(frozen=True)
class Generate:
    """The worker takes every value as final, and `sampling.stop_token_ids` as all that ends the reply."""

    prompt: Sequence[int]
    max_tokens: int
    seed: int
    sampling: Sampling
    grammar: str | None = None
    choices: int = 1  # more than one only in a beam search
    images: Sequence[PromptImage] = ()
    # Sources of draft tokens, which only make it faster.
    outlines: Sequence[Outline] = ()
    likely_values: Sequence[Sequence[int]] = ()

    @property
    def grows_cache_by(self) -> int:
        """The tokens for each beam that the engine makes room for in a cache that grows, whatever prefix is shared."""
        return len(self.prompt) + min(len(self.prompt), self.max_tokens)

    def continued(self, written: Sequence[int]) -> "Generate":
        """What is left of this task once it has written these."""
        done, sampling = len(written), self.sampling
        scores_prompt = sampling.prompt_logprobs and not done  # those scores came with the first token
        return replace(
            self,
            prompt=[*self.prompt, *written],
            max_tokens=self.max_tokens - done,
            seed=self.seed + done,
            sampling=replace(sampling, min_tokens=max(0, sampling.min_tokens - done), prompt_logprobs=scores_prompt),
        )


@dataclass(frozen=True)
class Embed:
    ids: Sequence[Sequence[int]]  # of each text
    unpooled: int = 0  # tokens at the start of each that are left out of its pooling


@dataclass(frozen=True)
class Rerank:
    ids: Sequence[Sequence[int]]  # of the query with each document
    token_types: Sequence[Sequence[int]]


@dataclass(frozen=True)
class Speak:
    """One phrase, in plain words."""

    text: str = field(repr=False)
    voice: bytes | None = field(repr=False)  # the speaker embedding, as float32; None is the model's own
    language: str = "en-us"
    speed: float = 1.0  # only Kokoro has one


@dataclass(frozen=True)
class DetectVoice:
    samples: Samples = field(repr=False)


@dataclass(frozen=True)
class Transcribe:
    """One window, of up to 30 seconds."""

    samples: Samples = field(repr=False)
    language: str | None  # a code that the model knows; None detects it
    translates: bool = False
    prompt: str = field(default="", repr=False)
    temperature: float = 0.0
    max_tokens: int | None = None  # None allows what could be said in the time
    aligns: bool = False  # whether to tell each word's times
    streams: bool = False  # whether to send PartialText
    names_sounds: bool = False  # whether it may write such as "(music)"
    is_parallel: bool = False  # whether it is to share the cores with other windows; it then cannot stream


Task = Generate | Embed | Rerank | Speak | DetectVoice | Transcribe


@dataclass(frozen=True)
class Start:
    job: int
    task: Task


@dataclass(frozen=True)
class Cancel:
    job: int


@dataclass(frozen=True, slots=True)
class Tokens:
    ids: Sequence[int]
    logprobs: Sequence[float] = ()
    finish: Literal["stop", "length"] | None = None
    choice: int = 0
    cached: int = 0  # tokens of the prompt that were in the prefix cache
    top_logprobs: Sequence[TopLogprobs] = ()
    # For each token of the prompt but the first. They come with the job's first output.
    prompt_logprobs: Sequence[tuple[float, TopLogprobs]] = ()


@dataclass(frozen=True)
class Scores:
    """One row for each text: its embedding, or its relevance alone."""

    rows: Sequence[Sequence[float]]


@dataclass(frozen=True)
class Sound:
    samples: bytes = field(repr=False)  # mono float32, at the model's own rate


@dataclass(frozen=True)
class VoiceActivity:
    probabilities: Samples = field(repr=False)  # of speech, in each frame


@dataclass(frozen=True, slots=True)
class PartialText:
    """The next characters of what a job hears. More outputs follow."""

    text: str = field(repr=False)


@dataclass(frozen=True)
class AlignedWord:
    text: str = field(repr=False)  # with the space before it
    tokens: Sequence[int] = field(repr=False)
    start: float  # in seconds of its window
    end: float


@dataclass(frozen=True)
class Heard:
    text: str = field(repr=False)  # all of it
    tokens: int
    language: str
    is_whole: bool  # whether the model ended it by itself
    words: Sequence[AlignedWord] = ()


@dataclass(frozen=True)
class Failure:
    """This job failed, and the pipeline is unharmed."""

    message: str


Output = Tokens | Scores | Sound | VoiceActivity | PartialText | Heard | Failure


@dataclass(frozen=True)
class Step:
    """What one step gave each job. An idle worker sends empty steps, to show that it is alive."""

    outputs: Sequence[tuple[int, Output]] = ()
    cache_use: float = 0.0


@dataclass(frozen=True)
class Limits:
    """A worker's message once its model has answered: what the back end can take."""

    device: str
    backend: Literal["batching", "stateful", "scoring", "speech"]
    max_running: int = 1
    max_beams: int = 1
    vocabulary_size: int | None = None  # of the weights, which can be below the tokenizer's
    cache_tokens: int | None = None  # shared by all running jobs
    cache_bytes: int = 0
    cache_grows: bool = False  # up to that size, as jobs need it
    block_tokens: int = 32  # of the KV cache, which each sequence takes in whole blocks
    caches_prefixes: bool = False  # and keeps those of several prompts at once
    gpu_bytes: int = 0  # all the memory of the discrete GPU that it runs on, if it does
    agreement: str | None = None  # of a GPU or an NPU with the CPU, as the check at load measured it
    max_kv_per_reply: int | None = None  # with cache eviction, the most that one reply adds to the cache
    min_prompt: int = 1
    max_prompt: int | None = None
    max_prompt_flag: str = ""  # what raises max_prompt
    max_total: int | None = None  # a reply is cut where it and its prompt reach this
    speculation: Speculation = None
    max_speculated: int = 32  # draft tokens a step; the scheduler's slack has room for these
    # Why one request cannot have all of these features. The first of them is the one to blame.
    conflicts: Mapping[tuple[str, ...], str] = field(default_factory=dict)
    greedy: Literal["on request", "guided", "always"] = "on request"  # which replies cannot be sampled


@dataclass(frozen=True)
class Trying:
    """A worker is about to load on a GPU that nobody named. If that fails in any way, a new worker takes the CPU."""

    device: str


@dataclass(frozen=True)
class LoadFailure:
    message: str
