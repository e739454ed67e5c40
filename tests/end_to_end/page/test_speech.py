"""Dictation and reading aloud, with the real Whisper and Kokoro. Chromium's microphone plays a file."""

import json
import re
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect

from scripts.support import playback
from scripts.support.launcher import serve
from scripts.support.processes import clean_environment, wait_until
from scripts.support.speech import spoken, wav
from scripts.support.tested_models import pulled
from tests.end_to_end.page.script import GRAPH, TIP, call

pytestmark = pytest.mark.slow

KEY = "secret"
COMMAND = "Turn on the kitchen light."
REPLIES = {
    "mixed": f"⟦<think>⟧They want light.⟦</think>⟧The light is **on**.\n```\nlight()\n```\nGood night.\n{call(TIP)}",
    "unfinished": "The door is open. And",
}
# Notes what the page opens and plays, and changes neither.
WATCH = f"""
sessionStorage.setItem("ovms-py.key", "{KEY}");
Object.assign(window, {{ tracks: [], played: [] }});
const open = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
navigator.mediaDevices.getUserMedia = async (wanted) => {{
    const stream = await open(wanted);
    tracks.push(...stream.getTracks());
    return stream;
}};
const start = AudioBufferSourceNode.prototype.start;
AudioBufferSourceNode.prototype.start = function (when) {{
    played.push({{ when, node: this }});
    start.call(this, when);
}};"""
# The next reply streams until it is stopped, however fast the machine is.
HOLD_THE_END = """() => {
    const original = fetch;
    window.fetch = async (path, options) => {
        const response = await original(path, options);
        if (!path.endsWith("completions")) return response;
        window.fetch = original;
        const text = (await response.text()).replace("data: [DONE]", "");
        const start = (stream) => {
            stream.enqueue(new TextEncoder().encode(text));
            options.signal.onabort = () => stream.error();
        };
        return new Response(new ReadableStream({ start }), response);
    };
}"""
SOUND = """() => {
    const frame = ({ when }) => Math.round((when - played[0].when) * 24000);
    const mixed = new Array(frame(played.at(-1)) + played.at(-1).node.buffer.length).fill(0);
    for (const each of played) each.node.buffer.getChannelData(0).forEach((x, at) => (mixed[frame(each) + at] += x));
    return JSON.stringify(mixed);
}"""
IS_SILENT = "played.every(({ node }) => node.context.state === 'closed')"
TRACKS = "tracks.map((track) => track.readyState)"


@pytest.fixture(scope="module")
def model():
    return playback.build(REPLIES, "hermes3")


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    root = tmp_path_factory.mktemp("speech")
    (shutil.copytree(model.folder, root / "chat") / "graph.pbtxt").write_text(GRAPH)
    paths = {"whisper": pulled("transcription"), "kokoro": pulled("speech"), "chat": root / "chat"}
    entries = [{"config": {"name": name, "base_path": str(path)}} for name, path in paths.items()]
    (root / "config.json").write_text(json.dumps({"model_config_list": entries}))
    env = clean_environment() | {"API_KEY": KEY}
    with serve("--config_path", root / "config.json", "--load_on_demand", env=env) as server:
        server.http.headers["Authorization"] = f"Bearer {KEY}"
        yield server


@pytest.fixture(scope="module")
def microphone(tmp_path_factory):
    """Chromium reads it anew for each recording."""
    return tmp_path_factory.mktemp("microphone") / "heard.wav"


@pytest.fixture(scope="module")
def browser_flags(microphone):
    return ["--use-fake-device-for-media-stream", f"--use-file-for-fake-audio-capture={microphone}%noloop"]


@pytest.fixture
def tab(visit, server, speech_server, microphone):
    """Kokoro takes long to load, so the server that has it already does the speaking."""

    def speak(route):
        assert route.request.headers["authorization"] == f"Bearer {KEY}"
        sound = speech_server.http.post("/v1/audio/speech", json=route.request.post_data_json)
        tab.pcm += sound.content
        route.fulfill(status=sound.status_code, body=sound.content, content_type=sound.headers["content-type"])

    microphone.write_bytes(wav(np.zeros(16000, np.float32)))
    tab = visit(server, script=WATCH, permissions=["microphone"])
    tab.pcm = b""
    tab.page.route(f"{server.url}/v1/audio/speech", speak)
    expect(tab.picker).to_have_value("chat")
    return tab


def record(tab, seconds):
    tab.button("Dictate").press("Space")
    expect(tab.button("Dictate")).to_have_attribute("aria-pressed", "true")
    expect(tab.page.get_by_role("timer")).to_have_text(re.compile(f"0:(0[{seconds}-9]|[1-5].)"))


def speech_requests(tab):
    return [body for body in tab.bodies if "input" in body]


def wait_for(tab, expression):
    """Playwright's own way to wait evaluates a string in the page, which the policy forbids."""
    wait_until(lambda: tab.page.evaluate(expression), 120)


def test_speech_models_are_offered_without_being_loaded_and_never_for_chat(visit, server):
    loads = server.workers("whisper"), server.workers("kokoro")
    tab = visit(server, with_tool=False, script=WATCH)
    expect(tab.button("Dictate")).to_be_visible()
    expect(tab.page.get_by_label("Voice")).to_contain_text("bm_george (en-gb)")
    expect(tab.picker.get_by_role("option")).to_have_text(["chat"])
    tab.button("Models").click()
    for name, kind in {"whisper": "Speech to text", "kokoro": "Text to speech"}.items():
        expect(tab.page.locator("#stored li", has_text=name)).to_contain_text(kind)
        expect(tab.button(f"Chat with {name}")).to_be_hidden()
    assert (server.workers("whisper"), server.workers("kokoro")) == loads


def test_a_dictated_message_gets_a_spoken_answer(tab, model, microphone):
    microphone.write_bytes(wav(np.pad(spoken(COMMAND), (4000, 0))))
    tab.message.fill(model.cue("mixed"))
    record(tab, 3)
    tab.message.press("Enter")
    tab.wait_for_reply(1)
    assert words(tab.bodies[0]["messages"][0]["content"].removeprefix(f"{model.cue('mixed')} ")) == words(COMMAND)
    assert tab.page.evaluate(TRACKS) == ["ended"]

    wait_for(tab, f"played.length && {IS_SILENT}")
    expect(tab.button("Stop reading")).to_be_hidden()
    assert [body["input"] for body in speech_requests(tab)] == ["The light is on.", "Good night."]
    played, sent = np.array(json.loads(tab.page.evaluate(SOUND))), np.frombuffer(tab.pcm, "<i2") / 2**15
    assert len(played) >= len(sent) > 24000 and np.array_equal(played[played != 0], sent[sent != 0])  # but for gaps
    kept = tab.page.context.storage_state(indexed_db=True)["origins"]
    assert {item["name"] for origin in kept for item in origin["localStorage"]} <= {"ovms-py.tools"}


def test_sound_begins_while_the_reply_streams_and_ends_on_stop_or_a_new_message(tab, model):
    tab.page.get_by_label("Read replies aloud").select_option("Always")
    tab.page.get_by_label("Voice").select_option("am_adam")
    tab.page.reload()
    expect(tab.page.get_by_label("Voice")).to_have_value("am_adam")
    tab.page.evaluate(HOLD_THE_END)
    tab.send(model.cue("unfinished"))
    wait_for(tab, "played.length")
    expect(tab.reply).to_have_attribute("aria-busy", "true")
    tab.button("Stop").click()
    wait_for(tab, IS_SILENT)
    assert [(body["input"], body["voice"]) for body in speech_requests(tab)] == [("The door is open.", "am_adam")]

    tab.page.get_by_label("Read replies aloud").select_option("When I dictate")
    tab.button("New chat").click()
    tab.say(model.cue("mixed"))
    assert len(speech_requests(tab)) == 1
    tab.page.route("**/audio/speech", lambda route: None)  # unanswered, so that the reading cannot end by itself
    for interrupt in (lambda: tab.page.keyboard.press("Escape"), lambda: tab.say(model.cue("mixed"))):
        tab.button("Read aloud").click()
        expect(tab.button("Stop reading")).to_be_visible()
        interrupt()
        expect(tab.button("Stop reading")).to_be_hidden()


def test_a_recording_that_is_cancelled_or_silent_sends_nothing_and_one_that_fails_can_be_sent_again(tab, model):
    posts = []
    tab.page.on("request", lambda request: request.method == "POST" and posts.append(request.url))
    tab.message.fill("Typed")
    record(tab, 0)
    tab.page.keyboard.press("Escape")
    expect(tab.page.get_by_role("group", name="Recording")).to_be_hidden()
    expect(tab.page.locator("#announcer")).to_have_text("The recording was discarded.")
    wait_for(tab, f"{TRACKS}[0] === 'ended'")
    record(tab, 1)
    tab.button("Send").click()
    expect(tab.page.get_by_role("alert")).to_contain_text("No speech was heard.")
    expect(tab.message).to_have_value("Typed")
    assert [url.rpartition("/")[2] for url in posts] == ["transcriptions"]
    assert tab.page.evaluate(TRACKS) == ["ended", "ended"]

    alert = tab.page.get_by_role("alert")
    tab.page.route("**/v1/audio/*", lambda route: route.fulfill(status=503, json={"error": {"message": "Busy."}}))
    tab.say(model.cue("mixed"))
    tab.button("Read aloud").click()
    expect(alert).to_have_text("The reply could not be read aloud. Busy.")
    record(tab, 1)
    tab.button("Done").click()
    expect(alert).to_contain_text("The recording could not be transcribed. Busy.")
    tab.page.route("**/transcriptions", lambda route: route.fulfill(json={"text": " Hello."}))
    tab.button("Send the recording again").click()
    expect(tab.message).to_have_value("Hello.")
    expect(tab.message).to_be_focused()

    tab.page.context.clear_permissions()
    tab.page.context.grant_permissions([])  # which refuses all others
    tab.button("Dictate").click()
    expect(alert).to_contain_text("The microphone is blocked.")


def test_an_insecure_origin_is_told_its_remedy(browser, server):
    def forward(route):
        answer = server.http.get(route.request.url.removeprefix("http://box.test"))
        route.fulfill(body=answer.content, content_type=answer.headers["content-type"])

    with browser.new_context() as context:
        context.route("**/*", forward)
        page = context.new_page()
        page.goto("http://box.test/")
        page.get_by_role("button", name="Dictate").click()
        expect(page.get_by_role("alert")).to_contain_text("only on localhost or over HTTPS")


def words(text):
    return " ".join(re.findall(r"\w+", text.lower()))
