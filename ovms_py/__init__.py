"""A language-model server on OpenVINO GenAI. Its public surface is the command line and the HTTP API."""

import os

# Importing openvino starts an analytics sender unless this is set first. Child processes inherit it.
for _name in ("OPENVINO_TELEMETRY_OPTOUT", "HF_HUB_DISABLE_TELEMETRY"):
    if os.environ.get(_name) != "1":  # setproctitle does nothing once the first variable has been written again
        os.environ[_name] = "1"
