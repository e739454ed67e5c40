"""Pulls by an ordinary user of Windows, where an open file blocks renames."""

import errno
import os
import shutil
import tempfile
from pathlib import Path

import psutil
import pytest

from ovms_py.errors import SetupError
from ovms_py.kinds import TEXT
from ovms_py.model_files import filesystem, handover
from ovms_py.repository import pull
from ovms_py.repository.config.graph import read_graph
from ovms_py.repository.paths import write_atomically
from ovms_py.repository.pull import hub as hub_module
from ovms_py.repository.pull.sources import Source
from ovms_py.settings import ModelSettings
from scripts.support.mock_hub import READY, files_of
from tests.support.gguf_files import stand_in
from tests.support.windows import impose_rules

NAME, WEIGHTS = "acme/chat", "openvino_model.bin"
PULL = ("--pull", "--source_model", NAME)
UPDATE = ("--update_model", "--model_name", NAME)
DELETE = ("--delete_model", "--model_name", NAME)


class Programs:
    open_files = staticmethod(list)


@pytest.fixture(autouse=True)
def programs(monkeypatch):
    programs = Programs()
    impose_rules(monkeypatch, lambda: programs.open_files())
    monkeypatch.setattr(filesystem, "BRIEF_SECONDS", 0.01)
    monkeypatch.setattr(handover, "PATIENCE_SECONDS", 0.01)
    monkeypatch.setattr(hub_module, "SCAN_SECONDS", 0.01)
    return programs


@pytest.fixture
def folder(repository):
    return repository / NAME


def beside(folder):
    return {path.name for path in folder.parent.iterdir()} - {folder.name}


def server_of(model, meanwhile=list):
    """It has the weights open, except while it is asked to release them."""

    def open_files():
        if handover.is_release_requested(ModelSettings("m", model)):
            return meanwhile()
        return [model if model.suffix else model / WEIGHTS] if model.exists() else []

    return open_files


def test_a_pull_needs_no_performance_counters(command, monkeypatch):
    def swap_memory():
        raise RuntimeError("PdhAddEnglishCounterW failed. Performance counters may be disabled.")

    monkeypatch.setattr(psutil, "swap_memory", swap_memory)
    assert "Pulled" in command(*PULL)


def test_no_folder_is_made_with_a_private_acl(command, monkeypatch):
    """Python on Windows takes the mode 700 to mean one."""
    modes, mkdir = [], os.mkdir
    monkeypatch.setattr(os, "mkdir", lambda path, mode=0o777: modes.append(mode) or mkdir(path, mode))
    command(*PULL)
    assert modes and 0o700 not in modes
    shutil.rmtree(tempfile.mkdtemp())
    assert modes[-1] == 0o700


def test_a_served_model_is_updated_with_what_the_user_added_meanwhile_and_deleted(hub, command, folder, programs):
    def add_notes():
        if folder.exists() and not (folder / "notes.md").exists():
            (folder / "notes.md").write_text("mine")
        return []

    command(*PULL)
    hub.models[NAME][WEIGHTS], programs.open_files = b"newer", server_of(folder, add_notes)
    assert "is in use" in command(*UPDATE)
    assert (hub.models[NAME] | {"notes.md": b"mine"}).items() <= files_of(folder).items()
    assert not beside(folder)
    command(*DELETE)
    assert not folder.parent.exists()


def test_a_scanner_that_soon_lets_go_does_not_disturb_the_server(hub, command, folder, programs, monkeypatch):
    command(*PULL)
    looks = {}

    def each_file_for_a_moment():
        files = [path for path in folder.parent.rglob("*.bin*") if path.is_file()]
        looks.update({file: looks.get(file, 0) + 1 for file in files})
        return [file for file in files if looks[file] <= 2]

    for module, name in ((filesystem, "BRIEF_SECONDS"), (hub_module, "SCAN_SECONDS")):
        monkeypatch.setattr(module, name, 60)
    hub.models[NAME][WEIGHTS], programs.open_files = b"newer", each_file_for_a_moment
    assert "is in use" not in command(*UPDATE)
    assert (folder / WEIGHTS).read_bytes() == b"newer" and not beside(folder)


@pytest.mark.parametrize("has_hard_links", [True, False])
@pytest.mark.parametrize("held", [f"chat/{WEIGHTS}", f".chat.partial/*/chat/{WEIGHTS}"], ids=["old", "new"])
def test_a_finished_model_outlives_a_failed_rename(hub, command, folder, programs, monkeypatch, held, has_hard_links):
    def link(*arguments):
        raise OSError(errno.EPERM, "exFAT has none")

    if not has_hard_links:
        monkeypatch.setattr(os, "link", link)
    hub.models[NAME]["chat_template.jinja"] = b"theirs"
    command(*PULL, "--max_num_seqs", 4)
    for name in ("chat_template.jinja", "notes.md"):
        (folder / name).write_text("mine")
    before, hub.models[NAME][WEIGHTS] = files_of(folder), b"newer"
    programs.open_files = lambda: folder.parent.glob(held)
    with pytest.raises(SetupError, match="close it and run this command again"):
        command(*UPDATE)
    assert files_of(folder) == before and beside(folder) == {".chat.partial"}

    programs.open_files = list
    for name in ("chat_template.jinja", "notes.md"):
        (folder / name).unlink()
    monkeypatch.delattr(pull, "build_model")
    command(*UPDATE)
    assert files_of(folder).keys() - {"graph.pbtxt", "provenance.json"} == hub.models[NAME].keys()
    assert hub.models[NAME].items() <= files_of(folder).items() and not beside(folder)
    assert read_graph(folder / "graph.pbtxt").options["max_num_seqs"] == 4


@pytest.mark.parametrize("change", ["revision", "task", "lost weights"])
def test_a_finished_model_is_not_used_for_another_pull(hub, command, folder, programs, change):
    programs.open_files = lambda: folder.parent.glob(f".chat.partial/*/chat/{WEIGHTS}")
    with pytest.raises(SetupError, match="Access is denied"):
        command(*PULL)
    [finished], programs.open_files = programs.open_files(), list
    if change == "revision":
        hub.models[NAME][WEIGHTS] = READY[WEIGHTS].upper()
    if change == "lost weights":
        finished.unlink()
    command(*PULL, *(("--task", "rerank") if change == "task" else ()))
    assert hub.models[NAME].items() <= files_of(folder).items() and not beside(folder)
    assert (read_graph(folder / "graph.pbtxt").kind.name == "rerank") == (change == "task")


def test_a_recipe_is_the_same_in_every_process(hub):
    assert " at 0x" not in pull._recipe(Source(NAME, TEXT), hub_module.HubFiles(NAME))


def test_a_download_outlives_a_failed_rename(hub, command, folder, programs):
    programs.open_files = lambda: folder.parent.rglob("openvino_tokenizer.bin.incomplete")
    with pytest.raises(SetupError, match="Access is denied"):
        command(*PULL)
    programs.open_files = list
    command(*PULL)
    assert sorted(hub.downloads) == sorted(READY) and READY.items() <= files_of(folder).items()


def test_the_parts_of_a_gguf_model_are_replaced_all_or_not_at_all(hub, command, folder, programs):
    first, second = parts = [f"m-0000{number}-of-00002.gguf" for number in (1, 2)]
    hub.models[NAME] = dict.fromkeys(parts, stand_in(b"old"))
    command(*PULL, "--gguf_filename", first)
    before, hub.models[NAME] = files_of(folder), dict.fromkeys(parts, stand_in(b"new"))
    programs.open_files = lambda: [folder / second]
    with pytest.raises(SetupError, match="Access is denied"):
        command(*UPDATE)
    assert files_of(folder) == before
    programs.open_files = server_of(folder / first)
    hub.downloads.clear()
    command(*UPDATE)
    assert hub.models[NAME].items() <= files_of(folder).items() and not hub.downloads


def test_a_model_that_stays_in_use_is_not_half_deleted(command, folder, programs):
    command(*PULL)
    before, programs.open_files = files_of(folder), lambda: [folder / WEIGHTS]
    with pytest.raises(SetupError, match=r"Cannot delete .* Access is denied"):
        command(*DELETE)
    assert files_of(folder) == before


def test_read_only_files_are_flushed_replaced_and_deleted(hub, command, folder, monkeypatch):
    def checked_open(path, mode="r", *arguments, **options):
        if mode == "rb+" and path.name == WEIGHTS:  # root may open anything
            raise PermissionError(errno.EACCES, "Permission denied")
        return real_open(path, mode, *arguments, **options)

    real_open = Path.open
    monkeypatch.setattr(Path, "open", checked_open)
    command(*PULL)
    for again in ((*PULL, "--overwrite_models"), DELETE):
        (folder / WEIGHTS).chmod(0o444)
        command(*again)
        assert not list(folder.parents[1].rglob("*.partial"))


def test_a_link_that_the_user_could_not_make_again_keeps_its_content(command, folder, tmp_path):
    command(*PULL)
    (tmp_path / "notes.md").write_text("mine")
    pytest.importorskip("posix").symlink(tmp_path / "notes.md", folder / "notes.md")
    command(*PULL, "--overwrite_models")
    assert (folder / "notes.md").read_text() == "mine"


def test_a_file_is_written_once_its_reader_is_done_or_else_not_at_all(tmp_path, programs, monkeypatch):
    programs.open_files = lambda: tmp_path.glob(".config.json.*")  # a scanner, at the temporary file
    write_atomically(path := tmp_path / "config.json", "one")
    programs.open_files, left = lambda: [path], set(tmp_path.iterdir())
    with pytest.raises(SetupError, match="Cannot write"):
        write_atomically(path, "two")
    assert path.read_text() == "one" and set(tmp_path.iterdir()) == left
    monkeypatch.setattr(filesystem, "BRIEF_SECONDS", 60)
    looks = iter([[path]] * 4)
    programs.open_files = lambda: next(looks, [])
    write_atomically(path, "three")
    assert path.read_text() == "three"
