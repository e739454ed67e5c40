"""A model's files change while it is served."""

import json
import os
import shutil
import signal
import sys
import time
from xml.etree import ElementTree

import numpy
import pytest

from scripts.support import playback
from scripts.support.launcher import MODEL, serve, serve_model
from scripts.support.processes import is_running, wait_until
from tests.support.chat import ENDLESS, post_chat, reply_to, stream_chat
from tests.support.vision import vision_miniature

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and links")]

NO_POLLING = ("--file_system_poll_wait_seconds", 0)
# The first token that each model adds has the same id, so either one's weights read wrongly with the other's tokenizer.
OLD, NEW = "[TOOL_CALLS] is old.", "<tool_call> is new."
SHORT_REPLIES = (
    'node { calculator: "HttpLLMCalculator" node_options { [type.googleapis.com/mediapipe.LLMCalculatorOptions]'
    '{ models_path: "./" max_tokens_limit: 20 colour: 1 } } }'
)


@pytest.fixture(scope="module")
def old():
    return playback.build({"reply": "⟦[TOOL_CALLS]⟧ is old."}, "devstral")


@pytest.fixture(scope="module")
def new():
    return playback.build({"reply": "⟦<tool_call>⟧ is new."}, "hermes3")


@pytest.fixture
def folder(old, tmp_path):
    return shutil.copytree(old.folder, tmp_path / "model")


@pytest.fixture
def link(old, tmp_path):
    return point(tmp_path / "current", old)


def point(link, model):
    staged = link.with_suffix(".next")
    staged.symlink_to(model.folder)
    return staged.replace(link)


def says(server, model):
    """Up to the end token, with every token spelled out."""
    fields = {"skip_special_tokens": False, "max_tokens": model.lengths["reply"]}
    return reply_to(server, model.cue("reply"), **fields)


def prompt_of(server):
    return post_chat(server, "Hi").json()["__verbose"]["prompt"]


def status(response):
    [version] = response.json()[MODEL]["model_version_status"]
    return version["state"], version["status"]["error_message"]


def reload(server):
    return status(server.http.post("/v1/config/reload"))


def kill_worker(server, worker):
    known = len(server.workers())
    os.kill(worker, signal.SIGKILL)
    return wait_until(lambda: server.workers()[known:])[0]


def test_an_edited_template_applies_at_a_reload_and_a_broken_one_loses_nothing(old, folder):
    template = folder / "chat_template.jinja"
    with serve_model(folder, "--verbose_response", *NO_POLLING) as server:
        assert (reload(server), len(server.workers())) == (("AVAILABLE", "OK"), 1)

        template.write_text("{% for %}")
        state, error = reload(server)
        assert (state, "chat_template.jinja, line 1" in error) == ("AVAILABLE", True)
        kill_worker(server, server.workers()[-1])
        wait_until(server.answers)
        assert says(server, old) == OLD

        template.write_text("Edited. " + playback.TEMPLATE)
        assert reload(server) == ("AVAILABLE", "OK")
        assert prompt_of(server).startswith("Edited. ")


def test_polling_waits_for_a_copy_to_end_while_the_old_model_answers(old, new, folder, tmp_path):
    content = (new.folder / "openvino_model.bin").read_bytes()
    with serve_model(folder) as server:
        folder.rename(tmp_path / "before")
        shutil.copytree(new.folder, folder, ignore=shutil.ignore_patterns("openvino_model.bin"))
        with (folder / "openvino_model.bin").open("wb", buffering=0) as weights:
            for byte in content[:60]:  # a slow copy, which the server looks at several times
                weights.write(bytes([byte]))
                assert says(server, old) == OLD
                time.sleep(0.04)
            weights.write(content[weights.tell() :])
        wait_until(lambda: not is_running(server.workers()[0]))
        assert says(server, new) == NEW
        assert len(server.workers()) == 2
        assert "did not load" not in server.log


def test_a_restart_takes_new_weights_only_with_their_tokenizer(old, new, link):
    with serve_model(link, *NO_POLLING) as server:
        point(link, new)
        kill_worker(server, server.workers()[-1])
        wait_until(server.answers)
        assert says(server, new) == NEW

        # Now the files change once the restart has found them unchanged.
        loading = kill_worker(server, server.workers()[-1])
        os.kill(loading, signal.SIGSTOP)
        point(link, old)
        os.kill(loading, signal.SIGCONT)
        wait_until(server.answers)
        assert says(server, old) == OLD


def test_neither_a_first_load_nor_the_check_of_a_grammar_mixes_two_models(old, new, link):
    with serve_model(link, *NO_POLLING, ready="/v2/health/live") as server:
        [loading] = wait_until(server.workers)
        os.kill(loading, signal.SIGSTOP)
        point(link, new)
        os.kill(loading, signal.SIGCONT)
        wait_until(server.answers)
        assert says(server, new) == NEW

        point(link, old)
        guided = {"response_format": {"type": "const_string", "value": "Yes."}, "max_tokens": 20}
        refusal = post_chat(server, "Hi", **guided)
        assert refusal.status_code == 503
        assert "has been reloaded" in refusal.text
        assert says(server, old) == OLD
        assert post_chat(server, "Hi", **guided).status_code == 200


def test_a_worker_whose_weights_are_overwritten_stops_at_once(old, folder):
    weights = folder / "openvino_model.bin"
    with serve_model(folder) as server:
        with stream_chat(server, old.cue("reply"), **ENDLESS) as events, weights.open("r+b") as file:
            file.write(weights.read_bytes())
            file.flush()
            wait_until(lambda: not is_running(server.workers()[0]), 30)
            assert "overwritten while in use" in list(events)[-1]["error"]["message"]
        wait_until(server.answers)
        assert says(server, old) == OLD


def test_a_model_that_was_unloaded_comes_back_with_its_new_files_and_their_graph(old, new, folder, tmp_path):
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"model_config_list": [{"config": {"name": MODEL}}]}))
    with serve("--config_path", config, "--load_on_demand", "--idle_unload_seconds", 1, *NO_POLLING) as server:
        assert says(server, old) == OLD
        wait_until(lambda: not is_running(server.workers()[-1]))
        shutil.copytree(new.folder, folder, dirs_exist_ok=True)
        (folder / "graph.pbtxt").write_text(SHORT_REPLIES)
        assert says(server, new) == NEW
        assert post_chat(server, "Hi", max_tokens=21, **ENDLESS).json()["usage"]["completion_tokens"] == 20


def test_a_lone_model_takes_the_graph_of_the_folder_that_replaces_it(old, new, folder, tmp_path):
    with serve_model(folder, *NO_POLLING) as server:
        folder.rename(tmp_path / "before")
        state, error = reload(server)
        assert (state, "does not exist" in error, says(server, old)) == ("AVAILABLE", True, OLD)

        shutil.copytree(new.folder, folder)
        (folder / "graph.pbtxt").write_text(SHORT_REPLIES)
        assert reload(server) == reload(server) == ("AVAILABLE", "OK")
        assert says(server, new) == NEW
        assert post_chat(server, "Hi", max_tokens=21, **ENDLESS).json()["usage"]["completion_tokens"] == 20
        assert server.log.count("colour has no effect") == 1


def test_a_copy_that_pauses_between_two_files_is_not_served_until_it_ends(old, new, folder):
    def copy(file):  # as rsync and archives do, so that the running worker keeps its weights
        shutil.copyfile(file, folder / ".incoming").replace(folder / file.name)

    first = [new.folder / name for name in ("openvino_model.xml", "openvino_model.bin", "config.json")]
    *middle, last = sorted(set(new.folder.glob("[!.]*")) - set(first))
    with serve_model(folder, *NO_POLLING) as server:
        for file in first:
            copy(file)
            state, error = reload(server)
            assert (state, "Finish copying" in error, says(server, old)) == ("AVAILABLE", True, OLD)
        for file in middle:
            copy(file)
        assert ("Finish copying" in reload(server)[1], says(server, old)) == (True, OLD)
        copy(last)
        assert (reload(server), says(server, new)) == (("AVAILABLE", "OK"), NEW)


def test_hard_links_to_a_served_folder_cause_no_reload(folder, tmp_path):
    with serve_model(folder, *NO_POLLING) as server:
        backup = shutil.copytree(folder, tmp_path / "backup", copy_function=os.link)
        assert (reload(server), len(server.workers())) == (("AVAILABLE", "OK"), 1)
        shutil.rmtree(backup)
        assert (reload(server), len(server.workers())) == (("AVAILABLE", "OK"), 1)


def test_weights_of_the_same_size_and_date_replace_the_rewritten_copy(tmp_path):
    def answer(server):
        return reply_to(server, "Hi", max_tokens=8, ignore_eos=True, skip_special_tokens=False)

    folder = shutil.copytree(vision_miniature("gemma3"), tmp_path / "model", ignore=shutil.ignore_patterns(".*"))
    weights = folder / "openvino_language_model.bin"
    constants = ElementTree.parse(weights.with_suffix(".xml")).iterfind(".//data[@element_type='f32'][@offset]")
    offset, size = max(((int(data.get("offset")), int(data.get("size"))) for data in constants), key=lambda at: at[1])
    tuned = numpy.fromfile(weights, numpy.uint8)
    tuned[offset : offset + size].view(numpy.float32)[:] *= -1
    tuned.tofile(staged := tmp_path / "tuned.bin")
    shutil.copystat(weights, staged)

    with serve_model(folder, "--text_only", "--cache_dir", tmp_path / "cache", *NO_POLLING) as server:
        before = answer(server)
        staged.replace(weights)
        assert reload(server) == ("AVAILABLE", "OK")
        after = answer(server)
    with serve_model(folder, "--text_only") as afresh:
        assert before != after == answer(afresh)
