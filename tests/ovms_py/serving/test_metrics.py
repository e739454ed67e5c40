from ovms_py.serving import metrics


def test_names_that_select_no_metric_are_found():
    known = ["ovms_current_graphs", "ovms_prompt_tokens_total", "ovms_requests_waiting", "ovms_worker_restarts"]
    assert metrics.unknown_names([*known, "ovms_curent_graphs"]) == ["ovms_curent_graphs"]
