import pytest

from io_processing.conversation import Image, Message, ToolCall
from ovms_py.api.openai.responses.items import History, MessageItem
from ovms_py.api.openai.responses.store import ResponseStore, StoredResponse, size_of
from ovms_py.api.openai.responses.tools import FunctionTool
from ovms_py.errors import NotFound


def put(store, name, size=1):
    store.put(
        StoredResponse(name, b"{}", History(), {f"item of {name}": MessageItem(role="assistant", content=name)}, size)
    )


def kept(store, names):
    found = ""
    for name in names:
        try:
            found += store.item(f"item of {name}").content
        except NotFound:
            with pytest.raises(NotFound):
                store.get(name)
    return found


def test_past_the_count_the_least_recently_used_goes():
    store = ResponseStore(max_count=2)
    put(store, "a")
    put(store, "b")
    store.get("a")
    put(store, "c")
    assert kept(store, "abc") == "ac"


def test_past_the_size_as_many_go_as_must():
    store = ResponseStore(max_bytes=10)
    for name, size in zip("abcd", (3, 3, 3, 7), strict=True):
        put(store, name, size)
    assert kept(store, "abcd") == "cd"
    store.delete("d")
    put(store, "e", 7)
    assert kept(store, "cde") == "ce"


def test_one_too_large_for_the_store_pushes_nothing_out():
    store = ResponseStore(max_bytes=10)
    put(store, "a")
    put(store, "b", 11)
    assert kept(store, "ab") == "a"


def test_size_counts_all_the_text():
    text = "x" * 10_000
    message = Message("assistant", text, text, [ToolCall(text, text, text)], images=[Image(text, "input")])
    assert 70_000 < size_of(History([message], found=[FunctionTool(name="f", description=text)])) < 73_000
