"""Speech models among the rest: the verbs, the lists, the memory budget, the log and the metrics."""

import io
import json
import os
import re
import shutil
import subprocess
import wave

import pytest

from ovms_py.kinds import SPEECH_TO_TEXT
from ovms_py.memory import WORKER_BYTES
from ovms_py.model_files.folder import ModelFolder
from ovms_py.serving.budget import working_bytes
from scripts.support.launcher import serve
from scripts.support.processes import clean_environment
from scripts.support.speech import KOKORO, WHISPER, spoken, wav
from scripts.support.tested_models import COMMAND, pulled
from tests.support.terminal import in_terminal

pytestmark = pytest.mark.slow

SENTENCE = "Turn on the kitchen light."


def words(text):
    return re.findall(r"\w+", text.lower())


@pytest.fixture
def command(speech_server, tmp_path):
    def command(verb, *rest):
        address = ["--rest_port", speech_server.port] if verb in ("run", "ps", "stop") else []
        stored = ["--model_repository_path", tmp_path / "models"] if verb not in ("ps", "stop") else []
        return list(map(str, [*COMMAND, verb, *address, *stored, *rest]))

    return command


@pytest.fixture
def run(command, tmp_path):
    def run(*arguments, piped=b"", status=0):
        result = subprocess.run(
            command(*arguments), input=piped, capture_output=True, env=clean_environment(), cwd=tmp_path
        )
        assert result.returncode == status, result.stderr
        return result.stderr.decode() if status else result.stdout

    return run


def test_what_one_run_speaks_into_a_pipe_the_next_transcribes(run):
    assert words(run("run", WHISPER, piped=run("run", KOKORO, SENTENCE)).decode()) == words(SENTENCE)


def test_run_writes_files_in_the_format_of_their_suffix(run, tmp_path):
    (tmp_path / "a b.wav").write_bytes(wav(spoken(SENTENCE)))
    assert run("run", WHISPER, "a b.wav", "--language", "en", "--output", "said.srt") == b""
    number, times, *text = (tmp_path / "said.srt").read_text().splitlines()
    assert (number, times[:7], words(" ".join(text))) == ("1", "00:00:0", words(SENTENCE))
    run("run", KOKORO, "--output", "yes.flac", piped=b"Yes.")
    assert (tmp_path / "yes.flac").read_bytes().startswith(b"fLaC")


def test_a_failed_run_leaves_the_files_as_they_were(run, tmp_path):
    (tmp_path / "old.wav").write_bytes(b"old")
    assert "af_heart" in run("run", KOKORO, "Hi.", "--voice", "nobody", "--output", "old.wav", status=1)
    assert "would overwrite" in run("run", WHISPER, "old.wav", "--format", "srt", "--output", "old.wav", status=1)
    assert "there is no file Hello" in run("run", WHISPER, "Hello", status=1)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {"old.wav": b"old"}


def test_a_terminal_gets_no_audio_and_no_file_is_overwritten(command, tmp_path):
    (tmp_path / "speech.wav").write_bytes(b"old")
    with in_terminal(command("run", KOKORO, "Yes."), env=clean_environment(), cwd=tmp_path) as terminal:
        assert (terminal.end(), terminal.lines[-1]) == (0, "Saved speech-2.wav")
    assert (tmp_path / "speech.wav").read_bytes() == b"old"
    with wave.open(io.BytesIO(data := (tmp_path / "speech-2.wav").read_bytes())) as sound:
        assert 0 < len(data) - 2 * sound.getnframes() < 100  # its header has its true length


def test_clients_can_tell_the_kinds_and_are_told_of_a_wrong_one(speech_server):
    http = speech_server.http
    listed = {
        model["id"]: (model["mode"], *model["architecture"].values()) for model in http.get("/v1/models").json()["data"]
    }
    assert listed == {
        WHISPER: ("audio_transcription", ["audio"], ["text"]),
        KOKORO: ("audio_speech", ["text"], ["audio"]),
    }
    assert http.get("/api/tags").json() == {"models": []}
    assert http.post("/api/show", json={"model": WHISPER}).json()["capabilities"] == []
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    for path, model, body, said in (
        ("/v1/chat/completions", WHISPER, chat, "/v1/audio/transcriptions"),
        ("/v1/messages", KOKORO, chat, "/v1/audio/speech"),
        ("/api/chat", KOKORO, chat, "/v1/audio/speech"),
        ("/v1/audio/speech", WHISPER, {"input": "Hi"}, "is for transcription, not speech synthesis"),
        ("/v1/tokenize", KOKORO, {"text": "Hi"}, "is for speech synthesis"),
    ):
        response = http.post(path, json={"model": model} | body)
        assert (response.status_code, said in response.text) == (400, True), path


def test_under_serve_they_take_turns_in_memory_and_leave_no_trace(tmp_path):
    """TRACE is the level that has the libraries' records too."""
    folders = {"one": pulled("transcription"), "two": pulled("transcription"), "voice": pulled("speech")}
    for name, folder in folders.items():
        shutil.copytree(folder, tmp_path / "models" / name, ignore=shutil.ignore_patterns(".*"))
    whisper = ModelFolder(folders["one"])
    one_whisper = WORKER_BYTES + whisper.weights_bytes + working_bytes(SPEECH_TO_TEXT, whisper)
    (tmp_path / "sitecustomize.py").write_text(
        f"import psutil\nsmall = psutil.virtual_memory()._replace(available={one_whisper * 3 // 2})\n"
        "psutil.virtual_memory = lambda: small"
    )
    (scratch := tmp_path / "scratch").mkdir()
    env = clean_environment() | dict.fromkeys(("TMPDIR", "XDG_CACHE_HOME", "XDG_DATA_HOME"), str(scratch))
    env["PYTHONPATH"] = os.pathsep.join([str(tmp_path), env.get("PYTHONPATH", "")])
    flags = ("--model_repository_path", tmp_path / "models", "--metrics_enable", "--log_level", "TRACE")
    with serve(*flags, "--max_prompt_len", 512, command=[*COMMAND, "serve"], env=env) as server:

        def loaded():
            return [(model["name"], model["kind"]) for model in server.http.get("/v1/status").json()["models"]]

        assert loaded() == []
        audio, samples = server.openai.audio, spoken(SENTENCE)
        for name in ("one", "two"):
            heard = audio.transcriptions.create(model=name, file=("diary.wav", wav(samples)), prompt="Ingrid said:")
            assert (words(heard.text), loaded()) == (words(SENTENCE), [(name, "speech2text")])
        pcm = audio.speech.create(model="voice", voice="alloy", input="Zanzibar.", response_format="pcm").content
        assert loaded() == [("voice", "text2speech")]

        for name, seconds in (("one", len(samples) / 16_000), ("voice", len(pcm) / 48_000)):
            assert server.metric("ovms_requests_accepted", name=name) == 1
            assert server.metric("ovms_audio_seconds_total", name=name) == pytest.approx(seconds)
        assert server.http.post("/v1/unload", json={"model": "voice"}).json()["loaded"] is False
        assert f"model=one audio={len(samples) / 16_000:.1f}s" in server.log
        assert f"model=voice audio={len(pcm) / 48_000:.1f}s" in server.log
        assert not re.search("kitchen|diary|ingrid|zanzibar|RIFF", server.log, re.IGNORECASE)
    assert [file for file in scratch.rglob("*") if file.is_file()] == []


def test_a_stored_model_is_listed_inspected_checked_and_deleted(run, tmp_path):
    folder = shutil.copytree(pulled("transcription"), tmp_path / "models/ears")
    assert [(model["name"], model["kind"]) for model in json.loads(run("ls", "--json"))] == [("ears", "speech2text")]
    assert re.search(rb"Languages +af, .* en, ", run("--inspect_model", "--model_path", folder))
    report = json.loads(run("check", "--json", "--target_device", "CPU", "--model_path", folder))
    assert report["ok"] and report["devices"][0]["audio_seconds_per_second"] > 0
    run("rm", "ears")
    assert not folder.exists()
