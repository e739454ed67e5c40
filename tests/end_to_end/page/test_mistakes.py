"""Images, and what a new user gets wrong, in Chromium."""

import base64
import io
import json

import pytest
from PIL import Image
from playwright.sync_api import expect

from scripts.support.launcher import MODEL
from tests.end_to_end.page.script import SECOND_MODEL
from tests.support.pictures import data_url, quarters, saved

pytestmark = pytest.mark.slow

PNG = saved(quarters())
TOO_LONG = "1 " * 80_000
TRANSFER = """([type, name, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], name, { type: "image/png" }));
    const options = { clipboardData: data, dataTransfer: data, bubbles: true, cancelable: true };
    return document.activeElement.dispatchEvent(new (type === "paste" ? ClipboardEvent : DragEvent)(type, options));
}"""


def test_images_come_by_button_paste_or_drop_and_go_back_if_the_model_cannot_see(tab, model):
    page, attached = tab.page, tab.page.get_by_role("list", name="Images to send").get_by_role("img")
    files = {"chosen.png": PNG, "old.bmp": saved(quarters(), "BMP"), "notes.txt": b"Hello", "extra.png": PNG}
    with page.expect_file_chooser() as chooser:
        tab.button("Add an image").click()
    chooser.value.set_files([{"name": name, "mimeType": "", "buffer": file} for name, file in files.items()])
    expect(page.get_by_role("alert")).to_have_text("notes.txt is not an image that this browser can read.")
    tab.button("Remove extra.png").click()
    for way in ("paste", "drop"):
        assert not page.evaluate(TRANSFER, [way, f"{way}.png", list(PNG)])  # the browser's own action is prevented
    tab.send("What is this?")
    expect(page.get_by_role("alert")).to_contain_text("Not sent. messages[0].content[0]")
    *images, text = tab.bodies[0]["messages"][0]["content"]
    urls = [image["image_url"]["url"] for image in images]
    assert text == {"type": "text", "text": "What is this?"} and urls[2:] == [data_url(PNG)] * 2
    for url in urls[:2]:
        sent = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])), formats=["PNG"])
        assert sent.convert("RGB").tobytes() == quarters().tobytes()
    expect(attached).to_have_count(4)
    expect(tab.message).to_have_value("What is this?")
    assert "base64" not in page.evaluate("JSON.stringify([localStorage, sessionStorage])")
    for name in ("chosen.png", "old.bmp", "paste.png", "drop.png"):
        tab.button(f"Remove {name}").click()
    tab.say(model.cue("greeting"))
    assert tab.bodies[-1]["messages"] == model.messages("greeting")


def test_the_editor_names_a_fault(tab):
    editor, state = tab.page.get_by_label("Tools as JSON"), tab.page.locator("#tools-state")
    city = {"city": {"type": "string"}}
    for tools, fault in [
        ({"name": "f", "parameters": {"properties": {"a": {"type": "str"}}}}, 'properties.a has the type "str"'),
        ({"name": "f", "parameters": {"properties": {"a": {"$ref": "#/$defs/A"}}}}, "#/$defs/A, which does not exist"),
        ([{"name": "f"}, {"function": {"name": "f"}}], "More than one tool is named f"),
        ({"name": ""}, "Tool 1 has an empty name"),
        ({"name": "f", "paramters": {}}, 'the unknown key "paramters"'),
        ({"function": {"name": "f"}, "parameters": {}}, '"parameters" belongs inside "function"'),
        ({"name": "f", "properties": city}, '"properties" belongs inside "parameters"'),
        ({"name": "f", "parameters": city}, 'belongs inside "properties"'),
    ]:
        editor.fill(json.dumps(tools))
        expect(state).to_contain_text(fault)
        expect(editor).to_have_attribute("aria-invalid", "true")
    properties = {"type": {"anyOf": [{"$ref": "#/$defs/a~1b"}, {"type": ["null"]}]}, "tree": {"items": {"$ref": "#"}}}
    schema = {"$defs": {"a/b": {"enum": [{"type": "str"}]}}, "properties": properties, "additionalProperties": False}
    editor.fill(json.dumps({"tools": [{"name": "f", "inputSchema": schema, "annotations": {}}]}))
    expect(state).to_have_text("1 tool: f")


def test_an_example_leaves_the_users_text_alone(tab, model):
    editor, state = tab.page.get_by_label("Tools as JSON"), tab.page.locator("#tools-state")
    own = '{"name":"get_weather",  "description":"]\\",", "parameters":{"maximum": 12345678901234567891}}'
    for text in (own, f"[{own}]", f'{{"stop": [], "tools": [{own}], "n": [1]}}'):
        editor.fill(text)
        tab.button("get_weather").click()
        expect(editor).to_have_value(text)
        for name, names in [
            ("calculate_tip", "2 tools: get_weather, calculate_tip"),
            ("create_event", "3 tools: get_weather, calculate_tip, create_event"),
            ("calculate_tip", "2 tools: get_weather, create_event"),
            ("create_event", "1 tool: get_weather"),
        ]:
            tab.button(name).dispatch_event("click")
            expect(state).to_have_text(names)
            assert own in editor.input_value()
    tab.say(model.cue("greeting"))
    assert tab.bodies[0]["tools"][0]["function"]["parameters"] == {"maximum": 12345678901234567891}


def test_what_is_too_long_goes_back_and_a_required_call_can_be_answered(tab, model):
    problem, result = tab.page.get_by_role("alert"), tab.page.get_by_label("Result of calculate_tip")
    choice = tab.page.get_by_label("Tool choice")
    choice.select_option("required")
    tab.send(TOO_LONG)
    expect(problem).to_contain_text("maximum context length")
    assert tab.message.input_value() == TOO_LONG and tab.replies.count() == 0
    choice.select_option("auto")  # the playback model loses its place under a grammar
    tab.say(model.cue("call"))
    choice.select_option("required")
    result.fill(TOO_LONG)
    tab.button("Send result").click()
    expect(problem).to_contain_text("maximum context length")
    expect(result).to_be_focused()
    assert result.input_value() == TOO_LONG
    result.fill(model.cue("answer"))
    result.press("Enter")
    expect(tab.reply.locator(".text")).to_have_text("The tip is $18.")
    expect(problem).to_have_count(0)
    assert [body["tool_choice"] for body in tab.bodies] == ["required", "auto", "auto", "auto"]
    assert [message["role"] for message in tab.bodies[-1]["messages"]] == ["user", "assistant", "tool"]


def test_a_double_click_on_stop_only_stops(tab, model):
    tab.send(model.cue("long"))
    expect(tab.reply).to_contain_text("and on")
    tab.message.fill("A draft")
    tab.button("Stop").dblclick(delay=100)
    expect(tab.reply).to_contain_text("Stopped")
    expect(tab.message).to_have_value("A draft")
    assert len(tab.bodies) == 1


def test_the_page_recovers_from_a_proxys_502_and_follows_the_servers_models(tab, model):
    page, options = tab.page, tab.page.get_by_label("Model").get_by_role("option")
    expect(options).to_have_text([MODEL, SECOND_MODEL])
    page.route("**/v1/**", lambda route: route.fulfill(status=502, content_type="text/html", body="<h1>Bad</h1>"))
    tab.say(model.cue("greeting"))
    expect(page.get_by_role("alert")).to_contain_text(["HTTP status 502"] * 2)
    page.unroute("**/v1/**")
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": [{"id": SECOND_MODEL}]}))
    expect(options).to_have_text([SECOND_MODEL])
    tab.button("Try again").click()
    expect(tab.reply.locator(".text")).to_have_text("Hello, 世界 🙂")
    expect(page.get_by_role("alert")).to_have_count(0)
    assert tab.bodies[-1]["model"] == SECOND_MODEL


def test_reasoning_is_shown_apart_and_can_be_folded(tab, model):
    tab.say(model.cue("call"))
    thought = tab.reply.get_by_text("The bill is known.")
    expect(thought).to_be_visible()
    expect(tab.reply).not_to_contain_text("think>")
    tab.reply.get_by_text("Reasoning").click()
    expect(thought).to_be_hidden()
    expect(tab.reply.get_by_text("Let me work that out.")).to_be_visible()
