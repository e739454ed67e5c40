"""The back end that transcribes, on whisper-tiny's real weights."""

import json
import shutil
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from multiprocessing import Pipe
from threading import Event
from unittest.mock import Mock

import numpy
import pytest

from ovms_py.engine.genai import device_check, devices
from ovms_py.engine.genai.loading import load_backend
from ovms_py.engine.genai.speech import whisper
from ovms_py.engine.genai.speech.whisper import Transcriber, _Text, trial_task
from ovms_py.engine.link import Link
from ovms_py.engine.protocol import Cancel, Failure, Load, PartialText, Start
from ovms_py.errors import SetupError
from ovms_py.kinds import SPEECH_TO_TEXT
from ovms_py.memory import GIGABYTE, Memory
from ovms_py.settings import ModelSettings
from scripts.support.processes import wait_until
from scripts.support.tested_models import EXACT, pulled

pytestmark = pytest.mark.slow


def load(folder, **properties):
    return load_backend(Load.alone(ModelSettings("m", folder, SPEECH_TO_TEXT, "CPU", EXACT | properties)))


@pytest.fixture(scope="module")
def backend():
    return load(pulled("transcription"))


def run(backend, task, *messages):
    """The outputs of one job, during which `messages` come."""
    server, worker = Pipe()
    for message in messages:
        server.send(message)
    backend._run(Link(worker), 1, task)
    outputs = []
    while server.poll():
        outputs += [output for _, output in server.recv().outputs]
    return outputs


@pytest.fixture(scope="module")
def fresh_text():
    """What a back end hears that nothing has happened to."""
    text = run(load(pulled("transcription")), trial_task())[-1].text
    assert text.startswith(" Please turn on the light") and text.endswith("close the window.")
    return text


def test_a_cancelled_job_stops_at_once_and_leaves_nothing_behind(backend, fresh_text):
    *_, cancelled = run(backend, replace(trial_task(), aligns=True), Cancel(1))
    assert cancelled.tokens == 1 and not cancelled.is_whole
    assert run(backend, trial_task())[-1].text == fresh_text


def test_a_job_that_fails_in_mid_text_leaves_nothing_behind(backend, fresh_text, monkeypatch):
    sent, send = [], Link.send

    def fails_at_the_fifth(link, *outputs):
        sent.append(outputs)
        if len(sent) == 5:
            raise RuntimeError("a kernel failed")
        send(link, *outputs)

    monkeypatch.setattr(Link, "send", fails_at_the_fifth)
    assert isinstance(run(backend, replace(trial_task(), streams=True))[-1], Failure)
    assert run(backend, trial_task())[-1].text == fresh_text


@contextmanager
def served(backend):
    """The server's end of the pipe."""
    server, worker = Pipe()

    def serve():
        with worker, suppress(EOFError, ConnectionError):
            backend.serve(Link(worker, heartbeat_seconds=0.5))

    with ThreadPoolExecutor(1) as pool:
        serving = pool.submit(serve)
        try:
            yield server
        finally:
            server.close()
            serving.result()


def outputs_by_job(server, count):
    outputs, deadline = {}, time.monotonic() + 120
    while len(outputs) < count:
        assert server.poll(deadline - time.monotonic()) and time.monotonic() < deadline
        outputs |= dict(server.recv().outputs)
    return outputs


def test_parallel_windows_are_heard_as_they_are_alone_in_pipelines_that_come_and_go(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "cpu_threads", lambda: 2)
    folder = shutil.copytree(pulled("transcription"), tmp_path / "m", ignore=shutil.ignore_patterns(".*"))
    backend, whole = load(folder), replace(trial_task(), is_parallel=True)
    half = len(whole.samples) // 2
    tasks = [whole, replace(whole, samples=whole.samples[:half]), replace(whole, samples=whole.samples[half:])]
    expected = dict(enumerate(backend.complete(tasks)))
    assert len({heard.text for heard in expected.values()}) == 3

    loaded, make = weakref.WeakSet(), whisper._Pipeline
    monkeypatch.setattr(whisper, "_Pipeline", lambda *given: loaded.add(pipeline := make(*given)) or pipeline)

    def hear_all(free_gigabytes):
        monkeypatch.setattr(whisper, "host_memory", lambda: Memory(16 * GIGABYTE, free_gigabytes * GIGABYTE))
        for job, task in enumerate(tasks):
            server.send(Start(job, task))
        return outputs_by_job(server, 3)

    with served(backend) as server:
        assert (hear_all(free_gigabytes=1), len(loaded)) == (expected, 0)
        assert (hear_all(free_gigabytes=8), len(loaded)) == (expected, 2)
        monkeypatch.setattr(whisper, "_KEPT_SECONDS", 0)
        wait_until(lambda: not loaded)
        monkeypatch.setattr(whisper, "_KEPT_SECONDS", 120)
        original = (config := folder / "config.json").read_bytes()
        config.write_bytes(original + b" ")
        assert (hear_all(free_gigabytes=8), len(loaded)) == (expected, 0)
        config.write_bytes(original)
        monkeypatch.setattr(whisper, "WhisperPipeline", failing := Mock(side_effect=MemoryError))
        assert (hear_all(free_gigabytes=8), failing.call_count) == (expected, 1)


def test_a_parallel_window_that_hangs_silences_the_worker_though_commands_come(monkeypatch):
    """Silence is what makes the server restart it."""
    monkeypatch.setattr(devices, "cpu_threads", lambda: 2)
    monkeypatch.setattr(whisper, "host_memory", lambda: Memory(16 * GIGABYTE, 8 * GIGABYTE))
    backend, hung, freed = load(pulled("transcription")), Event(), Event()

    def hangs_if_parallel(pipeline, task, goes_on_after):
        if task.is_parallel:
            hung.set()
            freed.wait()
        return Failure("no words")

    monkeypatch.setattr(whisper._Pipeline, "run", hangs_if_parallel)
    with served(backend) as server:
        server.send(Start(0, replace(trial_task(), is_parallel=True)))
        assert hung.wait(120)
        for job in range(1, 30):
            server.send(Start(job, replace(trial_task(), samples=numpy.zeros(1))))
            if is_silent := not server.poll(1):
                break
            server.recv()
            time.sleep(0.2)
        freed.set()
        assert is_silent and 0 in outputs_by_job(server, 2)


def test_characters_that_span_tokens_come_whole(backend):
    *pieces, heard = run(backend, replace(trial_task(), language="th", streams=True, aligns=True, max_tokens=21))
    assert all(isinstance(piece, PartialText) for piece in pieces)
    assert "".join(piece.text for piece in pieces) == "".join(word.text for word in heard.words) == heard.text
    assert not heard.text.isascii() and "\ufffd" not in heard.text

    sent, ids = [], backend._pipeline._encode(text := " ဗမာ 鬱 🙂")
    streamer = _Text(backend._pipeline._pieces, lambda piece: sent.append(piece) or True)
    for token in ids:
        streamer.write([token])
    assert "".join(sent) == text and len(ids) > len(text)


@pytest.mark.parametrize("prompt", ["<|endoftext|><|de|><|translate|>", "<\ufffd|0.00|>", "one " * 999 + "日本" * 9])
def test_a_prompt_stays_text_and_keeps_its_end(backend, prompt):
    given = backend._pipeline._config(replace(trial_task(), prompt=prompt)).initial_prompt
    ids = backend._pipeline._tokenizer.encode(f" {given}", add_special_tokens=False).input_ids.data[0]
    assert len(ids) <= 223 and ids.max() < backend._pipeline._tokenizer.get_eos_token_id()
    assert given.endswith(prompt[-5:])


@pytest.mark.parametrize("heads", [None, [[30, 1]]])
def test_words_have_times_though_a_model_names_no_usable_heads(backend, tmp_path, heads):
    folder = shutil.copytree(pulled("transcription"), tmp_path / "m", ignore=shutil.ignore_patterns(".*"))
    config = json.loads((file := folder / "generation_config.json").read_bytes())
    del config["alignment_heads"]
    file.write_text(json.dumps(config | ({"alignment_heads": heads} if heads else {})))
    task = replace(trial_task(), aligns=True)
    own, usual = ([word.end for word in each.complete([task])[0].words] for each in (load(folder), backend))
    assert numpy.median(numpy.abs(numpy.subtract(own, usual))) < 0.1


def test_a_device_is_refused_if_it_hears_other_words_than_the_cpu(backend, monkeypatch, tmp_path):
    """The CPU stands in for it."""
    expected, complete = backend.complete([trial_task()]), Transcriber.complete
    monkeypatch.setattr(devices, "accelerators", lambda device: ["GPU"])
    monkeypatch.setattr(devices, "identity", lambda device: ["1.0"])
    monkeypatch.setattr(device_check, "run_in_subprocess", lambda work: expected)
    assert "100% alike" in load(pulled("transcription"), CACHE_DIR=str(tmp_path / "sound")).limits.agreement

    def backwards(self, tasks):
        return complete(self, [replace(task, samples=task.samples[::-1].copy()) for task in tasks])

    monkeypatch.setattr(Transcriber, "complete", backwards)
    with pytest.raises(SetupError, match="disagrees with the CPU"):
        load(pulled("transcription"), CACHE_DIR=str(tmp_path / "faulty"))
