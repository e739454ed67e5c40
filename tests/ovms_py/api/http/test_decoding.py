import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovms_py.api import limits
from ovms_py.api.http.body import decode
from ovms_py.api.http.wire import encode
from ovms_py.errors import InvalidRequest
from tests.support.fuzzing import fuzzed

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=15)


@fuzzed(100)
@given(VALUES)
def test_what_is_encoded_is_one_line_and_decodes_to_itself(value):
    assert len(encode(value).decode().splitlines()) == 1
    assert decode(encode(value)) == decode(json.dumps(value, indent=1).encode()) == value


def test_lone_surrogates_are_replaced_in_keys_too():
    assert decode(rb'{"\udc00a": ["\ud800"]}') == {"\ufffda": ["\ufffd"]}
    assert decode('["\ud800"]'.encode("utf-16", "surrogatepass")) == ["\ufffd"]


def test_the_depth_limit_is_exact():
    def nested(depth):
        return b"[" * depth + b"0" + b"]" * depth

    assert decode(nested(limits.JSON_DEPTH)) == json.loads(nested(limits.JSON_DEPTH))
    with pytest.raises(InvalidRequest, match="levels deep"):
        decode(nested(limits.JSON_DEPTH + 1))


def test_brackets_and_commas_in_a_string_count_for_nothing():
    text = "[{," * limits.JSON_VALUES
    assert decode(json.dumps([text]).encode()) == [text]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])
def test_values_are_counted_in_characters_whatever_the_encoding(encoding, monkeypatch):
    """In UTF-16 and -32, these letters hold the bytes of a quote, a comma and a bracket."""
    monkeypatch.setattr(limits, "JSON_VALUES", 100)
    text = '∀丬字",' * 200
    assert decode(json.dumps([text], ensure_ascii=False).encode(encoding)) == [text]
    with pytest.raises(InvalidRequest, match="more than 100 values"):
        decode(f'["∀", {"0," * 200} and no JSON'.encode(encoding))


@pytest.mark.parametrize("value", ["0", '""', "[]", '"a,\\"["'])
def test_too_many_values_are_refused_before_any_is_built(value, monkeypatch):
    monkeypatch.setattr(limits, "JSON_VALUES", 100)
    assert len(decode(("{" + ",".join(f'"{key},": {value}' for key in range(100)) + "}").encode())) == 100
    for crowded in (",".join([value] * 1000), ",".join([f"[[[{value}]]]"] * 50)):
        with pytest.raises(InvalidRequest, match="more than 100 values"):
            decode(f"[{crowded} and no JSON".encode())


@pytest.mark.parametrize("unit", ["😀", "a😀", '\\"', "é\n", "x" * 300])
@pytest.mark.parametrize("escaped", [False, True])
def test_a_long_string_is_read_whole(unit, escaped):
    assert decode(json.dumps(unit * 3000, ensure_ascii=escaped).encode()) == unit * 3000


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (rb'["C:\Users"]', r"Invalid .escape .line 1, column 5"),
        (rb'["\u12"]', "Invalid .uXXXX escape"),
        (b'["ab', "Unterminated"),
    ],
)
def test_a_broken_string_is_placed(body, cause):
    with pytest.raises(InvalidRequest, match=cause):
        decode(body)
