import shutil

import pytest

from io_processing.conversation import Conversation, Message
from ovms_py.model_files.layout import VISION_LANGUAGE_GRAPH
from ovms_py.processor import read_processor
from ovms_py.settings import ModelSettings
from tests.support import mistral

TURNS = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"


@pytest.mark.parametrize("start", ["", "<s>"])
def test_a_prompt_begins_with_one_bos_whether_or_not_its_template_writes_it(tmp_path, start):
    folder = shutil.copytree(mistral.sentencepiece(), tmp_path / "model")
    (folder / VISION_LANGUAGE_GRAPH).write_text("<net/>")
    (folder / "chat_template.jinja").write_text(start + TURNS)
    processor = read_processor(ModelSettings("model", folder, text_only=True))
    ids, bos = processor.render(Conversation([Message("user", "Hello")])).ids, processor.vocabulary.require("<s>")
    assert (ids[0], ids.count(bos)) == (bos, 1)
