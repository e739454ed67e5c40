import json

import pytest

from scripts.support.launcher import serve
from scripts.support.speech import KOKORO, WHISPER
from scripts.support.tested_models import pulled


@pytest.fixture(scope="session")
def speech_server(tmp_path_factory):
    """whisper-tiny and Kokoro, with the defaults that users get. Its log has every level, to show any leak."""
    folders = {WHISPER: pulled("transcription"), KOKORO: pulled("speech")}
    entries = [{"config": {"name": name, "base_path": str(folder)}} for name, folder in folders.items()]
    config = tmp_path_factory.mktemp("speech") / "config.json"
    config.write_text(json.dumps({"model_config_list": entries}))
    with serve("--config_path", config, "--metrics_enable", "--log_level", "DEBUG") as server:
        yield server
