"""What the playback model says to the page, and short ways to use the page."""

from playwright.sync_api import expect

GRAPH = """node { calculator: "HttpLLMCalculator" node_options { [type.googleapis.com/mediapipe.LLMCalculatorOptions] {
  models_path: "./" tool_parser: "hermes3" reasoning_parser: "qwen3" } } }"""
TRANSFER = """([type, name, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], name, { type: "image/png" }));
    const options = { clipboardData: data, dataTransfer: data, bubbles: true, cancelable: true };
    return document.activeElement.dispatchEvent(new (type === "paste" ? ClipboardEvent : DragEvent)(type, options));
}"""
MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script><b>&amp;</b>'
SECOND_MODEL = "acme/<b>second"
TIP = '{"name": "calculate_tip", "arguments": {"bill_total": 100, "tip_percentage": 18}}'
BIG_TIP = '{"name": "calculate_tip", "arguments": {"bill_total": 12345678901234567890.10, "tip_percentage": 5}}'
MARKUP_CALL = '{"name": "calculate_tip", "arguments": {"note": "<img src=x onerror=alert(1)>"}}'


def call(body):
    return f"⟦<tool_call>⟧\n{body}\n⟦</tool_call>⟧"


REPLIES = {
    "greeting": "Hello, 世界 🙂",
    "call": f"⟦<think>⟧The bill is known.⟦</think>⟧Let me work that out.\n{call(TIP)}",
    "two calls": f"{call(TIP)}\n{call(BIG_TIP)}",
    "spelled": f"<tool_call>\n{TIP}\n</tool_call>",
    "broken": call('{"name": "calculate_tip", "arguments": {"bill_total": one hundred}}'),
    "markup": f"⟦<think>⟧{MARKUP}⟦</think>⟧{MARKUP}{call(MARKUP_CALL)}",
    "wide": "w" * 300 + call(f'{{"name": "{"n" * 100}", "arguments": {{"text": "{"a" * 300}"}}}}'),
    "long": "and on " * 20_000,
    "answer": "The tip is $18.",  # last, so that its cue wins over an earlier one
}

_REPORT_VIOLATIONS = "addEventListener('securitypolicyviolation', (e) => reportFault(e.violatedDirective))"


class Visit:
    def __init__(self, context, url, with_tool):
        self.faults, self.bodies = [], []
        self.page = page = context.new_page()
        self._url = url
        page.set_default_timeout(60_000)
        page.expose_function("reportFault", lambda directive: self.faults.append(f"policy: {directive}"))
        page.add_init_script(_REPORT_VIOLATIONS)
        page.on("pageerror", lambda error: self.faults.append(f"uncaught: {error}"))
        page.on("request", self._note_request)
        page.goto(url)
        if with_tool:  # without a pointer, as a narrow screen hides the button
            page.locator("#examples").get_by_text("calculate_tip").dispatch_event("click")
        self.picker = page.get_by_role("combobox", name="Model")
        self.message = page.get_by_role("textbox", name="Message")
        self.replies = page.get_by_role("article")
        self.reply = self.replies.last

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def send(self, text):
        self.message.fill(text)
        self.message.press("Enter")

    def say(self, text):
        """Returns once the reply has ended."""
        before = self.replies.count()
        self.send(text)
        self.wait_for_reply(before + 1)

    def wait_for_reply(self, number):
        expect(self.replies.nth(number - 1)).to_have_attribute("aria-busy", "false")

    def _note_request(self, request):
        if not request.url.startswith(f"{self._url}/"):
            self.faults.append(f"left the origin: {request.url}")
        if request.method == "POST" and request.headers.get("content-type") == "application/json":
            self.bodies.append(request.post_data_json)
