"""Speech models' folders and graphs, without their weights."""

import json

import pytest

from ovms_py.errors import SetupError
from ovms_py.kinds import EMBEDDINGS, SPEECH_TO_TEXT, TEXT, TEXT_TO_SPEECH
from ovms_py.model_files.fingerprint import Fingerprint
from ovms_py.model_files.folder import ModelFolder
from ovms_py.model_files.layout import LEXICONS
from ovms_py.repository.config.catalog import list_models
from ovms_py.repository.config.graph import Graph, read_graph, write_graph
from ovms_py.repository.config.model_settings import default_graph, model_settings
from ovms_py.repository.recognition import recognise

CONFIGS = {
    "whisper": {"model_type": "whisper", "architectures": ["WhisperForConditionalGeneration"]},
    "kokoro": {"istftnet": {}, "plbert": {}, "vocab": {"a": 1}, "architectures": None},
    "speecht5": {"model_type": "speecht5", "architectures": ["SpeechT5ForTextToSpeech"]},
    "t5": {"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]},
    "llama": {"model_type": "llama", "architectures": ["LlamaForCausalLM"]},
}
GRAPHS = {
    "whisper": "encoder_model decoder_model tokenizer detokenizer",
    "kokoro": "model",
    "speecht5": "encoder_model decoder_model postnet vocoder tokenizer",
    "t5": "encoder_model decoder_model",
    "llama": "model",
}
OTHER_FILES = {"whisper": ("generation_config.json", "preprocessor_config.json"), "kokoro": LEXICONS}


def export(parent, name):
    (folder := parent / name).mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    for part in GRAPHS[name].split():
        (folder / f"openvino_{part}.xml").write_text(
            '<net><layers><layer><data offset="0" size="4"/></layer></layers></net>'
        )
        (folder / f"openvino_{part}.bin").write_bytes(b"1234")
    for file in OTHER_FILES.get(name, ()):
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_text("{}")
    return folder


def settings_of(folder, stem, fields):
    (folder / "graph.pbtxt").write_text(f"""node {{
      calculator: "{stem}Calculator"
      node_options: {{ [type.googleapis.com / mediapipe.{stem}CalculatorOptions]: {{
        models_path: "./", {fields}
      }} }}
    }}""")
    graph = read_graph(folder / "graph.pbtxt")
    assert not graph.warnings
    return model_settings("model", folder, graph, None)


@pytest.fixture
def kokoro(tmp_path):
    folder = export(tmp_path, "kokoro")
    (folder / "voices").mkdir()
    for file in (folder / "voices/new.bin", tmp_path / "bea.bin"):
        file.write_bytes(b"1")
    return folder


def test_the_task_is_detected_whatever_the_name(tmp_path):
    kinds = {"kokoro": TEXT_TO_SPEECH, "speecht5": TEXT_TO_SPEECH, "whisper": SPEECH_TO_TEXT}
    for name, kind in kinds.items():
        assert default_graph(export(tmp_path, name)) == Graph(kind, {"models_path": "./"})
        assert recognise(tmp_path / name, "my-embedding-reranker") == kind
    assert list_models(tmp_path) == list(kinds)


def test_a_graph_for_transcription_is_read(tmp_path):
    fields = """plugin_config: '{ "NUM_STREAMS": "1" }', target_device: "GPU", enable_word_timestamps: true,"""
    model = settings_of(export(tmp_path, "whisper"), "S2t", fields)
    assert (model.kind, model.device) == (SPEECH_TO_TEXT, "GPU")
    assert model.plugin_config == {"NUM_STREAMS": "1"}


@pytest.mark.parametrize(
    "voices",
    [
        'voices: [\n{ name: "ann",\n path: "voices/new.bin" },\n{ name: "bea", path: "../bea.bin", }\n]',
        'voices { name: "ann" path: "voices/new.bin" }, voices: { path: "../bea.bin" name: "bea" };',
        r'voices: [{ name: "ann" path: "voices\new.bin" }, { name: "bea" path: "..\\bea.bin" }]',
    ],
    ids=["list", "repeated", "Windows"],
)
def test_voices_and_speeds_are_read_and_outlast_an_edit(kokoro, voices):
    model = settings_of(kokoro, "T2s", f"{voices} speed_min: 0.5, speed_max: 2.5f")
    assert model.voices == {"ann": kokoro / "voices/new.bin", "bea": kokoro.parent / "bea.bin"}
    assert (model.kind, model.speed_min, model.speed_max) == (TEXT_TO_SPEECH, 0.5, 2.5)
    before = read_graph(kokoro / "graph.pbtxt")
    for path in (kokoro / "graph.pbtxt", kokoro / "new.pbtxt"):
        write_graph(path, TEXT_TO_SPEECH, before.options)
        assert read_graph(path) == before
        assert "speed_min: 0.5" in path.read_text()
        assert "ovms-py" not in path.read_text()


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ('voices { name: "ann" }', r"voices\[0\].path must be set"),
        ('voices { name: "ann" path: "absent.bin" }', "absent.bin is missing. Correct the path of the voice 'ann'"),
        ('voices: "ann"', "graph.pbtxt:4: voices"),
        ("speed_min: 5", "speed_min must not be above speed_max"),
        ("speed_max: nan", "speed_max: Value out of range"),
    ],
)
def test_a_wrong_graph_is_named(kokoro, fields, said):
    with pytest.raises(SetupError, match=said):
        settings_of(kokoro, "T2s", fields)


@pytest.mark.parametrize(
    ("name", "task", "said"),
    [
        ("whisper", TEXT, "Give it --task speech2text"),
        ("whisper", TEXT_TO_SPEECH, "Give it --task speech2text"),
        ("kokoro", EMBEDDINGS, "Give it --task text2speech"),
        ("llama", SPEECH_TO_TEXT, "such as text_generation"),
        ("t5", TEXT, "encoder-decoder"),
        ("t5", SPEECH_TO_TEXT, "encoder-decoder"),
    ],
)
def test_the_wrong_task_is_refused(tmp_path, name, task, said):
    with pytest.raises(SetupError, match=said):
        model_settings(name, export(tmp_path, name), Graph(task, {"models_path": "./"}), None)


@pytest.mark.parametrize("name", ["whisper", "kokoro", "speecht5"])
def test_each_missing_or_truncated_file_is_named(tmp_path, name):
    folder = export(tmp_path, name)
    ModelFolder(folder).check(needs_detokenizer=False)
    for file in (file for file in list(folder.rglob("*.*")) if file.name != "config.json"):
        content = file.read_bytes()
        for damage in (lambda path: path.write_bytes(path.read_bytes()[:-1]), lambda path: path.unlink()):
            damage(file)
            with pytest.raises(SetupError, match=file.name):
                ModelFolder(folder).check(needs_detokenizer=False)
        file.write_bytes(content)


@pytest.mark.parametrize("name", ["voices/new.bin", "voices/added.bin", "../bea.bin", LEXICONS[0]])
def test_a_changed_voice_or_lexicon_changes_the_model(kokoro, name):
    fingerprint = Fingerprint.take(settings_of(kokoro, "T2s", 'voices { name: "bea" path: "../bea.bin" }'))
    (kokoro / name).write_bytes(b"[1]")
    assert {file.name for file in fingerprint.changed()} == {(kokoro / name).name}
