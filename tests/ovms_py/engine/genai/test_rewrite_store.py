"""Rewritten copies for an ordinary user of Windows. test_int8_activations.py has their life on any system."""

import errno
import os
import shutil
from unittest import mock

import openvino
import pytest
from openvino import opset13 as ops

from ovms_py.engine.genai.rewrites import store
from ovms_py.engine.genai.rewrites.store import Rewrite, RewriteStore
from ovms_py.model_files.fingerprint import Fingerprint
from ovms_py.model_files.folder import ModelFolder
from ovms_py.settings import ModelSettings
from tests.support.windows import impose_rules

ENCODER = "openvino_vision_embeddings_model.bin"


def graphs(folder):
    given = ops.parameter([1])
    return {"openvino_language_model.xml": openvino.Model([ops.relu(given)], [given])}


REWRITES = [Rewrite(name, 1, "a test", graphs, copies_weights=False) for name in ("first", "second")]


@pytest.fixture
def open_files(tmp_path, monkeypatch):
    (tmp_path / ENCODER).write_text("old")
    impose_rules(monkeypatch, lambda: files)
    return (files := [])


def provide(folder):
    return RewriteStore(ModelFolder(folder), None).provide(REWRITES)


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_a_copy_needs_no_symbolic_links_and_is_no_change_to_the_model(
    tmp_path, open_files, monkeypatch, has_hard_links
):
    if not has_hard_links:
        monkeypatch.setattr(os, "link", mock.Mock(side_effect=OSError(errno.EXDEV, "another drive")))
    before = Fingerprint.take(ModelSettings("m", tmp_path))
    shared = provide(tmp_path) / ENCODER
    assert shared.read_text() == "old" and shared.samefile(tmp_path / ENCODER) == has_hard_links
    assert not before.changed() and not before.overwritten()

    (tmp_path / ENCODER).unlink()
    (tmp_path / ENCODER).write_text("fresh")
    assert (provide(tmp_path) / ENCODER).read_text() == "fresh"


def test_a_copy_in_use_gets_a_successor_and_is_deleted_later(tmp_path, open_files):
    open_files.append(provide(tmp_path) / "openvino_language_model.bin")
    (tmp_path / "config.json").write_text("{}")
    successor = provide(tmp_path)
    assert (successor / "config.json").exists() and successor != open_files[0].parent
    assert RewriteStore(ModelFolder(tmp_path), None).has(REWRITES) and provide(tmp_path) == successor

    open_files.clear()
    (tmp_path / "config.json").write_text("{ }")
    assert [provide(tmp_path) / "config.json"] == list(tmp_path.rglob(".second/*/config.json"))
    assert len(list(tmp_path.rglob("openvino_language_model.bin"))) == len(REWRITES)


def test_a_folder_that_cannot_be_written_gets_one_copy_in_the_users_cache(tmp_path, tmp_path_factory, monkeypatch):
    cache = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr(store, "user_cache", lambda: cache)
    (tmp_path / ENCODER).write_text("weights")
    (tmp_path / ".first").write_text("a file, where the copy would go")
    copy = provide(tmp_path)
    assert copy.is_relative_to(cache) and (copy / ENCODER).read_text() == "weights" and provide(tmp_path) == copy


def test_a_link_that_became_a_file_when_the_model_was_copied_is_made_again(tmp_path):
    (first := tmp_path / "first").mkdir()
    (first / ENCODER).write_text("weights")
    provide(first)
    second = shutil.copytree(first, tmp_path / "second")
    assert (provide(second) / ENCODER).samefile(second / ENCODER)
