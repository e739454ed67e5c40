"""The command, run in this process against a hub on loopback: a process of its own costs a second each time."""

import logging

import huggingface_hub
import pytest
from huggingface_hub import constants

from ovms_py.cli import flags, modes
from scripts.support.mock_hub import READY, running_hub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with running_hub(tmp_path / "hub-home") as hub:
        hub.models["acme/chat"] = dict(READY)
        endpoint = hub.env["HF_ENDPOINT"]
        monkeypatch.setenv("HF_ENDPOINT", endpoint)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-home"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        huggingface_hub.close_session()
        yield hub
        huggingface_hub.close_session()


@pytest.fixture
def repository(tmp_path):
    return tmp_path / "my models"


@pytest.fixture
def command(hub, repository, capsys, caplog):
    """Gives what the command logs and then what it prints."""

    def run(*arguments):
        caplog.clear()
        with caplog.at_level(logging.INFO, "ovms_py"):
            modes.run(flags.parse([*map(str, arguments), "--model_repository_path", str(repository)]))
        return "".join(f"{message}\n" for message in caplog.messages) + capsys.readouterr().out

    return run
