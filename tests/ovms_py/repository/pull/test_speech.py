"""What a pull fetches for a speech model, and what it refuses. tests/ovms_py/repository/export converts real ones."""

import json
import re

import pytest

from ovms_py.errors import SetupError
from ovms_py.kinds import TEXT_TO_SPEECH
from ovms_py.model_files.layout import LEXICONS, VOICE_DETECTOR
from ovms_py.model_files.provenance import Check, read_provenance
from ovms_py.model_files.text import read_json
from ovms_py.packages import installer, voice_detector
from ovms_py.repository.config.graph import read_graph, write_graph
from ovms_py.repository.export import plan
from ovms_py.repository.export.conversion import Bounds, Stage
from ovms_py.repository.export.environment import exporter
from ovms_py.repository.pull import build
from scripts.support.checkout import ROOT
from scripts.support.mock_hub import files_of

NAME, VOICE = "acme/voice", bytes(510 * 256 * 4)


def config(**settings):
    return {"config.json": json.dumps(settings).encode()}


def graphs(*parts):
    return {f"openvino_{part}.{suffix}": b"<net>beam_idx</net>" for part in parts for suffix in ("xml", "bin")}


WHISPER = config(model_type="whisper", is_encoder_decoder=True)
READY_WHISPER = WHISPER | graphs("encoder_model", "decoder_model", "tokenizer", "detokenizer")
READY_KOKORO = config(model_type="kokoro", vocab={}) | graphs("model") | {"voices/af_a.bin": VOICE}
ONNX = config(model_type="style_text_to_speech_2") | {"tokenizer.json": b"{}", "onnx/model.onnx": b"weights"}
PYTORCH_KOKORO = config(istftnet={}, plbert={}) | {"kokoro-v1_0.pth": b"weights"}
SPEECHT5 = config(model_type="speecht5", architectures=["SpeechT5ForTextToSpeech"]) | {"pytorch_model.bin": b"weights"}
VOCODER = config(model_type="hifigan") | {"pytorch_model.bin": b"published"}


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    """The packages that were asked for. A stand-in for pip unpacks each."""
    packages = []

    def install(command, scratch, activity):
        packages.append(package := command[-1].partition("==")[0])
        licence = f"{command[-1].replace('==', '-')}.dist-info/licenses/LICENSE"
        for name in (*(f"{package}/{name}" for name in (*LEXICONS, VOICE_DETECTOR)), licence):
            (scratch / "new" / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / "new" / name).write_text("{}")

    monkeypatch.setattr(installer, "cache", lambda: tmp_path / "cache")
    monkeypatch.setattr(installer, "run", install)
    monkeypatch.setattr(voice_detector, "_installed", lambda: None)
    monkeypatch.setattr(exporter, "provide", lambda name: packages.append("the exporter"))
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    return packages


@pytest.fixture
def exported(monkeypatch):
    """The conversions that the pull hands to the exporter, with the weights of each one's vocoder."""
    handed = []

    def export(name, conversion):
        handed.append((conversion, conversion.vocoder and (conversion.vocoder / "pytorch_model.bin").read_bytes()))
        conversion.output.mkdir(exist_ok=True)
        for file, content in (graphs("model") | config(**conversion.source_config)).items():
            (conversion.output / file).write_bytes(content)
        return [Check("sound", "passed", "")]

    monkeypatch.setattr(build, "export", export)
    monkeypatch.setattr(plan, "transformers_bounds", lambda *_: {Stage.CONVERT: Bounds()})
    return handed


@pytest.fixture
def pull(hub, command):
    def pull(files, *flags):
        hub.models[NAME] = files
        return command("--pull", "--source_model", NAME, *flags)

    return pull


def test_a_ready_whisper_gets_its_task_and_the_settings_that_it_lacks(pull, repository):
    pull(READY_WHISPER | {"generation_config.json": b'{"num_beams": 1}'})
    settings = read_json(repository / NAME / "generation_config.json")
    assert (settings["is_multilingual"], settings["num_beams"]) == (True, 1)
    assert read_graph(repository / NAME / "graph.pbtxt").kind.name == "speech2text"


@pytest.mark.parametrize("files", [READY_WHISPER, WHISPER | {"model.safetensors": b"weights"}])
def test_a_whisper_gets_its_voice_detector_before_its_weights(pull, hub, repository, installed, exported, files):
    with installer.forbidden(), pytest.raises(SetupError, match="silero_vad, and this request may install nothing"):
        pull(files)
    assert "silero_vad" not in installed and all(name.endswith((".json", ".xml")) for name in hub.downloads)
    pull(files)
    assert {VOICE_DETECTOR, "data/LICENSE"} <= read_provenance(repository / NAME).files.keys()
    with installer.forbidden():
        pull(files, "--overwrite_models")
    assert installed.count("silero_vad") == 1


def test_a_copy_of_a_pulled_whisper_needs_no_package(pull, repository, installed):
    pull(READY_WHISPER | dict.fromkeys(voice_detector.FILES, b"its own"))
    assert ((repository / NAME / VOICE_DETECTOR).read_bytes(), installed) == (b"its own", [])


@pytest.mark.parametrize("has_lexicons", [True, False])
def test_a_ready_kokoro_comes_with_voices_and_lexicons(pull, repository, installed, has_lexicons):
    pull(READY_KOKORO | dict.fromkeys(LEXICONS if has_lexicons else (), b"{}"))
    assert {"voices/af_a.bin", *LEXICONS} <= files_of(repository / NAME).keys()
    assert read_graph(repository / NAME / "graph.pbtxt").kind.name == "text2speech"
    assert installed == ([] if has_lexicons else ["misaki"])


def test_kokoro_in_onnx_needs_one_graph_its_own_voices_and_no_exporter(pull, hub, repository, installed, exported):
    pull(ONNX | {"onnx/model_q4.onnx": b"other", "voices/af_a.bin": VOICE, "voices/af.bin": bytes(512 * 256 * 4)})
    assert sorted(hub.downloads) == ["config.json", "onnx/model.onnx", "tokenizer.json", "voices/af_a.bin"]
    assert {"voices/af_a.bin", *LEXICONS} <= read_provenance(repository / NAME).files.keys()
    pull(hub.models[NAME], "--overwrite_models")
    assert installed == ["misaki"]
    assert [conversion.weight_format for conversion, _ in exported] == ["fp16"] * 2


def test_kokoro_in_pytorch_is_converted_with_its_makers_code(pull, hub, installed, exported):
    pull(PYTORCH_KOKORO | {"voices/af_a.pt": b"voice", "samples/a.wav": b"sound"}, "--model_type", "kokoro")
    assert sorted(hub.downloads) == ["config.json", "kokoro-v1_0.pth", "voices/af_a.pt"]
    assert installed == ["misaki", "the exporter", "kokoro"]
    assert exported[0][0].libraries[Stage.CONVERT].name.startswith("kokoro")


def test_a_clone_of_kokoro_is_taken_for_a_folder(command, hub, exported, tmp_path, monkeypatch):
    (tmp_path / "Kokoro-82M/voices").mkdir(parents=True)
    for name, content in (PYTORCH_KOKORO | {"voices/af_a.pt": b"voice"}).items():
        (tmp_path / "Kokoro-82M" / name).write_bytes(content)
    monkeypatch.chdir(tmp_path)
    command("--pull", "--source_model", "Kokoro-82M")
    assert (len(exported), hub.downloads) == (1, [])


@pytest.mark.parametrize(("path", "is_kept"), [("voices/af_a.bin", True), ("../a.bin", False), ("C:/a.bin", False)])
def test_a_publishers_graph_may_name_only_the_models_own_voices(pull, repository, tmp_path, path, is_kept):
    options = {"models_path": "./", "voices": [{"name": "ann", "path": path}]}
    write_graph(tmp_path / "graph.pbtxt", TEXT_TO_SPEECH, options)
    pull(READY_KOKORO | {"graph.pbtxt": (tmp_path / "graph.pbtxt").read_bytes()})
    assert ("voices" in read_graph(repository / NAME / "graph.pbtxt").options) == is_kept


def test_no_rewritten_copy_outlives_its_model_as_a_file_of_the_users(pull, repository):
    sources = "".join(file.read_text(encoding="utf-8") for file in (ROOT / "ovms_py/engine").rglob("*.py"))
    copies = [repository / NAME / f".{name}" for name in re.findall(r'Rewrite\(\s*"(.+?)"', sources)]
    assert repository / NAME / ".snake" in copies
    pull(READY_WHISPER)
    for copy in copies:
        copy.mkdir()
        (copy / "stamp.json").write_text("{}")
    pull(READY_WHISPER, "--overwrite_models")
    assert [copy.name for copy in copies if copy.exists()] == []


def test_only_one_copy_of_a_whispers_weights_is_fetched(pull, hub, exported):
    copies = ("model.safetensors", "model.fp32-00001-of-00002.safetensors", "pytorch_model.bin")
    pull(WHISPER | dict.fromkeys(copies, b"weights"))
    assert hub.downloads == ["config.json", "model.safetensors"]
    assert (exported[0][0].kind.name, exported[0][0].weight_format) == ("speech2text", "int8")


def test_speecht5_gets_its_usual_vocoder_or_keeps_the_one_that_was_named(pull, hub, exported, tmp_path):
    hub.models |= {"microsoft/speecht5_hifigan": VOCODER, "acme/vocoder": VOCODER | {"pytorch_model.bin": b"tuned"}}
    (tmp_path / "mine").mkdir()
    for name, content in (VOCODER | {"pytorch_model.bin": b"mine"}).items():
        (tmp_path / "mine" / name).write_bytes(content)
    for flags in ([], ["--vocoder", "acme/vocoder"], [], ["--vocoder", tmp_path / "mine"], []):
        pull(SPEECHT5, "--overwrite_models", *flags)
    assert [vocoder for _, vocoder in exported] == [b"published", b"tuned", b"tuned", b"mine", b"mine"]


@pytest.mark.parametrize(
    ("files", "flags", "said"),
    [
        (ONNX, [], r"no usable voices/\*\.bin"),
        (PYTORCH_KOKORO, [], r"no usable voices/\*\.pt"),
        (config(model_type="kokoro") | graphs("model"), [], "cannot speak without a voice"),
        (ONNX | {"voices/af_a.bin": VOICE}, ["--weight-format", "int4"], "only fp16 and fp32"),
        (ONNX | {"voices/af_a.bin": VOICE}, ["--target_device", "NPU"], "that an NPU needs"),
        (ONNX, ["--model_type", "speecht5"], "is no speecht5 model"),
        (READY_WHISPER | {"openvino_decoder_model.xml": b"<net/>"}, [], "an older export"),
        (READY_WHISPER, ["--task", "text2speech"], "Leave out --task"),
        (READY_WHISPER | config(model_type="t5"), [], "is an encoder-decoder model"),
        (config(model_type="wav2vec2") | {"model.safetensors": b"w"}, ["--task", "speech2text"], "only Whisper is"),
        (SPEECHT5, ["--vocoder", NAME], "is no vocoder"),
        (SPEECHT5, ["--vocoder", "acme/absent"], "Check the spelling"),
        (SPEECHT5, ["--vocoder", "acme/wide"], "reads 128 mel bins"),
    ],
)
def test_what_could_not_speak_or_hear_is_refused_before_its_weights(pull, hub, repository, files, flags, said):
    hub.models["acme/wide"] = VOCODER | config(model_type="hifigan", model_in_dim=128)
    with pytest.raises(SetupError, match=said):
        pull(files, *flags)
    assert all(name.endswith((".json", ".xml")) for name in hub.downloads)
    assert not (repository / NAME).exists()
    assert not list(repository.rglob("*.partial"))


def test_lexicons_that_cannot_be_fetched_give_a_command_to_run(pull, hub, monkeypatch):
    def fail(*_):
        raise SetupError("ERROR: No matching distribution")

    monkeypatch.setattr(installer, "run", fail)
    with pytest.raises(SetupError, match=r"(?s)No matching distribution.*--no-deps.*misaki=="):
        pull(READY_KOKORO)
    assert hub.downloads == ["config.json"]
