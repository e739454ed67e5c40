"""The back ends of the models that transcribe and speak."""
