from hypothesis import given
from hypothesis import strategies as st

from io_processing.vocabulary import Vocabulary
from ovms_py.api.openai.inspection import token_runs

END, CALL, SECOND_END = 256, 257, 258
PIECES = [*(bytes([byte]) for byte in range(256)), b"<end>", b"<call>", b"<end>"]
VOCABULARY = Vocabulary(PIECES, lambda text: list(text.encode()), special=[END, SECOND_END], added=[CALL])


def runs(*ids):
    return [(run.kind, run.text, run.id) for run in token_runs(ids, VOCABULARY)]


def test_a_token_and_its_spelling_differ():
    assert runs(CALL, *"é<call>世".encode(), END, END) == [
        ("control", "<call>", CALL),
        ("text", "é", None),
        ("spelled", "<call>", CALL),
        ("text", "世", None),
        ("control", "<end>", END),
        ("control", "<end>", END),
    ]


def test_a_cut_character_and_an_id_past_the_table_do_no_harm():
    assert runs(*"a世".encode()[:-1], CALL, 9999) == [("text", "a\ufffd", None), ("control", "<call>", CALL)]


@given(st.lists(st.sampled_from([[END], [CALL], [SECOND_END], b"<call>", b"<", b"end>", b"\xe4", b"\xb8\x96", b" "])))
def test_runs_lose_no_text_and_mark_exactly_the_control_tokens(groups):
    ids = [token for group in groups for token in group]
    assert "".join(text for _, text, _ in runs(*ids)) == VOCABULARY.text(*ids)
    assert [token for kind, _, token in runs(*ids) if kind == "control"] == [token for token in ids if token >= END]
