"""A pull replaces only what a pull wrote, and where it cannot tell, it keeps."""

import errno
import hashlib
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from ovms_py.errors import SetupError
from ovms_py.model_files.layout import is_vision_export
from ovms_py.model_files.provenance import Check, Provenance, Quantisation, read_provenance, write_provenance
from ovms_py.repository.config.graph import read_graph
from ovms_py.repository.pull import transfer
from scripts.support.mock_hub import READY
from tests.support.gguf_files import stand_in

NAME, WEIGHTS = "acme/chat", "openvino_model.bin"
PULL = ("--pull", "--source_model", NAME)
OVERWRITE = (*PULL, "--overwrite_models")
UPDATE = ("--update_model", "--source_model", NAME)
PUBLISHED = READY | {
    "config.json": b'{"architectures": ["BertModel"]}',
    "tokenizer_config.json": b"{}",
    "1_Pooling/config.json": b'{"pooling_mode": "mean"}',
}
ADDED = {
    ".env": b"KEY=1",
    ".git/refs/heads/main": b"abc",
    ".from-home/list": b"eggs",
    "1_Pooling/notes.md": b"mine",
    "evals/config.json": b"{}",
    "scores.json": b"[]",
}
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs links and modes")
each_way = pytest.mark.parametrize("again", [UPDATE, OVERWRITE], ids=["update", "overwrite"])
each_record = pytest.mark.parametrize("record", ["whole", "top-level names", "no list", "none"])


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def read(folder):
    """Hidden files too."""
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def saved_copies(folder):
    return {name: data for name, data in read(folder).items() if ".previous" in name}


def age(folder, record):
    """Leaves the record of a fresh pull as an earlier version would have, or as OVMS does."""
    path = folder / "provenance.json"
    now = json.loads(path.read_bytes())
    old = {key: now[key] for key in ("source", "revision", "checks")}
    settings = ("graph.pbtxt", "chat_template.jinja", "generation_config.json")
    names = {
        file.name: hashlib.sha256(file.read_bytes()).hexdigest() if file.name in settings else None
        for file in folder.iterdir()
        if file != path
    }
    if record == "none":
        path.unlink()
    elif record != "whole":
        path.write_text(json.dumps(old | ({"files": names} if record == "top-level names" else {})))


@pytest.fixture
def folder(hub, repository):
    hub.models[NAME] = dict(PUBLISHED)
    return repository / NAME


def test_the_record_has_the_digest_of_every_pulled_file(hub, command, folder):
    hub.models[NAME]["provenance.json"] = b"{}"
    command(*PULL)
    pulled = PUBLISHED | {"graph.pbtxt": (folder / "graph.pbtxt").read_bytes()}
    assert read_provenance(folder).files == {name: hashlib.sha256(data).hexdigest() for name, data in pulled.items()}


def test_an_older_record_opens_whole(command, folder):
    files = {"config.json": None, "1_Pooling": None, "graph.pbtxt": "0" * 64}
    record = {"source": NAME, "revision": "abc", "pinned": "v1", "base": "acme/base@def", "files": files}
    record["checks"] = [{"name": "vectors", "outcome": "passed", "detail": "1.00"}]
    record["quantisation"] = {"weight_format": "int4", "extra_arguments": ["--sym"], "for_npu": False}
    write(folder, READY | {"provenance.json": json.dumps(record).encode()})
    checks, asked = [Check("vectors", "passed", "1.00")], Quantisation("int4", ["--sym"], False)
    assert read_provenance(folder) == Provenance(NAME, "abc", checks, "v1", "acme/base@def", asked)
    assert read_provenance(folder).files == files
    assert "already, at revision abc (pinned to v1)" in command(*PULL)


def test_a_record_keeps_names_that_are_not_utf_8(tmp_path):
    record = Provenance("/tunes/b\udcfccher", "abc", [], files={"b\udcfccher.txt": "0" * 64})
    write_provenance(tmp_path, record)
    assert (read_provenance(tmp_path), read_provenance(tmp_path).files) == (record, record.files)


def test_another_programs_provenance_json_is_not_taken_for_the_record_of_a_pull(command, folder):
    write(folder, own := {"provenance.json": json.dumps({"source": NAME, "revision": "abc"}).encode()})
    with pytest.raises(SetupError, match="no pull wrote"):
        command(*OVERWRITE)
    assert read(folder) == own


@each_record
def test_a_stored_model_is_used_as_it_is(hub, command, folder, record):
    command(*PULL)
    age(folder, record)
    before, requests = read(folder), hub.requests
    assert "already" in command(*PULL)
    assert (read(folder), hub.requests) == (before, requests)


@each_way
@each_record
def test_added_files_stay(hub, command, folder, again, record):
    command(*PULL)
    age(folder, record)
    write(folder, ADDED)
    (folder / "empty/inside").mkdir(parents=True)
    for weights in (b"newer", b"newest"):
        hub.models[NAME][WEIGHTS] = weights
        command(*again)
        assert (hub.models[NAME] | ADDED).items() <= read(folder).items()
        assert (folder / "empty/inside").is_dir()
    assert saved_copies(folder) == ({} if record == "whole" else {f"{WEIGHTS}.previous": READY[WEIGHTS]})
    assert [path.name for path in folder.parent.iterdir()] == ["chat"]


@each_way
@each_record
@pytest.mark.parametrize("name", ["tokenizer_config.json", "1_Pooling/config.json", WEIGHTS])
def test_each_edit_is_saved_beside_the_new_file(hub, command, folder, again, record, name):
    command(*PULL)
    age(folder, record)
    edits = {f"{name}.previous": b'{"edit": 1}', f"{name}.previous.2": b'{"edit": 2}'}
    for copy, edit in edits.items():
        (folder / name).write_bytes(edit)
        hub.models[NAME]["LICENSE"] = edit
        assert f"saved as {Path(copy).name}." in command(*again)
    assert saved_copies(folder) == edits
    assert hub.models[NAME].items() <= read(folder).items()


@posix_only
@each_record
def test_links_pipes_and_private_folders_stay_as_they_are(command, folder, tmp_path, record):
    command(*PULL)
    age(folder, record)
    write(tmp_path, {"disk/weights": b"tuned", "disk/pooling/config.json": b"mine"})
    (folder / WEIGHTS).unlink()
    shutil.rmtree(folder / "1_Pooling")
    links = {WEIGHTS: "../../../disk/weights", "1_Pooling": "../../../disk/pooling", ".gone": "nowhere", "loop": "."}
    for name, target in links.items():
        (folder / name).symlink_to(target)
    (folder / ".keys").mkdir(mode=0o700)
    os.mkfifo(folder / ".keys/pipe")
    folder.chmod(0o750)

    command(*OVERWRITE)
    expected = {f"{name}.previous" if name in (WEIGHTS, "1_Pooling") else name: to for name, to in links.items()}
    assert {path.name: str(path.readlink()) for path in folder.iterdir() if path.is_symlink()} == expected
    assert read(tmp_path / "disk") == {"weights": b"tuned", "pooling/config.json": b"mine"}
    assert (folder / WEIGHTS).read_bytes() == READY[WEIGHTS] and (folder / ".keys/pipe").is_fifo()
    assert [path.stat().st_mode & 0o777 for path in (folder, folder / ".keys")] == [0o750, 0o700]


def test_a_folder_in_the_way_of_a_new_file_is_saved(hub, command, folder):
    command(*PULL)
    write(folder, {"LICENSE/mine.txt": b"mine"})
    hub.models[NAME]["LICENSE"] = b"theirs"
    command(*UPDATE)
    assert saved_copies(folder) == {"LICENSE.previous/mine.txt": b"mine"}


@each_record
def test_what_the_source_withdrew_does_not_shadow_the_new_model(hub, command, folder, record):
    stale = {"tokenizer.json": b"old", "additional_chat_templates/tool_use.jinja": b"old"}
    hub.models[NAME] |= stale | {"chat_template.jinja": b"old"}
    command(*PULL)
    age(folder, record)
    write(folder, {".int8-activations/model/openvino_model.bin": b"derived", ".batching-checks/key": b"0.1"})
    graphs = [f"openvino_{part}_model.{end}" for part in ("language", "vision_embeddings") for end in ("xml", "bin")]
    hub.models[NAME] = dict.fromkeys([*graphs, "config.json"], b"{}")
    hub.models[NAME] |= {name: content for name, content in READY.items() if "tokenizer" in name}
    command(*OVERWRITE, "--task", "text_generation")
    assert is_vision_export(folder)
    assert read(folder).keys() - saved_copies(folder).keys() == {*hub.models[NAME], "graph.pbtxt", "provenance.json"}
    if record == "whole":
        assert not saved_copies(folder) and not (folder / "1_Pooling").exists()
    else:
        assert {f"{name}.previous": data for name, data in stale.items()}.items() <= saved_copies(folder).items()


def test_what_was_set_for_one_model_does_not_apply_to_another_in_its_place(hub, command, folder, tmp_path):
    hub.models[NAME] = dict(READY)
    command(*PULL, "--tool_parser", "hermes3")
    mine = {"chat_template.jinja": b"for the old one", "tokenizer.json": b"of the old one"}
    write(folder, mine)
    command(*OVERWRITE)
    assert mine.items() <= read(folder).items()

    mine["graph.pbtxt"] = (folder / "graph.pbtxt").read_bytes()
    write(tmp_path / "other", READY)
    command("--pull", "--source_model", tmp_path / "other", "--model_name", NAME, "--overwrite_models")
    assert saved_copies(folder) == {f"{name}.previous": data for name, data in mine.items()}
    assert "tool_parser" not in read_graph(folder / "graph.pbtxt").options


def test_a_ready_model_keeps_its_task(hub, command, folder):
    command(*PULL, "--task", "rerank", "--max_context", 64)
    hub.models[NAME][WEIGHTS] = b"newer"
    command(*UPDATE)
    graph = read_graph(folder / "graph.pbtxt")
    assert (graph.kind.name, graph.options["max_context"]) == ("rerank", 64)


@pytest.mark.parametrize(("flags", "pooling"), [((), "CLS"), (("--pooling", "LAST"), "LAST")])
def test_a_kept_graph_follows_the_sources_pooling_unless_the_user_chose_one(hub, command, folder, flags, pooling):
    command(*PULL, "--target_device", "GPU", *flags)
    hub.models[NAME]["1_Pooling/config.json"] = b'{"pooling_mode": "cls"}'
    command(*UPDATE)
    assert read_graph(folder / "graph.pbtxt").options == {"models_path": "./", "device": "GPU", "pooling": pooling}


@pytest.mark.parametrize("flags", [(), ("--overwrite_models",), ("--gguf_filename", "a.gguf")])
@pytest.mark.parametrize("own", [{"config.json": b"mine"}, {".git/HEAD": b"mine"}, {"old/b.gguf": b"mine", "a": b""}])
def test_a_folder_of_the_users_own_is_not_taken_over(hub, command, folder, own, flags):
    hub.models[NAME]["a.gguf"] = b"weights"
    write(folder, own)
    with pytest.raises(SetupError) as refusal:
        command(*PULL, *flags)
    assert "--overwrite_models" not in str(refusal.value)
    with pytest.raises(SetupError, match="holds no model"):
        command("--delete_model", "--model_name", NAME)
    assert read(folder) == own


def test_a_model_that_lost_its_weights_is_pulled_again_as_advised(command, folder):
    command(*PULL)
    (folder / "openvino_model.xml").unlink()
    write(folder, ADDED)
    with pytest.raises(SetupError, match="Add --overwrite_models"):
        command(*PULL)
    command(*OVERWRITE)
    assert (PUBLISHED | ADDED).items() <= read(folder).items()


def test_a_draft_model_keeps_the_users_files_too(hub, command, folder):
    hub.models |= {NAME: dict(READY), "acme/tiny": dict(READY)}
    command(*PULL, "--draft_source_model", "acme/tiny")
    write(folder / "acme-tiny", ADDED | {"config.json": b"edited"})
    command(*OVERWRITE, "--draft_source_model", "acme/tiny")
    assert (READY | ADDED | {"config.json.previous": b"edited"}).items() <= read(folder / "acme-tiny").items()

    write(folder / "acme-own", {"notes.md": b"mine"})
    hub.models["acme/own"] = dict(READY)
    with pytest.raises(SetupError, match="Move that folder"):
        command(*OVERWRITE, "--draft_source_model", "acme/own")
    assert read(folder / "acme-own") == {"notes.md": b"mine"}


def test_a_gguf_file_is_replaced_only_if_it_is_as_pulled(hub, command, folder):
    pull = (*OVERWRITE, "--gguf_filename", "q8/a.gguf")
    for weights in (b"first", b"second"):
        hub.models[NAME] = {"q8/a.gguf": stand_in(weights)}
        command(*pull)
    assert not saved_copies(folder)
    (folder / "q8/a.gguf").write_bytes(b"with my template")
    assert "saved as a.gguf.previous" in command(*pull)
    (folder / "q8/a.gguf").write_bytes(b"copied here")
    (folder / "q8/a.gguf.provenance.json").unlink()
    command(*pull)
    assert saved_copies(folder) == {"q8/a.gguf.previous": b"with my template", "q8/a.gguf.previous.2": b"copied here"}
    assert (folder / "q8/a.gguf").read_bytes() == stand_in(b"second")


def test_gguf_files_stay_when_an_export_joins_them(hub, command, folder):
    hub.models[NAME] = READY | {"a.gguf": stand_in()}
    command(*PULL, "--gguf_filename", "a.gguf", "--max_num_seqs", 4)
    command(*OVERWRITE)
    assert (folder / "a.gguf").read_bytes() == stand_in() and read_provenance(folder / "a.gguf")
    assert read_graph(folder / "graph.pbtxt").options.items() >= {"models_path": "./", "max_num_seqs": 4}.items()


def test_an_interrupted_update_never_leaves_gguf_parts_of_two_revisions(hub, command, folder, monkeypatch):
    first, second = parts = [f"m-0000{number}-of-00002.gguf" for number in (1, 2)]
    hub.models[NAME] = dict.fromkeys(parts, stand_in(b"old"))
    command(*PULL, "--gguf_filename", first)
    hub.models[NAME], rename = dict.fromkeys(parts, stand_in(b"new")), Path.replace

    def interrupted(path, target):
        if target == folder / first:
            raise KeyboardInterrupt
        return rename(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", interrupted)
        command(*UPDATE)
    assert (folder / second).read_bytes() == stand_in(b"new") and not (folder / first).exists()
    command(*UPDATE)
    assert hub.models[NAME].items() <= read(folder).items() and not saved_copies(folder)


@pytest.mark.parametrize("meanwhile", ["nothing", "an empty folder", "another copy"])
def test_a_pull_killed_between_its_two_renames_loses_nothing(command, folder, meanwhile):
    command(*PULL)
    write(folder, ADDED)
    (staging := folder.with_name(".chat.partial")).mkdir()
    folder.rename(staging / "replaced")
    if meanwhile != "nothing":
        folder.mkdir()
        write(folder, READY if meanwhile == "another copy" else {})
    command(*UPDATE)
    assert ADDED.items() <= read(folder.with_name("chat.previous") if meanwhile == "another copy" else folder).items()


def test_a_failed_update_does_not_advise_deleting_the_model(hub, command, folder, monkeypatch, caplog):
    command(*PULL)
    monkeypatch.setattr(transfer, "_PAUSES", ())
    hub.models[NAME][WEIGHTS], hub.drop_at = b"newer" * 1000, WEIGHTS
    with pytest.raises(SetupError):
        command(*UPDATE)
    assert ".chat.partial" in caplog.text and "--delete_model" not in caplog.text


def refuse_links(monkeypatch, code):
    def link(original, copy, **options):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "link", link)


def test_files_are_copied_where_there_are_no_hard_links(command, folder, monkeypatch):
    command(*PULL)
    write(folder, ADDED)
    refuse_links(monkeypatch, errno.EPERM)
    command(*OVERWRITE)
    assert ADDED.items() <= read(folder).items()


def test_a_volume_inside_the_folder_is_not_emptied(command, folder, monkeypatch):
    command(*PULL)
    write(folder, {"data/set.csv": b"mine"})
    before = read(folder)
    refuse_links(monkeypatch, errno.EXDEV)
    with pytest.raises(SetupError, match="Unmount it"):
        command(*OVERWRITE)
    assert read(folder) == before


def test_delete_refuses_a_folder_that_only_has_a_file_called_graph_pbtxt(command, repository):
    command(*PULL)
    write(repository, {"run/graph.pbtxt": b'node { name: "x" op: "Const" }', "run/model.ckpt": b"a week of training"})
    shutil.copy(repository / NAME / "graph.pbtxt", repository / "acme")
    before = read(repository)
    for name in ("run", "acme"):
        with pytest.raises(SetupError, match="is not deleted"):
            command("--delete_model", "--model_name", name)
    assert read(repository) == before
