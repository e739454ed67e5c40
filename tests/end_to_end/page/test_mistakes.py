"""Images, and what a new user gets wrong, in Chromium."""

import base64
import io
import re

import pytest
from PIL import Image
from playwright.sync_api import expect

from scripts.support.launcher import MODEL
from tests.end_to_end.page.script import SECOND_MODEL, TRANSFER
from tests.support.pictures import data_url, quarters, saved

pytestmark = pytest.mark.slow

PNG = saved(quarters())
SVG = b'<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9"><rect width="9" height="9"/></svg>'
TOO_LONG = "1 " * 80_000


def test_images_come_by_button_paste_or_drop_and_go_back_if_the_model_cannot_see(tab, model):
    page, attached = tab.page, tab.page.get_by_role("list", name="Images to send").get_by_role("img")
    files = {"chosen.png": PNG, "old.bmp": saved(quarters(), "BMP"), "notes.txt": b"Hello", "extra.png": PNG}
    with page.expect_file_chooser() as chooser:
        tab.button("Add an image").click()
    chooser.value.set_files([{"name": name, "mimeType": "", "buffer": file} for name, file in files.items()])
    expect(page.get_by_role("alert")).to_contain_text("notes.txt could not be read as an image. Attach a PNG")
    page.locator("#chooser").set_input_files({"name": "logo.svg", "mimeType": "image/svg+xml", "buffer": SVG})
    expect(page.get_by_role("alert")).to_contain_text("logo.svg is an SVG drawing")
    tab.button("Remove extra.png").click()
    for way in ("paste", "drop"):
        assert not page.evaluate(TRANSFER, [way, f"{way}.png", list(PNG)])  # the browser's own action is prevented
    tab.send("What is this?")
    expect(page.get_by_role("alert")).to_have_text("Not sent. Could not process image: this model takes text only")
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


def test_the_page_recovers_from_a_proxys_502_and_follows_the_servers_models(tab, model, server):
    page, options = tab.page, tab.picker.get_by_role("option")
    expect(options).to_have_text([MODEL, SECOND_MODEL])
    page.route("**/v1/**", lambda route: route.fulfill(status=502, content_type="text/html", body="<h1>Bad</h1>"))
    tab.say(model.cue("greeting"))
    expect(page.get_by_role("alert")).to_contain_text(["HTTP status 502"] * 2)
    page.unroute("**/v1/**")
    second = server.http.get("/v1/models").json()["data"][1:]
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": second}))
    expect(options).to_have_text([SECOND_MODEL])
    tab.button("Try again").click()
    expect(tab.reply.locator(".text")).to_have_text("Hello, 世界 🙂")
    expect(page.get_by_role("alert")).to_have_count(0)
    assert tab.bodies[-1]["model"] == SECOND_MODEL


def test_a_proxys_own_answers_are_put_in_plain_words(tab, model):
    problem = tab.page.get_by_role("alert")
    for status, words in [
        (200, "with a web page. It may want you to sign in"),
        (401, "with HTTP status 401. It may want you to sign in"),
        (413, "with HTTP status 413. The request is larger than it allows."),
        (504, "with HTTP status 504. It gave up waiting"),
    ]:
        answer = {"status": status, "content_type": "text/html", "body": "<h1>nginx</h1>"}
        tab.page.route("**/chat/completions", lambda route, _, answer=answer: route.fulfill(**answer))
        tab.send(model.cue("greeting"))
        expect(problem).to_contain_text(f"A proxy answered in the server's place, {words}")
        tab.button("New chat").click()
    tab.page.route("**/v1/models", lambda route: route.fulfill(content_type="text/html", body="<h1>Sign in</h1>"))
    expect(problem).to_contain_text("with a web page")


def test_a_reply_stays_until_another_try_has_a_whole_one(tab, model):
    page, result = tab.page, tab.page.get_by_label("Result of calculate_tip")
    tab.say(model.cue("call"))
    result.fill(model.cue("answer"))
    half = 'data: {"choices": [{"delta": {"content": "Half"}}]}\n\n'
    for fail, words in [
        (lambda route: route.abort(), "does not answer"),
        (lambda route: route.fulfill(content_type="text/event-stream", body=half), "broke off"),
        (lambda route: route.fulfill(status=413, content_type="text/html", body="<h1>No</h1>"), "larger than"),
    ]:
        page.route("**/chat/completions", fail, times=1)
        tab.button("Try again").click()
        expect(page.get_by_role("alert")).to_contain_text(re.compile(f"The earlier reply stays.*{words}"))
        expect(tab.replies.locator(".text")).to_have_text(["Let me work that out."])
    page.route("**/chat/completions", lambda route: None)  # it never answers
    tab.button("Try again").click()
    tab.button("Stop").click()
    page.unroute_all(behavior="ignoreErrors")
    result.press("Enter")
    expect(tab.reply.locator(".text")).to_have_text("The tip is $18.")
    assert [message["role"] for message in tab.bodies[-1]["messages"]] == ["user", "assistant", "tool"]


def test_reasoning_is_shown_apart_and_can_be_folded(tab, model):
    tab.say(model.cue("call"))
    thought = tab.reply.get_by_text("The bill is known.")
    expect(thought).to_be_visible()
    expect(tab.reply).not_to_contain_text("think>")
    tab.reply.get_by_text("Reasoning").click()
    expect(thought).to_be_hidden()
    expect(tab.reply.get_by_text("Let me work that out.")).to_be_visible()
