"""Pulling, unloading and deleting models under `serve`, from a hub on loopback, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from scripts.support.launcher import serve
from scripts.support.mock_hub import files_of, running_hub
from scripts.support.tested_models import COMMAND
from tests.end_to_end.page.script import MARKUP

pytestmark = pytest.mark.slow

NAME = "acme/parrot"
# Records each share that a bar has shown.
WATCH_THE_BAR = """() => {
    window.shares = [];
    const note = (changes) => shares.push(...changes.map((change) => change.oldValue));
    const options = { subtree: true, attributeFilter: ["value"], attributeOldValue: true };
    new MutationObserver(note).observe(document.body, options);
}"""


@pytest.fixture
def hub(model, tmp_path):
    with running_hub(tmp_path / "hub") as hub:
        hub.models[NAME] = files_of(model.folder)
        yield hub


@pytest.fixture
def repository(tmp_path):
    return tmp_path / "models"


@pytest.fixture
def tab(visit, hub, repository):
    with serve("--model_repository_path", repository, command=[*COMMAND, "serve"], env=hub.env) as server:
        yield visit(server, with_tool=False)


def test_a_new_user_pulls_a_model_chats_with_it_unloads_it_and_deletes_it(tab, hub, model, repository):
    page, keyboard = tab.page, tab.page.keyboard
    name, status = page.get_by_label("Its name on Hugging Face"), page.locator("#models-status")
    pulls, row = (page.get_by_role("list", name=label).get_by_role("listitem") for label in ("Pulls", "Stored"))
    expect(page.get_by_text("This server has no model yet")).to_be_visible()
    suggested = page.locator("#suggested li").first
    suggested.get_by_role("button").click()  # which this hub does not have
    expect(pulls.get_by_role("alert")).to_contain_text(suggested.get_by_role("heading").inner_text())
    pulls.get_by_role("button", name="Dismiss").click()
    expect(name).to_be_focused()
    name.fill(MARKUP)
    keyboard.press("Enter")
    expect(pulls.get_by_role("alert")).to_be_visible()
    expect(pulls.get_by_role("heading")).to_have_text(MARKUP)
    pulls.get_by_role("button", name="Dismiss").click()

    hub.stall_at = "openvino_model.bin"
    name.fill(NAME)
    keyboard.press("Enter")
    expect(pulls).to_contain_text(re.compile(r"Downloading \d+ [kM]B of \d+ MB"))
    assert float(pulls.get_by_role("progressbar").get_attribute("value")) < 1
    tab.button(f"Cancel pulling {NAME}").click()
    expect(status).to_contain_text("Stopped pulling")
    hub.go_on.set()
    page.evaluate(WATCH_THE_BAR)
    keyboard.press("Enter")
    expect(status).to_contain_text(f"Pulled {NAME}")
    assert "1" in page.evaluate("shares")
    expect(row).to_contain_text(re.compile(rf"{NAME}Chat.*MB on diskNot loaded"))

    tab.button(f"Chat with {NAME}").click()
    tab.say(model.cue("greeting"))
    expect(tab.reply.locator(".text")).to_have_text("Hello, 世界 🙂")
    tab.button("Models").click()
    expect(row).to_contain_text(re.compile(r"Loaded on CPU · [\d.]+ [MG]B of memory"))
    tab.button(f"Unload {NAME}").press("Enter")
    expect(row).to_contain_text("Not loaded")
    expect(row).to_be_focused()

    dialog = page.get_by_role("alertdialog", name=f"Delete {NAME}?")
    for key in ("Escape", "Enter"):  # the focus starts on Cancel
        tab.button(f"Delete {NAME}").click()
        expect(dialog).to_be_visible()
        keyboard.press(key)
        expect(dialog).to_be_hidden()
    tab.button(f"Delete {NAME}").click()
    assert (repository / NAME).is_dir()
    dialog.get_by_role("button", name="Delete").click()
    expect(row).to_have_count(0)
    assert not (repository / NAME).exists()
    tab.button("Chat").click()
    tab.button("New chat").click()
    tab.button("Get a model").click()
    expect(name).to_be_visible()
