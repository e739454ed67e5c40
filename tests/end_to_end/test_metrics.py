from scripts.support import playback
from scripts.support.launcher import MODEL, serve_model
from scripts.support.processes import wait_until
from tests.support.chat import post_chat, stream_chat

TOOLS = [{"type": "function", "function": {"name": "f"}}]
CALLS = "⟦[TOOL_CALLS]⟧f⟦[ARGS]⟧{}⟦[TOOL_CALLS]⟧f⟦[ARGS]⟧{'a': True}⟦[TOOL_CALLS]⟧f⟦[ARGS]⟧{oops}"


def test_requests_tokens_and_calls_are_counted():
    model = playback.build({"calls": CALLS}, "devstral")
    with serve_model(model.folder, "--metrics_enable", "--tool_parser", "devstral") as server:
        usage = post_chat(server, model.cue("calls"), tools=TOOLS).json()["usage"]
        with stream_chat(server, model.cue("calls"), tools=TOOLS) as events:
            assert list(events)
        assert post_chat(server, "Hi", stop_token_ids=[10**6]).status_code == 400
        assert post_chat(server, "Hi", model='forged"} 1\nlabel').status_code == 404
        wait_until(lambda: server.metric("ovms_current_graphs", name=MODEL) == 0)

        labels = {"name": MODEL, "api": "V3", "interface": "REST"}
        assert server.metric("ovms_requests_accepted", method="Unary", **labels) == 2
        assert server.metric("ovms_requests_accepted", method="Stream", **labels) == 1
        assert server.metric("ovms_graph_error", **labels) == 1
        assert server.metric("ovms_responses", method="Unary", **labels) == 1
        assert server.metric("ovms_graph_request_latency_us_count") == 2
        assert server.metric("ovms_time_to_first_token_seconds_count") == 2
        assert server.metric("ovms_prompt_tokens_total") == 2 * usage["prompt_tokens"]
        assert server.metric("ovms_generated_tokens_total") == 2 * usage["completion_tokens"]
        outcomes = {"parsed": 4, "repaired": 2, "broken": 2}
        assert {outcome: server.metric("ovms_tool_calls_total", outcome=outcome) for outcome in outcomes} == outcomes
        assert "forged" not in server.http.get("/metrics").text + server.log


def test_a_list_narrows_the_metrics():
    model = playback.build({"calls": CALLS}, "devstral")
    with serve_model(model.folder, "--metrics_enable", "--metrics_list", "ovms_current_graphs") as server:
        post_chat(server, "Hi")
        names = {line.split()[2] for line in server.http.get("/metrics").text.splitlines() if line.startswith("#")}
        assert names == {"ovms_current_graphs"}
