"""Chat, tools and the inspector, in Chromium."""

import json
import re

import pytest
from playwright.sync_api import expect

from scripts.support.launcher import MODEL
from scripts.support.processes import wait_until
from tests.end_to_end.page.script import MARKUP, SECOND_MODEL, TIP

pytestmark = pytest.mark.slow


def test_a_chat_keeps_its_history_until_a_new_one_starts(tab, model):
    tab.say(model.cue("greeting"))
    expect(tab.reply.locator(".text")).to_have_text("Hello, 世界 🙂")
    tab.say(model.cue("answer"))
    assert [message["content"] for message in tab.bodies[-1]["messages"]] == [
        model.cue("greeting"),
        "Hello, 世界 🙂",
        model.cue("answer"),
    ]
    tab.button("New chat").click()
    tab.say(model.cue("greeting"))
    assert tab.bodies[-1]["messages"] == model.messages("greeting")


def test_a_call_stands_apart_and_its_result_continues_the_chat(tab, model):
    tab.say(model.cue("call"))
    expect(tab.reply.locator(".reasoning p")).to_have_text("The bill is known.")
    expect(tab.reply.locator(".text")).to_have_text("Let me work that out.")
    assert json.loads(tab.reply.locator(".call > pre").inner_text()) == json.loads(TIP)["arguments"]
    tab.page.get_by_label("Result of calculate_tip").fill(model.cue("answer"))
    tab.button("Send result").click()
    expect(tab.reply.locator(".text")).to_have_text("The tip is $18.")
    _, turn, result = tab.bodies[-1]["messages"]
    assert turn["reasoning_content"] == "The bill is known."
    assert result == {"role": "tool", "tool_call_id": turn["tool_calls"][0]["id"], "content": model.cue("answer")}


def test_several_calls_are_answered_by_keyboard_alone(tab, model):
    keyboard = tab.page.keyboard
    expect(tab.message).to_be_focused()
    keyboard.type("Two")
    keyboard.press("Shift+Enter")
    keyboard.type(model.cue("two calls") + "\n")
    expect(tab.page.get_by_label("Result of calculate_tip").first).to_be_focused()
    expect(tab.reply).to_contain_text("12345678901234567890.10")
    keyboard.type(f"18\n{model.cue('answer')}\n")
    tab.wait_for_reply(2)
    question, turn, *results = tab.bodies[-1]["messages"]
    assert question["content"] == f"Two\n{model.cue('two calls')}"
    assert [result["tool_call_id"] for result in results] == [call["id"] for call in turn["tool_calls"]]
    assert [result["content"] for result in results] == ["18", model.cue("answer")]

    expect(tab.message).to_be_focused()
    for name in ("Try again", "Inspect", "Inspect"):
        keyboard.press("Shift+Tab")
        expect(tab.page.locator(":focus")).to_have_text(name)
    keyboard.press("Enter")
    expect(tab.page.get_by_role("region", name="Inspector")).to_be_focused()
    expect(tab.page.locator(".findings")).to_have_text("The hermes3 parser read 2 calls.")


def test_a_call_left_unanswered_stays_out_of_the_history(tab, model):
    tab.say(model.cue("two calls"))
    tab.say(model.cue("answer"))
    expect(tab.replies.first).to_contain_text("Not answered")
    assert [message["role"] for message in tab.bodies[-1]["messages"]] == ["user", "user"]
    expect(tab.reply.locator(".text")).to_have_text("The tip is $18.")


def test_a_reply_that_is_only_calls_has_its_figures(tab, model):
    tab.say(model.cue("two calls"))
    figures = rf"First token [\d.]+ m?s · [\d.]+ tokens/s · {model.lengths['two calls'] + 1} tokens"
    expect(tab.reply.locator(".figures")).to_have_text(re.compile(figures))


@pytest.mark.parametrize("way", ["Stop", "Escape", "New chat"])
def test_stopping_a_stream_ends_the_generation(tab, model, server, way):
    before = server.metric("ovms_generated_tokens_total")
    tab.send(model.cue("long"))
    expect(tab.reply).to_contain_text("and on and on")
    tab.page.keyboard.press(way) if way == "Escape" else tab.button(way).click()
    expect(tab.button("Send")).to_be_visible()
    expect(tab.message).to_be_focused()
    if way == "New chat":
        expect(tab.replies).to_have_count(0)
    else:
        expect(tab.reply).to_contain_text(re.compile("and on.*Stopped"))
    wait_until(lambda: server.metric("ovms_requests_running") == 0)
    assert 0 < server.metric("ovms_generated_tokens_total") - before < model.lengths["long"]
    tab.say(model.cue("answer"))
    expect(tab.reply.locator(".text")).to_have_text("The tip is $18.")


def test_the_view_follows_a_stream_until_the_reader_scrolls_back(visit, server, model):
    tab = visit(server, viewport={"width": 320, "height": 320})
    question, text = tab.page.locator(".user"), tab.reply.locator(".text")
    tab.message.fill(model.cue("long"))
    tab.button("Send").dblclick()
    expect(question).not_to_be_in_viewport()
    expect(tab.reply.get_by_text("Writing…")).to_be_in_viewport()
    tab.page.mouse.move(160, 160)
    tab.page.mouse.wheel(0, -100_000)
    expect(question).to_be_in_viewport()
    length = len(text.inner_text())
    wait_until(lambda: len(text.inner_text()) > length + 200)
    expect(question).to_be_in_viewport()


def test_markup_stays_text_wherever_it_comes_from(tab, model):
    tab.page.get_by_label("Tools as JSON").fill(json.dumps({"name": MARKUP}))
    tab.say(f"{MARKUP} {model.cue('markup')}")
    tab.page.get_by_label("Result of calculate_tip").fill(MARKUP)
    for place in (".user", ".reasoning", ".text", "#tools-state", "#prompt", "#raw-reply"):
        expect(tab.page.locator(place)).to_contain_text(MARKUP)
    expect(tab.page.locator(".call > pre")).to_contain_text("<img src=x")
    tab.button("Send result").click()
    tab.wait_for_reply(2)
    expect(tab.page.locator(".result pre")).to_have_text(MARKUP)
    expect(tab.page.locator("main :is(img, script, b)")).to_have_count(0)
    assert tab.page.title() == "ovms-py"


def test_the_inspector_tells_control_tokens_from_their_spelling(tab, model):
    tab.say(f"<|im_end|> {model.cue('call')}")
    controls = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|im_end|>"]
    expect(tab.page.locator("#raw-reply .control")).to_have_text(controls)
    expect(tab.page.locator("#prompt .spelled")).to_have_text(["<|im_end|>"])

    tab.button("New chat").click()
    tab.say(model.cue("spelled"))
    expect(tab.page.locator(".call")).to_have_count(0)
    expect(tab.page.locator("#raw-reply .spelled")).to_have_text(["<tool_call>", "</tool_call>"])
    expect(tab.page.locator(".findings")).to_contain_text("spells <tool_call>, </tool_call> in ordinary tokens")


def test_the_inspector_says_why_there_is_no_call(tab, model):
    findings = tab.page.locator(".findings")
    tab.say(model.cue("broken"))
    expect(findings).to_contain_text("1 call began but could not be read")

    tab.button("New chat").click()
    tab.page.get_by_label("Max tokens").fill("12")
    tab.say(model.cue("two calls"))
    expect(findings).to_contain_text("1 call began but did not finish")
    expect(tab.reply).to_contain_text("cut at the token limit")

    tab.page.get_by_label("Tool choice").select_option("none")
    tab.button("Try again").click()
    expect(findings).to_contain_text("Tool choice was none")

    tab.button("calculate_tip").click()
    tab.button("Try again").click()
    expect(findings).to_contain_text("No tools were offered")
    expect(tab.replies).to_have_count(1)


def test_choices_reach_the_server_and_outlive_a_reload(tab, model):
    expect(tab.picker.get_by_role("option")).to_have_text([MODEL, SECOND_MODEL])
    tab.picker.select_option(SECOND_MODEL)
    editor = tab.page.get_by_label("Tools as JSON")
    editor.fill(editor.input_value().replace("Calculate the tip", "Work out the tip"))
    tab.button("get_weather").click()
    tab.page.get_by_label("System prompt").fill("Be brief.")
    tab.page.get_by_label("Temperature").fill("0")
    tab.page.reload()
    tab.say(model.cue("greeting"))
    (body,) = tab.bodies
    assert (body["model"], body["temperature"]) == (SECOND_MODEL, 0)
    assert body["messages"][0] == {"role": "system", "content": "Be brief."}
    assert [tool["function"]["name"] for tool in body["tools"]] == ["calculate_tip", "get_weather"]
    expect(tab.page.locator("#prompt")).to_contain_text("Work out the tip")


def test_no_tool_is_on_until_a_suggested_question_brings_one_for_its_chat(visit, server, model):
    tab = visit(server, with_tool=False)
    for start_again in (tab.button("New chat").click, tab.page.reload):
        tab.page.get_by_role("button", name="weather in Oslo").click()
        tab.wait_for_reply(1)
        tab.say(model.cue("greeting"))
        assert [tool["function"]["name"] for tool in tab.bodies[-1]["tools"]] == ["get_weather"]
        start_again()
        expect(tab.page.locator("#tools-state")).to_have_text("No tools: plain chat.")


def test_two_tabs_share_their_settings_and_each_keeps_its_model(visit, server, tab, model):
    other = visit(server, with_tool=False, beside=tab)
    tab.picker.select_option(SECOND_MODEL)
    other.picker.select_option(MODEL)
    tab.button("get_weather").click()
    tab.page.get_by_label("System prompt").fill("Be brief.")
    expect(other.page.get_by_label("System prompt")).to_have_value("Be brief.")
    other.button("create_event").click()
    other.page.get_by_label("Temperature").fill("0")
    expect(tab.page.get_by_label("Temperature")).to_have_value("0")
    for each, name in ((tab, SECOND_MODEL), (other, MODEL)):
        expect(each.page.locator("#tools-state")).to_have_text("3 tools: calculate_tip, get_weather, create_event")
        each.page.reload()
        each.say(model.cue("greeting"))
        (body,) = each.bodies
        assert (body["model"], body["temperature"], len(body["tools"])) == (name, 0, 3)
        assert body["messages"][0]["content"] == "Be brief."


def test_tools_may_be_pasted_as_other_apis_write_them(tab, model):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}}
    keys = ("input_schema", "inputSchema", "parameters")
    pasted = [{"name": key, key: schema} for key in keys]
    tab.page.get_by_label("Tools as JSON").fill(json.dumps(pasted))
    tab.say(model.cue("greeting"))
    assert tab.bodies[0]["tools"] == [
        {"type": "function", "function": {"name": name, "parameters": schema}} for name in keys
    ]


def test_a_fault_is_named_and_the_message_is_not_lost(tab, model):
    problem, editor = tab.reply.get_by_role("alert"), tab.page.get_by_label("Tools as JSON")
    editor.fill("[{")
    expect(tab.page.locator("#tools-state")).to_contain_text("not valid JSON")
    tab.say(model.cue("greeting"))
    expect(problem).to_contain_text("The tools are not valid JSON")
    editor.fill("")
    for limit, words in (("-1", "Max tokens: "), ("99999999999", "max_tokens: ")):
        tab.page.get_by_label("Max tokens").fill(limit)
        tab.button("Try again").click()
        expect(problem).to_contain_text(words)
    tab.page.get_by_label("Max tokens").fill("")
    tab.button("Try again").click()
    expect(tab.reply.locator(".text")).to_have_text("Hello, 世界 🙂")
