"""Text-to-speech models on GenAI's pipeline: Kokoro and SpeechT5. A job is one phrase."""

from collections.abc import Iterable

import numpy
import openvino
import openvino_genai
import regex
from numpy.typing import NDArray

from ovms_py.engine.genai.load_plan import LoadPlan
from ovms_py.engine.genai.speech.espeak import count_phonemes, load_espeak
from ovms_py.engine.link import Link, cause
from ovms_py.engine.protocol import Failure, Scores, Sound, Speak, Task
from ovms_py.kinds import describes_speecht5
from ovms_py.model_files.voices import voices_of

_MOST_PHONEMES = 400  # as espeak-ng counts them; at 510 the pipeline drops the rest of the text
_BANDS = 12

# The phonemizer reads [word](/phonemes/) and \u escapes as markup.
_MARKUP = regex.compile(r"[\[\]\\]")
_LETTER_A = regex.compile(r"\bA(?= [A-Z]\b)|(?<=\b[A-Z] )A\b")  # as in "A M", which it takes for the article
# In other languages it drops the whole text if what lies between two marks has no sound.
_SOUNDLESS = regex.compile(r"(?<=^|[.,;:!?])[^\p{L}\p{N}.,;:!?]++(?=$|[.,;:!?])")


class Synthesizer:
    def __init__(self, plan: LoadPlan) -> None:
        self.limits, self._plan = plan.limits, plan
        folder = plan.load.folder
        self._is_kokoro = not describes_speecht5(folder.config)
        self._voice, _ = voices_of(folder, plan.load.settings).choose(None, None)
        if self._is_kokoro:
            load_espeak()
        self._pipeline = self._new_pipeline()
        self.speak(Speak("Hi.", None))  # which also reads the lexicon

    def serve(self, link: Link) -> None:
        while True:
            link.wait_for_work()
            job, task = link.take()
            try:
                link.send((job, self.speak(task)))
            except RuntimeError as error:
                # The phonemizer's errors quote the text, which must stay out of the log.
                reason = regex.sub(r"(Unmapped [\w ]+):.*", r"\1", cause(error))
                link.send((job, Failure(f"The engine failed on this request: {reason}")))
                if not self._is_kokoro:  # its decoder keeps the state of a phrase that it has not finished
                    self._pipeline = self._new_pipeline()

    def complete(self, tasks: Iterable[Task]) -> list[Scores]:
        """For the comparison with the CPU: the length and the spectrum of each sound, as its phase is chaotic."""
        sounds = (numpy.frombuffer(self.speak(task).samples, numpy.float32) for task in tasks)
        return [Scores([[len(samples)], spectrum(samples).tolist()]) for samples in sounds]

    def speak(self, task: Task) -> Sound:
        assert isinstance(task, Speak)
        samples = self._samples(task.text, task)
        if not numpy.isfinite(samples).all():
            raise RuntimeError("the sound that it made is not finite")
        return Sound(samples.tobytes())

    def _new_pipeline(self) -> openvino_genai.Text2SpeechPipeline:
        plan = self._plan
        return openvino_genai.Text2SpeechPipeline(plan.graph_folder(), plan.device, **plan.properties)

    def _samples(self, text: str, task: Speak) -> NDArray[numpy.float32]:
        shape = list(self._pipeline.get_speaker_embedding_shape())
        embedding = task.voice or self._voice
        voice = openvino.Tensor(numpy.frombuffer(embedding, "<f4").reshape(shape).copy()) if embedding else None
        if not self._is_kokoro:
            return _on_the_host(self._pipeline.generate(text, voice).speeches[0])
        if count_phonemes(text, task.language) > _MOST_PHONEMES and len(text) > 1:
            middle = text.rfind(" ", 0, len(text) // 2) + 1 or len(text) // 2
            return numpy.concatenate([self._samples(half, task) for half in (text[:middle], text[middle:])])
        text = _MARKUP.sub(" ", text)
        text = _LETTER_A.sub("[A](/ˈA/)", text) if task.language.startswith("en") else _SOUNDLESS.sub(" ", text)
        result = self._pipeline.generate(text, voice, language=task.language, speed=float(task.speed))
        return _on_the_host(result.speeches[0])


def spectrum(samples: NDArray[numpy.float32]) -> NDArray[numpy.float64]:
    """The level of each band, in decibels."""
    power = numpy.abs(numpy.fft.rfft(samples, max(len(samples), 4096), norm="forward")).astype(numpy.float64) ** 2
    edges = (len(power) * numpy.geomspace(0.02, 1, _BANDS, endpoint=False)).astype(int)
    return numpy.asarray(10 * numpy.log10(numpy.add.reduceat(power, edges) + 1e-8))


def _on_the_host(tensor: openvino.Tensor) -> NDArray[numpy.float32]:
    """SpeechT5's sound stays in a GPU's memory."""
    copy = openvino.Tensor(tensor.element_type, tensor.shape)
    tensor.copy_to(copy)
    return numpy.array(copy.data, numpy.float32).ravel()
