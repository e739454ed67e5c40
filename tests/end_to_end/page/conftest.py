"""Chromium, and a real server with two playback models for it to visit."""

import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from scripts.support import playback
from scripts.support.launcher import MODEL, serve
from tests.end_to_end.page.script import GRAPH, REPLIES, SECOND_MODEL, Visit

BROWSERS = ("chromium", "chromium-browser", "google-chrome")


@pytest.fixture(scope="session")
def model():
    return playback.build(REPLIES, "hermes3")


@pytest.fixture(scope="session")
def server(model, tmp_path_factory):
    root = tmp_path_factory.mktemp("page")
    (shutil.copytree(model.folder, root / "first") / "graph.pbtxt").write_text(GRAPH)
    shutil.copytree(model.folder, root / "second")
    paths = {MODEL: "first", SECOND_MODEL: "second"}
    entries = [{"config": {"name": name, "base_path": path}} for name, path in paths.items()]
    (root / "config.json").write_text(json.dumps({"model_config_list": entries}))
    with serve("--config_path", root / "config.json", "--metrics_enable") as server:
        yield server


@pytest.fixture(scope="module")
def browser_flags():
    return []


# For a module only: while Playwright runs, its event loop keeps other tests from starting theirs.
@pytest.fixture(scope="module")
def browser(browser_flags):
    path = next(filter(None, map(shutil.which, BROWSERS)), None)
    if path is None:
        pytest.skip(f"needs one of {', '.join(BROWSERS)} on PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic", *browser_flags])


@pytest.fixture
def visit(browser):
    """Opens a server's page. Every test also checks that it threw nothing, kept the policy and stayed at home."""
    visits = []

    def open_page(server, with_tool=True, beside=None, script="", **options):
        options = {"viewport": {"width": 1280, "height": 800}} | options
        context = beside.page.context if beside else browser.new_context(**options)
        if script:
            context.add_init_script(script)
        visits.append(Visit(context, server.url, with_tool))
        return visits[-1]

    yield open_page
    for each in visits:
        each.page.context.close()
    assert [fault for each in visits for fault in each.faults] == []


@pytest.fixture
def tab(visit, server):
    return visit(server)
