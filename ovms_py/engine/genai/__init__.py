"""The pipelines that a worker runs. Only this folder and the exporter import OpenVINO."""
