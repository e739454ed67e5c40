import os

import pytest

from scripts.support import playback
from scripts.support.launcher import serve_model
from tests.end_to_end.api import script

os.environ |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}


@pytest.fixture(scope="session")
def play():
    return playback.build(script.REPLIES, "hermes3", template=script.TEMPLATE)


@pytest.fixture(scope="session")
def server(play):
    with serve_model(play.folder, *script.PARSERS, "--verbose_response", "--metrics_enable") as server:
        yield server
