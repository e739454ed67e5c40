"""Pinning, updating, listing and deleting, and downloads that break off."""

import json

import pytest

from ovms_py.errors import SetupError
from ovms_py.model_files.folder import ModelFolder
from ovms_py.model_files.provenance import read_provenance
from ovms_py.repository.config.graph import read_graph
from ovms_py.repository.pull import transfer
from scripts.support.mock_hub import READY, files_of
from tests.support.gguf_files import stand_in

NAME, WEIGHTS = "acme/chat", "openvino_model.bin"
PULL = ("--pull", "--source_model", NAME)
UPDATE = ("--update_model", "--model_name", NAME)


def test_a_second_pull_says_what_it_did(hub, command):
    assert "Wrote" in command(*PULL, "--max_num_seqs", 4)
    requests, said = hub.requests, command(*PULL, "--max_num_seqs", 4)
    assert f"already, at revision {hub.revision(NAME)[:12]}" in said and "Wrote" not in said
    assert "Wrote" in command(*PULL, "--max_num_seqs", 5)
    assert hub.requests == requests


@pytest.mark.parametrize("again", [UPDATE, (*PULL, "--overwrite_models")])
def test_an_update_keeps_what_the_user_set_and_takes_the_rest(hub, command, repository, again):
    hub.models[NAME] |= {"chat_template.jinja": b"old", "generation_config.json": b"{}", "merges.txt": b"withdrawn"}
    hub.models["acme/tiny"] = dict(READY)
    command(*PULL, "--max_num_seqs", 4, "--draft_source_model", "acme/tiny")
    (repository / NAME / "chat_template.jinja").write_text("mine")
    (repository / NAME / "notes.md").write_text("mine too")
    before = files_of(repository / NAME)
    del before["merges.txt"], hub.models[NAME]["merges.txt"]
    newer = {WEIGHTS: b"newer", "generation_config.json": b'{"top_k": 3}'}
    hub.models[NAME] |= newer | {"chat_template.jinja": b"new"}
    for _ in range(2):
        command(*again)
        after = files_of(repository / NAME)
        assert after == before | newer | {"provenance.json": after["provenance.json"]}
    assert read_provenance(repository / NAME).revision == hub.revision(NAME)


def test_a_model_pulled_by_the_release_keeps_its_graph_and_a_copy_of_its_template(hub, command, repository):
    command(*PULL, "--max_num_seqs", 4)
    (repository / NAME / "provenance.json").write_text(json.dumps({"source": NAME, "revision": "a", "checks": []}))
    (repository / NAME / "chat_template.jinja").write_text("mine, or theirs")
    assert "Updated acme/chat from revision a to" in command(*UPDATE)
    assert read_graph(repository / NAME / "graph.pbtxt").options["max_num_seqs"] == 4
    assert (repository / NAME / "chat_template.jinja.previous").read_text() == "mine, or theirs"


def test_an_update_with_nothing_new_fetches_nothing(hub, command):
    command(*PULL)
    hub.downloads.clear()
    assert "up to date" in command(*UPDATE)
    assert hub.downloads == []


def test_a_pin_holds_until_it_is_lifted(hub, command, repository):
    commit = hub.tag(NAME, "v1")
    hub.models[NAME][WEIGHTS] = b"newer"
    command("--pull", "--source_model", f"{NAME}@v1")
    assert "up to date" in command(*UPDATE)
    command(*PULL, "--overwrite_models")
    assert (repository / NAME / WEIGHTS).read_bytes() == READY[WEIGHTS]
    assert f"{commit[:12]} (pinned to v1)" in command("--list_models", "--details")

    requests = hub.requests
    command("--pull", "--source_model", f"{NAME}@v1")
    assert hub.requests == requests
    with pytest.raises(SetupError, match="has no revision v7"):
        command("--pull", "--source_model", f"{NAME}@v7")

    command("--pull", "--source_model", f"{NAME}@main")
    assert (repository / NAME / WEIGHTS).read_bytes() == b"newer"
    hub.downloads.clear()
    command("--pull", "--source_model", f"{NAME}@{hub.revision(NAME)}")
    assert (hub.downloads, read_provenance(repository / NAME).pinned) == ([], hub.revision(NAME))


def test_updating_one_gguf_leaves_the_others(hub, command, repository):
    hub.models[NAME] = {"a.gguf": stand_in(), "b.gguf": stand_in(b"", "qwen3")}
    command(*PULL, "--gguf_filename", "a.gguf")
    command("--pull", "--source_model", f"https://huggingface.co/{NAME}/blob/main/b.gguf", "--max_num_seqs", 4)
    hub.models[NAME] = {"a.gguf": stand_in(b"new"), "b.gguf": stand_in(b"new", "qwen3")}
    command(*UPDATE)
    assert [(repository / NAME / file).read_bytes()[-3:] == b"new" for file in ("a.gguf", "b.gguf")] == [False, True]
    assert command("--list_models", "--details").splitlines()[1].split()[:4] == [
        NAME,
        "text_generation",
        "qwen3",
        "Q8_0",
    ]


def test_a_ready_vision_model_is_pulled(hub, command, repository):
    graphs = [f"openvino_{part}_model.{end}" for part in ("language", "vision_embeddings") for end in ("xml", "bin")]
    hub.models[NAME] = dict.fromkeys([*graphs, "config.json", "preprocessor_config.json"], b"{}")
    hub.models[NAME]["tokenizer.json"] = b"{}"
    command(*PULL)
    assert hub.models[NAME].items() <= files_of(repository / NAME).items()
    assert command("--list_models") == f"{NAME}\n"


def test_a_real_model_is_described(small_model):
    model = ModelFolder(small_model).summary
    assert (model.precision, model.architecture) == ("int8", "llama")
    assert 135e6 < model.size < 150e6


def test_details_are_listed_even_of_a_broken_model(command, repository):
    (repository / "broken").mkdir(parents=True)
    for file in ("graph.pbtxt", "config.json", "provenance.json"):
        (repository / "broken" / file).write_text("{")
    assert command("--list_models", "--details").splitlines()[1].split() == ["broken", "-", "-", "-", "3", "B", "-"]


def test_delete_takes_the_model_and_nothing_else(hub, command, repository):
    hub.models["acme/other"] = dict(READY)
    command(*PULL)
    command("--pull", "--source_model", "acme/other")
    command("--add_to_config", "--model_name", NAME)
    assert "still lists acme/chat" in command("--delete_model", "--model_name", NAME)
    assert [path.name for path in (repository / "acme").iterdir()] == ["other"]
    command("--delete_model", "--source_model", "acme/other")
    assert not (repository / "acme").exists() and (repository / "config.json").exists()


@pytest.mark.parametrize(
    "name", ["acme", ".", "..", "../outside/m", "{outside}/m", "linked/m", "acme/chat/..", "nothing"]
)
def test_only_a_model_inside_the_repository_is_deleted(command, repository, tmp_path, name):
    command(*PULL)
    (tmp_path / "outside/m").mkdir(parents=True)
    (tmp_path / "outside/m/openvino_model.xml").touch()
    (repository / "linked").symlink_to(tmp_path / "outside")
    before = files_of(tmp_path)
    with pytest.raises(SetupError, match=r"not inside the repository|holds no model"):
        command("--delete_model", "--model_name", name.format(outside=tmp_path / "outside"))
    assert files_of(tmp_path) == before


def test_of_a_linked_model_only_the_link_is_deleted(command, repository, tmp_path):
    command(*PULL)
    (repository / NAME).rename(tmp_path / "elsewhere")
    (repository / NAME).symlink_to(tmp_path / "elsewhere")
    command("--delete_model", "--model_name", NAME)
    assert READY.items() <= files_of(tmp_path / "elsewhere").items()
    assert not any(repository.iterdir())


def test_a_mistyped_name_leaves_nothing(command, repository):
    with pytest.raises(SetupError, match="Check the spelling"):
        command("--pull", "--source_model", "acme/caht")
    assert not repository.exists()


@pytest.mark.parametrize(("takes_ranges", "lists_sizes"), [(True, True), (False, True), (True, False)])
def test_a_download_that_breaks_off_goes_on_and_logs_its_progress(
    hub, command, repository, monkeypatch, takes_ranges, lists_sizes
):
    monkeypatch.setattr(transfer, "_PAUSES", (0,))
    weights = hub.models[NAME][WEIGHTS] = bytes(range(251)) * 50_000
    hub.drop_at, hub.takes_ranges, hub.lists_sizes = WEIGHTS, takes_ranges, lists_sizes
    said = command(*PULL)
    assert hub.starts[WEIGHTS] == (len(weights) // 2 if takes_ranges else 0)
    assert (repository / NAME / WEIGHTS).read_bytes() == weights
    assert 5 <= said.count("Downloaded ") <= 12 and "12.6 MB of 12.6 MB (100%" in said


@pytest.fixture
def broken_off(hub, command, repository, monkeypatch):
    """The half of a file that a failed pull has left."""
    monkeypatch.setattr(transfer, "_PAUSES", ())
    hub.drop_at = WEIGHTS
    with pytest.raises(SetupError, match="pull again to go on"):
        command(*PULL)
    return next(repository.rglob(f"{WEIGHTS}.incomplete"))


def test_half_a_file_of_another_revision_is_not_continued(hub, command, repository, broken_off):
    hub.models[NAME][WEIGHTS] = READY[WEIGHTS].upper()
    command(*PULL)
    assert (repository / NAME / WEIGHTS).read_bytes() == READY[WEIGHTS].upper()


def test_half_a_file_that_was_damaged_is_noticed(command, repository, broken_off):
    broken_off.write_bytes(bytes(100))
    with pytest.raises(SetupError, match="damaged"):
        command(*PULL)
    command(*PULL)
    assert (repository / NAME / WEIGHTS).read_bytes() == READY[WEIGHTS]


def test_delete_frees_an_unfinished_download(command, repository, broken_off):
    command("--delete_model", "--model_name", NAME)
    assert not any(repository.iterdir())
