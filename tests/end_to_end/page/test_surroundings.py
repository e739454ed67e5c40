"""The page with a key, without a server, on a phone, in the dark, and under its policy."""

import pytest
from playwright.sync_api import Error, expect

from scripts.support.launcher import serve_model
from scripts.support.processes import wait_until

pytestmark = pytest.mark.slow

KEY = "schlüssel-鍵"
PHONE = {"viewport": {"width": 320, "height": 640}, "is_mobile": True, "has_touch": True}
# Panels scroll by themselves, so the document's width alone would not show an overflow.
TOO_WIDE = """[...document.querySelectorAll('html, .panel, #scroller')]
    .filter((box) => box.scrollWidth > Math.min(box.clientWidth, 320)).map((box) => box.id || box.tagName)"""


def test_the_key_is_asked_for_and_a_lost_server_is_reported(visit, model, tmp_path):
    (tmp_path / "key").write_text(KEY, encoding="utf-8")
    with serve_model(model.folder, "--api_key_file", tmp_path / "key") as server:
        tab = visit(server)
        dialog, keyboard = tab.page.get_by_role("dialog"), tab.page.keyboard
        expect(dialog).to_be_visible()
        keyboard.press("Escape")
        expect(tab.page.get_by_role("alert")).to_contain_text("This server needs an API key.")
        tab.send(model.cue("greeting"))
        expect(dialog.get_by_label("API key")).to_be_focused()
        keyboard.type("wrong\n")
        expect(dialog.get_by_role("alert")).to_have_text("The server did not accept that key.")
        keyboard.type(f"{KEY}\n")
        expect(tab.reply.locator(".text")).to_have_text("Hello, 世界 🙂")
        expect(tab.page.get_by_role("alert")).to_have_count(0)

        tab.page.reload()
        tab.send(model.cue("long"))
        expect(tab.reply).to_contain_text("and on")
        assert KEY not in tab.page.evaluate("JSON.stringify(localStorage)")
    expect(tab.reply.get_by_role("alert")).to_contain_text("broke off")
    expect(tab.reply).to_contain_text("and on")


def test_an_unreachable_server_is_reported(tab, model):
    expect(tab.picker).not_to_have_value("")
    tab.page.context.set_offline(True)
    tab.say(model.cue("greeting"))
    expect(tab.reply.get_by_role("alert")).to_contain_text("The server does not answer")
    tab.page.context.set_offline(False)
    tab.button("Try again").click()
    expect(tab.reply.locator(".text")).to_have_text("Hello, 世界 🙂")


def test_a_narrow_screen_shows_one_view_at_a_time_and_nothing_overflows(visit, server, model):
    tab = visit(server, **PHONE)
    tab.say(f"{'u' * 200} {model.cue('wide')}")
    expect(tab.button("Send")).to_be_in_viewport(ratio=1)
    views = {"Chat": "#chat", "Tools": "#setup", "Inspector": "#inspector", "Models": "#models"}
    for name, selector in views.items():
        tab.button(name).tap()
        if name == "Models":
            expect(tab.page.locator("#stored li")).to_have_count(2)
        assert [each for each in views.values() if tab.page.locator(each).is_visible()] == [selector]
        assert tab.page.evaluate(TOO_WIDE) == []
    tab.button("Chat").tap()
    tab.button("Inspect").tap()
    expect(tab.page.locator("#raw-reply")).to_be_in_viewport()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_is_legible_in_both_schemes(visit, server, model, scheme):
    tab = visit(server, color_scheme=scheme)
    tab.say(f"<think> {model.cue('call')}")
    colours = tab.page.evaluate(COLOURS_OF_TEXT)
    tab.button("Models").click()
    expect(tab.page.locator("#stored")).to_contain_text("Loaded on")
    colours += tab.page.evaluate(COLOURS_OF_TEXT)
    assert len(colours) > 20
    assert [(text, ink, paper) for text, ink, paper in colours if contrast(ink, paper) < 4.5] == []  # WCAG AA
    assert all((luminance(paper) < 0.5) == (scheme == "dark") for text, _, paper in colours if text == "ovms-py")


def test_the_policy_keeps_a_string_from_becoming_markup(tab):
    with pytest.raises(Error, match="TrustedHTML"):
        tab.page.evaluate("document.body.innerHTML = '<b>bold</b>'")
    wait_until(lambda: tab.page.title() and tab.faults)  # Playwright delivers events only during a call
    assert tab.faults.pop() == "policy: require-trusted-types-for"


COLOURS_OF_TEXT = """() => {
    const channels = (colour) => colour.match(/[\\d.]+/g).map(Number);
    const paper = (box) => {
        const colour = channels(getComputedStyle(box).backgroundColor);
        return colour[3] === 0 ? paper(box.parentElement) : colour;
    };
    const hasText = (box) => [...box.childNodes].some((node) => node.nodeType === Node.TEXT_NODE && node.data.trim());
    return [...document.body.querySelectorAll("*")]
        .filter((box) => box.checkVisibility() && hasText(box))
        .map((box) => [box.textContent, channels(getComputedStyle(box).color), paper(box)]);
}"""


def luminance(colour):
    linear = [
        part / 12.92 if part <= 0.04045 else ((part + 0.055) / 1.055) ** 2.4 for part in (c / 255 for c in colour)
    ]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


def contrast(one, other):
    darker, lighter = sorted(map(luminance, (one, other)))
    return (lighter + 0.05) / (darker + 0.05)
