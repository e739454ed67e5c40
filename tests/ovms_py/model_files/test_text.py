import pytest

from ovms_py.model_files.text import read_json, read_text


@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["bare", "marked"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_utf_8_and_utf_16_are_read_with_or_without_a_byte_order_mark(tmp_path, encoding, mark):
    (path := tmp_path / "saved").write_bytes(f'{mark}{{"a":\r\n"Grüße 世"}}'.encode(encoding))
    assert read_text(path) == '{"a":\n"Grüße 世"}'
    assert read_json(path) == {"a": "Grüße 世"}
