"""What the page reads aloud of a reply, however the stream cuts it."""

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.slow

READ = """async ([text, size]) => {
    const prose = new (await import("./page/speech/prose.js")).Prose();
    const pieces = text.match(new RegExp(`.{1,${size}}`, "gsu"));
    return [pieces.flatMap((piece) => prose.add(piece)), prose.endLine()];
}"""
CASES = {
    "It is 3.5 km. Ask Dr. J. Smith! Why?": ["It is 3.5 km.", "Ask Dr. J. Smith!", "Why?"],
    "你好。今天很冷。": ["你好。", "今天很冷。"],
    "## Steps\n1. **Boil** it.\n- Add _one_ egg\n---\n> 2 * 3": ["Steps", "1. Boil it.", "Add one egg", "2 * 3"],
    "Run this:\n```py\nx = 1. Then\n\ny()\n```\nDone.": ["Run this:", "Done."],
    "1. Type\n   ````md\n   ```\n   No.\n   ````\nYes.\n~~~\nCut off": ["1. Type", "Yes."],
    "Use `grep`, as in `grep -r 'No. Never'` here.": ["Use grep, as in here."],
    "Set `top_p` to `0.9`, not `-1` or `f(x)`": ["Set top_p to 0.9, not -1 or"],
    "See [Fig. Two](http://a.test/x) or https://www.b.test/y?Z=1. Fine": ["See Fig. Two or b.test.", "Fine"],
    "| City | Heat |\n|---|---|\n| Oslo | 3 |": ["City, Heat", "Oslo, 3"],
    "<think>Hm. No.\nWait.</think>Yes. Sure": ["Yes.", "Sure"],
    'Let me see <tool_call>\n{"name": "f"}\n</tool_call>\n{\n  "a": "One. Two."\n}': ["Let me see"],
    "Write `<think>` first.\nThen stop.": ["Write first.", "Then stop."],
    "One.\r\n```\r\nx\r\n```\r\nTwo.": ["One.", "Two."],
    "🙂 ...": [],
}


def test_words_are_read_and_code_reasoning_calls_and_marks_are_not(tab):
    def read(text, size):
        early, last = tab.page.evaluate(READ, [text, size])
        return early + last

    for size in (1, 3, 1000):
        assert {text: read(text, size) for text in CASES} == CASES

    # A sentence is given once the next begins, and an endless one is cut between words.
    assert tab.page.evaluate(READ, ["It is hot. It i", 1]) == [["It is hot."], ["It i"]]
    early, last = tab.page.evaluate(READ, ["and on " * 200, 5])
    assert len(early) == 3
    assert " ".join(early + last) == ("and on " * 200).strip()


def test_without_speech_models_the_page_offers_no_speech(tab, model):
    tab.say(model.cue("greeting"))
    expect(tab.button("Try again")).to_be_visible()
    for control in ("#microphone", "#speech-settings", "button:text-is('Read aloud')"):
        assert not tab.page.locator(control).is_visible()
