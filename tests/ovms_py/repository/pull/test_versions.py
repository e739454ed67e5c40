"""The hub's cache and OVMS's numbered versions, as --model_path, --source_model, config.json and a listing see them."""

import json
import os

import pytest

from ovms_py.cli import flags, one_model
from ovms_py.errors import SetupError
from ovms_py.kinds import RERANK
from ovms_py.repository.config.catalog import CatalogReader, RepositoryReader, list_models
from ovms_py.repository.config.graph import read_graph
from scripts.support.mock_hub import READY, files_of, into_cache

WEIGHTS = "openvino_model.bin"
NEWER = READY | {WEIGHTS: b"newer"}
FIRST_ONLY = {"specific": {"versions": [1]}}


def write(folder, files=READY):
    folder.mkdir(parents=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def served(folder, *more):
    return one_model.settings(flags.parse(["--model_path", str(folder), *more]))


def configured(folder, **keys):
    entry = {"name": "m", "base_path": str(folder), **keys}
    (path := folder.parent / "config.json").write_text(json.dumps({"model_config_list": [{"config": entry}]}))
    return CatalogReader(path)()


@pytest.fixture
def numbered(repository):
    for version in ("1", "2", "10", "0"):
        write(repository / "chat" / version)
    (repository / "chat/11").mkdir()  # a copy that has only begun
    return repository / "chat"


def test_the_highest_version_is_served_under_the_models_name(numbered, repository):
    assert list_models(repository) == ["chat"]
    listed = RepositoryReader(repository, None, lambda graph: graph)()
    for model in (served(numbered), *configured(numbered).models, *listed.models):
        assert model.path == numbered / "10"
    assert served(numbered).name == "chat"


def test_a_policy_narrows_the_versions(numbered):
    assert served(numbered, "--model_version_policy", json.dumps(FIRST_ONLY)).path == numbered / "1"
    assert configured(numbered, model_version_policy=FIRST_ONLY).models[0].path == numbered / "1"
    assert configured(numbered, model_version_policy={"all": {}}).models[0].path == numbered / "10"
    assert "It has 1, 2, 10." in configured(numbered, model_version_policy={"specific": {"versions": [3]}}).refused["m"]
    assert "must be" in configured(numbered, model_version_policy={"specific": 1}).refused["m"]
    assert configured(numbered / "1", model_version_policy={"specific": 1}).models[0].path == numbered / "1"


def test_stored_settings_hold_for_a_later_version(numbered, command):
    command("--configure", "--model_path", numbered, "--max_num_seqs", 3)
    write(numbered / "12")
    for model in (served(numbered), *configured(numbered).models):
        assert (model.path, model.scheduler.max_num_seqs) == (numbered / "12", 3)
    assert configured(numbered, model_version_policy=FIRST_ONLY).models[0].path == numbered / "1"


def test_a_versions_own_graph_is_read(numbered, command):
    command("--configure", "--model_path", numbered / "10", "--max_num_seqs", 3)
    assert served(numbered).scheduler.max_num_seqs == configured(numbered).models[0].scheduler.max_num_seqs == 3


def test_a_model_whose_name_is_a_number_is_no_version(hub, command, repository):
    hub.models["acme/2024"] = READY
    command("--pull", "--source_model", "acme/2024")
    write(repository / "other/7"), write(repository / "other/chat")
    assert list_models(repository) == ["acme/2024", "other/7", "other/chat"]


@pytest.mark.parametrize("links", [True, False], ids=["links", "Windows' copies"])
def test_the_cache_is_served_pulled_and_updated_from_and_never_written_to(command, repository, tmp_path, links):
    cache = tmp_path / "cache"
    entry = into_cache(cache, "acme/chat", READY, links=links).parent.parent
    main = entry / "snapshots" / (entry / "refs/main").read_text()
    os.utime(into_cache(cache, "acme/chat", NEWER, branch="trial", links=links), (2**31 - 1,) * 2)
    before = files_of(entry)
    assert (served(entry).name, served(entry).path) == ("acme/chat", main)
    assert configured(entry).models[0].path == main
    assert list_models(cache) == [entry.name]
    for folder in (entry, main):
        with pytest.raises(SetupError, match="only read"):
            command("--configure", "--model_path", folder, "--max_num_seqs", 3)
    with pytest.raises(SetupError, match="only read"):
        served(entry, "--draft_source_model", "acme/chat")

    command("--pull", "--source_model", entry, "--max_num_seqs", 3)
    assert READY.items() <= files_of(repository / "acme/chat").items()
    assert read_graph(repository / "acme/chat/graph.pbtxt").options["max_num_seqs"] == 3
    assert files_of(entry) == before
    into_cache(cache, "acme/chat", NEWER, links=links)
    command("--update_model", "--model_name", "acme/chat")
    assert (repository / "acme/chat" / WEIGHTS).read_bytes() == b"newer"


def test_a_snapshot_without_weights_is_passed_over(hub, command, repository, tmp_path):
    entry = into_cache(tmp_path, "acme/chat", {"config.json": b"{}"}).parent.parent
    with pytest.raises(SetupError, match="--source_model hf://acme/chat fetches"):
        served(entry)
    command("--pull", "--source_model", "hf://acme/chat")
    whole = into_cache(tmp_path, "acme/chat", READY, branch="old")
    assert served(entry).path == whole


def test_the_kind_is_told_by_the_models_name_and_not_the_versions(tmp_path):
    write(tmp_path / "Big-Reranker/1")
    entry = into_cache(tmp_path, "acme/Big-Reranker", READY).parent.parent
    assert served(tmp_path / "Big-Reranker").kind == served(entry).kind == RERANK


def test_an_export_without_any_tokenizer_is_refused_before_its_weights(hub, command, repository):
    hub.models["acme/chat"] = {name: content for name, content in READY.items() if "tokenizer" not in name}
    with pytest.raises(SetupError, match=r"neither tokenizer\.json nor"):
        command("--pull", "--source_model", "acme/chat")
    assert WEIGHTS not in hub.downloads and not repository.exists()


def test_a_ready_eagle3_draft_needs_none_and_is_named_as_one_for_ovms(hub, command, repository):
    config = b'{"architectures": ["Eagle3LlamaForCausalLM"]}'
    hub.models["acme/draft"] = {"config.json": config, "openvino_model.xml": b"<net/>", WEIGHTS: b"draft"}
    command("--pull", "--source_model", "acme/chat", "--draft_source_model", "acme/draft")
    assert read_graph(repository / "acme/chat/graph.pbtxt").options["draft_eagle3_mode"]
