import shutil

import pytest

from ovms_py.engine.genai.model_files import check_model_files
from ovms_py.errors import SetupError
from scripts.support import playback


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(playback.build({"greeting": "Hello."}).folder, tmp_path / "model")


@pytest.mark.parametrize("name", ["openvino_model.bin", "openvino_model.xml", "openvino_tokenizer.bin"])
def test_a_truncated_or_missing_file_is_named(folder, name):
    check_model_files(folder, needs_detokenizer=True)
    (folder / name).write_bytes((folder / name).read_bytes()[:-200])
    with pytest.raises(SetupError, match=f"{name} is truncated"):
        check_model_files(folder, needs_detokenizer=True)
    (folder / name).unlink()
    with pytest.raises(SetupError, match=f"{name} is missing"):
        check_model_files(folder, needs_detokenizer=True)
