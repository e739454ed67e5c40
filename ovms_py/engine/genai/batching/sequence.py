"""A sequence in the engine, from its admission to its last token."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from openvino_genai import GenerationStatus
from openvino_genai.py_openvino_genai import GenerationHandle

from ovms_py.engine.genai import configs
from ovms_py.engine.genai.batching.logits import PromptScores, ReplyLogits
from ovms_py.engine.genai.batching.negative_ids import SALTED_TOKENS
from ovms_py.engine.genai.batching.prefix_index import prefix_hashes, prompt_hashes
from ovms_py.engine.protocol import Failure, Generate, Sampling, Tokens, TopLogprobs


@dataclass(eq=False)
class Sequence:
    """A job's reply, or a prefill that runs on the way to it.

    The engine may be asked for a reply in several parts, each with the reply so far as the end of its prompt.
    """

    job: int
    request: Generate | None  # as the server sent it; None for a prefill, whose tokens are thrown away
    task: Generate  # what the engine is asked now
    width: int = 1  # the most tokens that it adds to a decoding step
    cached: int | None = None  # tokens of the prompt that the cache held when the job began

    reply: list[int] = field(default_factory=list)
    written: int = 0  # how many of those tokens are the answer to `task`
    hashes: list[int] = field(init=False)  # a prefix hash for each token of the task's prompt, and of that answer
    inherited_ends: set[int] = field(default_factory=set)  # of earlier sequences, whose partial block it may hold
    prefilled: int = 0  # tokens of the prompt that its chunks have put in the cache
    prefill_steps: int = 0  # at most so many are left; for a beam search, which shows no token until it ends
    reserves: int = 0  # blocks by which the engine is to grow its cache, if that is all that this sequence is for

    logits: ReplyLogits | None = field(init=False)
    prompt_scores: PromptScores | None = None  # which this prefill adds to
    echoes: bool = False  # whether the engine computes logits for each token of its prompt
    prompt_logprobs: list[tuple[float, TopLogprobs]] = field(default_factory=list)  # until they are reported
    has_shown_prompt: bool = False  # whether the logits hook has seen its prefill end
    has_lost_logits: bool = False

    handle: GenerationHandle = field(init=False)  # once it runs
    is_cancelled: bool = False
    is_indexed: bool = False  # whether the prefix index has its prompt
    _unreported: int = 0  # tokens at the end of the reply
    _logprobs: list[float] = field(default_factory=list)  # of those
    _top_logprobs: list[TopLogprobs] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.hashes = prompt_hashes(self.task)
        self.logits = ReplyLogits(self.task.sampling) if self.task.sampling.reply_needs_logits else None

    @property
    def needs_logits(self) -> bool:
        return bool(self.logits or self.prompt_scores)

    @property
    def is_beam_search(self) -> bool:
        return self.task.sampling.best_of > 1

    @property
    def is_prefilling(self) -> bool:
        return self.prefill_steps > 0 if self.is_beam_search else not self.written

    @property
    def is_running(self) -> bool:
        return bool(self.handle.get_status() == GenerationStatus.RUNNING)

    @property
    def is_decoding(self) -> bool:
        return self.written > 0 and self.is_running

    @property
    def computed(self) -> int:
        """How many tokens have their keys and values in the cache: all but the last one written."""
        return len(self.task.prompt) + max(0, self.written - 1)

    @property
    def rest(self) -> Generate | None:
        """What is left of the request after a task that asked for only a part of it."""
        if not (self.request and self.written and len(self.reply) < self.request.max_tokens):
            return None
        is_cut = self.written >= self.task.max_tokens and self.reply[-1] not in self.task.sampling.stop_token_ids
        return self.request.continued(self.reply) if is_cut else None

    def prefill_of(self, prompt: list[int]) -> "Sequence":
        """A sequence of the same job that only puts `prompt` in the cache, and scores it if this one would."""
        images = [image for image in self.task.images if image.end <= len(prompt)]
        task = Generate(prompt, 1, 0, Sampling(), images=images)
        return Sequence(self.job, None, task, prompt_scores=self.prompt_scores, echoes=self.echoes)

    def restart(self, task: Generate) -> None:
        """Take a new task. Of its prompt and the present one, one begins with the other."""
        shared = min(len(self.task.prompt), len(task.prompt))
        self.hashes = self.hashes[:shared] + prefix_hashes(task.prompt[shared:], self.hashes[shared - 1])
        self.task, self.written = task, 0

    def collect(self) -> None:
        """Take the tokens that the engine has written since the last call. Beams are read when they end."""
        while not self.is_beam_search and self.handle.can_read():
            for output in self.handle.read().values():
                first = -1 if self.echoes else 0  # the prompt comes before it
                ids, logprobs = output.generated_ids[first:], output.generated_log_probs[first:]
                self.add_written(ids, self._own_logprobs(self.logits, ids, logprobs) if self.logits else logprobs)

    def _own_logprobs(self, logits: ReplyLogits, ids: list[int], engines: list[float]) -> list[float]:
        scores = list(filter(None, map(logits.score, ids, engines)))
        self.has_lost_logits |= len(scores) < len(ids)
        self._top_logprobs += (top for _, top in scores if top)
        return [logprob for logprob, _ in scores]

    def add_written(self, ids: list[int], logprobs: list[float]) -> None:
        self.hashes += prefix_hashes(ids, self.hashes[-1])
        self.written += len(ids)
        self.add_to_reply(ids, logprobs)

    def add_to_reply(self, ids: list[int], logprobs: list[float]) -> None:
        self.reply += ids
        self._unreported += len(ids)
        self._logprobs += logprobs

    def report(self) -> Iterator[Tokens | Failure]:
        """What the server has not yet been told."""
        self.collect()
        if self.handle.get_status() == GenerationStatus.IGNORED:
            yield Failure("The engine ran out of KV cache for this request. Raise --cache_size.")
        elif self.has_lost_logits or self._left_prompt_unscored:
            yield Failure("The server could not find this request's logits among those of the engine's step.")
        elif self.is_beam_search:
            yield from () if self.is_running else self._best_beams()
        else:
            ids, logprobs = self.reply[len(self.reply) - self._unreported :], self._logprobs
            top, self._unreported, self._logprobs, self._top_logprobs = self._top_logprobs, 0, [], []
            has_ended = not (self.is_running or self.rest)
            if self.request and (ids or has_ended):
                finish = configs.finish_reason(self.request, self.reply) if has_ended else None
                logprobs = logprobs if self.task.sampling.logprobs else []
                yield Tokens(ids, logprobs, finish, 0, self._told_cached, top, self.prompt_logprobs)
                self.prompt_logprobs = []

    @property
    def _left_prompt_unscored(self) -> bool:
        """A prefill always has a row for its last token, so each one brings the scores nearer to their end."""
        return bool(self.prompt_scores and self.written and not self.has_shown_prompt)

    @property
    def _told_cached(self) -> int:
        """Fewer than all of the salted tokens may be another salt's: a GPU's first block is, once in 2**14."""
        cached = self.cached or 0
        return 0 if self.task.sampling.cache_salt and cached < SALTED_TOKENS else cached

    def _best_beams(self) -> Iterator[Tokens]:
        beams = sorted(self.handle.read_all(), key=lambda beam: -beam.score)
        for choice, beam in zip(range(self.task.choices), itertools.cycle(beams)):
            ids = beam.generated_ids
            logprobs = beam.generated_log_probs if self.task.sampling.logprobs else ()
            finish = configs.finish_reason(self.task, ids)
            yield Tokens(ids, logprobs, finish, choice, self._told_cached, prompt_logprobs=self.prompt_logprobs)
