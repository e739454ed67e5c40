"""At load, batching is compared with the stateful graph, and a model that it miscomputes runs stateful."""

import json
import os
import shutil

import openvino
import openvino.opset13 as op
import pytest

from ovms_py.engine.genai import grammars
from ovms_py.engine.genai.reference import ReferenceModel
from scripts.support.launcher import MODEL, serve_model
from scripts.support.tested_models import EXACT
from tests.support.miniatures import miniature

pytestmark = pytest.mark.slow

CHECKED = "batching differs from the stateful graph"
PROMPT = list(range(1000, 1040))


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(miniature("llama"), tmp_path / "model", ignore=shutil.ignore_patterns(".*"))


def complete(server, **fields):
    body = {"model": MODEL, "prompt": PROMPT, "max_tokens": 8, "temperature": 0, "ignore_eos": True}
    return server.http.post("/v1/completions", json=body | fields).raise_for_status().json()["choices"][0]["text"]


def greedy_text(server, folder):
    graph, ids = ReferenceModel(folder, "CPU", EXACT), []
    while len(ids) < 8:
        ids.append(int(graph.read(ids[-1:] or PROMPT).argmax()))
    return complete(server, prompt=ids, echo=True, max_tokens=0)


def count_positions_within_each_call(folder, like="position_ids"):
    """As an export without `position_ids` may. Alone that is one model, but a batch of prompts makes it another."""
    graph = openvino.Core().read_model(miniature("llama") / "openvino_model.xml")
    positions = graph.input("position_ids")
    readers = positions.get_target_inputs()
    ones = op.broadcast(op.constant(1, openvino.Type.i64), op.shape_of(graph.input(like)))
    for reader in readers:
        reader.replace_source_output(op.cum_sum(ones, 1, exclusive=True).output(0))
    openvino.save_model(graph, folder / "openvino_model.xml", compress_to_fp16=False)


def test_a_right_model_batches_and_is_checked_once_for_each_version(folder):
    for is_checked in (True, False):
        with serve_model(folder) as server:
            assert "CPU, batching" in server.log
            assert (CHECKED in server.log) == is_checked
    weights = folder / "openvino_model.bin"
    before, content = weights.stat(), bytearray(weights.read_bytes())
    content[400] ^= 1
    weights.write_bytes(content)
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    with serve_model(folder) as server:
        assert CHECKED in server.log


def test_a_model_that_batching_miscomputes_runs_stateful(folder):
    count_positions_within_each_call(folder)
    for is_checked in (True, False):
        with serve_model(folder, "--plugin_config", exact(prompt_lookup=True)) as server:
            assert "CPU, stateful" in server.log and "batching miscomputes it" in server.log
            assert (CHECKED in server.log) == is_checked
            assert complete(server) == greedy_text(server, folder)


def test_a_graph_that_never_reads_its_positions_runs_stateful(folder):
    count_positions_within_each_call(folder, like="input_ids")
    with serve_model(folder) as server:
        assert "CPU, stateful" in server.log and "ignores position_ids" in server.log


def test_a_model_that_cannot_batch_runs_stateful(folder):
    openvino.save_model(grammars._graph(49152), folder / "openvino_model.xml")
    with serve_model(folder) as server:
        assert "CPU, stateful" in server.log and "no attention of a kind that the engine can batch" in server.log
        assert complete(server, skip_special_tokens=False)


@pytest.mark.parametrize(
    ("file", "setting"), [("config.json", {"vocab_size": 49200}), ("generation_config.json", {"repetition_penalty": 2})]
)
def test_speculation_is_off_from_the_start_where_its_tokens_could_reach_the_cache(folder, file, setting):
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | setting))
    with serve_model(folder, "--plugin_config", exact(prompt_lookup=True)) as server:
        assert "runs without prompt lookup" in server.log
        assert complete(server, repetition_penalty=1) == greedy_text(server, folder)


def test_a_repetition_penalty_does_not_change_how_others_are_served(folder):
    with serve_model(folder, "--plugin_config", exact(prompt_lookup=True)) as server:
        assert complete(server) == greedy_text(server, folder)
        assert complete(server, repetition_penalty=1.0001) == greedy_text(server, folder)
        body = {"model": MODEL, "prompt": PROMPT, "max_tokens": 1}
        usage = server.http.post("/v1/completions", json=body).json()["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == 32
        assert "runs without prompt lookup" not in server.log
        assert len(server.workers()) == 1
        for other in ({"presence_penalty": 1}, {"response_format": {"type": "json_object"}}):
            refusal = server.http.post("/v1/completions", json=body | other | {"repetition_penalty": 2})
            assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "repetition_penalty")
        assert server.http.post("/v1/completions", json=body | {"cache_salt": "a"}).status_code == 400


def test_more_beams_than_a_step_holds_are_refused(folder):
    with serve_model(folder, "--max_num_batched_tokens", 4) as server:
        assert complete(server, best_of=4)
        refusal = server.http.post("/v1/completions", json={"model": MODEL, "prompt": PROMPT, "best_of": 5})
        assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "best_of")


def exact(**properties):
    return json.dumps(EXACT | properties)
