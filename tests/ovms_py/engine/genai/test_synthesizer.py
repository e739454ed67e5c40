"""The back end that speaks, on Kokoro's real weights."""

import threading
from contextlib import suppress
from multiprocessing import Pipe
from unittest import mock

import numpy
import openvino
import pytest

from ovms_py.engine.genai import device_check
from ovms_py.engine.genai.loading import expected_plan, load_backend
from ovms_py.engine.genai.speech import synthesizer
from ovms_py.engine.genai.speech.synthesizer import spectrum
from ovms_py.engine.link import Link
from ovms_py.engine.protocol import Failure, Load, Sound, Speak, Start
from ovms_py.kinds import TEXT_TO_SPEECH
from ovms_py.settings import ModelSettings
from ovms_py.speech.synthesis.model import trimmed
from scripts.support.tested_models import EXACT, pulled

pytestmark = pytest.mark.slow

RATE = 24_000
# The spectrum of af_heart's "Hello.", as onnxruntime computes it from the published graph.
IN_ONNX_RUNTIME = [-31.9, -40.7, -35.2, -35.4, -38.3, -42.4, -43.0, -49.1, -49.8, -52.4, -53.8, -52.9]


@pytest.fixture(scope="module")
def load():
    return Load.alone(ModelSettings("kokoro", pulled("speech"), TEXT_TO_SPEECH, device="CPU"))


@pytest.fixture(scope="module")
def backend(load):
    return load_backend(load)


def sound(backend, text, language="en-us"):
    return numpy.frombuffer(backend.speak(Speak(text, None, language)).samples, numpy.float32)


def seconds(backend, *task):
    return len(trimmed(sound(backend, *task), RATE)) / RATE


def test_it_sounds_as_the_exported_graph_does_in_float32(backend, load):
    folder = load.folder
    ids = [folder.config["vocab"][phoneme] for phoneme in "həlˈO."]
    style = numpy.fromfile(folder.path / "voices" / "af_heart.bin", "<f4").reshape(-1, 1, 256)[len(ids) - 1]
    graph = openvino.Core().compile_model(folder.graph_file, "CPU", EXACT)
    expected = graph([numpy.array([[0, *ids, 0]]), style, numpy.ones(1, numpy.float32)])[0].ravel()
    assert numpy.abs(sound(backend, "Hello.") - expected).max() < 1e-3
    assert numpy.abs(spectrum(expected) - IN_ONNX_RUNTIME).max() < 2
    rewritten = openvino.Core().read_model(expected_plan(load).graph_folder() / folder.graph_file.name)
    assert sum(node.get_type_name() == "Sin" for node in rewritten.get_ops()) < 5  # of 51


@pytest.mark.parametrize(
    ("text", "language", "least"),
    [
        pytest.param("Zigbee Siobhan", "en-us", 0.7, id="not in the lexicon"),
        pytest.param("[good morning](//)", "en-us", 0.9, id="markup"),
        pytest.param("Buenos días. -", "es", 0.5, id="a part with no sound"),
    ],
)
def test_no_word_vanishes(backend, text, language, least):
    assert seconds(backend, text, language) > least


def test_a_short_text_with_more_phonemes_than_kokoro_takes_is_spoken_in_parts(backend, monkeypatch):
    """espeak-ng spells each "www" in thirty phonemes. All of that would take the model half a minute."""
    parts, text, pipeline = [], "www " * 45, mock.Mock(wraps=backend._pipeline)
    pipeline.generate = lambda part, *_, **__: parts.append(part) or mock.MagicMock()
    monkeypatch.setattr(backend, "_pipeline", pipeline)
    monkeypatch.setattr(synthesizer, "_on_the_host", lambda _: numpy.ones(1, numpy.float32))
    assert len(sound(backend, text, "es")) == len(parts) > 2
    assert "".join(parts) == text


def test_a_failed_job_leaves_the_pipeline_unharmed(backend):
    server, worker = Pipe()

    def serve():
        with suppress(EOFError, ConnectionError):
            backend.serve(Link(worker))

    (thread := threading.Thread(target=serve)).start()
    with server:
        server.send(Start(1, Speak("Hi.", None, "tlh")))
        server.send(Start(2, Speak("Hi.", None)))
        outputs = [server.recv().outputs[0] for _ in range(2)]
    thread.join()
    assert [(job, type(output)) for job, output in outputs] == [(1, Failure), (2, Sound)]


def test_the_comparison_with_the_cpu_tells_a_distorted_sound(backend):
    task = Speak("Hello.", None)
    (right,) = backend.complete([task])
    length, samples = right.rows[0], sound(backend, task.text)
    noisy = samples + numpy.random.default_rng(0).normal(0, 0.05, len(samples))

    def passes(*rows):
        return device_check._same_sound(backend, [(task, type(right)(rows))]).passed

    assert passes(*right.rows)
    assert not passes(length, spectrum(noisy))
    assert not passes([length[0] * 2], right.rows[1])
