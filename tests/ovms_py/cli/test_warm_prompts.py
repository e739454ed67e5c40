import json

import pytest

from ovms_py.cli.warm_prompts import read_warm_prompts
from ovms_py.errors import SetupError

QUESTION = {"role": "user", "content": "And you?"}
EXAMPLE = [{"role": "user", "content": "Ça va?"}, {"role": "assistant", "content": "Oui."}]
ONE = {"model": "a", "messages": [{"role": "system", "content": "Be brief."}, QUESTION]}
TWO = {"model": "b", "messages": [*EXAMPLE, QUESTION], "cache_salt": "alice", "stream": True}
LINES = "\n".join(json.dumps(body, ensure_ascii=False) for body in (ONE, TWO))


@pytest.mark.parametrize(
    "content",
    [
        LINES.encode(),
        LINES.replace("\n", "\r\n\r\n").encode("utf-16"),
        json.dumps([ONE, TWO], indent=2).encode("utf-8-sig"),
        (json.dumps(ONE, indent=2) + json.dumps(TWO, indent=2)).encode(),
    ],
    ids=["lines", "PowerShell", "list", "joined files"],
)
def test_all_before_each_question_is_read(tmp_path, content):
    (file := tmp_path / "warm").write_bytes(content)
    read = [(name, prompt.content) for name, prompt in read_warm_prompts(file)]
    found = [(name, [each.content for each in it.prompt.messages], it.sampling.cache_salt) for name, it in read]
    assert found == [("a", ["Be brief."], ""), ("b", ["Ça va?", "Oui."], "alice")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (" \n", "holds no request"),
        ("[]", "holds no request"),
        (LINES[:-1], r"warm:2: this is not valid JSON"),
        (LINES + '\n"Be brief."', r"warm:3: .* must be a JSON object"),
        (json.dumps([ONE, {"messages": [QUESTION]}]), r"warm:1, request 2: .* model: Field required"),
        (json.dumps(ONE | {"tools": [{"function": {}}]}), r"tools\[0\].function.name"),
        (json.dumps(ONE | {"messages": [QUESTION]}), "warm:1: there is nothing to warm"),
        ("[" * 9999, "cannot be used"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_bad_file_is_refused_with_the_place_and_the_cause(tmp_path, content, message):
    (file := tmp_path / "warm").write_text(content, encoding="utf-8")
    with pytest.raises(SetupError, match=message):
        read_warm_prompts(file)
