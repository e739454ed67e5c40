"""The program of docs/voice-assistant.md on real weights, with recordings for its microphone and speaker."""

import json
import re
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

from scripts.correctness.agents.recipes import VOICE_GUIDE, VOICE_MODELS, section
from scripts.support.launcher import serve
from scripts.support.speech import spoken, wav
from scripts.support.tested_models import pulled

pytestmark = pytest.mark.slow


class Room:
    """Stands in for `sounddevice`, and for the user at the keyboard, who leaves when all is said."""

    def __init__(self, *sounds):
        self.sounds, self.answers = list(sounds), []

    def input(self, prompt):
        if "speak" in prompt and not self.sounds:
            raise KeyboardInterrupt

    @contextmanager
    def RawInputStream(self, rate, channels, dtype, callback):
        assert (rate, channels) == (16000, 1)
        samples = (self.sounds.pop(0) * 32767).astype(dtype)
        for block in np.array_split(samples, 50):
            callback(block.tobytes(), len(block), None, None)
        yield

    @contextmanager
    def RawOutputStream(self, rate, channels, dtype):
        blocks = []
        yield SimpleNamespace(write=lambda data: blocks.append(np.frombuffer(data, dtype)))
        assert channels == 1
        self.answers.append(wav(np.concatenate(blocks).astype(np.float32) / 32768, rate))


def test_a_spoken_command_gets_its_call_and_a_spoken_answer_and_silence_gets_neither(tmp_path, monkeypatch, capsys):
    entries = [{"config": {"name": name, "base_path": str(pulled(role))}} for name, role in VOICE_MODELS.items()]
    (tmp_path / "config.json").write_text(json.dumps({"model_config_list": entries}))
    hiss = np.random.default_rng(0).normal(0, 0.02, 32000)
    room = Room(spoken("Turn on the kitchen light."), np.zeros(32000), hiss)
    monkeypatch.setitem(sys.modules, "sounddevice", room)
    with serve("--config_path", tmp_path / "config.json") as server:
        (program,) = re.findall(r"```python\n(.*?)```", section("On one box", server.url, VOICE_GUIDE), re.DOTALL)
        with pytest.raises(KeyboardInterrupt):
            exec(program, {"__name__": "__main__", "input": room.input})
        heard = [server.openai.audio.transcriptions.create(model="whisper-1", file=each).text for each in room.answers]
    printed = capsys.readouterr().out.lower()
    assert re.findall(r"^\[(.*)\]$", printed, re.MULTILINE) == ["kitchen: on"]
    assert printed.count("> ") == 1
    assert [text.strip(" .").lower() for text in heard] == ["the kitchen light is on"]
