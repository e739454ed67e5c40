import asyncio
import os

import pytest

from ovms_py.engine.snapshot import overwritten, take_snapshot
from ovms_py.settings import DraftSettings, ModelSettings
from scripts.support.processes import wait_until

FOLDER = ["config.json", "tokenizer.json", "openvino_model.bin", "openvino_tokenizer.xml", "1_Pooling/config.json"]
TEMPLATES = ["chat_template.jinja", "additional_chat_templates/tool_use.jinja"]
UNREAD = ["graph.pbtxt", "README.md", "123.blob", ".checked.json", ".int8-activations/model/config.json"]


def snapshot(model):
    return asyncio.run(take_snapshot(model))


def write(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("one")
    return {folder / name for name in names}


def test_a_folder_counts_with_its_draft_and_template_but_not_what_the_server_writes(tmp_path):
    read = write(tmp_path, [*FOLDER, *TEMPLATES, "draft/openvino_model.bin", "elsewhere/mine.txt"])
    write(tmp_path, UNREAD)
    draft, template = DraftSettings(tmp_path / "draft"), tmp_path / "elsewhere/mine.txt"
    assert snapshot(ModelSettings("m", tmp_path, draft=draft, chat_template=template)).keys() == read


def test_a_gguf_file_counts_with_its_parts_but_not_its_neighbours(tmp_path):
    read = write(tmp_path, ["a[1]-00001-of-00002.gguf", "a[1]-00002-of-00002.gguf", "generation_config.json"])
    read |= write(tmp_path, TEMPLATES)
    write(tmp_path, ["b.gguf", "config.json", "openvino_model.bin", *UNREAD])
    assert snapshot(ModelSettings("m", tmp_path / "a[1]-00001-of-00002.gguf")).keys() == read


@pytest.mark.skipif(os.name == "nt", reason="Windows gives no time of change")
def test_a_copy_that_keeps_the_size_and_the_date_is_a_change(tmp_path):
    model, [file] = ModelSettings("m", tmp_path), write(tmp_path, ["openvino_model.bin"])
    os.utime(file, (1, 1))
    before = snapshot(model)

    def copy_is_noticed():  # the file system's clock may need to tick first
        file.write_text("two")
        os.utime(file, (1, 1))
        return snapshot(model) != before

    wait_until(copy_is_noticed, 10)


def test_a_replaced_file_is_not_an_overwritten_one(tmp_path):
    model = ModelSettings("m", tmp_path)
    write(tmp_path, [*FOLDER, "staged"])
    before = snapshot(model)
    (tmp_path / "staged").replace(tmp_path / "tokenizer.json")
    (tmp_path / "config.json").chmod(0o600)
    (tmp_path / "openvino_model.bin").write_text("longer")
    assert overwritten(before, snapshot(model)) == [tmp_path / "openvino_model.bin"]
