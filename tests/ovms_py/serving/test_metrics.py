from contextvars import copy_context

from ovms_py.serving import metrics
from ovms_py.serving.metrics import start_record


def test_names_that_select_no_metric_are_found():
    known = ["ovms_current_graphs", "ovms_prompt_tokens_total", "ovms_requests_waiting", "ovms_worker_restarts"]
    assert metrics.unknown_names([*known, "ovms_curent_graphs"]) == ["ovms_curent_graphs"]


def test_a_request_is_counted_under_the_alias_that_it_named():
    def request():
        record = start_record()
        record.model, record.is_served = "second name", True
        with metrics.RequestMeter("first name", stream=False) as meter:
            meter.accept(7)

    copy_context().run(request)
    assert b'ovms_prompt_tokens_total{name="second name"} 7.0' in metrics.exposition({}, ())
