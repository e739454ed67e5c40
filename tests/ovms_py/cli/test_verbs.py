import base64
import io
import json
import re
import sys
from pathlib import Path

import platformdirs
import pytest

from ovms_py.cli import main, verbs
from ovms_py.cli.verbs import names, prompts, syntax
from ovms_py.cli.verbs.display import WordWrap
from ovms_py.errors import SetupError
from ovms_py.kinds import TEXT
from ovms_py.repository.config.graph import write_graph
from ovms_py.repository.pull.staging import Staging
from ovms_py.serving.suggestions import KNOWN, Machine, suggestions
from ovms_py.user_cache import user_cache, user_models
from scripts.support.checkout import ROOT
from scripts.support.mock_hub import READY

GB = 2**30
GRANITE = "ibm-granite/granite-4.0-350m"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.delenv("OVMS_MODEL_REPOSITORY_PATH", raising=False)
    monkeypatch.setattr("ovms_py.cli.logs.configure", lambda *_, **__: None)


def store(*stored):
    for name in stored:
        (user_models() / name).mkdir(parents=True)
        for file, content in READY.items():
            (user_models() / name / file).write_bytes(content)


def test_the_repository_is_the_user_s_unless_one_is_named(tmp_path, monkeypatch):
    assert syntax.parse(["ls"]).model_repository_path == tmp_path / "data/ovms-py/models"
    assert verbs.are_meant([])
    monkeypatch.setenv("OVMS_MODEL_REPOSITORY_PATH", "ours")
    assert syntax.parse(["ls"]).model_repository_path == tmp_path / "ours"
    assert syntax.parse(["ls", "--model_repository_path", "mine"]).model_repository_path == tmp_path / "mine"
    assert not verbs.are_meant([])


def test_on_windows_the_models_are_outside_the_cache_that_may_be_deleted(tmp_path, monkeypatch):
    for function in ("user_data_path", "user_cache_path"):
        monkeypatch.setattr(platformdirs, function, lambda name, **_: tmp_path / name)
    assert not user_models().is_relative_to(user_cache())


def test_flags_may_stand_anywhere_and_a_switch_takes_no_name():
    given = syntax.parse(["run", "--think", "a/b", "Say", "--text_only", "false", "hi", "--", "--json", "-"])
    assert (given.think, given.model, given.text_only) == (True, "a/b", False)
    assert given.prompt == ["Say", "hi", "--json", "-"]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("rnu", "Did you mean `ovms-py run`?"),
        ("acme/chat", "Did you mean `ovms-py run acme/chat`?"),
        ("serve acme/chat", "`ovms-py pull acme/chat` adds"),
        ("serve --model_path x", "serve does not take --model_path"),
        ("serve --port 1234", "Did you mean --rest_port?"),
        ("run a/b --sytem x", "Did you mean --system?"),
        ("rm", "MODEL"),
    ],
)
def test_a_mistake_gets_one_line(capsys, line, said):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    (error,) = capsys.readouterr().err.splitlines()
    assert said in error


@pytest.mark.parametrize(
    ("written", "found"),
    [
        ("a/Chat", "a/Chat"),
        ("a/chat:latest", "a/Chat"),
        ("CHAT", "a/Chat"),
        ("hf.co/a/Chat", "a/Chat"),
        ("a/Chat@v2", None),
        ("granite-4.0-350m", GRANITE),
        ("b/chat", None),
    ],
)
def test_a_name_may_be_shortened(written, found):
    assert names.find(written, ["a/Chat"], names.SUGGESTED) == found


def test_a_short_name_of_two_models_is_refused():
    with pytest.raises(SetupError, match="a/chat or b/chat"):
        names.find("chat", ["a/chat", "b/chat"])


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("ibm-granite/granit-4.0-350m", GRANITE),
        ("ibm/granite-4.0-350m", GRANITE),
        ("granite", GRANITE),
        ("qwen3:8b", "OpenVINO/Qwen3-8B-int4-ov"),
        ("smollm2:1.7b", "HuggingFaceTB/SmolLM2-1.7B-Instruct"),
        ("llama3.2", None),
    ],
)
def test_a_mistyped_name_gets_the_nearest(written, meant):
    assert names.nearest(written, names.SUGGESTED) == (f" Did you mean {meant}?" if meant else "")


def test_rm_deletes_nothing_if_a_name_is_wrong(capsys):
    store("acme/chat", "acme/coder")
    with pytest.raises(SystemExit, match=r"Did you mean acme/coder\?"):
        main(["rm", "acme/chat", "coder"])
    main(["rm", "acme/coder:latest"])
    assert capsys.readouterr().out == "Deleted acme/coder\n"
    main(["ls", "--json"])
    (left,) = json.loads(capsys.readouterr().out)
    assert (left["name"], left["size_bytes"]) == ("acme/chat", sum(map(len, READY.values())))


def store_ggufs(*files):
    folder = user_models() / "acme/chat"
    for file in (folder / file for file in files):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(b"GGUF")
        write_graph(file.with_name("graph.pbtxt"), TEXT, {"models_path": file.name})
    return folder


def listed(capsys):
    capsys.readouterr()
    main(["ls", "--json"])
    return {it["name"] for it in json.loads(capsys.readouterr().out)}


def test_each_gguf_file_of_a_folder_is_a_model_but_not_its_draft(capsys):
    folder = store_ggufs("chat-Q4_K_M.gguf", "chat-Q8_0.gguf", "acme-tiny-F16/tiny-F16.gguf")
    assert listed(capsys) == {"acme/chat:Q4_K_M", "acme/chat:Q8_0"}
    main(["rm", "hf.co/acme/chat:q4_k_m"])
    assert [file.name for file in folder.glob("*.gguf")] == ["chat-Q8_0.gguf"]
    main(["rm", "acme/chat:Q8_0"])
    assert not folder.exists()


def test_a_tag_never_means_an_older_version(capsys):
    store_ggufs("1/chat-Q8_0.gguf", "2/chat-Q8_0.gguf")
    assert listed(capsys) == {"acme/chat"}


def test_rm_deletes_no_listed_model_that_was_not_named(capsys):
    store("acme/chat")
    write_graph(store_ggufs("chat-Q8_0.gguf") / "graph.pbtxt", TEXT, {"models_path": "./"})
    with pytest.raises(SystemExit, match=r"ovms-py rm acme/chat acme/chat:Q8_0$"):
        main(["rm", "acme/chat"])
    assert listed(capsys) == {"acme/chat", "acme/chat:Q8_0"}
    main(["rm", "acme/chat", "acme/chat:Q8_0"])
    assert not listed(capsys)


def test_rm_of_a_gguf_file_spares_the_fine_tune_beside_it(capsys):
    (folder := store_ggufs("chat-Q8_0.gguf")).joinpath("model.safetensors").touch()
    main(["rm", "acme/chat:Q8_0"])
    assert [file.name for file in folder.iterdir()] == ["model.safetensors"]


def test_rm_deletes_no_file_behind_a_link(tmp_path):
    folder = store_ggufs("chat-Q4_K_M.gguf", "chat-Q8_0.gguf")
    folder.symlink_to(folder.rename(tmp_path / "elsewhere"))
    with pytest.raises(SystemExit, match="is a link"):
        main(["rm", "acme/chat:Q8_0"])
    assert (folder / "chat-Q8_0.gguf").exists()


def test_rm_frees_an_unfinished_download_by_the_name_that_began_it():
    (download := Staging(user_models() / "acme/chat").folder).mkdir(parents=True)
    main(["rm", "hf.co/acme/chat:Q8_0"])
    assert not download.exists()


@pytest.mark.parametrize("step", [1, 3, 1000])
def test_prose_is_wrapped_between_words_however_it_arrives(step):
    code, url = "```\nx = one + two + three\n```\n", "http://" + "a" * 50
    text, wrap = f"One two three four\n{code}see {url} 一二三四五六七\n", WordWrap()
    shown = "".join(wrap.feed(text[start : start + step], 10) for start in range(0, len(text), step))
    assert shown == f"One two\nthree four\n{code}see\n{url}\n一二三四五\n六七\n"


def test_suggestions_fit_the_machine():
    def largest(machine):
        return max((model.size_bytes for model in suggestions(machine)), default=0) / 1e9

    assert [largest(Machine(size * GB)) for size in (1, 4, 8, 16)] == [0, 0.4, 2.3, 3.1]
    assert largest(Machine(16 * GB, ("CPU", "GPU"))) == largest(Machine(8 * GB, ("CPU", "GPU.0"), 12 * GB)) == 5
    assert "NPU" not in names.advice("run", [], Machine(32 * GB, ("CPU", "GPU")))
    assert "--target_device NPU" in names.advice("run", [], Machine(32 * GB, ("CPU", "NPU")))


def test_each_suggested_score_is_in_the_docs():
    measured = (ROOT / "docs/performance.md").read_text(encoding="utf-8")
    for right, cases in (model.score.split(" of ") for model in KNOWN if model.score):
        assert re.search(
            rf"default flags \| {cases} \| {right} \||on {cases} held-out(?s:.*)No budget \| {right} ", measured
        )


@pytest.mark.parametrize(
    ("words", "file", "text"),
    [
        (["What is in ./a.png?"], "a.png", "What is in ?"),
        (["Describe", "my cat.JPG"], "my cat.JPG", "Describe"),
        ([r"What's my\ cat\ \(1\).png about"], "my cat (1).png", "What's  about"),
        (["It's 'my cat.webp', isn't it?"], "my cat.webp", "It's , isn't it?"),
        (["& 'my cat.png' Who?"], "my cat.png", "Who?"),
    ],
)
def test_an_image_takes_the_place_of_its_path(words, file, text):
    Path(file).write_bytes(b"pixels")
    message = prompts.user_message(prompts.typed_text(words), "model", takes_images=True)
    assert (message["content"], message["images"]) == (text, [base64.b64encode(b"pixels").decode()])


def test_an_image_that_the_model_will_not_see_is_never_passed_over(caplog):
    Path("a.png").touch()
    assert prompts.user_message("Resize a.png", "m", takes_images=False) == {"role": "user", "content": "Resize a.png"}
    assert "takes only text" in caplog.text
    with pytest.raises(SetupError, match=r"no image at \./b\.png"):
        prompts.user_message("Describe ./b.png", "m", takes_images=True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_piped_text_may_come_from_any_shell(monkeypatch, encoding):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("Grüße\r\n世界\r\n".encode(encoding))))
    assert prompts.piped_text() == "Grüße\n世界"


def test_a_piped_image_is_refused(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR")))
    with pytest.raises(SetupError, match="put its path in the prompt"):
        prompts.piped_text()
