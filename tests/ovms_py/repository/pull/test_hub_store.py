"""What a server's clients can do to the repository. tests/end_to_end/api/test_ollama_pull.py has the routes."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from ovms_py.errors import Conflict, InvalidRequest, NotFound, RequestError
from ovms_py.model_files.filesystem import locked
from ovms_py.model_files.provenance import Check, Quantisation, read_provenance, write_provenance
from ovms_py.progress import Cancelled, watching
from ovms_py.repository.export import plan, stages
from ovms_py.repository.export.conversion import Bounds
from ovms_py.repository.export.environment import exporter
from ovms_py.repository.pull import transfer
from ovms_py.repository.pull.hub_store import HubStore
from scripts.support.mock_hub import READY, files_of

NAME = "acme/chat"
CONFIG = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
PYTORCH = {"config.json": json.dumps(CONFIG).encode(), "model.safetensors": b"weights", "tokenizer.json": b"{}"}


@pytest.fixture
def store(hub, repository, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return HubStore(repository)


def change_record(folder, **fields):
    write_provenance(folder, replace(read_provenance(folder), **fields))


def test_any_spelling_means_the_one_stored_model(store, hub, repository):
    for spelling in (f"hf.co/{NAME}:latest", NAME.upper()):
        store.pull(spelling)
    assert sorted(hub.downloads) == sorted(READY)
    assert store.why_kept(NAME) is None
    store.delete(f"{NAME.upper()}:latest")
    assert not any(repository.iterdir())


def test_a_name_never_means_a_folder(store, repository, tmp_path, monkeypatch):
    (folder := tmp_path / "acme/mine").mkdir(parents=True)
    for name, data in (READY | PYTORCH).items():
        (folder / name).write_bytes(data)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(NotFound, match="Check the spelling"):
        store.pull("acme/mine")
    for path in (str(folder), "./acme/mine", "../acme/mine", "~/mine", "C:\\mine", folder.as_uri()):
        with pytest.raises(InvalidRequest):
            store.pull(path)
        with pytest.raises(NotFound):
            store.delete(path)
    assert not repository.exists() and files_of(folder) == READY | PYTORCH


@pytest.mark.parametrize("name", ["a" * 300, f"acme/{'a' * 250}", f"hf.co/{NAME}/blob/main/{'é' * 150}.gguf"], ids=len)
def test_a_name_that_no_file_could_have_is_refused(store, name):
    store.pull(NAME)
    with pytest.raises(InvalidRequest, match="too long"):
        store.pull(name)
    with pytest.raises(NotFound):
        store.delete(name)


def test_a_server_that_is_offline_deletes_nothing(store, repository, monkeypatch):
    store.pull(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(Conflict, match="HF_HUB_OFFLINE"):
        store.delete(NAME)
    assert (repository / NAME).is_dir()


def link_elsewhere(folder):
    folder.symlink_to(folder.rename(folder.parents[2] / "elsewhere"))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda folder: (folder / "notes.txt").write_text("mine"), "notes.txt"),
        (lambda folder: (folder / "graph.pbtxt").write_text("# mine"), "graph.pbtxt"),
        (lambda folder: (folder / "openvino_model.bin").write_bytes(bytes(2_000_000)), "openvino_model.bin"),
        (lambda folder: (folder / "provenance.json").unlink(), "no record"),
        (lambda folder: change_record(folder, files=None), "no pull is known"),
        (lambda folder: change_record(folder, source=str(folder.parent)), "from a folder"),
        (lambda folder: change_record(folder, source="acme/other"), "copy of acme/other"),
        (link_elsewhere, "link"),
    ],
)
def test_what_a_pull_cannot_bring_back_is_not_deleted(store, repository, change, reason):
    store.pull(NAME)
    change(repository / NAME)
    before = files_of(repository / NAME)
    with pytest.raises(Conflict, match=reason):
        store.delete(NAME)
    assert files_of(repository / NAME) == before


def test_a_folders_conversion_is_not_replaced_by_the_hubs_model_of_its_name(store, hub, repository, tmp_path):
    store.pull(NAME)
    change_record(repository / NAME, source=str(tmp_path))
    hub.tag(NAME, "v1")
    with pytest.raises(Conflict, match="from a folder"):
        store.pull(f"{NAME}@v1")
    shutil.move(repository / NAME, repository / "mine")
    with pytest.raises(Conflict, match="inside another model"):
        store.pull("Mine/chat")


def test_deleting_a_revision_that_did_not_arrive_frees_only_its_download(store, hub, repository, monkeypatch):
    store.pull(NAME)
    before = files_of(repository)
    hub.models[NAME]["openvino_model.bin"] = b"newer" * 10_000
    hub.tag(NAME, "v2")
    monkeypatch.setattr(transfer, "_PAUSES", ())
    hub.drop_at = "openvino_model.bin"
    with pytest.raises(RequestError, match="pull again"):
        store.pull(f"{NAME}@v2")
    assert files_of(repository) != before
    store.delete(f"{NAME}@v2")
    assert files_of(repository) == before


def test_a_pull_can_be_cancelled_between_its_attempts(store, hub, monkeypatch):
    def cancel(progress):
        if pauses:
            raise Cancelled

    pauses, hub.drop_at = [], "openvino_model.bin"
    monkeypatch.setattr(transfer, "time", SimpleNamespace(sleep=pauses.append))
    with watching(cancel), pytest.raises(Cancelled):
        store.pull(NAME)
    assert hub.downloads.count("openvino_model.bin") == 1


def test_a_deletion_does_not_wait_for_another_programs_pull(store, repository):
    store.pull(NAME)
    with locked(repository / NAME), pytest.raises(Conflict, match="Another program"):
        store.delete(NAME)


@pytest.mark.parametrize("lacks", ["the exporter", "transformers"])
def test_nothing_is_installed(store, hub, tmp_path, monkeypatch, lacks):
    hub.models[NAME] = PYTORCH
    monkeypatch.setattr(exporter, "_is_installed", lambda: lacks != "the exporter")
    monkeypatch.setattr(plan, "exporters", lambda: {"llama": {"text-generation-with-past": Bounds("1.0", "1.5")}})
    with pytest.raises(RequestError, match=rf"(?s)needs {lacks}.*install nothing.*ovms-py pull"):
        store.pull(NAME)
    assert not (tmp_path / "cache").exists() and "model.safetensors" not in hub.downloads


def test_trust_in_a_models_code_is_not_inherited_from_its_last_conversion(store, hub, repository, monkeypatch):
    def stop(name, stage, conversion):
        raise LookupError(conversion)

    store.pull(NAME)
    asked = Quantisation("int8", ["--trust-remote-code", "--sym"], False)
    change_record(repository / NAME, quantisation=asked, checks=[Check("a check", "passed", "")])
    hub.models[NAME] = PYTORCH | {"modeling.py": b"print('run')"}
    monkeypatch.setattr(plan, "exporters", dict)
    monkeypatch.setattr(stages, "_run", stop)
    with pytest.raises(LookupError) as stopped:
        store.pull(f"{NAME}@{hub.revision(NAME)}")
    assert stopped.value.args[0].arguments[-3:] == ["--weight-format", "int8", "--sym"]
    assert "modeling.py" not in hub.downloads
