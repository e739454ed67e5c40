"""A language-model server on OpenVINO GenAI. Its public surface is the command line and the HTTP API."""

import os

# Importing openvino starts an analytics sender unless this is set first. Child processes inherit it.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
