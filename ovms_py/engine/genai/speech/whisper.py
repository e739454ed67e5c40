"""The back end that transcribes, on GenAI's Whisper pipeline, which takes one window of audio at a time.

Whisper never writes timestamp tokens here. With them, the pipeline neither streams nor can be cancelled, and goes on
into the silence that pads a window, where it makes words up. Times come from aligning the finished text with the audio.
"""

import codecs
import logging
import math
import os
import random
import time
import wave
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy
from openvino_genai import StreamerBase, StreamingStatus, WhisperGenerationConfig, WhisperPipeline

from ovms_py.engine.genai.load_plan import PULL_AGAIN, LoadPlan
from ovms_py.engine.genai.speech.voice_activity import VoiceDetector
from ovms_py.engine.link import Link, cause
from ovms_py.engine.protocol import (
    SAMPLE_RATE,
    AlignedWord,
    DetectVoice,
    Failure,
    Heard,
    Output,
    PartialText,
    Task,
    Transcribe,
    VoiceActivity,
)
from ovms_py.errors import SetupError
from ovms_py.memory import GIGABYTE, host_memory, release_freed_memory
from ovms_py.model_files.folder import ModelFolder
from ovms_py.packages import voice_detector

logger = logging.getLogger(__name__)

TRIAL_SPEECH = Path(__file__).parent / "data" / "trial.wav"  # spoken by Kokoro

_POSITIONS = 448  # of the decoder, for the prompt and the text together
_CONTROL_TOKENS = 8  # the most that frame them, with one to spare for an NPU
_MOST_PROMPT = _POSITIONS // 2 - 1  # as in training
_MOST_TOKENS_A_SECOND = 30  # scripts that are spelled in bytes come near it
_LEAST_TEMPERATURE = 0.01  # a lower one would overflow the logits
_USUAL_PEAK, _MOST_GAIN = 0.1, 100
# Seconds, for the server's messages while threads work. The next job soon follows a result.
_SHORTEST_POLL, _LONGEST_POLL = 0.002, 0.1
_SPARE_BYTES = 2 * GIGABYTE  # over three times what the parallel pipelines take
_KEPT_SECONDS = 120  # after their last window, for the next file of a batch


class _Text(StreamerBase):  # type: ignore[misc]
    """The pipeline calls back after each token, which is the only chance to send it or hear of a cancellation."""

    def __init__(self, pieces: Mapping[int, bytes], goes_on_after: Callable[[str], bool]) -> None:
        super().__init__()
        self.ids: list[int] = []
        self.text, self.is_stopped = "", False
        self._pieces, self._goes_on_after = pieces, goes_on_after
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def write(self, token: Sequence[int] | int) -> StreamingStatus:
        ids = [each for each in (token if isinstance(token, Sequence) else [token]) if each in self._pieces]
        self.ids += ids
        text = self._decoder.decode(b"".join(self._pieces[each] for each in ids))
        # The pipeline would crash in aligning a text of which no word is whole.
        is_garbled = "\ufffd" in text and not self.text.strip()
        self.text += (text := text.replace("\ufffd", ""))
        self.is_stopped = self.is_stopped or is_garbled or not self._goes_on_after(text)
        return StreamingStatus.CANCEL if self.is_stopped else StreamingStatus.RUNNING

    def end(self) -> None:
        pass


class _Window(NamedTuple):
    job: int
    began: float


class Transcriber:
    def __init__(self, plan: LoadPlan) -> None:
        self.limits, folder = plan.limits, plan.load.folder
        if (folder.path / "openvino_decoder_with_past_model.xml").exists():
            raise SetupError(
                f"{folder.path} was exported with two decoders, which the engine no longer runs. {PULL_AGAIN}."
            )
        if plan.device == "CPU":  # oneDNN would keep the kernels that the plan's small cache lets go: over a gigabyte
            os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "0")
        self._voice = VoiceDetector(voice_detector.find_for(folder.path))
        self._voice.probabilities(trial_task().samples)
        self._pipeline = _Pipeline(plan, graphs := plan.graph_folder())
        self._pipeline.try_out()
        self._parallel = _ParallelPipelines(plan, graphs)

    def serve(self, link: Link) -> None:
        running: dict[Future[Output], _Window] = {}  # oldest first
        pause = _SHORTEST_POLL
        while True:
            if running:
                oldest = next(iter(running))
                if time.monotonic() - running[oldest].began > (link.heartbeat_seconds or math.inf):
                    wait([oldest])  # the server notices a hang only by silence, so other replies must not hide one
                for each in (ended := wait(running, pause, FIRST_COMPLETED).done):
                    link.send((running.pop(each).job, each.result()))
                pause = _SHORTEST_POLL if ended else min(2 * pause, _LONGEST_POLL)
                link.poll()
            else:
                self._parallel.unload_if_unused()
                link.wait_for_work(self._parallel.unload_if_unused)
            while link.started:
                job, task = link.take()
                if future := self._submit(link, job, task):
                    running[future], pause = _Window(job, time.monotonic()), _SHORTEST_POLL
                else:
                    self._run(link, job, task)

    def complete(self, tasks: Iterable[Transcribe]) -> list[Heard]:
        return [self._pipeline.transcribe(task) for task in tasks]

    def _submit(self, link: Link, job: int, task: Task) -> Future[Output] | None:
        """The thread that runs it leaves the pipe to this one."""
        if isinstance(task, Transcribe) and task.is_parallel:
            return self._parallel.submit(task, lambda: job not in link.cancelled)
        return None

    def _run(self, link: Link, job: int, task: Task) -> None:
        def goes_on_after(text: str) -> bool:
            if text and isinstance(task, Transcribe) and task.streams:
                link.send((job, PartialText(text)))
            link.poll()
            return job not in link.cancelled

        if isinstance(task, DetectVoice):
            link.send((job, VoiceActivity(self._voice.probabilities(task.samples))))
        else:
            assert isinstance(task, Transcribe)
            link.send((job, self._pipeline.run(task, goes_on_after)))


class _ParallelPipelines:
    """One window cannot keep all cores busy, so those of a long recording go to further pipelines that share them.

    Commands do without these. So they are loaded only while they are in use, and only into memory that is spare.
    """

    def __init__(self, plan: LoadPlan, graphs: Path) -> None:
        self._plan, self._graphs = replace(plan, properties={**plan.properties, **plan.parallel_properties}), graphs
        self._digest = plan.load.folder.digest if plan.parallel_properties else None  # None: they are not to load
        self._count = plan.limits.max_running
        self._threads = ThreadPoolExecutor(self._count)
        self._idle: SimpleQueue[_Pipeline] | None = None
        self._last_used = 0.0

    def submit(self, task: Transcribe, is_wanted: Callable[[], bool]) -> Future[Output] | None:
        """None if they cannot be loaded now."""
        if not (idle := self._idle or self._load()):
            return None
        self._idle, self._last_used = idle, time.monotonic()

        def run() -> Output:
            output = (pipeline := idle.get()).run(task, lambda _: is_wanted())
            idle.put(pipeline)
            release_freed_memory()  # each thread would keep its own
            return output

        return self._threads.submit(run)

    def unload_if_unused(self) -> None:
        if self._idle and time.monotonic() - self._last_used > _KEPT_SECONDS:
            self._idle = None
            release_freed_memory()

    def _load(self) -> "SimpleQueue[_Pipeline] | None":
        # After an update, the folder holds other weights than the first pipeline does.
        if host_memory().free < _SPARE_BYTES or ModelFolder(self._plan.load.folder.path).digest != self._digest:
            return None
        pipelines: SimpleQueue[_Pipeline] = SimpleQueue()
        try:
            for _ in range(self._count):
                pipelines.put(_Pipeline(self._plan, self._graphs))
        except (RuntimeError, MemoryError) as error:
            logger.warning("%s reads one window at a time from now on: %s", self._plan.load.settings.name, cause(error))
            self._digest = None
            return None
        return pipelines


class _Pipeline:
    def __init__(self, plan: LoadPlan, graphs: Path) -> None:
        # Ready to align words, which costs nothing until a task asks. An NPU takes a prompt only then.
        self._pipeline = WhisperPipeline(graphs, plan.device, word_timestamps=True, **plan.properties)
        self._heads = _alignment_heads(plan.load.folder)
        self._tokenizer = self._pipeline.get_tokenizer()
        first_control = self._pipeline.get_generation_config().eos_token_id
        self._pieces = {token: piece for piece, token in self._tokenizer.get_vocab().items() if token < first_control}

    def run(self, task: Transcribe, goes_on_after: Callable[[str], bool]) -> Heard | Failure:
        try:
            return self.transcribe(task, goes_on_after)
        except RuntimeError as error:
            self.try_out()  # which empties the decoder's state, or raises in turn if the pipeline itself is broken
            return Failure(f"The engine failed on this request: {cause(error)}")

    def try_out(self) -> None:
        self.transcribe(replace(trial_task(), max_tokens=2))

    def transcribe(self, task: Transcribe, goes_on_after: Callable[[str], bool] = lambda _: True) -> Heard:
        config, written = self._config(task), _Text(self._pieces, goes_on_after)
        peak = float(numpy.quantile(numpy.abs(task.samples[::8]), 0.999))  # of more than a click
        samples = task.samples * (_USUAL_PEAK / min(max(peak, _USUAL_PEAK / _MOST_GAIN), _USUAL_PEAK))
        result = self._pipeline.generate(samples.data, config, written)  # faster to convert than an array
        is_whole = not written.is_stopped and result.perf_metrics.get_num_generated_tokens() < config.max_new_tokens
        words = self._words(written.ids, result.words or (), len(samples) / SAMPLE_RATE) if task.aligns else ()
        return Heard(written.text, len(written.ids), result.language, is_whole, words)

    def _config(self, task: Transcribe) -> WhisperGenerationConfig:
        config, prompt = self._pipeline.get_generation_config(), self._prompt(task.prompt)
        config.return_timestamps, config.num_beams = False, 1
        config.word_timestamps, config.alignment_heads = task.aligns, self._heads
        config.do_sample = task.temperature >= _LEAST_TEMPERATURE
        if config.do_sample:
            config.temperature, config.rng_seed = task.temperature, random.getrandbits(31)
        if config.is_multilingual:
            config.language = f"<|{task.language}|>" if task.language else None
            config.task = "translate" if task.translates else "transcribe"
        if task.names_sounds:
            config.suppress_tokens = []
        config.initial_prompt = prompt or None
        room = _POSITIONS - _CONTROL_TOKENS - (len(self._encode(f" {prompt}")) if prompt else 0)
        speakable = _MOST_TOKENS_A_SECOND * (1 + len(task.samples) // SAMPLE_RATE)
        config.max_new_tokens = min(room, task.max_tokens or speakable)
        return config

    def _prompt(self, text: str) -> str:
        """Its end, if it is too long. The pipeline takes it only as text, in which it would find control tokens."""
        text = text.replace("\ufffd", "").replace("<|", "< |").strip()
        return self._decode(self._encode(f" {text}")[-_MOST_PROMPT:]).strip() if text else ""

    def _words(self, ids: Sequence[int], aligned: Iterable[Any], seconds: float) -> list[AlignedWord]:
        """The pipeline aligns nothing from a broken character on. That rest becomes one word."""
        spans = [(word.token_ids, word.start_ts, word.end_ts) for word in aligned]
        if rest := ids[sum(len(tokens) for tokens, _, _ in spans) :]:
            spans.append((rest, spans[-1][2] if spans else 0.0, seconds))
        return [AlignedWord(self._decode(tokens), tokens, start, end) for tokens, start, end in spans]

    def _encode(self, text: str) -> list[int]:
        ids = self._tokenizer.encode(text, add_special_tokens=False).input_ids.data[0].tolist()
        return [token for token in ids if token in self._pieces]

    def _decode(self, ids: Sequence[int]) -> str:
        return b"".join(self._pieces[token] for token in ids).decode(errors="replace").replace("\ufffd", "")


def trial_task() -> Transcribe:
    with wave.open(str(TRIAL_SPEECH)) as file:
        samples = numpy.frombuffer(file.readframes(file.getnframes()), "<i2")
    return Transcribe((samples / 2**15).astype(numpy.float32), "en")


def _alignment_heads(folder: ModelFolder) -> list[tuple[int, int]]:
    """The attention heads that follow the audio. A fine-tuned model may name none, and a distilled one its teacher's.

    Then all those of the upper half of the decoder do, as in OpenAI's code.
    """
    layers, heads = folder.config["decoder_layers"], folder.config["decoder_attention_heads"]
    named = [(layer, head) for layer, head in folder.generation_config.get("alignment_heads") or ()]
    if named and all(layer < layers and head < heads for layer, head in named):
        return named
    return [(layer, head) for layer in range(layers // 2, layers) for head in range(heads)]
