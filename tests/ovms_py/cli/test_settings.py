"""From flags to settings. tests/end_to_end/test_command_line.py runs the command itself."""

import logging
import re
from dataclasses import replace
from pathlib import Path

import pytest

from ovms_py.cli import flags, logs, one_model, translate
from ovms_py.errors import SetupError
from ovms_py.repository.config.catalog import list_models
from ovms_py.repository.config.graph import read_graph
from ovms_py.settings import ModelSettings, SchedulerSettings, ServerSettings
from scripts.support.checkout import ROOT
from tests.support.saved import ENCODINGS


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.delenv("API_KEY", raising=False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "chat").mkdir()
    (tmp_path / "chat/openvino_model.xml").touch()
    return tmp_path / "chat"


def parse(line):
    return flags.parse(line.split())


def test_every_server_flag_reaches_its_setting(folder):
    assert translate.server_settings(parse(""), None) == ServerSettings()
    line = """--rest_port 1 --rest_port=9000 --rest_bind_address 127.0.0.1,::1 --allowed_origins http://a,http://b
        --allowed_methods GET --allowed_headers X-A --allow_credentials --metrics_enable --metrics_list a,b
        --verbose_response --file_system_poll_wait_seconds 0 --load_on_demand true --idle_unload_seconds 2.5
        --max_queue_size 0 --hang_seconds 7 --drain_seconds 8 --max_loaded_models 2 --tls_certificate c --tls_key k
        --allowed_media_domains A.example,b.example:81 --allowed_local_media_path chat --tool_call_retries 0
        --min_tool_call_probability .7 --thinking_budget_tokens -1 --thinking_budget_tokens 0 --enable_loop_guard false
        --chat_template_kwargs {"enable_thinking":false}"""
    assert translate.server_settings(parse(line), None) == ServerSettings(
        addresses=("127.0.0.1", "::1"),
        port=9000,
        allowed_origins=("http://a", "http://b"),
        allowed_methods=("GET",),
        allowed_headers=("X-A",),
        allow_credentials=True,
        metrics_enable=True,
        metrics_list=("a", "b"),
        verbose_response=True,
        poll_seconds=0,
        load_on_demand=True,
        idle_unload_seconds=2.5,
        max_queue_size=0,
        hang_seconds=7,
        drain_seconds=8,
        max_loaded_models=2,
        tls_certificate=Path("c"),
        tls_key=Path("k"),
        allowed_media_domains=("a.example", "b.example:81"),
        allowed_local_media_path=folder,
        tool_call_retries=0,
        min_tool_call_probability=0.7,
        thinking_budget_tokens=0,
        enable_loop_guard=False,
        chat_template_kwargs={"enable_thinking": False},
    )


def test_every_model_flag_reaches_its_setting_directly_and_through_a_graph(folder):
    line = """--model_path chat --target_device npu --pipeline_type lm --max_num_seqs 2 --max_num_batched_tokens 3
        --max_context 99 --text_only --max_tokens_limit 50
        --cache_size 0.25 --enable_prefix_caching true --dynamic_split_fuse False --cache_interval_multiplier 5
        --kv_cache_precision u8 --max_prompt_len 2048 --model_distribution_policy TENSOR_PARALLEL --cache_dir cache
        --plugin_config {"A":1} --tool_parser hermes3 --reasoning_parser none --enable_tool_guided_generation true"""
    expected = ModelSettings(
        name="chat",
        path=folder,
        device="NPU",
        plugin_config={
            "A": 1,
            "CACHE_DIR": (folder.parent / "cache").as_posix(),
            "KV_CACHE_PRECISION": "u8",
            "MAX_PROMPT_LEN": 2048,
            "MODEL_DISTRIBUTION_POLICY": "TENSOR_PARALLEL",
        },
        pipeline_type="LM",
        scheduler=SchedulerSettings(2, 3, 0.25, True, False, 5),
        max_context=99,
        max_tokens_limit=50,
        text_only=True,
        tool_parser="hermes3",
        reasoning_parser="none",
        enable_tool_guided_generation=True,
    )
    assert one_model.settings(parse(line)) == expected
    assert not (folder / "graph.pbtxt").exists()
    one_model.store_flags(parse(line))
    assert one_model.settings(parse("--model_path chat")) == expected


@pytest.mark.parametrize(("given", "meant"), [("VLM", "LM"), ("vlm_cb", "LM_CB")])
def test_a_vision_export_is_found_with_its_pipeline_types(folder, given, meant):
    (folder / "openvino_model.xml").rename(folder / "openvino_language_model.xml")
    (folder / "openvino_vision_embeddings_model.xml").touch()
    assert list_models(folder.parent) == ["chat"]
    one_model.store_flags(parse(f"--model_path chat --pipeline_type {given}"))
    assert f"pipeline_type: {given.upper()}\n" in (folder / "graph.pbtxt").read_text()
    model = one_model.settings(parse("--model_path chat"))
    assert (model.path, model.kind.name, model.pipeline_type) == (folder, "text_generation", meant)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("--ctx-size 4096", "Did you mean --max_context?"),
        ("--host=0.0.0.0", "Did you mean --rest_bind_address?"),
        ("-ngl 99", "Did you mean --target_device?"),
        ("--lora a", "give it as --source_model"),
        ("--cach_size 1", "Did you mean --cache_size?"),
        ("--mlock", "--help lists the flags"),
        ("--reasoning-budget 0", "Did you mean --thinking_budget_tokens?"),
        ("--tool_call_retries 6", "from 0 to 5"),
        ("--min_tool_call_probability 90", "not a probability"),
        ("--chat_template_kwargs {enable_thinking:false}", "Did the shell remove its quotes?"),
        ("--cache_size nan", "not a number of gigabytes"),
        ("--allowed_media_domains https://example.com/", "is not a host"),
    ],
)
def test_a_wrong_flag_gets_a_hint(line, said, capsys):
    with pytest.raises(SystemExit):
        parse(line)
    assert said in capsys.readouterr().err


def test_the_log_goes_on_in_a_new_file_after_rotation(tmp_path, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    path = tmp_path / "logs/ovms.log"
    logs.configure("WARNING", path)
    for package in ("ovms_py", "io_processing"):
        logging.getLogger(package).setLevel(logging.NOTSET)
    path.rename(path.with_suffix(".1"))
    logging.warning("after")
    assert "after" in path.read_text()
    path.parent.rename(tmp_path / "away")
    logging.warning("with no folder")
    path.parent.mkdir()
    logging.warning("back")
    logging.root.handlers[-1].close()
    assert "back" in path.read_text()


def test_embedding_flags(folder, caplog):
    line = "--model_path chat --task embeddings --pooling mean --normalize false --truncate true --cache_size 1"
    model = one_model.settings(parse(f"{line} --max_context 64"))
    assert model.max_context == 64
    assert (model.kind.name, model.pooling, model.normalize, model.truncate) == ("embeddings", "MEAN", False, True)
    assert caplog.messages == ["--cache_size has no effect on a model for embeddings."]


STORED = """--model_path chat --target_device GPU --tool_parser hermes3 --reasoning_parser none --max_context 99
    --enable_prefix_caching false --kv_cache_precision u8 --cache_dir old
    --plugin_config {"A":1,"B":2,"DEVICE_PROPERTIES":{"GPU":{"C":3,"D":4}}}"""


def test_a_flag_overrides_one_setting_of_the_graph(folder, caplog):
    one_model.store_flags(parse(STORED))
    graph, stored = (folder / "graph.pbtxt").read_bytes(), one_model.settings(parse("--model_path chat"))
    for flag, change in {
        "--cache_size 2": {"scheduler": replace(stored.scheduler, cache_size=2)},
        "--target_device CPU": {"device": "CPU"},
        "--tool_parser none": {"tool_parser": "none"},
        "--task text_generation": {},
    }.items():
        assert one_model.settings(parse(f"--model_path chat {flag}")) == replace(stored, **change)
    assert (folder / "graph.pbtxt").read_bytes() == graph and not caplog.messages


@pytest.mark.parametrize("stores", [False, True], ids=["serve", "configure"])
def test_properties_override_those_of_the_graph_one_by_one(folder, stores):
    one_model.store_flags(parse(STORED))
    line = '--num_streams 2 --cache_dir new --plugin_config {"B":null,"E":5,"DEVICE_PROPERTIES":{"GPU":{"D":0}}}'
    if stores:
        one_model.store_flags(parse(f"--model_path chat {line}"))
    assert one_model.settings(parse(f"--model_path chat {'' if stores else line}")).plugin_config == {
        "A": 1,
        "E": 5,
        "DEVICE_PROPERTIES": {"GPU": {"C": 3, "D": 0}},
        "KV_CACHE_PRECISION": "u8",
        "NUM_STREAMS": 2,
        "CACHE_DIR": (folder.parent / "new").as_posix(),
    }


def test_another_task_keeps_the_settings_that_it_shares_and_a_copy_of_the_graph(folder):
    one_model.store_flags(parse(STORED))
    graph, model = (folder / "graph.pbtxt").read_bytes(), one_model.settings(parse("--model_path chat --task rerank"))
    assert (model.kind.name, model.device, model.max_context, model.tool_parser) == ("rerank", "GPU", 99, None)
    one_model.store_flags(parse("--model_path chat --task rerank"))
    assert one_model.settings(parse("--model_path chat")) == model
    assert (folder / "graph.pbtxt.previous").read_bytes() == graph


def test_a_graph_applies_to_the_gguf_file_that_it_names_and_not_to_a_stranger_beside_it(folder):
    for name in ("a.gguf", "b.gguf"):
        (folder / name).touch()
    one_model.store_flags(parse("--model_path chat/a.gguf --tool_parser hermes3"))
    models = [one_model.settings(parse(f"--model_path chat/{name}.gguf --cache_size 1")) for name in "ab"]
    assert [(model.path.name, model.tool_parser) for model in models] == [("a.gguf", "hermes3"), ("b.gguf", None)]


def test_configuring_again_keeps_earlier_settings_and_writes_names_that_ovms_knows(folder):
    one_model.store_flags(parse("--model_path chat --kv_cache_precision u8 --enable_prefix_caching false"))
    one_model.store_flags(parse("--model_path chat --max_prompt_len 9 --tool_parser hermes"))
    assert read_graph(folder / "graph.pbtxt").options == {
        "models_path": "./",
        "enable_prefix_caching": False,
        "plugin_config": {"KV_CACHE_PRECISION": "u8", "MAX_PROMPT_LEN": 9},
        "tool_parser": "hermes3",
    }
    one_model.store_flags(parse("--model_path chat --plugin_config {}"))
    assert read_graph(folder / "graph.pbtxt").options["plugin_config"] == {}


@pytest.mark.parametrize(
    ("name", "for_npu"),
    [("npu", True), ("NPU.0", True), ("AUTO:NPU,CPU", True), ("hetero:npu,cpu", True), ("AUTO:GPU,NPU", False)],
)
def test_every_name_of_an_npu_asks_for_its_export(name, for_npu):
    assert translate.export_settings(parse(f"--target_device {name}")).for_npu == for_npu


def test_storing_a_second_gguf_file_says_that_the_graph_leaves_the_first(folder, caplog):
    for name in ("q4.gguf", "q4.gguf", "q8.gguf"):
        (folder / name).touch()
        one_model.store_flags(parse(f"--model_path chat/{name}"))
    assert caplog.messages == [f"{folder / 'graph.pbtxt'} now serves q8.gguf, in place of q4.gguf."]


def test_a_gguf_file_is_served_under_its_name(folder):
    (folder / "m-q4.gguf").touch()
    model = one_model.settings(parse("--model_path chat/m-q4.gguf"))
    assert (model.name, model.path) == ("m-q4", folder / "m-q4.gguf")


@pytest.mark.parametrize("value", ["--sym", "--sym --group-size 128"])
def test_quantization_parameters_may_look_like_flags(value):
    assert flags.parse(["--extra_quantization_params", value]).extra_quantization_params == value.split()


@pytest.mark.parametrize("encode", ENCODINGS.values(), ids=ENCODINGS)
def test_the_key_is_the_first_line_of_its_file_before_the_environment(folder, monkeypatch, encode):
    monkeypatch.setenv("API_KEY", "from-environment")
    assert translate.server_settings(parse(""), None).api_key == "from-environment"
    (folder / "key").write_bytes(encode("s3cret \nsecond line\n"))
    assert translate.server_settings(parse("--api_key_file chat/key"), None).api_key == "s3cret"
    (folder / "key").write_bytes(encode("\ns3cret"))
    with pytest.raises(SetupError, match="is empty"):
        translate.server_settings(parse("--api_key_file chat/key"), None)


def test_text_inside_a_log_record_cannot_pass_for_a_record():
    record = logging.makeLogRecord({"msg": "name\n2026-01-01 00:00:00 ERROR forged\r\x1b[2K\u2028"})
    assert logs.Formatter().format(record).endswith("name\n    2026-01-01 00:00:00 ERROR forged\\r\\x1b[2K\\u2028")


def test_help_and_manual_name_every_flag_and_the_real_defaults(capsys):
    with pytest.raises(SystemExit):
        parse("--help")
    text = capsys.readouterr().out
    manual = (ROOT / "docs/configuration.md").read_text(encoding="utf-8")
    assert [flag for flag in re.findall(r"^  (--[\w-]+)", text, re.MULTILINE) if f"`{flag}" not in manual] == []
    defaults = vars(ServerSettings()) | vars(SchedulerSettings())
    stated = dict(re.findall(r"^  --(\w+)(?:(?!\n  --).)*?default:\s+(-?[\d.]+)", text, re.MULTILINE | re.DOTALL))
    compared = stated.keys() & defaults.keys()
    assert "hang_seconds" in compared
    assert {name: float(stated[name]) for name in compared} == {name: defaults[name] for name in compared}
