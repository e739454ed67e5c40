"""A server with an embedder, a model with a short context and one that really sees, in Chromium."""

import json
import re
import shutil

import pytest
from PIL import Image, ImageDraw
from playwright.sync_api import expect

from scripts.support.launcher import serve
from scripts.support.tested_models import pulled
from tests.end_to_end.page.script import GRAPH, TIP, TRANSFER
from tests.support.pictures import saved

pytestmark = pytest.mark.slow

CONTEXT = 600
FILLER = "and " * 170  # three such messages fit, and four do not
# Records each text that the first card's arguments go through.
WATCH_THE_CARD = """() => {
    window.stages = new Set();
    const note = () => stages.add(document.querySelector(".call > pre")?.textContent);
    new MutationObserver(note).observe(document.body, { subtree: true, characterData: true });
}"""


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    root = tmp_path_factory.mktemp("several")
    short = shutil.copytree(model.folder, root / "short")
    (short / "graph.pbtxt").write_text(GRAPH)
    config = json.loads((short / "config.json").read_text()) | {"max_position_embeddings": CONTEXT}
    (short / "config.json").write_text(json.dumps(config))
    paths = {"embedder": pulled("embeddings"), "short": short, "vision": pulled("vision")}
    entries = [{"config": {"name": name, "base_path": str(path)}} for name, path in paths.items()]
    (root / "config.json").write_text(json.dumps({"model_config_list": entries}))
    with serve("--config_path", root / "config.json", "--load_on_demand", "--stream_tool_arguments") as server:
        yield server


@pytest.fixture
def plain(visit, server):
    return visit(server, with_tool=False)


def test_the_picker_holds_only_chat_models(plain):
    expect(plain.picker.get_by_role("option")).to_have_text(["short", "vision"])
    plain.page.evaluate("localStorage.setItem('ovms-py.model', 'embedder')")
    plain.page.reload()
    expect(plain.picker).to_have_value("short")


def test_a_dropped_picture_is_described_and_a_model_that_cannot_see_it_says_so(plain, model):
    page, hint = plain.page, plain.page.locator("#hint")
    picture = Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(picture).ellipse((48, 48, 208, 208), "red")
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill("16")
    page.evaluate(TRANSFER, ["drop", "circle.png", list(saved(picture))])
    expect(hint).to_have_text("short takes only text. Remove the image, or pick vision.")
    plain.picker.select_option("vision")
    plain.button("get_weather").click()
    expect(hint).to_contain_text("This goes with 1 tool.")
    plain.button("get_weather").click()
    expect(hint).to_be_empty()
    plain.say("What does this picture show?")
    expect(plain.reply.locator(".text")).to_contain_text(re.compile("red.*circle"))
    expect(plain.reply).not_to_contain_text("did not see")

    plain.picker.select_option("short")
    expect(hint).to_have_text("short takes only text, so it does not see the image in this chat.")
    plain.button("Try again").click()
    expect(page.get_by_role("alert")).to_contain_text(re.compile("earlier reply stays.*takes text only"))
    expect(plain.reply.locator(".text")).to_contain_text("circle")
    plain.say(model.cue("greeting"))
    expect(plain.reply).to_contain_text("The model did not see 1 image of this chat.")
    plain.button("New chat").click()
    expect(hint).to_be_empty()


def test_a_call_in_pieces_is_one_card_that_fills(tab, model):
    tab.page.evaluate(WATCH_THE_CARD)
    tab.say(model.cue("two calls"))
    cards = tab.reply.locator(".call > pre")
    expect(cards).to_have_count(2)
    written = cards.all_inner_texts()
    assert json.loads(written[0]) == json.loads(TIP)["arguments"]
    stages = tab.page.evaluate("[...stages].filter(Boolean)")
    assert len(stages) > 1 and all(written[0].startswith(stage) for stage in stages)
    tab.page.keyboard.type(f"18\n{model.cue('answer')}\n")
    expect(tab.reply.locator(".text")).to_have_text("The tip is $18.")
    _, turn, *results = tab.bodies[-1]["messages"]
    assert [call["function"] for call in turn["tool_calls"]] == [
        {"name": "calculate_tip", "arguments": text} for text in written
    ]
    assert [result["tool_call_id"] for result in results] == [call["id"] for call in turn["tool_calls"]]


def test_a_call_in_pieces_that_is_cut_takes_no_result(tab, model):
    tab.page.get_by_label("Max tokens").fill(str(model.lengths["two calls"] - 8))
    tab.say(model.cue("two calls"))
    expect(tab.reply.locator(".call").last).to_contain_text("takes no result")
    tab.page.get_by_label("Result of calculate_tip").fill(model.cue("answer"))
    tab.button("Send result").click()
    tab.wait_for_reply(2)
    _, turn, _ = tab.bodies[-1]["messages"]
    assert [json.loads(call["function"]["arguments"]) for call in turn["tool_calls"]] == [json.loads(TIP)["arguments"]]


def test_a_full_chat_goes_on_without_its_older_messages_or_afresh(plain, model):
    problem, shorten = plain.page.get_by_role("alert"), plain.button("Leave out older messages and send")
    questions = [f"{number} {FILLER}{model.cue('greeting')}" for number in range(6)]

    def sent():
        return [message["content"] for message in plain.bodies[-1]["messages"] if message["role"] == "user"]

    for question in questions[:3]:
        plain.say(question)
    plain.send(FILLER * 4)
    shorten.click()
    expect(problem).to_contain_text("Even alone, this does not fit")
    expect(plain.page.locator(".divider")).to_have_count(0)

    plain.send(questions[3])
    expect(problem).to_contain_text("the chat is full")
    assert sent() == questions[:4]
    shorten.click()
    plain.wait_for_reply(4)
    expect(plain.page.locator(".divider + .user")).to_have_text(questions[2])
    plain.say(questions[4])
    assert sent() == questions[2:5]

    plain.send(questions[5])
    plain.button("Start a new chat").click()
    plain.message.press("Enter")
    plain.wait_for_reply(1)
    assert sent() == questions[5:]


def test_a_reply_that_fills_the_context_can_be_written_again_with_room(plain, model):
    plain.say(FILLER * 3 + model.cue("greeting"))
    plain.say(model.cue("long"))
    expect(plain.page.get_by_role("alert")).to_contain_text("The context is full")
    cut = plain.reply.locator(".text").inner_text()
    plain.page.get_by_label("Max tokens").fill("100")
    plain.button("Leave out older messages and try again").click()
    expect(plain.page.locator(".divider")).to_be_attached()
    plain.wait_for_reply(2)
    assert len(plain.reply.locator(".text").inner_text()) > len(cut)
    expect(plain.reply).to_contain_text("cut at the token limit")
    expect(plain.page.get_by_role("alert")).to_have_count(0)


def test_under_the_flags_models_are_shown_and_the_way_to_manage_them_is_named(plain):
    plain.button("Models").click()
    rows = plain.page.get_by_role("list", name="Stored").get_by_role("listitem")
    expect(rows).to_contain_text(
        [re.compile(r"embedder.*Embeddings.*\d MB on disk.*Not loaded"), "Chat", "sees images"]
    )
    expect(plain.page.locator("#pull-refusal")).to_contain_text("ovms-py serve")
    expect(plain.page.get_by_role("button", name=re.compile("^(Pull|Delete|Chat with embedder)"))).to_have_count(0)
    plain.button("Chat with vision").click()
    expect(plain.picker).to_have_value("vision")
    expect(plain.message).to_be_focused()
