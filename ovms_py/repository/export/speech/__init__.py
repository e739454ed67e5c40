"""The stages' work for Whisper, Kokoro and SpeechT5, and the files that their pipelines need beside the graphs.

`convert` and `reference` need PyTorch. `kokoro_onnx` does the work of both without it, for a Kokoro that was published
in ONNX's format. `compare` checks the result on the `samples`. The pull itself calls `kokoro` and `whisper`.
"""
