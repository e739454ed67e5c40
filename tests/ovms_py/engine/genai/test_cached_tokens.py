"""The count of cached tokens, against a model that replies with how many tokens the engine really gave it."""

import hmac
import random
import shutil

import numpy
import openvino
import openvino.opset15 as op
import pytest

from ovms_py.engine.genai.batching.logits import ReplyLogits
from ovms_py.engine.protocol import Generate, Sampling
from ovms_py.model_files.layout import language_graph
from ovms_py.settings import ModelSettings, SchedulerSettings
from scripts.correctness.differential import DEVICE, ON_DEVICE
from tests.support.engine import batching
from tests.support.miniatures import miniature
from tests.support.vision import vision_miniature

BLOCK = 32 if DEVICE == "CPU" else 16


def counting(name, folder, step_tokens=1024, **scheduler):
    source = language_graph(vision_miniature(name) if name == "llava" else miniature(name))
    shutil.copytree(source.parent, folder, ignore=shutil.ignore_patterns(".*", f"{source.stem}.*"))
    graph = openvino.Core().read_model(source)
    (result,) = graph.get_results()
    logits = result.input_value(0)
    if name == "llava":
        count = op.reduce_prod(op.shape_of(graph.input("position_ids")), 0)
    else:  # a sequence that grows the cache shares the step, and reads token -1
        count = op.reduce_sum(op.convert(op.not_equal(graph.input("input_ids"), numpy.int64(-1)), "i64"), [0, 1])
    is_count = op.equal(numpy.arange(logits.partial_shape[2].get_length()), count)
    answer = op.add(logits, op.multiply(op.convert(is_count, "f32"), numpy.float32(1000))).output(0)
    result.input(0).replace_source_output(answer)
    logits.set_names(set())
    answer.set_names({"logits"})
    openvino.save_model(graph, folder / source.name, compress_to_fp16=False)
    scheduler = SchedulerSettings(max_num_batched_tokens=step_tokens, **scheduler)
    return batching(
        ModelSettings(name, folder, device=DEVICE, plugin_config=ON_DEVICE, scheduler=scheduler), step_tokens // 2
    )


@pytest.fixture
def counts_of(monkeypatch):
    """The stated and the real count for a prompt, and its reply. A fork's answer is read before its bias hides it."""
    forks, process = [], ReplyLogits.process
    monkeypatch.setattr(ReplyLogits, "process", lambda self, row: (forks.append(row.argmax()), process(self, row))[1])

    def counts_of(batch, prompt):
        forks.clear()
        (reply,) = batch.complete([Generate(prompt, 3, 0, Sampling())])
        # A fork's second step is left out, as the job may read that token again.
        return reply.cached, len(prompt) - sum(forks[::2]) - reply.ids[0], reply.ids

    return counts_of


def turns(batch, count, counts_of):
    """Follow-ups, retries, edits and new conversations. Gives the stated and the real count for each."""
    chance, talks = random.Random(0), [[]]
    for _ in range(count):
        past = chance.choice([talk for talk in talks[-4:] if len(talk) < 300] or [[]])
        past = past[: chance.choice((len(past), len(past), chance.randint(0, len(past))))]
        prompt = past + chance.choices(range(300, 20_000), k=chance.randint(0 if past else 1, 60))
        stated, real, reply = counts_of(batch, prompt)
        talks.append([*prompt, *reply])
        yield stated, real


@pytest.mark.parametrize("name", ["llama", "granite-4-h"])
def test_the_count_is_the_work_that_was_saved_to_within_a_block(name, tmp_path, counts_of):
    counts = list(turns(counting(name, tmp_path / name), 25, counts_of))
    assert sum(stated for stated, _ in counts) > 10 * BLOCK
    assert [(stated, real) for stated, real in counts if not 0 <= real - stated < BLOCK] == []


@pytest.mark.slow
@pytest.mark.skipif(DEVICE != "CPU", reason="checkpoints need the hook on the logits")
@pytest.mark.parametrize(("question", "least_for_second"), [(20, 1100), (300, 900)])
def test_a_hybrids_conversations_go_on_sharing_a_system_prompt(question, least_for_second, tmp_path, counts_of):
    """For longer than one checkpoint lasts."""
    batch = counting("granite-4-h", tmp_path / "model", step_tokens=2048, max_num_seqs=4)
    system = list(range(300, 1500))
    counts = [counts_of(batch, [*system, *[2000 + number] * question])[:2] for number in range(100)]
    assert counts[0][0] == 0
    assert counts[1][1] >= least_for_second
    assert sum(real >= 1000 for _, real in counts) >= 95
    assert [(stated, real) for stated, real in counts if not 0 <= real - stated < BLOCK] == []


@pytest.mark.parametrize("name", ["llama", "granite-4-h", "llava"])
def test_a_prefix_is_reused_only_under_its_own_salt(name, tmp_path):
    batch, prompt = counting(name, tmp_path / name), list(range(300, 400))
    replies = {}
    for salt in ("a", "b", "", "c"):
        (replies[salt],) = batch.complete([Generate(prompt, 1, 0, Sampling(cache_salt=salt))])
        assert (replies[salt].cached, replies[salt].ids) == (0, [100])
    for salt in replies:
        (reply,) = batch.complete([Generate([*prompt, 7, 8], 1, 0, Sampling(cache_salt=salt))])
        assert reply.cached >= 3 * BLOCK
        assert reply.ids == [2]


def test_the_count_does_not_show_that_two_salts_begin_alike(tmp_path, monkeypatch):
    """A recurrent state, like a GPU's first block, can be handed on after fewer tokens than a salt takes."""
    signs = {b"a": 1, b"b": 1 + 2**31}
    monkeypatch.setattr(hmac, "digest", lambda key, salt, _: signs[salt].to_bytes(4))
    batch, prompt = counting("granite-4-h", tmp_path / "model"), list(range(300, 320))
    batch.complete([Generate(prompt, 1, 0, Sampling(cache_salt="a"))])
    (reply,) = batch.complete([Generate([*prompt, 7, 8], 1, 0, Sampling(cache_salt="b"))])
    assert (reply.cached, reply.ids) == (0, [2])


def test_the_count_holds_while_the_cache_grows_for_conversations_that_come_back(tmp_path, counts_of):
    batch = counting("llama", tmp_path / "model")
    talks, counts = [[token] * 100 for token in range(300, 306)], []
    for talk in talks * 4:
        stated, real, reply = counts_of(batch, talk)
        counts.append((stated, real))
        talk += [*reply, *[7] * 20]
    assert [(stated, real) for stated, real in counts[12:] if not 0 <= real - stated < BLOCK < stated] == []


def test_what_a_full_cache_has_dropped_is_not_counted(tmp_path):
    batch = counting("llama", tmp_path / "model")
    first, *others = ([token] * 400 for token in range(300, 308))
    for prompt in (first, *others, first):
        (reply,) = batch.complete([Generate(prompt, 1, 0, Sampling())])
    assert (reply.cached, reply.ids) == (0, [400])


def test_nothing_is_counted_without_the_cache(tmp_path, counts_of):
    assert set(turns(counting("llama", tmp_path / "model", enable_prefix_caching=False), 5, counts_of)) == {(0, 0)}
